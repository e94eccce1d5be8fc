"""On a GPU, the steps on a function of the user's are replayed as a graph, and otherwise come to the same result."""

import gc
import threading
from multiprocessing.pool import ThreadPool

import pytest
import torch
from problems import DTYPES, assert_near, poisson, random_like, sparse

import tsolve

pytestmark = pytest.mark.cuda

methods = pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.function(*arguments)


def not_captured(function):
    def refusing(x):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a graph")
        return function(x)

    return refusing


@pytest.fixture
def A():
    return sparse(poisson(40), device="cuda")


def solve_counting(matvec, b, **options):
    """x, and whether the host called the function less often than there were steps."""
    counted = Counted(matvec)
    x, info = tsolve.solve_ex(tsolve.LinearOperator(counted, (len(b), len(b)), hermitian=True), b, **options)
    assert (info.status <= 2).all()
    return x, counted.calls < info.iterations.sum()


def assert_solves(A, x, b):
    assert_near(x, torch.linalg.solve(A.to_dense(), b))


@methods
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("options", [{}, {"rtol": 0, "max_iterations": 61}], ids=["to the end", "an odd number"])
def test_a_replay_gives_the_same_bits(method, dtype, columns, options):
    A = sparse(poisson(40), dtype, "cuda")
    b = random_like(A, 1600, *columns)
    x, is_replayed = solve_counting(A.__matmul__, b, method=method, **options)
    expected, is_other_replayed = solve_counting(not_captured(A.__matmul__), b, method=method, **options)
    assert is_replayed and not is_other_replayed and torch.equal(x, expected)


def test_a_solve_that_is_nearly_done_is_not_recorded(A):
    b, is_capturing = random_like(A, 1600), []

    def matvec(x):
        is_capturing.append(torch.cuda.is_current_stream_capturing())
        return A @ x + 8 * x

    x, info = tsolve.solve_ex(tsolve.LinearOperator(matvec, A.shape, hermitian=True), b, method="cg")
    assert info.iterations > 8 and not any(is_capturing)
    assert_near(x, torch.linalg.solve(A.to_dense() + 8 * torch.eye(1600, device="cuda"), b))


@methods
def test_a_preconditioner_of_triangular_solves_is_replayed(method):
    A = sparse(poisson(120), device="cuda")
    b = random_like(A, 120**2)
    sweeps = Counted(lambda r: tsolve.solve_triangular(A, 4 * tsolve.solve_triangular(A, r, upper=False), upper=True))
    x, info = tsolve.solve_ex(A, b, method=method, preconditioner=sweeps)
    assert sweeps.calls < info.iterations
    assert_near(x, tsolve.solve(A, b, method="direct"))


@pytest.mark.parametrize("hermitian", [True, False], ids=["declared", "derived"])
@pytest.mark.parametrize("on_a_stream", [False, True])
def test_the_adjoint_solve_is_replayed_too(A, hermitian, on_a_stream):
    dense, (b, weights) = A.to_dense(), random_like(A, 2, 1600)
    shift, traced = torch.full_like(b, 0.01, requires_grad=True), []

    def matvec(x, shift):
        if x.requires_grad:
            x.register_hook(lambda gradient: traced.append(None))
        return dense @ x + shift * x

    counted = Counted(matvec)
    operator = tsolve.LinearOperator(counted, A.shape, (shift,), hermitian)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_a_stream else None):
        x, info = tsolve.solve_ex(operator, b, method="cg" if hermitian else "bicgstab")
        counted.calls = 0
        (gradient,) = torch.autograd.grad(x, shift, weights)
    torch.cuda.synchronize()
    assert counted.calls + len(traced) < info.adjoint.iterations
    assert_near(gradient, torch.autograd.grad(torch.linalg.solve(dense + shift.diag(), b), shift, weights)[0])


def by_cupy(A):
    """Its kernels go to the default stream, where a capture does not see them."""
    cupy = pytest.importorskip("cupy")
    dense = cupy.asarray(A.to_dense())
    return lambda x: torch.as_tensor(dense @ cupy.ndarray(x.shape, "d", _memory_of(cupy, x)), device="cuda")


def _memory_of(cupy, x):
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(x.data_ptr(), x.nbytes, x), 0)


def by_an_old_graph(A):
    """As a product with a Hessian does, it walks a graph that autograd built on the default stream."""
    origin = A.values.new_zeros(1600, requires_grad=True)
    image = A @ origin
    return lambda x: torch.autograd.grad(image, origin, x, retain_graph=True)[0]


def by_inner_solves(A):
    solver = tsolve.Solver(A, method="direct")
    return lambda x: A @ solver.solve(A @ x)


def by_inner_iterations(A):
    inner = tsolve.LinearOperator(lambda x: A @ x + x, A.shape, hermitian=True)
    return lambda x: A @ (inner @ tsolve.solve(inner, x, rtol=1e-13))


NEED_THE_HOST = {
    "reads a number": lambda A: lambda x: A @ x if x.abs().max().item() else x,
    "goes through NumPy": lambda A: lambda x: torch.from_numpy(A.to_scipy() @ x.cpu().numpy()).cuda(),
    "waits for the device": lambda A: lambda x: (A @ x, torch.cuda.synchronize())[0],
    "selects by a mask": lambda A: lambda x: A @ x[x == x],
    "draws numbers": lambda A: lambda x: A @ x + 0 * torch.rand_like(x),
    "pins memory": lambda A: lambda x: A @ x * torch.ones(1600).pin_memory().to("cuda", non_blocking=True),
    "keeps a log": lambda A: lambda x, log=[]: (log.append(x.norm()), A @ x)[1],
    "calls CuPy": by_cupy,
    "calls autograd": by_an_old_graph,
    "solves": by_inner_solves,
    "solves with an operator": by_inner_iterations,
}


@pytest.mark.parametrize("kind", NEED_THE_HOST)
def test_a_function_that_needs_the_host_is_called_at_every_step_and_spoils_nothing(A, kind):
    b = random_like(A, 1600)
    x, is_replayed = solve_counting(NEED_THE_HOST[kind](A), b)
    assert_solves(A, x, b)
    assert not is_replayed or kind == "draws numbers"
    assert solve_counting(A.__matmul__, b)[1] and torch.rand(1000, device="cuda").std() > 0.2
    assert torch.ones(1600).pin_memory().cuda().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = 2 * b
    graph.replay()
    assert torch.equal(doubled, b + b)


def test_a_preconditioner_may_start_from_its_last_result(A):
    b = random_like(A, 1600)
    last = [torch.zeros_like(b)]

    def smoother(r):
        for _ in range(30):
            last[0] = last[0] + (r - A @ last[0] - 8 * last[0]) / 12
        return last[0]

    x, info = tsolve.solve_ex(A, b, method="cg", preconditioner=(counted := Counted(smoother)))
    assert counted.calls >= info.iterations > 20
    assert_solves(A, x, b)


def test_a_graph_keeps_no_matrix_beyond_its_solve():
    def allocated_after(side):
        entries = poisson(side).tocoo()
        rows, cols, values = (torch.from_numpy(array).cuda() for array in (*entries.coords, entries.data))
        A = tsolve.SparseMatrix(tsolve.Pattern(rows, cols, entries.shape), values)
        assert solve_counting(A.__matmul__, values.new_ones(side**2))[1]
        del rows, cols, values, A
        gc.collect()
        return torch.cuda.memory_allocated()

    assert allocated_after(40) >= allocated_after(200)


def test_nothing_is_captured_in_a_pool_of_daemons(A):
    with ThreadPool(1) as pool:
        assert not pool.apply(solve_counting, (A.__matmul__, random_like(A, 1600)))[1]


def test_nothing_is_captured_beside_another_thread(A):
    b, is_done = random_like(A, 1600), threading.Event()
    (other := threading.Thread(target=is_done.wait)).start()
    try:
        x, is_replayed = solve_counting(A.__matmul__, b)
    finally:
        is_done.set(), other.join()
    assert not is_replayed
    assert_solves(A, x, b)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_during_the_capture_is_the_users_if_it_persists(A, error):
    b, has_failed = random_like(A, 1600), []

    def matvec(x):
        if has_failed or torch.cuda.is_current_stream_capturing():
            has_failed.append(None)
            raise error("mine")
        return A @ x

    with pytest.raises(error, match="mine"):
        solve_counting(matvec, b)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and solve_counting(A.__matmul__, b)[1]


def test_large_temporaries_are_not_kept(A):
    b = random_like(A, 1600)

    def reserved_after(matvec):
        assert solve_counting(matvec, b)[1]
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved_after(A.__matmul__)
    assert reserved_after(lambda x: A @ x + x.new_zeros(2**26)[:1600]) < before + 2**26
