"""The units of the equations and of the unknowns do not matter."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from problems import HERMITIAN_ONLY, KRYLOV, assert_near, poisson, relative_residual, sparse
from routes import NATIVE, PLACES, every_route
from units import Case, held_ramp, random_case, stokes

import tsolve

# Where a few rows are huge, their rounding errors can keep the plain residual above its tolerance.
may_reach_the_floor = pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")

SINGLE, DOUBLE = torch.float32, torch.float64
TOLERANCE = {SINGLE: 1e-3, DOUBLE: 1e-6, torch.complex64: 1e-3, torch.complex128: 1e-6}

every_way = every_route(places=NATIVE + PLACES)


def solved(matrix, b, dtype, device, **options):
    x = tsolve.solve(sparse(matrix, dtype, device), torch.tensor(b, dtype=dtype, device=device), **options)
    return x.cpu().double()


@every_way
@pytest.mark.parametrize(("dtype", "large"), [(SINGLE, 1e6), (DOUBLE, 1e9)], ids=str)
def test_one_large_entry(backend, device, method, dtype, large):
    matrix = np.array([[large, 0, 0], [0, 2, -1], [0, -1, 3]])
    x = solved(matrix, [large, 1, 1], dtype, device, method=method, backend=backend)
    assert_near(x, torch.tensor([1, 0.8, 0.6], dtype=DOUBLE), 1e-5)


@every_route(["direct", "gmres", "auto"], NATIVE + PLACES)
def test_a_large_entry_does_not_mislead_the_pivoting(backend, device, method):
    matrix = np.array([[0, -2, -2], [0, 1e20, 3], [-2, 0, 5]])
    x = solved(matrix, [1, 1e20, 1], DOUBLE, device, method=method, backend=backend)
    assert_near(x, torch.tensor([-4.25, 1, -1.5], dtype=DOUBLE))


@every_way
@pytest.mark.parametrize(("dtype", "penalty"), [(DOUBLE, 1e10), (DOUBLE, 1e30), (SINGLE, 1e4)], ids=str)
def test_values_held_by_a_penalty(backend, device, method, dtype, penalty):
    matrix, b, ramp = held_ramp(penalty=penalty)
    x = solved(matrix, b, dtype, device, method=method, backend=backend)
    assert_near(x, torch.from_numpy(ramp), TOLERANCE[dtype])


@pytest.mark.parametrize("atol", [0, 1e-12])
def test_a_penalty_beside_which_the_other_residuals_underflow(atol, device):
    K, penalties = poisson(30).toarray(), 1e200 * (np.arange(900) < 30)
    b = np.random.default_rng(0).normal(size=900) + penalties
    x = solved(K + np.diag(penalties), b, DOUBLE, device, method="cg", atol=atol)
    expected = np.linalg.solve(K[30:, 30:], b[30:] - K[30:, :30].sum(1))
    assert_near(x[30:], torch.from_numpy(expected), TOLERANCE[DOUBLE])


@every_way
def test_the_gradient_of_a_reaction(backend, device, method):
    matrix, _, ramp = held_ramp(penalty=1e10)
    load = torch.ones(144, dtype=DOUBLE, device=device, requires_grad=True)
    x = tsolve.solve(sparse(matrix, DOUBLE, device), load, method=method, backend=backend)
    (1e10 * x[:12].sum()).backward()
    assert_near(load.grad.cpu(), torch.from_numpy(ramp))


@may_reach_the_floor
@every_way
@pytest.mark.parametrize(("dtype", "modulus"), [(DOUBLE, 1e-14), (DOUBLE, 2e11), (SINGLE, 1e6)], ids=str)
def test_unit_rows_beside_physical_ones(backend, device, method, dtype, modulus):
    matrix, b, ramp = held_ramp(modulus=modulus)
    if method in HERMITIAN_ONLY:  # With the held values moved to b, as `dirichlet` does.
        is_held = (ramp == 0) | (ramp == 1)
        coupling = sp.diags_array(1.0 * ~is_held) @ matrix @ sp.diags_array(1.0 * is_held)
        matrix, b = matrix - coupling, b - coupling @ ramp
    x = solved(matrix, b, dtype, device, method=method, backend=backend)
    assert_near(x, torch.from_numpy(ramp), TOLERANCE[dtype])


@every_route(["minres", "direct", "auto"], NATIVE + PLACES, without=["jax"])
@pytest.mark.parametrize(("dtype", "viscosity"), [(DOUBLE, 1e9), (DOUBLE, 1e21), (SINGLE, 1e3)], ids=str)
def test_stokes_flow(backend, device, method, dtype, viscosity):
    unit, velocities = stokes(12)
    b = np.random.default_rng(0).normal(size=unit.shape[0]) * (np.arange(unit.shape[0]) < velocities)
    expected = torch.from_numpy(np.linalg.solve(unit.toarray(), b))
    x = solved(stokes(12, viscosity)[0], b, dtype, device, method=method, backend=backend)
    assert_near(x[:velocities] * viscosity, expected[:velocities], 10 * TOLERANCE[dtype])
    assert_near(x[velocities:], expected[velocities:], 10 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("method", "preconditioner"),
    [*((method, "auto") for method in ("cg", "minres", "bicgstab", "direct", "auto")), ("cg", "amg"), ("gmres", "amg")],
)
def test_dirichlet_on_a_conductor(method, preconditioner, device):
    kappa = torch.ones(64, 64, device=device)
    kappa[:16] = 1e5
    edge = torch.arange(64, device=device)
    A, b = tsolve.dirichlet(tsolve.gallery.poisson((64, 64), kappa), kappa.new_zeros(4096), edge, 1.0)
    expected = sp.linalg.spsolve(A.to(DOUBLE).to_scipy(), b.cpu().double().numpy())
    x = tsolve.solve(A, b, method=method, preconditioner=preconditioner)
    assert_near(x.cpu().double(), torch.from_numpy(expected), 2e-3)


@may_reach_the_floor
@every_way
def test_the_backward_pass_with_one_unknown_in_other_units(backend, device, method):
    B, D = sp.coo_array([[4, 1.1, 0], [1.1, 3, 1], [0, 1, 5]]), np.array([1e13, 1, 1])
    for c in (np.ones(3), 1 / D):
        case = Case(B, D, D, c, 1 / D, DOUBLE, "the loss is the sum of x")
        assert max(case.errors(device, method=method, backend=backend)) < 1e-6


@pytest.mark.parametrize("mirrored", [-1.5, 1.5])
def test_logdet_does_not_take_small_rows_for_symmetric(mirrored, device):
    B, D = np.array([[2, 1.5, 0.5], [mirrored, 2, 0.5], [0.5, 0.5, 2]]), np.diag([1, 1, 1e7])
    A = sparse(D @ B @ D, SINGLE, device)
    (logdet := tsolve.logdet(A.with_values(values := A.values.requires_grad_()))).backward()
    assert logdet.item() == pytest.approx(np.log(np.linalg.det(B)) + 2 * np.log(1e7), abs=1e-5)
    assert_near(
        A.with_values(values.grad * values.detach()).to_dense().cpu(),
        torch.tensor(np.linalg.inv(B).T * B).float(),
        1e-5,
    )


@pytest.mark.parametrize("method", HERMITIAN_ONLY)
def test_asymmetry_in_small_rows_is_named(method, device):
    B, D = poisson(6) + sp.diags_array([0.9], offsets=[1], shape=(36, 36)), sp.diags_array(np.geomspace(1, 1e20, 36))
    with pytest.raises(tsolve.SolveError, match="not symmetric"):
        solved(D @ B @ D, D @ np.ones(36), DOUBLE, device, method=method)


def jacobi_of(A):
    return lambda r: r / A.diagonal()


@pytest.mark.parametrize("method", [*KRYLOV, "fgmres"])
@pytest.mark.parametrize("name", [None, "jacobi", "ic0", "ilu0", "amg", "blocks", "callable", "solver"])
def test_every_preconditioner(method, name, device):
    rng = np.random.default_rng(0)
    D = 10 ** rng.uniform(-12, 12, 144)
    case = Case(sp.coo_array(poisson(12)), D, D, *rng.normal(size=(2, 144)), DOUBLE, "")
    A = sparse(case.matrix, DOUBLE, device)
    own = {"blocks": tsolve.BlockJacobi(4), "callable": jacobi_of(A), "solver": tsolve.Solver(A, method="direct")}
    assert max(case.errors(device, method=method, preconditioner=own.get(name, name))) < 1e-6


def test_a_callable_method_gets_the_users_units_and_is_held_to_both_tests(device):
    matrix, b, ramp = held_ramp(penalty=1e30)

    def exact(A, r):
        assert A.values.max() >= 1e30
        return torch.linalg.solve(A.to_dense(), r)

    assert_near(solved(matrix, b, DOUBLE, device, method=exact), torch.from_numpy(ramp))
    with pytest.raises(tsolve.SolveError):
        solved(matrix, b, DOUBLE, device, method=lambda A, r: r / A.diagonal())


@pytest.mark.parametrize("method", ["cg", "direct", "auto"])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["one pattern", "different patterns"])
def test_each_system_of_a_batch_has_its_own_units(method, is_mixed, device):
    problems = [held_ramp(penalty=penalty) for penalty in (1e30, 10, 1e10)]
    dense = torch.stack([torch.from_numpy(matrix.toarray()) for matrix, _, _ in problems]).to(device)
    b = torch.stack([torch.from_numpy(b) for _, b, _ in problems]).to(device)
    A = sparse(problems[0][0], DOUBLE, device)
    A = tsolve.as_sparse(dense.to_sparse()) if is_mixed else A.with_values(dense[:, A.pattern.rows, A.pattern.cols])
    assert_near(tsolve.solve(A, b, method=method), torch.linalg.solve(dense, b))


def test_a_training_loop_notices_when_its_matrix_becomes_uneven(device):
    A = sparse(held_ramp(penalty=1)[0], DOUBLE, device)
    for penalty in (1, 1, 1, 1, 1e30, 1):
        matrix, b, _ = held_ramp(penalty=penalty)
        x = tsolve.solve(A.with_values(sparse(matrix, DOUBLE, device).values), torch.from_numpy(1.0 * b).to(device))
        assert_near(x.cpu(), torch.from_numpy(np.linalg.solve(matrix.toarray(), b)))


def test_a_guess_that_satisfies_only_the_large_rows_is_not_accepted(device):
    matrix, b, ramp = held_ramp(penalty=1e30)
    x = solved(matrix, b, DOUBLE, device, x0=torch.from_numpy(b / 1e30).to(device))
    assert_near(x, torch.from_numpy(ramp))


@pytest.mark.parametrize("method", KRYLOV)
def test_the_reported_residual_is_the_plain_one(method, device):
    A = sparse(poisson(12) + sp.diags_array(np.geomspace(1, 1e4, 144)), DOUBLE, device)
    b = torch.ones(144, dtype=DOUBLE, device=device)
    x, info = tsolve.solve_ex(A, b, method=method, rtol=1e-4)
    assert info.converged and info.residual.item() == pytest.approx(relative_residual(A, x, b), rel=1e-6)


def test_a_fixed_budget_takes_the_steps_of_the_method_on_the_matrix_as_it_is(device):
    matrix, b = poisson(12) + sp.diags_array(np.geomspace(1, 1e4, 144)), np.ones(144)
    x = solved(matrix, b, DOUBLE, device, method="cg", preconditioner=None, rtol=0, max_iterations=5)
    assert_near(x, torch.from_numpy(sp.linalg.cg(matrix, b, rtol=0, maxiter=5)[0]), 1e-10)


@may_reach_the_floor
@pytest.mark.parametrize("method", ["auto", "direct", *KRYLOV])
@settings(max_examples=30)
@example(seed=5320)  # A penalty on an unknown in small units, which the entries barely show.
@given(seed=st.integers(0, 2**32))
def test_random_units(method, seed, device):
    case = random_case(seed)
    try:
        errors = case.errors(device, method=method)
    except tsolve.SolveError:
        assert method in KRYLOV, case.description
    else:
        assert max(errors) < 10 * TOLERANCE[case.dtype], case.description


@may_reach_the_floor
@pytest.mark.parametrize("seed", range(12))
def test_random_units_with_the_sweeps_that_other_devices_make(seed, monkeypatch):
    monkeypatch.setattr("tsolve._kernels.cpu.BALANCE", None)
    case = random_case(seed)
    assert max(case.errors("cpu", method="direct")) < 10 * TOLERANCE[case.dtype], case.description
