"""compat's linear_cg, minres and bicgstab: each option takes effect or is refused."""

import logging
from functools import partial

import pytest
import torch
from migrated import as_layout, assert_as_dense, dense_matrix, layouts, quiet, residual, sides
from problems import assert_near, tridiagonal

import tsolve
from tsolve.compat import BICGSTABSettings, LinearCGSettings, MINRESSettings, bicgstab, linear_cg, minres

pytestmark = quiet
unconverged = partial(pytest.warns, RuntimeWarning, match="did not converge.*iteration_limit")


def configured(solver, tolerance=1e-10, iterations=1000, preconditioner=None):
    if solver is bicgstab:
        return partial(solver, settings=BICGSTABSettings(2 * iterations, 0.0, tolerance, preconditioner))
    if solver is minres:
        return partial(solver, settings=MINRESSettings(iterations, tolerance), preconditioner=preconditioner)
    return partial(solver, settings=LinearCGSettings(iterations, cg_tolerance=tolerance), preconditioner=preconditioner)


solvers = pytest.mark.parametrize("solver", [linear_cg, minres, bicgstab])
hermitian_solvers = pytest.mark.parametrize("solver", [linear_cg, minres])


def hard(n=60):
    """CG needs all n steps."""
    return torch.from_numpy(tridiagonal(n).toarray()), torch.randn(n, dtype=torch.float64)


@solvers
@layouts
@pytest.mark.parametrize("columns", [(), (1,), (3,)])
def test_a_matrix_and_its_bound_matmul_get_gradients(solver, layout, columns, device):
    dense = dense_matrix(hermitian=solver is not bicgstab, device=device)
    A, B, solve = as_layout(dense, layout), sides(dense, *columns), configured(solver)
    assert_as_dense(solve, A, B, tolerance=1e-8)
    assert_as_dense(lambda A, B: solve(A.matmul, B), dense, B, tolerance=1e-8)


@solvers
@pytest.mark.parametrize("columns", [(), (3,)])
def test_closures_get_the_rank_that_they_expect(solver, columns, device):
    dense, shapes = dense_matrix(hermitian=solver is not bicgstab, device=device), set()
    b = sides(dense, *columns).requires_grad_()

    def recorded(matrix):
        return lambda v: shapes.add(v.shape) or matrix @ v

    x = configured(solver, preconditioner=recorded(dense.diag().reciprocal().diag()))(recorded(dense), b)
    assert_near(x, torch.linalg.solve(dense, b), 1e-8)
    assert_near(torch.autograd.grad(x.sum(), b)[0], torch.linalg.solve(dense.mT, torch.ones_like(b)), 1e-8)
    assert shapes == {(20,) if solver is bicgstab else (20, 1)}


def test_a_closure_that_would_lose_a_gradient_is_refused():
    dense = dense_matrix(hermitian=True).requires_grad_()
    with pytest.raises(ValueError, match="gradient would be lost"):
        linear_cg(lambda v: dense @ v, sides(dense))


@hermitian_solvers
def test_a_batch_in_which_each_member_has_its_own_matrix_and_preconditioner(solver, device):
    dense = torch.stack([dense_matrix(8, hermitian=True, seed=seed, device=device) for seed in range(4)])
    dense = dense.view(2, 2, 8, 8)
    B, inverse = sides(dense, 3), dense.inverse()
    assert_as_dense(configured(solver), dense, B, tolerance=1e-8)
    assert_near(configured(solver)(lambda V: dense @ V, B), inverse @ B, 1e-8)
    assert_as_dense(configured(solver, iterations=1, preconditioner=inverse.matmul), dense, B, tolerance=1e-8)


@solvers
def test_the_tolerance_is_on_the_true_residual(solver):
    dense = dense_matrix(200, hermitian=True)
    b = sides(dense)
    assert 1e-5 < residual(dense, configured(solver, 1e-2)(dense, b), b) <= 1e-2
    assert residual(dense, configured(solver, 1e-13)(dense, b), b) <= 1e-13


@solvers
def test_an_unconverged_result_comes_with_a_warning_for_the_caller_s_line(solver):
    dense, b = hard()
    with unconverged() as caught:
        x = configured(solver, iterations=5)(dense, b.requires_grad_())
    assert [warning.filename for warning in caught] == [__file__] and "iterations=5" in str(caught[0].message)
    assert x.isfinite().all() and x.any() and residual(dense, x, b) > 1e-3
    with pytest.warns(RuntimeWarning, match="adjoint solve failed"):
        x.sum().backward()


@pytest.mark.parametrize("solver", [linear_cg, minres])
def test_max_iter_overrides_the_settings(solver):
    with pytest.warns(RuntimeWarning, match="iterations=7,"):
        configured(solver, iterations=1000)(*hard(), max_iter=7)


def test_cg_cut_short_is_the_iterate_of_torchsparsegradutils():
    original = pytest.importorskip("torchsparsegradutils.utils")
    dense, b = hard()
    with pytest.warns(UserWarning):
        expected, expected_info = original.linear_cg(dense, b, max_iter=25, return_info=True)
    with unconverged():
        x, info = linear_cg(dense, b, max_iter=25, return_info=True)
    assert_near(x, expected, 1e-10)
    assert (info.iterations, info.reason, info.tolerance) == (25, expected_info.reason, expected_info.tolerance)
    assert torch.equal(info.converged, expected_info.converged)
    assert_near(info.true_relative_residual, expected_info.true_relative_residual, 1e-10)


def test_cg_can_be_ended_by_size():
    dense, b = torch.logspace(0, 8, 30, dtype=torch.float64).diag(), torch.ones(30, dtype=torch.float64)
    assert linear_cg(dense, b, return_info=True)[1].iterations > 30
    with unconverged():
        _, info = linear_cg(dense, b, settings=LinearCGSettings(terminate_cg_by_size=True), return_info=True)
    assert (info.iterations, info.reason) == (30, "max_iter")


@pytest.mark.parametrize("shape", [(20,), (20, 3), (2, 20, 3)])
@pytest.mark.parametrize("as_closure", [False, True])
def test_cg_info(shape, as_closure, device):
    dense, b = dense_matrix(hermitian=True, dtype=torch.float32, device=device), torch.randn(shape, device=device)
    x, info = linear_cg((lambda v: dense @ v) if as_closure else dense, b, tolerance=1e-3, return_info=True)
    B, X = (t[:, None] if t.ndim == 1 else t for t in (b, x))
    assert_near(info.true_relative_residual, (B - dense @ X).norm(dim=-2) / B.norm(dim=-2), 1e-2)
    assert info.converged.shape == info.recursive_relative_residual.shape == (*B.shape[:-2], B.shape[-1])
    assert info.converged.all() and (info.reason, info.tolerance) == ("converged", 1e-3)
    assert 0 < info.iterations < info.matvecs


def test_cg_info_at_the_rounding_floor_and_on_a_singular_matrix():
    dense, b = hard()
    with pytest.warns(tsolve.PrecisionWarning):
        assert linear_cg(dense, b, tolerance=1e-20, return_info=True)[1].reason == "recursive_converged"
    with pytest.warns(RuntimeWarning, match="singular"):
        assert linear_cg(0 * dense, b, return_info=True)[1].reason == "stopped_updating"


def test_the_problems_of_the_cg_convergence_benchmark():
    spike, last = torch.eye(36, dtype=torch.float64)[18], torch.zeros(40, 101, dtype=torch.float64)
    last[:, -1] = 1
    zero = torch.zeros(3, dtype=torch.float64)
    problems = [
        (torch.from_numpy(tridiagonal(36, 8.0).toarray()) / 4, spike, 1e-12, 200, None),
        (torch.linspace(1, 100, 40, dtype=torch.float64).diag(), last, 1e-4, 40, None),
        (torch.tensor([1, 2, 3], dtype=torch.float64).diag(), zero, 1e-5, 20, zero + 1),
    ]
    for dense, b, tolerance, limit, guess in problems:
        options = {"tolerance": tolerance, "max_iter": limit, "initial_guess": guess}
        x, info = linear_cg(partial(torch.matmul, dense), b, return_info=True, **options)
        assert info.reason == "converged"
        assert ((b - dense @ x).norm(dim=0) <= tolerance * b.norm(dim=0)).all()


@pytest.mark.parametrize("solver", [linear_cg, bicgstab])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_good_guess_needs_no_iterations(solver, columns):
    dense = dense_matrix(hermitian=True)
    x = sides(dense, *columns)
    assert torch.equal(configured(solver, iterations=0)(dense, dense @ x, initial_guess=x), x)


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.to_sparse_csr, lambda M: M.matmul])
def test_bicgstab_takes_a_tensor_or_a_function_as_its_preconditioner(form, device):
    dense = dense_matrix(device=device)
    solve = configured(bicgstab, iterations=1, preconditioner=form(dense.inverse()))
    assert_as_dense(solve, dense.to_sparse(), sides(dense), tolerance=1e-8)


def test_bicgstab_s_absolute_tolerance_spares_the_gradient():
    dense = dense_matrix()
    b = (1e-12 * sides(dense)).requires_grad_()
    x = bicgstab(dense, b)
    assert not x.any()
    (1e-12 * x.sum()).backward()
    assert_near(b.grad, torch.linalg.solve(dense.mT, torch.full_like(b, 1e-12)), 1e-5)


def test_bicgstab_without_a_budget_returns_its_guess():
    dense, b = hard()
    with unconverged():
        assert torch.equal(bicgstab(dense, b, b, BICGSTABSettings(matvec_max=0)), b)


def test_minres_scales_an_indefinite_matrix_by_value():
    dense = dense_matrix(hermitian=True) - 12 * torch.eye(20)
    b = sides(dense)
    assert_near(configured(minres)(dense, b, value=-2.5), torch.linalg.solve(-2.5 * dense, b), 1e-7)


def test_a_solve_is_reported_only_on_request(capsys, caplog):
    dense = dense_matrix(hermitian=True)
    b = sides(dense)
    caplog.set_level(logging.INFO)
    for solver in (linear_cg, minres, bicgstab):
        solver(dense, b)
    assert not capsys.readouterr().out and not caplog.text
    linear_cg(dense, b, settings=LinearCGSettings(verbose_linalg=True))
    minres(dense, b, settings=MINRESSettings(verbose_linalg=True))
    bicgstab(dense, b, settings=BICGSTABSettings(logger=logging.getLogger("mine")))
    cg_line, minres_line = capsys.readouterr().out.splitlines()
    assert "'cg'" in cg_line and "'minres'" in minres_line and "'bicgstab'" in caplog.text


@pytest.mark.parametrize(
    ("solver", "name", "options"),
    [
        (linear_cg, "n_tridiag", {"n_tridiag": 1}),
        (linear_cg, "max_tridiag_iter", {"max_tridiag_iter": 5}),
        (linear_cg, "max_lanczos_quadrature_iterations", {"settings": LinearCGSettings(1000, 5)}),
        (linear_cg, "eps", {"eps": 1e-10}),
        (linear_cg, "stop_updating_after", {"stop_updating_after": 1e-10}),
        (linear_cg, "convergence_reduction", {"convergence_reduction": "mean"}),
        (linear_cg, "min_iter", {"min_iter": 10}),
        (minres, "shifts", {"shifts": torch.tensor([0.0, 1.0])}),
        (minres, "eps", {"eps": 1e-10}),
        (bicgstab, "matvec_max", {"settings": BICGSTABSettings(matvec_max=-1)}),
        (linear_cg, "initial_guess", {"initial_guess": torch.zeros(3)}),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused_by_name(solver, name, options):
    with pytest.raises(ValueError, match=f"^{name} "):
        solver(*hard(), **options)


@hermitian_solvers
def test_an_empty_batch_with_closures(solver, device):
    rhs = torch.zeros(0, 4, 2, device=device)
    assert solver(lambda x: 2 * x, rhs).shape == rhs.shape
    assert solver(torch.eye(4, device=device), rhs, preconditioner=lambda r: r).shape == rhs.shape
