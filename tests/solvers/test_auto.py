"""What "auto" chooses, and what it does when that fails."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    assert_near,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    relative_residual,
    saddle_point,
    sparse,
    tridiagonal,
)

import tsolve
from tsolve._solvers import auto, memory
from tsolve._solvers.direct import cost


@pytest.fixture(autouse=True)
def one_thread():
    """The rules count the threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def with_rounding_noise(matrix):
    matrix.data *= 1 + 4e-16 * np.random.default_rng(0).normal(size=matrix.nnz)
    return matrix


@pytest.mark.parametrize(
    ("matrix", "method", "preconditioner"),
    [
        (poisson(6), "cg", "jacobi"),
        (-poisson(6), "cg", "jacobi"),
        (with_rounding_noise(poisson(6)), "cg", "jacobi"),
        (dominant(30, hermitian=True, complex_=True), "cg", "jacobi"),
        (saddle_point(), "minres", None),
        (dominant(30, hermitian=False), "bicgstab", "jacobi"),
        (tridiagonal(30, 3 + 1j), "bicgstab", "jacobi"),
        (sp.csr_array(np.roll(np.eye(30), 1, 0)), "direct", None),
    ],
)
def test_auto_looks_at_the_matrix(matrix, method, preconditioner, device):
    A = tsolve.as_sparse(matrix).to(device)
    _, info = tsolve.solve_ex(A, random_like(A, A.shape[0]))
    assert info.converged and (info.method, info.preconditioner, info.fallbacks) == (method, preconditioner, ())


def test_auto_goes_on_says_so_and_spares_the_adjoint_the_detour(factored, device):
    A = sparse(poisson(12, shift=-2.1), device=device)
    b = random_like(A, 144).requires_grad_()
    x, info = tsolve.solve_ex(A, b)
    x.sum().backward()
    assert relative_residual(A, x, b) <= 1e-8 and "not positive definite" in repr(info)
    assert (info.method, info.fallbacks) == ("direct", ("cg with jacobi: not positive definite",))
    assert (info.adjoint.method, info.adjoint.fallbacks, len(factored)) == ("direct", (), 1)


def test_auto_does_not_factor_a_matrix_that_is_too_large(factored, monkeypatch, device):
    monkeypatch.setattr(memory, "available_memory", lambda: 100_000)
    A = sparse(poisson(12, shift=-2.1), device=device)
    _, info = tsolve.solve_ex(A, random_like(A, 144))
    assert info.converged and info.method == "minres" and not factored


def test_auto_factors_only_the_members_that_need_it(factored, device):
    A = sparse(poisson(12), device=device)
    A = A.with_values(torch.stack((A.values, sparse(poisson(12, shift=-2.1), device=device).values, A.values)))
    b = random_like(A, 3, 144)
    assert_near(tsolve.solve(A, b), torch.linalg.solve(A.to_dense(), b))
    assert factored == [1]


def test_auto_solves_a_long_singular_chain_whose_b_is_in_the_range(device):
    chain = sp.lil_array(tridiagonal(5000))
    chain[0, 0] = chain[-1, -1] = 1
    A = sparse(chain, device=device)
    b = A @ random_like(A, 5000).cumsum(0)
    x, info = tsolve.solve_ex(A, b)
    assert info.method == "direct" and relative_residual(A, x, b) <= 1e-8


def outcome(A, columns=(), **options):
    """What solved the system and its adjoint, and what was given up before."""
    b = random_like(A, A.shape[-1], *columns).requires_grad_()
    x, info = tsolve.solve_ex(A, b, **options)
    x.backward(b.detach())
    assert info.converged.all() and info.adjoint.converged.all() and not info.adjoint.fallbacks
    assert (info.adjoint.method, info.adjoint.preconditioner) == (info.method, info.preconditioner)
    return info.method, info.preconditioner, [fallback.split(":")[0] for fallback in info.fallbacks]


def diffusion(device, shape=(42, 42, 42)):
    return tsolve.gallery.poisson(shape, torch.randn(shape, dtype=torch.float64).exp().to(device))


def test_large_diffusion_problems_get_multigrid(device):
    A, drifting = diffusion(device), tsolve.gallery.convection_diffusion((42, 42, 42), (0.05, 0, 0), device=device)
    assert outcome(A) == outcome(-A) == ("cg", "amg", [])
    assert outcome(drifting) == ("bicgstab", "amg", [])
    # Under strong convection Jacobi comes first. On the CPU its trial runs out, and ILU(0) takes over.
    swept = tsolve.gallery.convection_diffusion((42, 42, 42), (2, 0, 0), device=device)
    expected = ("ilu0", ["bicgstab with jacobi"]) if device.type == "cpu" else ("jacobi", [])
    assert outcome(swept) == ("bicgstab", *expected)
    assert outcome(A + 30 * tsolve.eye(42**3, dtype=A.dtype, device=device)) == ("cg", "jacobi", [])
    assert outcome(diffusion(device, (30, 30))) == ("cg", "jacobi", [])


def test_the_users_options_come_first(device):
    A = diffusion(device)
    assert outcome(A, preconditioner="ic0") == ("cg", "ic0", [])
    b = random_like(A, A.shape[0])
    for options in ({"rtol": 0, "max_iterations": 3}, {"method": "cg", "max_iterations": 3}):
        assert tsolve.solve_ex(A, b, **options)[1].preconditioner == "jacobi"
    with pytest.raises(tsolve.SolveError, match="iteration limit"):
        tsolve.solve(A, b, max_iterations=3)


def test_the_cpu_factors_a_flat_mesh_and_one_with_many_columns(device):
    on_cpu = device.type == "cpu"
    assert outcome(diffusion(device, (260, 260)))[:2] == (("direct", None) if on_cpu else ("cg", "amg"))
    assert outcome(diffusion(device), (64,))[:2] == (("direct", None) if on_cpu else ("cg", "amg"))


def test_a_slow_iteration_gives_way_to_factors_that_are_cheap(device):
    beam = tridiagonal(20_000) @ tridiagonal(20_000) + 1e-9 * sp.eye_array(20_000)
    scales = sp.diags_array(np.random.default_rng(0).uniform(1, 9, 20_000))
    A = sparse(scales @ beam @ scales, device=device)
    assert outcome(A, rtol=1e-5) == ("direct", None, ["cg with jacobi"])


def scattered(n, hermitian):
    """Slow for Jacobi, and with factors that are nearly dense."""
    links = abs(dominant(n, hermitian=hermitian, per_row=2))
    links = 1e-5 * (links - sp.diags_array(links.diagonal()))
    chain = tridiagonal(n, 2.00001) + (0 if hermitian else 0.01) * sp.diags_array(
        [-1.0, 1], offsets=[-1, 1], shape=(n, n)
    )
    return chain + sp.diags_array(1.001 * links.sum(1)) - links


def test_it_iterates_on_where_factors_are_dear(factored):
    scales = sp.diags_array(np.random.default_rng(0).uniform(1, 9, 20_000))  # No row sums to zero.
    hermitian, general = (sparse(scales @ scattered(20_000, kind) @ scales) for kind in (True, False))
    assert outcome(hermitian) == ("cg", "jacobi", ["cg with jacobi"])
    assert outcome(general) == ("bicgstab", "ilu0", ["bicgstab with jacobi"]) and not factored


@pytest.fixture
def little_memory(monkeypatch):
    def limit(size):
        monkeypatch.setattr(memory, "available_memory", lambda: size)

    return limit


def test_without_memory_it_neither_factors_nor_builds_a_hierarchy(little_memory, factored):
    little_memory(10**7)
    assert outcome(diffusion("cpu"))[:2] == ("cg", "jacobi")
    little_memory(10**4)
    assert outcome(sparse(np.roll(np.eye(25), 1, 0)))[0] in ("bicgstab", "gmres") and not factored


def test_an_indefinite_matrix_that_looks_like_diffusion_needs_no_second_factorisation(factored):
    A = sparse(poisson(300, shift=-1e-3))
    x, info = tsolve.solve_ex(A, b := random_like(A, 90_000, 8))
    assert relative_residual(A, x, b).max() <= 1e-8 and not info.fallbacks and factored == [1]


def test_a_pattern_remembers_which_attempt_worked(device):
    A = sparse(poisson(23, shift=-2.1), device=device)
    assert outcome(A) == ("direct", None, ["cg with jacobi"])
    assert outcome(1.5 * A) == outcome(A) == ("direct", None, [])
    skewed = A.with_values(A.values * (1 + (A.pattern.rows < A.pattern.cols)) + 20 * (A.values > 0))
    assert outcome(skewed)[0] == "bicgstab"
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert outcome(A) == ("direct", None, ["cg with jacobi"])
    finally:
        torch.use_deterministic_algorithms(False)


def test_it_looks_again_when_the_remembered_factors_no_longer_fit(monkeypatch, device):
    A = sparse(poisson(24, shift=-0.1), device=device)
    assert outcome(A)[0] == "direct" and outcome(A) == ("direct", None, [])
    monkeypatch.setattr(memory, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    monkeypatch.setattr(memory, "fits", lambda *_: False)
    assert outcome(2 * A)[0] == "minres"


def test_it_looks_again_when_the_remembered_route_fails(device):
    A, floating = (sparse(matrix, device=device) for matrix in (poisson(29, shift=-2.1), graph_laplacian(29, True)))
    assert outcome(A)[0] == "direct" and outcome(A) == ("direct", None, [])
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A.with_values(floating.values), 1 + random_like(A, 29**2))
    assert outcome(A.with_values(sparse(poisson(29), device=device).values)) == ("cg", "jacobi", [])


def test_a_solver_that_has_factors_from_its_log_determinant_solves_with_them(device):
    A = diffusion(device, (30, 30))
    solver, b = tsolve.Solver(A), random_like(A, 900)
    assert solver.solve_ex(b)[1].method == "cg"
    solver.logdet()
    assert solver.solve_ex(b)[1].method == "direct"


@pytest.fixture
def first_trial(monkeypatch):
    """Set the steps of the first attempt, which would depend on the device and the threads."""

    def shorten(steps):
        monkeypatch.setattr(auto, "_steps_in", lambda *_: steps)

    return shorten


def test_a_singular_system_that_defeats_the_factors_goes_back_to_iterating(first_trial, device):
    first_trial(20)
    A = sparse(graph_laplacian(40, False), torch.float32, device)
    b = random_like(A, 1600)
    b, solver = b - b.mean() + 1e-7, tsolve.Solver(A)
    for _ in range(2):
        x, info = solver.solve_ex(b)
        assert info.converged and info.method == "cg" and "direct: singular" in info.fallbacks and x.abs().max() < 1e3
    with pytest.raises(tsolve.SolveError, match="singular"):
        solver.solve(b + 1)


def test_a_trial_that_ends_near_the_rounding_floor_goes_on_to_the_tolerance(first_trial, device):
    A = sparse(poisson(60), torch.float32, device)
    b = random_like(A, 3600)
    first_trial(int(tsolve.solve_ex(A, b, method="cg")[1].iterations) - 6)
    _, info = tsolve.solve_ex(A, b)
    assert info.converged and info.residual <= 1e-5


def test_a_thousand_columns_go_straight_to_the_factors(device):
    A = sparse(poisson(70), device=device)
    x, info = tsolve.solve_ex(A, b := random_like(A, 4900, 1000))
    assert relative_residual(A, x, b).max() <= 1e-8
    assert device.type != "cpu" or (info.method, info.fallbacks) == ("direct", ())


@pytest.mark.parametrize(("options", "last"), [({}, "direct"), ({"preconditioner": "jacobi"}, "cg")])
def test_a_solver_that_is_used_again_and_again_changes_to_factors(options, last, factored):
    A = sparse(tsolve.gallery.poisson((18, 18, 18)).to_scipy())
    solver, b, methods = tsolve.Solver(A, **options), random_like(A, 18**3), []
    for _ in range(150):
        x, info = solver.solve_ex(b)
        methods.append(info.method)
        assert relative_residual(A, x, b) <= 1e-8
    assert methods == sorted(methods) and (methods[4], methods[-1]) == ("cg", last)
    assert factored == [1] * (last == "direct")


@pytest.mark.parametrize(("capability", "least", "most"), [((9, 0), 1, 1), ((8, 0), 1.2, 2), ((8, 9), 10, 30)])
def test_the_cost_of_factors_counts_the_cards_double_precision(capability, least, most, monkeypatch):
    card = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert least <= cost.rates_on.__wrapped__(torch.device("cuda", 0)).multiply_add / cost.ON_GPU.multiply_add <= most
