"""What solves hold and for how long."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.sparse.linalg
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tsolve
from tsolve._kernels import cpu, kernels_for
from tsolve._solvers import memory
from tsolve._solvers.direct.factors import Factors
from tsolve._solvers.direct.separate import SeparateFactors
from tsolve._solvers.preconditioners.sweeps import SweepState


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def set_ups(monkeypatch):
    """A weak reference to each set of factors and each preconditioner, as it is made."""
    made = []
    for kind in (Factors, SeparateFactors, SweepState):

        def recording(self, *arguments, make=kind.__init__, **options):
            made.append(weakref.ref(self))
            make(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", recording)
    return made


def alive(references):
    return sum(reference() is not None for reference in references)


def diffusion(side=8, device="cpu"):
    """A matrix whose values need a gradient, and a right-hand side."""
    A = tsolve.gallery.poisson((side, side), 1 + torch.rand(side, side, dtype=torch.float64, device=device))
    return A.with_values(A.values.clone().requires_grad_()), torch.randn(side**2, dtype=A.dtype, device=device)


def with_gradient(x, values, weights):
    return torch.cat((x.detach(), torch.autograd.grad(x, values, weights)[0]))


COSTLY = {
    "direct": lambda: {"method": "direct"},
    "scipy": lambda: {"method": "direct", "backend": "scipy"},
    "ic0": lambda: {"preconditioner": "ic0"},
    "blocks": lambda: {"preconditioner": tsolve.BlockJacobi(4)},
    "amg": lambda: {"preconditioner": "amg"},
}


@pytest.mark.parametrize("options", COSTLY.values(), ids=COSTLY)
def test_the_solves_of_one_matrix_share_a_set_up_and_keep_their_bits(options, device, set_ups):
    A, b = diffusion(24, device)
    sides = [b, b.flip(0), b.roll(1)]
    tsolve.solve(A, b, **options())  # Multigrid chooses its aggregates.
    alone = [with_gradient(tsolve.solve(A, b, **options()), A.values, b) for b in sides]
    assert len(set_ups) == 4 and not alive(set_ups)

    xs = [tsolve.solve(A, b, **options()) for b in sides]
    for x, b, expected in zip(xs, sides, alone, strict=True):
        assert alive(set_ups) == 1
        assert torch.equal(with_gradient(x, A.values, b), expected)
    compares_later = device.type == "cuda" and "preconditioner" in options()
    assert len(set_ups) == (7 if compares_later else 5) and not alive(set_ups)


@pytest.mark.parametrize("preconditioner", ["ic0", "amg"])
def test_a_device_shares_preconditioners_without_a_further_wait(preconditioner, device, set_ups, monkeypatch):
    monkeypatch.setattr(cpu, "IS_ASYNCHRONOUS", True)  # The CPU then reads its results as a GPU does.
    (A, b), reads, kernels = diffusion(24, device), [], kernels_for(device)
    tsolve.solve(A, b, preconditioner=preconditioner)
    monkeypatch.setattr(kernels, "read", lambda *tables, read=kernels.read: reads.append(None) or read(*tables))
    scales = [1, 1, 2, 1, 3, 2, 2] * 2
    xs = [scale * tsolve.solve(A * scale, b, preconditioner=preconditioner) for scale in scales]
    assert len(reads) == len(scales) and alive(set_ups) == 3
    found = with_gradient(sum(xs) / len(xs), A.values, b)
    expected = with_gradient(torch.linalg.solve(A.to_dense(), b), A.values, b)
    assert (found - expected).norm() < 1e-6 * expected.norm() and not alive(set_ups)


def test_matrices_that_take_turns_share_whatever_their_number_and_tolerance(set_ups):
    A, b = diffusion()
    xs = [tsolve.solve(A * (1 + step % 12), b, method="direct", atol=1e-12 / (1 + step)) for step in range(36)]
    assert len(set_ups) == 12
    for step, x in enumerate(xs):
        torch.testing.assert_close(x, torch.linalg.solve(A.to_dense() * (1 + step % 12), b))


def test_the_same_numbers_in_other_places_are_another_matrix(set_ups):
    A, b = diffusion()
    matrices = [A.with_values(values) for values in (A.values, A.values.flip(0))] * 2
    xs = [tsolve.solve(matrix, b, method="direct") for matrix in matrices]
    torch.testing.assert_close(xs, [torch.linalg.solve(matrix.to_dense(), b) for matrix in matrices])
    assert len(set_ups) == 2


@pytest.mark.parametrize(
    "given",
    [lambda A: A, lambda A: A.with_values(A.values.clone()), lambda A: A.to_torch()],
    ids=["A", "copy", "torch"],
)
def test_time_steps_with_the_default_method_factor_once(given, set_ups, factored):
    n = 50  # A cyclic shift has zeros on its diagonal, so "auto" factors it.
    values = (1 + torch.rand(n, dtype=torch.float64) / 100).requires_grad_()
    A = tsolve.SparseMatrix.from_coo(torch.arange(n), torch.arange(n).roll(1), values, (n, n))
    u = expected = torch.randn(n, dtype=A.dtype)
    for _ in range(20):
        u, expected = tsolve.solve(given(A), u), torch.linalg.solve(A.to_dense(), expected)
    torch.testing.assert_close(*(with_gradient(x, values, u.detach()) for x in (u, expected)))
    assert len(factored) == len(set_ups) == 1


@pytest.mark.parametrize("options", [{"method": "direct"}, {"preconditioner": "amg"}], ids=["direct", "amg"])
def test_the_solves_of_an_uneven_matrix_share_its_equilibration(options, device, set_ups):
    A, b = diffusion(24, device)
    units = 2.0 ** torch.randint(12, b.shape, device=device)
    scaled = A.with_values(A.values * units[A.pattern.rows] * units[A.pattern.cols])

    def large_tensors():
        return sum(type(thing) is torch.Tensor and thing.shape == (1, len(A.values)) for thing in gc.get_objects())

    xs, counts = [], []
    for _ in range(4):
        xs.append(units * tsolve.solve(scaled, units * b, **options))
        counts.append(large_tensors())
    assert alive(set_ups) == 1 and counts[3] - counts[2] == 1  # That is a view of A's own values.
    found, expected = (with_gradient(x, A.values, b) for x in (sum(xs) / 4, torch.linalg.solve(A.to_dense(), b)))
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_factors_go_with_the_last_graph_that_uses_them(set_ups):
    A, b = diffusion()
    first, second = (tsolve.solve(A, b, method="direct") for _ in range(2))
    del first
    assert alive(set_ups) == 1
    del second
    assert not alive(set_ups)


def test_only_equal_problems_share(set_ups):
    A, b = diffusion()
    A = A.with_values(A.values + (A.pattern.rows > A.pattern.cols))
    vectors = torch.ones(64, dtype=A.dtype)
    amg = tsolve.AMG(vectors)
    calls = [
        lambda: tsolve.solve(A, b, method="direct"),
        lambda: tsolve.solve(A.mT, b, method="direct"),
        lambda: tsolve.solve(A, b + 1j, method="direct"),
        lambda: tsolve.solve(A, b, method="direct", backend="scipy"),
        lambda: tsolve.solve(A.with_values(A.values.float()), b.float(), method="direct"),
        lambda: tsolve.solve(A.with_values(A.values + 2**-40), b, method="direct"),
        lambda: tsolve.solve(A, b, preconditioner=tsolve.BlockJacobi(2)),
        lambda: tsolve.solve(A, b, preconditioner=tsolve.BlockJacobi(4)),
        lambda: tsolve.solve(A, b, preconditioner=amg),
        lambda: (vectors[0].add_(1), tsolve.solve(A, b, preconditioner=amg)),
    ]
    graphs = [call() for call in calls]
    assert len(set_ups) == alive(set_ups) == len(graphs)


def test_a_waiting_logdet_does_not_change_the_bits_of_a_solve(set_ups):
    A, b = diffusion()
    alone = tsolve.solve(A, b, method="direct").detach().clone()
    volumes = [tsolve.logdet(A) for _ in range(3)]
    assert alive(set_ups) == 1 < len(volumes)
    assert torch.equal(tsolve.solve(A, b, method="direct"), alone)


@pytest.mark.parametrize("view", [lambda v: v.data, lambda v: v.detach().numpy()], ids=["data", "numpy"])
@pytest.mark.parametrize("options", [{"method": "direct"}, {"preconditioner": "amg"}], ids=["direct", "amg"])
def test_a_change_that_autograd_cannot_see_leaves_nothing_stale(options, view, set_ups):
    """The first solve has no work for the second system, whose factors are thus made after the change."""
    A, b = diffusion(24)
    values, b = A.values.detach().repeat(2, 1).requires_grad_(), b.repeat(2, 1)
    old = A.with_values(values.detach().clone())
    tsolve.solve(old, b, **options)
    expected = [tsolve.solve(matrix, b, **options) for matrix in (old, old * 3)]

    set_ups.clear()
    waiting = tsolve.solve(A.with_values(values), b * torch.tensor([[1], [0]]), **options)
    view(values)[...] *= 3
    assert torch.equal(tsolve.solve(old, b, **options), expected[0]) and len(set_ups) == 1
    assert torch.equal(tsolve.solve(A.with_values(values), b, **options), expected[1]) and len(set_ups) == 2
    assert waiting.requires_grad


@pytest.mark.parametrize("share", [0, 0.5])
def test_python_threads_may_share_and_drop_factors(share, monkeypatch):
    monkeypatch.setattr(memory, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(memory, "_SHARE_OF_WAITING_STATES", share)
    A, b = diffusion()

    def steps(number):
        u = b
        for step in range(6):
            u = tsolve.solve(A * (1 + (number + step) % 3), u, method="direct")
        return with_gradient(u, A.values, b)

    expected = [steps(number) for number in range(3)] * 4
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(steps, range(12)), expected))


@pytest.mark.parametrize(
    ("side", "free", "options"),
    [
        (8, 30_000, {"method": "direct", "backend": "scipy"}),
        (24, 300_000, {"method": "direct"}),
        (24, 150_000, {"method": "bicgstab", "preconditioner": "ilu0"}),
        (24, 500_000, {"preconditioner": "amg"}),
    ],
    ids=["superlu", "cholesky", "ilu0", "amg"],
)
def test_set_ups_beyond_the_budget_are_made_again_in_backward(side, free, options, device, set_ups, monkeypatch):
    A, b = diffusion(side, device)
    if "ilu0" in options.values():
        A = A.with_values(A.values * (1 - (A.pattern.rows > A.pattern.cols) / 4))
    tsolve.solve(A, b, **options)
    monkeypatch.setattr(memory, "_NEGLIGIBLE", 0)

    def run():
        """Each matrix serves two steps."""
        set_ups.clear()
        u = b
        for step in range(24):
            u = tsolve.solve(A * 2 ** (step // 2), u, **options)
        return alive(set_ups), with_gradient(u, A.values, b)

    kept, expected = run()
    made = len(set_ups)
    assert kept == 12
    monkeypatch.setattr(memory, "available_memory", lambda: free)
    kept, found = run()
    assert 1 < kept < 8 and not alive(set_ups) and torch.equal(found, expected)
    assert len(set_ups) - made == (12 - kept) * (made // 12)


def test_waiting_factors_give_way_to_one_that_needs_their_memory(set_ups, monkeypatch):
    A, b = diffusion(24)
    monkeypatch.setattr(memory, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9 if alive(set_ups) <= 1 else 100_000)
    first, second = (tsolve.solve(A * scale, b, method="direct") for scale in (1, 2))
    found, expected = first + 2 * second, 2 * torch.linalg.solve(A.to_dense(), b)
    torch.testing.assert_close(*(with_gradient(x, A.values, b) for x in (found, expected)))


def test_many_factors_share_a_thread():
    A, b = diffusion()
    before = set(threading.enumerate())
    xs = [tsolve.solve(A * scale, b, method="direct") for scale in range(1, 101)]
    started = set(threading.enumerate()) - before
    assert len(started) <= 1
    del xs
    for thread in started:
        thread.join(60)
        assert not thread.is_alive()


def test_python_threads_factor_at_the_same_time(monkeypatch):
    A, b = diffusion()
    waiting = tsolve.solve(A, b, method="direct")  # Its thread is idle, and only one of the callers may take it.
    barrier, splu = threading.Barrier(3, timeout=60), scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda *a, **options: (barrier.wait(), splu(*a, **options))[1])
    with ThreadPoolExecutor(3) as pool:
        for x in pool.map(lambda scale: scale * tsolve.solve(A * scale, b, method="direct"), (2, 4, 8)):
            torch.testing.assert_close(x, waiting)


def in_forward_mode(A, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(tsolve.solve(A, forward_ad.make_dual(u, u.detach().clone()))).primal


STEPS = {
    "Solver": lambda A, u: tsolve.Solver(A).solve(u),
    "solve": tsolve.solve,
    "direct": lambda A, u: tsolve.solve(A, u, method="direct"),
    "solve_ex": lambda A, u: tsolve.solve_ex(A, u)[0],
    "columns": lambda A, u: tsolve.solve(A, u[None, :, None])[0, :, 0],
    "forward mode": in_forward_mode,
    "solve_triangular": lambda A, u: tsolve.solve_triangular(A, u, upper=False),
    "lstsq": tsolve.lstsq,
    "logdet": lambda A, u: u + tsolve.logdet(A + tsolve.diags(u.sigmoid())),
    "matmul": tsolve.matmul,
    "sampled_matmul": lambda A, u: u + tsolve.sampled_matmul(A.pattern, u[:, None], u[None]).values.sum(),
    "sparse product": lambda A, u: u + (A @ tsolve.diags(u)).values.sum(),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_checkpointing_leaves_nothing_for_the_cycle_collector(step, device):
    (A, b), inputs = diffusion(4, device), []

    def run(u):
        """The graph of a step leads to this leaf, so the leaf lives as long as any part of that graph."""
        inputs.append(weakref.ref(zero := torch.zeros_like(u).requires_grad_()))
        return step(A, u + zero)

    checkpoint(run, checkpoint(run, b, use_reentrant=False), use_reentrant=False).sum().backward()
    assert len(inputs) == 4 and not alive(inputs)


@pytest.mark.parametrize("is_one_matrix", [True, False])
@pytest.mark.parametrize(
    "step",
    [lambda A, u: tsolve.solve(A, u, method="direct"), lambda A, u: u * tsolve.logdet(A) / 1000],
    ids=["solve", "logdet"],
)
def test_a_checkpoint_keeps_the_factors_of_one_run(step, is_one_matrix, device, set_ups):
    (A, b), held = diffusion(8, device), []

    def run(u, start):
        for number in range(start, start + 3):
            u = step(A * (1 if is_one_matrix else 1 + number / 64), u)
            held.append(alive(set_ups))
        return u

    def all_runs(call):
        set_ups.clear(), held.clear()
        u = b
        for start in range(0, 18, 3):
            u = call(u, start)
        return with_gradient(u, A.values, b)

    expected, found = all_runs(run), all_runs(lambda *inputs: checkpoint(run, *inputs, use_reentrant=False))
    assert torch.equal(found, expected) and not alive(set_ups)
    assert max(held) <= (1 if is_one_matrix else 5) and len(set_ups) <= (6 if is_one_matrix else 2 * 18)


@pytest.mark.parametrize("options", [{}, {"method": "direct"}, {"preconditioner": "amg"}], ids=str)
def test_a_selective_checkpoint_accepts_a_pass_that_finds_the_set_up_ready(options, device):
    A, b = diffusion(8, device)

    def run(A, solve, logdet):
        return solve(A * 2, solve(A, b)) * logdet(A)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])

    ours = A, lambda A, u: tsolve.solve(A, u, rtol=1e-11, **options), tsolve.logdet
    found = checkpoint(run, *ours, use_reentrant=False, context_fn=contexts)
    expected = run(A.to_dense(), torch.linalg.solve, torch.logdet)
    torch.testing.assert_close(*(with_gradient(x, A.values, b) for x in (found, expected)))
