"""Inputs on which solvers are known to go silently wrong, and the rules of the contract that they stand for."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import torch
from problems import (
    DTYPES,
    KRYLOV,
    METHODS,
    assert_near,
    default_rtol,
    dominant,
    poisson,
    random_like,
    relative_residual,
    sparse,
    suited_to,
    tridiagonal,
)

import tsolve

every_method = pytest.mark.parametrize("method", METHODS)
every_krylov_method = pytest.mark.parametrize("method", KRYLOV)


def unchanged(r):
    """As a preconditioner, this selects steps that the host runs over the compiled loop."""
    return r


def both_paths(test):
    test = pytest.mark.usefixtures("both_kinds_of_steps")(test)
    return pytest.mark.parametrize("preconditioner", [None, unchanged], ids=["compiled", "host"])(test)


def ones(A):
    return torch.ones(A.shape[-1], dtype=A.dtype, device=A.device)


@every_method
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reported_residual_is_the_true_one(method, dtype, device):
    A = suited_to(method, 150, dtype, device)
    b = random_like(A, 150, 3)
    x, info = tsolve.solve_ex(A, b, method=method)
    true = relative_residual(A, x, b)
    assert x.dtype == dtype and info.converged.all() and (info.status == 0).all()
    assert (true <= default_rtol(dtype)).all()
    np.testing.assert_allclose(info.residual.cpu(), true, rtol=1e-3, atol=1e-15)
    assert info.residual.device == x.device and info.backend == "torch"
    assert info.method == ("bicgstab" if method == "auto" else method)


@both_paths
def test_minres_does_not_stop_early(preconditioner, device):
    A = sparse(tridiagonal(200), device=device)
    x = tsolve.solve(A, ones(A), method="minres", preconditioner=preconditioner, rtol=1e-5)
    i = torch.arange(1, 201, dtype=torch.float64, device=device)
    assert relative_residual(A, x, ones(A)) <= 1e-5
    assert_near(x, i * (201 - i) / 2, 1e-5)


@both_paths
def test_bicgstab_restarts_with_another_shadow_vector(preconditioner, device):
    A = sparse(np.diag([1.0, -1.0]), device=device)
    x = tsolve.solve(A, ones(A), method="bicgstab", preconditioner=preconditioner)
    assert x.tolist() == pytest.approx([1, -1])


def test_gmres_says_that_it_stagnates(device):
    A = sparse([[0.0, 1.0], [-1.0, 0.0]], device=device)
    b = torch.tensor([1.0, 0.0], dtype=A.dtype, device=device)
    with pytest.raises(tsolve.SolveError, match=r"stagnated.*larger restart"):
        tsolve.solve(A, b, method=tsolve.GMRES(restart=1), preconditioner=None)
    assert tsolve.solve(A, b).tolist() == pytest.approx([0, 1])
    assert tsolve.solve(A, b, method="gmres").tolist() == pytest.approx([0, 1])


@every_method
def test_a_guess_that_solves_the_system_takes_no_steps(method, device):
    A = sparse(np.eye(5), device=device)
    b = random_like(A, 5)
    x, info = tsolve.solve_ex(A, b, method=method, x0=b)
    assert torch.equal(x, b) and x.data_ptr() != b.data_ptr()
    assert info.converged and info.iterations == 0


@every_krylov_method
def test_a_good_guess_saves_steps_and_a_wild_one_does_no_harm(method, device):
    A = sparse(poisson(12), device=device)
    b = random_like(A, 144)
    x, cold = tsolve.solve_ex(A, b, method=method)
    _, warm = tsolve.solve_ex(A, b, method=method, x0=x + 1e-6 * random_like(A, 144))
    assert warm.converged and warm.iterations < cold.iterations
    for wild in (1e12, 1e20, 1e300):
        assert relative_residual(A, tsolve.solve(A, b, method=method, x0=wild * random_like(A, 144)), b) <= 1e-8
    assert not tsolve.solve(A, 0 * b, method=method, x0=x).any()


@every_method
@pytest.mark.parametrize("live", [[], [0, 2]], ids=["all zero", "one zero column"])
def test_zero_right_hand_sides(method, live, device):
    A = suited_to(method, 20, device=device)
    b = torch.zeros(20, 3, dtype=A.dtype, device=device)
    b[:, live] = random_like(A, 20, len(live))
    A.values.requires_grad_(), b.requires_grad_()
    x, info = tsolve.solve_ex(A, b, method=method)
    assert info.converged.all() and info.iterations[1] == 0 and info.residual[1] == 0 and not x[:, 1].any()
    assert_near(x, torch.linalg.solve(A.to_dense(), b))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(x.square().sum(), (A.values, b)))


@every_method
@pytest.mark.parametrize(("batch", "n", "k"), [((), 0, 2), ((), 4, 0), ((0,), 4, 2)])
def test_empty_problems(method, batch, n, k, device):
    index = torch.arange(n, device=device)
    values = torch.ones(*batch, n, device=device, requires_grad=True)
    b = torch.ones(n, k, device=device, requires_grad=True)
    x, info = tsolve.solve_ex(tsolve.SparseMatrix.from_coo(index, index, values, (n, n)), b, method=method)
    x.sum().backward()
    assert x.shape == (*batch, n, k) and info.converged.shape == (*batch, k) and info.converged.all()
    assert torch.equal(values.grad, torch.zeros_like(values)) and torch.equal(b.grad, torch.zeros_like(b))


SCALES = [
    *[(torch.float32, *pair) for pair in [(1, 1e-30), (1, 1e30), (1e-30, 1), (1e30, 1), (1e30, 1e30), (1e-30, 1e-30)]],
    *[(torch.float64, *pair) for pair in [(1, 1e-12), (1e30, 1e-30), (1e200, 1e200), (1e-200, 1e-250)]],
    (torch.complex64, 1e-30, 1e-30),
    (torch.complex64, 1e30, 1),
]


@pytest.mark.parametrize(
    ("method", "preconditioner"),
    [(method, "auto") for method in METHODS] + [(method, other) for method in KRYLOV for other in (None, unchanged)],
)
def test_scale_does_not_matter(method, preconditioner, device):
    for dtype, of_a, of_b in SCALES:
        A = suited_to(method, 40, dtype, device)
        b = random_like(A, 40)
        x = tsolve.solve(A.with_values(A.values * of_a), b * of_b, method=method, preconditioner=preconditioner)
        assert_near(x * (of_a / of_b), torch.linalg.solve(A.to_dense(), b), 20 * default_rtol(dtype))


@every_method
def test_each_system_and_column_has_its_own_scale(method, device):
    A = suited_to(method, 30, torch.float32, device)
    b, scales = random_like(A, 30, 1), torch.tensor([1e-15, 1, 1e15], device=device)
    x = tsolve.solve(A.with_values(scales[:, None] * A.values), b * scales, method=method)
    assert_near(x * scales[:, None, None] / scales, torch.linalg.solve(A.to_dense(), b).expand_as(x), 1e-4)


@every_krylov_method
@both_paths
def test_each_column_stops_on_its_own(method, preconditioner, device):
    A = sparse(tridiagonal(40, 2.1), device=device)
    eigenvector = torch.sin(torch.arange(1, 41, dtype=A.dtype, device=device) * torch.pi / 41)
    b = torch.stack((1e6 * eigenvector, random_like(A, 40)), 1)
    x, info = tsolve.solve_ex(A, b, method=method, preconditioner=preconditioner)
    assert (relative_residual(A, x, b) <= 1e-8).all()
    assert info.iterations[0] == 1 and info.iterations[1] > 15


@pytest.mark.parametrize("jacobi", ["built in", "callable"])
def test_preconditioned_minres_meets_the_unpreconditioned_tolerance(jacobi, device):
    weights = sp.diags_array(np.logspace(0, 3, 100))
    A = sparse(weights @ poisson(10, shift=-1.0) @ weights, device=device)
    diagonal, b = A.to_dense().diagonal(), random_like(A, 100)
    x = tsolve.solve(A, b, method="minres", preconditioner="jacobi" if jacobi == "built in" else lambda r: r / diagonal)
    assert relative_residual(A, x, b) <= 1e-8


@every_krylov_method
@both_paths
def test_a_fixed_budget_takes_exactly_that_many_steps(method, preconditioner, device):
    matrix, b = poisson(10), np.random.default_rng(0).normal(size=100)
    options = {"method": method, "preconditioner": preconditioner, "rtol": 0, "max_iterations": 5}
    A, rhs = sparse(matrix, device=device), torch.tensor(b, device=device, requires_grad=True)
    x, info = tsolve.solve_ex(A, rhs, **options)
    limits = {"restart": 5, "maxiter": 1} if method == "gmres" else {"maxiter": 5}
    expected, _ = getattr(scipy.sparse.linalg, method)(matrix, b, rtol=1e-300, **limits)
    np.testing.assert_allclose(x.detach().cpu(), expected, rtol=1e-9)
    x.sum().backward()
    assert info.iterations == 5 and info.adjoint.iterations == 5 and not info.converged
    assert torch.equal(tsolve.solve(A, rhs, **options), x)


@every_krylov_method
@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fixed_budget_far_beyond_convergence_stays_accurate(method, preconditioner, dtype, device):
    A = suited_to(method, 12, dtype, device)
    b = random_like(A, 12)
    x, info = tsolve.solve_ex(A, b, method=method, preconditioner=preconditioner, rtol=0, max_iterations=150)
    assert (info.iterations == 150 and info.status == 1) or (info.converged and info.residual == 0)
    assert relative_residual(A, x, b) <= 10 * torch.finfo(dtype).eps


@every_krylov_method
def test_a_fixed_budget_ends_when_the_residual_vanishes(method, device):
    A = sparse(2 * np.eye(4), device=device)
    x, info = tsolve.solve_ex(A, ones(A), method=method, preconditioner=None, rtol=0, max_iterations=5)
    assert info.converged and info.iterations == 1 and x.tolist() == [0.5] * 4


@every_krylov_method
def test_atol_stops_the_solve_but_never_zeroes_a_small_gradient(method, device):
    A = sparse(poisson(10), device=device)
    b = (1e4 * random_like(A, 100)).requires_grad_()
    x = tsolve.solve(A, b, method=method, rtol=0, atol=1.0)
    assert 1e-3 < relative_residual(A, x, b) * float(b.detach().norm()) <= 1
    (1e-9 * x.sum()).backward()
    assert_near(b.grad, 1e-9 * torch.linalg.solve(A.to_dense(), ones(A)))


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab", "direct", "auto"])
def test_the_rounding_floor_warns_once_and_early(method, device):
    A = sparse(poisson(256), torch.float32, device)
    with pytest.warns(tsolve.PrecisionWarning, match="double precision") as caught:
        x, info = tsolve.solve_ex(A, ones(A), method=method)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert info.status == 2 and not info.converged and info.iterations < 3000
    assert 1e-5 < relative_residual(A, x, ones(A)) < 1e-3


@every_method
def test_an_impossible_tolerance_ends_at_the_floor(method, device):
    A = suited_to(method, 50, device=device)
    b = random_like(A, 50)
    with pytest.warns(tsolve.PrecisionWarning):
        x, info = tsolve.solve_ex(A, b, method=method, rtol=1e-30)
    assert relative_residual(A, x, b) < 1e-15 and info.iterations < 200


def test_the_floor_is_reported_once_for_each_call_site(recwarn):
    A = suited_to("cg", 20)
    b = random_like(A, 20).requires_grad_()
    tsolve.solve(A, b).sum().backward()  # An import during the first solve may reset Python's memory of warnings.
    warnings.simplefilter("default")
    for _ in range(3):
        tsolve.solve(A, b * torch.rand(20), rtol=1e-30).sum().backward()
    tsolve.solve(A, b, rtol=1e-30)
    assert [warning.category for warning in recwarn] == [tsolve.PrecisionWarning] * 2


SHAPES = [
    ((), (6,)),
    ((), (6, 1)),
    ((), (2, 3, 6, 2)),
    ((4,), (6,)),
    ((4,), (4, 6)),
    ((4,), (6, 2)),
    ((4,), (4, 6, 2)),
    ((6,), (6, 6)),
    ((2, 1), (3, 6, 2)),
    ((1, 3), (2, 1, 6, 1)),
    ((2, 3), (2, 3, 6)),
]


@every_method
def test_shapes_follow_torch_linalg_solve(method, device):
    single = suited_to(method, 6, device=device)
    for batch, shape in SHAPES:
        A = single.with_values(single.values * (1 + random_like(single, *batch, 1).abs()))
        b = random_like(A, *shape)
        x, info = tsolve.solve_ex(A, b, method=method)
        assert_near(x, torch.linalg.solve(A.to_dense(), b))
        is_vector = b.ndim == 1 or b.shape == A.shape[:-1]
        assert info.converged.shape == (x.shape[:-1] if is_vector else x.shape[:-2] + x.shape[-1:])
        assert x.is_contiguous()


@every_method
def test_swapping_two_values_changes_the_solution(method, device):
    A = sparse(sp.diags_array([1.0, 2.0, 4.0]), device=device)
    swapped = A.with_values(A.values[[1, 0, 2]])
    for matrix, expected in [(A, [1, 0.5, 0.25]), (swapped, [0.5, 1, 0.25]), (A, [1, 0.5, 0.25])]:
        assert tsolve.solve(matrix, ones(A), method=method).tolist() == pytest.approx(expected)


@every_method
def test_inputs_are_not_modified_and_results_repeat_bit_for_bit(method, device):
    A = suited_to(method, 300, torch.float32, device)
    b, x0 = random_like(A, 300), random_like(A, 300)
    before = [t.clone() for t in (A.values, b, x0)]
    random_state = torch.get_rng_state()
    assert torch.equal(tsolve.solve(A, b, method=method, x0=x0), tsolve.solve(A, b, method=method, x0=x0))
    assert all(map(torch.equal, before, (A.values, b, x0))) and torch.equal(random_state, torch.get_rng_state())


@every_method
def test_real_and_complex_operands_are_promoted(method, device):
    real, complex_ = (suited_to(method, 10, dtype, device) for dtype in (torch.float64, torch.complex128))
    for A, b in [(real, random_like(complex_, 10)), (complex_, random_like(real, 10))]:
        expected = torch.linalg.solve(A.to_dense().to(torch.complex128), b.to(torch.complex128))
        assert_near(tsolve.solve(A, b, method=method), expected)


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
def test_cg_takes_a_negative_definite_matrix(preconditioner, device):
    A = sparse(-dominant(50, hermitian=True), device=device)
    assert relative_residual(A, tsolve.solve(A, ones(A), method="cg", preconditioner=preconditioner), ones(A)) <= 1e-8


@every_krylov_method
def test_a_preconditioner_takes_effect(method, device):
    A = sparse(poisson(12), device=device)
    inverse = torch.linalg.inv(A.to_dense())
    _, info = tsolve.solve_ex(A, random_like(A, 144, 2), method=method, preconditioner=lambda r: inverse @ r)
    assert info.converged.all() and info.iterations.tolist() == [1, 1] and info.preconditioner == "callable"


@every_method
def test_autocast_and_inference_mode_change_nothing(method, device):
    b = torch.randn(30).to(device)
    expected = tsolve.solve(suited_to(method, 30, torch.float32, device, seed=1), b, method=method)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(
            tsolve.solve(suited_to(method, 30, torch.float32, device, seed=1), b, method=method), expected
        )
