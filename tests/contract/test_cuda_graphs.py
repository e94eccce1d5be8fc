"""Capture in a CUDA graph, and how often a solve outside one waits for the device."""

import gc
import weakref

import pytest
import torch
from problems import (
    DTYPES,
    HERMITIAN_ONLY,
    KRYLOV,
    assert_near,
    default_rtol,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    sparse,
)
from replays import assert_like_dense, captured, dense_solve, diffusion, on_own_pattern, replay_of, with_gradients
from units import held_ramp

import tsolve
from tsolve._kernels.cuda.runtime import transfers

pytestmark = pytest.mark.cuda

PRECONDITIONERS = [None, "jacobi", "ic0", "ilu0", "amg", tsolve.BlockJacobi(4)]


@pytest.mark.parametrize("preconditioner", PRECONDITIONERS, ids=str)
@pytest.mark.parametrize("method", [*KRYLOV, "fgmres", "auto"])
def test_a_replay_on_new_values_is_right(method, preconditioner):
    drift = 0.0 if method in HERMITIAN_ONLY or preconditioner == "ic0" else 0.3
    A = diffusion(20, drift=drift)
    replay = replay_of(A, b := random_like(A, 400, 2), method=method, preconditioner=preconditioner)
    for scale in (1, 1e-30, 1e30):
        A.values.copy_(diffusion(20, drift=drift).values), b.copy_(scale * torch.randn_like(b))
        assert_like_dense(replay(), A, b, 1e-6)


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preconditioner", ["auto", "amg", tsolve.BlockJacobi(40)], ids=str)
def test_dtypes_and_batches(dtype, preconditioner):
    A = diffusion(30, dtype, batch=(3,))
    replay = replay_of(A, b := random_like(A, 3, 900), preconditioner=preconditioner)
    A.values.copy_(diffusion(30, dtype, batch=(3,)).values)
    assert_like_dense(replay(), A, b, 100 * default_rtol(dtype))


@pytest.mark.parametrize("options", [{}, {"method": "cg"}, {"method": "bicgstab", "preconditioner": "ilu0"}], ids=str)
def test_a_system_that_takes_the_whole_device(options):
    A = diffusion(300)
    replay = replay_of(A, b := random_like(A, 90_000), **options)
    A.values.copy_(diffusion(300).values)
    assert_like_dense(replay(), A, b, 1e-5, lambda A, b: tsolve.solve(A, b, method="direct"))


@pytest.mark.parametrize("preconditioner", PRECONDITIONERS, ids=str)
@pytest.mark.parametrize("method", ["auto", *KRYLOV])
def test_a_singular_matrix_gives_nan_and_the_next_replay_is_right(method, preconditioner):
    A = on_own_pattern(sparse(poisson(16), device="cuda"))
    b, good = 1 + random_like(A, 256), A.values.clone()
    replay = replay_of(A, b, method=method, preconditioner=preconditioner)
    A.values.copy_(sparse(graph_laplacian(16, True), device="cuda").values)
    assert all(result.isnan().all() for result in replay())
    A.values.copy_(good)
    assert_like_dense(replay(), A, b, 1e-6)


def test_info_is_filled_and_only_the_tasks_that_fail_are_nan():
    A = diffusion(12, batch=(3,))
    b = random_like(A, 3, 144, 2).requires_grad_()

    def step():
        x, info = tsolve.solve_ex(A, b)
        return x.detach(), torch.autograd.grad(x.sum(), b)[0], info

    replay = captured(step)
    A.values[1, 5], b.data[2, 7, 1], b.data[0, :, 1] = torch.inf, torch.nan, 0
    x, gradient, info = replay()
    expected, eager = tsolve.solve_ex(A, b.detach())
    assert info.status.tolist() == eager.status.tolist() == [[0, 0], [9, 9], [0, 9]] and info.method == "cg"
    assert torch.equal(info.iterations, eager.iterations) and info.adjoint.converged[0].all()
    torch.testing.assert_close((x, info.residual), (expected, eager.residual), equal_nan=True)
    assert torch.equal(gradient.isnan(), x.isnan())


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"rtol": 1e-12}, 2),
        ({"rtol": 0, "max_iterations": 7}, 1),
        ({"rtol": 0, "max_iterations": 0}, 1),
        ({"max_iterations": 7}, 3),
        ({"rtol": 0, "atol": 0.1}, 0),
        ({"x0": 1.0}, 0),
        ({"x0": 1e20}, 0),
    ],
    ids=str,
)
def test_the_verdicts_are_those_of_a_plain_call(options, status):
    A = diffusion(20, torch.float32)
    b, options = random_like(A, 400), dict(options)
    if "x0" in options:
        options["x0"] = torch.full_like(b, options["x0"])
    x, info = captured(lambda: tsolve.solve_ex(A, b, method="cg", **options))()
    expected, eager = tsolve.solve_ex(A, b, method="cg", **options)
    assert info.status == eager.status == status and (status == 2 or info.iterations == eager.iterations)
    assert x.isnan().all() if status == 3 else torch.allclose(x, expected, atol=1e-3)


def test_a_warm_up_on_an_extreme_or_negative_matrix_lets_replays_have_any():
    A = diffusion(20, torch.float32)
    b, usual = random_like(A, 400), A.values.clone()
    A.values.mul_(-1e30)
    replay = captured(lambda: tsolve.solve(A, b, preconditioner="amg"))
    for scale in (1, -1e-30, 1e30):
        A.values.copy_(scale * usual)
        assert_near(replay() * scale, dense_solve(A.with_values(usual), b), 1e-3)


def in_units(B, rows, columns):
    return B.values * rows[B.pattern.rows] * columns[B.pattern.cols]


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize(
    ("method", "preconditioner"),
    [("auto", "auto"), ("cg", "amg"), ("minres", None), ("bicgstab", "ilu0"), ("gmres", None)],
)
def test_a_replay_finds_the_units_of_its_own_values(method, preconditioner):
    def units():
        rows, columns = 10 ** (24 * torch.rand(2, 144, dtype=torch.float64, device="cuda") - 12)
        return rows, rows if method in HERMITIAN_ONLY else columns

    B, (rows, columns) = diffusion(12), units()
    A, c = B.with_values(in_units(B, rows, columns)), random_like(B, 144)
    b, weights = (rows * c).requires_grad_(), columns.clone()

    def step():
        x = tsolve.solve(A, b, method=method, preconditioner=preconditioner)
        return x.detach(), torch.autograd.grad(x, b, weights)[0]

    replay = captured(step)
    for _ in range(3):
        rows, columns = units()
        A.values.copy_(in_units(B, rows, columns)), b.data.copy_(rows * c), weights.copy_(columns)
        x, gradient = replay()
        assert_near(x * columns, dense_solve(B, c))
        assert_near(gradient * rows, dense_solve(B, torch.ones_like(c)))


@pytest.mark.parametrize("is_warmed_up_with_it", [False, True])
def test_a_penalty_in_a_replay_hides_nothing(is_warmed_up_with_it):
    matrix, b, ramp = held_ramp(penalty=1e30)
    A = on_own_pattern(sparse(held_ramp(penalty=1e12 if is_warmed_up_with_it else 1)[0], device="cuda"))
    b = torch.from_numpy(b).cuda()
    replay = captured(lambda: tsolve.solve(A, b))
    A.values.copy_(sparse(matrix, device="cuda").values)
    assert_near(replay().cpu(), torch.from_numpy(ramp))


@pytest.mark.parametrize("preconditioner", ["auto", "amg"])
@pytest.mark.parametrize("by_name", [False, True], ids=["vectors", "constant"])
def test_a_null_space_in_a_replay(preconditioner, by_name):
    A = on_own_pattern(sparse(graph_laplacian(12, weighted=False), device="cuda"))
    nullspace = "constant" if by_name else A.values.new_ones(144)
    replay = replay_of(A, b := random_like(A, 144), preconditioner=preconditioner, nullspace=nullspace)
    A.values.copy_(sparse(graph_laplacian(12, weighted=True), device="cuda").values)
    assert_near(replay()[0], torch.linalg.pinv(A.to_dense(), rtol=1e-10) @ b)
    A.values.copy_(sparse(poisson(12), device="cuda").values)
    assert replay()[0].isnan().all()


def test_incomplete_factors_that_need_a_shift_which_the_warm_up_did_not():
    hard = sparse([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]], device="cuda")
    A = on_own_pattern(hard.with_values(hard.values.where(hard.pattern.rows == hard.pattern.cols, 0.1 * hard.values)))
    replay = replay_of(A, b := random_like(A, 4), method="cg", preconditioner="ic0")
    A.values.copy_(hard.values)
    assert_like_dense(replay(), A, b, 1e-6)


def test_a_nonsymmetric_matrix_is_not_forgotten_among_many_symmetric_ones():
    A = diffusion(12)
    B, b = A.with_values(diffusion(12, drift=1.0).values), random_like(A, 144)

    def step():
        return tsolve.solve(B, b, rtol=1e-9), [tsolve.solve(A, b, max_iterations=1000 + k) for k in range(9)]

    for _ in range(5):
        step()
    assert_near(captured(step)()[0], dense_solve(B, b))


def test_two_kinds_of_matrix_on_one_pattern():
    A = diffusion(12)
    B, b = A.with_values(diffusion(12, drift=1.0).values), random_like(A, 144)
    replay = captured(lambda: tsolve.solve(A, tsolve.solve(B, b)))
    assert_near(replay(), dense_solve(A, dense_solve(B, b)))


def test_a_solver_follows_the_values_and_still_works_outside_the_graph():
    A = diffusion(20)
    b, solver = random_like(A, 400), tsolve.Solver(A, preconditioner="ic0")
    replay = captured(lambda: solver.solve(solver.solve(b)))
    assert_near(solver.solve(b), dense_solve(A, b))
    A.values.copy_(diffusion(20).values)
    assert_near(replay(), dense_solve(A, dense_solve(A, b)))


def test_a_batch_of_different_patterns():
    members = [torch.tensor(dominant(30, hermitian=False, seed=seed).toarray()) for seed in range(3)]
    A = on_own_pattern(tsolve.as_sparse(torch.stack(members).cuda().to_sparse()))
    replay = replay_of(A, b := random_like(A, 3, 30))
    A.values.mul_(1 + 0.1 * torch.rand_like(A.values))
    assert_like_dense(replay(), A, b, 1e-6)


@pytest.mark.parametrize("matrix", [poisson(30), dominant(2000, hermitian=False)], ids=["narrow", "wide"])
@pytest.mark.parametrize("upper", [False, True])
def test_triangular_solves(upper, matrix):
    A = sparse(matrix, device="cuda")
    b = random_like(A, A.shape[0], 2)
    replay = captured(lambda: with_gradients(lambda A, b: tsolve.solve_triangular(A, b, upper=upper), A, b))
    good = A.values * (1 + 0.1 * torch.rand_like(A.values))
    A.values[0] = 0
    assert replay()[0].isnan().all() and replay()[2].isnan().all()
    A.values.copy_(good)
    assert_like_dense(replay(), A, b, 1e-10, lambda A, b: torch.linalg.solve_triangular(A.to_dense(), b, upper=upper))


def training_step(log_k, loads, fixed, optimiser):
    A = tsolve.gallery.poisson(log_k.shape, log_k.exp())
    A, b = tsolve.dirichlet(A + 0.1 * tsolve.diags(log_k.flatten().square()), loads, fixed, 1.0)
    x = tsolve.solve_triangular(A, tsolve.solve(A, b, rtol=1e-11), upper=False)
    loss = ((A @ A) @ x).square().sum() + (x.mT @ A).sum() + tsolve.sampled_matmul(A.pattern, x, x.mT).values.sum()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()


def test_a_whole_training_step():
    loads, fixed = torch.randn(256, 2, dtype=torch.float64).cuda(), torch.arange(16).cuda()
    ours, theirs = (torch.zeros(16, 16, dtype=torch.float64, device="cuda", requires_grad=True) for _ in range(2))
    first, second = (torch.optim.SGD([log_k], 1e-6) for log_k in (ours, theirs))
    step = captured(lambda: training_step(ours, loads, fixed, first))
    expected = [training_step(theirs, loads, fixed, second) for _ in range(5)]
    assert_near(torch.stack([step().clone() for _ in range(4)]), torch.stack(expected[1:]), 1e-9)
    assert_near(ours, theirs, 1e-8)
    ours.data[3, 3] = -torch.inf  # The gallery would refuse a coefficient of zero.
    assert step().isnan()


@pytest.mark.parametrize("mode", ["reduce-overhead", "inside a graph"])
@pytest.mark.parametrize("preconditioner", ["auto", "amg"])
def test_torch_compile(mode, preconditioner):
    def loss(A, b):
        M = A.with_values(A.values * 2)
        x = tsolve.solve(M, b.sin(), preconditioner=preconditioner, rtol=1e-11).cos()
        return tsolve.matmul(M, tsolve.solve_triangular(M, x, upper=False).tanh()).square().sum()

    torch.compiler.reset()
    A = diffusion(16)
    b, function = random_like(A, 256), torch.compile(loss, fullgraph=True, mode=mode if "-" in mode else None)
    step = (
        captured(lambda: with_gradients(function, A, b)) if "-" not in mode else lambda: with_gradients(function, A, b)
    )
    for turn in range(5):
        if turn == 4 and "-" in mode:  # Another pattern with as many entries.
            A = on_own_pattern(A.mT)
        A.values.copy_(diffusion(16).values)
        assert_like_dense(step(), A, b, 1e-7, loss)


def test_a_graph_keeps_what_it_uses_and_lets_it_go_afterwards():
    A = diffusion(40)
    values, b, watched = A.values, random_like(A, 1600), weakref.ref(A.pattern._structure.by_rows)
    replay, expected = replay_of(A, b, preconditioner="amg"), [x.clone() for x in with_gradients(dense_solve, A, b)]
    tsolve.solve(A, b, preconditioner="amg", rtol=0, max_iterations=1)  # This replaces the pattern's aggregates.
    del A
    gc.collect(), torch.cuda.empty_cache()
    junk = [torch.full((2**size,), -1, device="cuda") for size in range(4, 18) for _ in range(20)]
    for pair in zip(replay(), expected, strict=True):
        assert_near(*pair)
    del replay, junk, values
    gc.collect(), torch.cuda.synchronize()
    other = diffusion(5)
    for _ in range(2):  # The driver reports the end of a graph from another thread.
        replay_of(other, b[:25])()
    assert watched() is None


REFUSED = {
    "a null space on the host": lambda A, b: tsolve.solve(
        A - tsolve.diags(A @ torch.ones_like(b)), b, method="direct", nullspace="constant"
    ),
    "callable method": lambda A, b: tsolve.solve(A, b, method=dense_solve),
    "callable preconditioner": lambda A, b: tsolve.solve(A, b, preconditioner=lambda r: r),
    "a Solver as the preconditioner": lambda A, b: tsolve.solve(A, b, preconditioner=tsolve.Solver(A)),
    "LinearOperator": lambda A, b: tsolve.solve(tsolve.LinearOperator(lambda x: A @ x, (144, 144)), b),
    "history=True": lambda A, b: tsolve.solve(A, b, history=True),
    "backend='scipy' waits": lambda A, b: tsolve.solve(A, b, backend="scipy"),
    "'scipy' waits for": lambda A, b: tsolve.solve(A, b, method="cg", backend="scipy"),
    "waits for the device by": lambda A, b: tsolve.solve_triangular(A, b, upper=True, backend="scipy"),
    "Use the native back end": lambda A, b: tsolve.matmul(A, b, backend="scipy"),
    "lstsq": tsolve.lstsq,
    "logdet": lambda A, b: tsolve.logdet(A),
    "Make the Pattern once": lambda A, b: tsolve.SparseMatrix.from_coo(
        A.pattern.rows, A.pattern.cols, A.values, A.shape
    ),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_captured_is_refused_with_the_reason(reason):
    A = on_own_pattern(sparse(poisson(12), device="cuda"))
    b = random_like(A, 144)
    with pytest.raises(RuntimeError, match=f"cannot record this in a CUDA graph: .*{reason}"):
        captured(lambda: REFUSED[reason](A, b))
    assert_near(tsolve.solve(A, b), dense_solve(A, b))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("call", [tsolve.solve, tsolve.matmul, lambda A, b: tsolve.solve_triangular(A, b, upper=True)])
def test_capture_without_a_warm_up_is_refused(call):
    A = diffusion(12)
    b = random_like(A, 144)
    with pytest.raises(RuntimeError, match="Run the same step once"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(A, b)


@pytest.mark.parametrize(
    ("side", "drift", "batch", "route"),
    [
        (8, 0.0, (), "cg jacobi"),
        (40, 1.0, (), "bicgstab jacobi"),
        (20, 0.0, (50,), "cg jacobi"),
        (300, 0.0, (), "cg amg"),
        (40, 0.0, (3,), "direct None"),
        (40, 1.0, (), "direct None"),
        (200, 0.0, (), "cg None"),  # This takes over 512 steps.
    ],
)
def test_a_solve_and_its_adjoint_wait_once_each(side, drift, batch, route, monkeypatch):
    A = diffusion(side, drift=drift, batch=batch)
    b, waits, wait = random_like(A, *batch, side**2), [], transfers.wait
    options = {"direct None": {"method": "direct"}, "cg None": {"method": "cg", "preconditioner": None}}.get(route, {})
    with_gradients(lambda A, b: tsolve.solve(A, b, **options), A, b)
    values = diffusion(side, drift=drift, batch=batch).values.requires_grad_()
    monkeypatch.setattr(transfers, "wait", lambda device: waits.append(wait(device)))
    torch.cuda.set_sync_debug_mode("error")  # For any wait in one of torch's operations.
    try:
        x, info = tsolve.solve_ex(A.with_values(values), b, **options)
        forward = len(waits)
        x.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (forward, len(waits)) == (1, 2)
    assert f"{info.method} {info.preconditioner}" == route and info.adjoint.converged.all()
