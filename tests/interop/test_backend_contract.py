"""The numerical contract holds on other libraries' solvers, on the inputs where they break it by themselves."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    HERMITIAN_ONLY,
    assert_near,
    default_rtol,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    relative_residual,
    sparse,
    suited_to,
    tridiagonal,
)
from routes import ITERATIVE, PLACES, THROUGH_THE_HOST, every_backend, every_route

import tsolve

N = 24


def ones(A):
    return torch.ones(A.shape[-1], dtype=A.dtype, device=A.device)


@every_route(["minres"])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "preconditioned"])
def test_minres_does_not_stop_early(backend, device, method, scaled):
    weights = sp.diags_array(np.logspace(0, 3 * scaled, 200))
    A = sparse(weights @ tridiagonal(200) @ weights, device=device)
    x, info = tsolve.solve_ex(A, ones(A), method=method, rtol=1e-5, backend=backend)
    assert relative_residual(A, x, ones(A)) <= 1e-5 and info.iterations <= 256


@every_route(["minres"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("scale", [1e-8, 1e-12, 1e-16])
def test_minres_is_not_stopped_by_tiny_pivots(backend, device, method, dtype, scale):
    block = tridiagonal(100) + sp.eye_array(100)
    A = sparse(sp.block_diag([block, scale * block]), dtype, device)
    _, info = tsolve.solve_ex(A, random_like(A, 200), method=method, backend=backend)
    assert info.converged and info.iterations <= 25


@every_route(ITERATIVE)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_iterations_mean_what_they_do_natively(backend, device, method, dtype):
    """CuPy's GMRES rounds up to whole cycles, and MINRES is stopped from outside."""
    phases = sp.diags_array(np.exp(1j * np.arange(400)) if dtype.is_complex else np.ones(400))
    A = sparse(phases @ poisson(20) @ phases.conj(), dtype, device)
    b = random_like(A, 400)
    native = tsolve.solve_ex(A, b, method="bicgstab" if method == "cgs" else method)[1].iterations
    _, info = tsolve.solve_ex(A, b, method=method, backend=backend)
    slack = 30 if (backend, method) == ("cupy", "gmres") else (0.5 if method == "cgs" else 0.15) * native
    assert info.converged and abs(info.iterations - native) <= slack


@every_route(ITERATIVE)
@pytest.mark.parametrize("is_long", [False, True])
def test_a_fixed_budget_takes_exactly_that_many_steps(backend, device, method, is_long):
    """A long one ends within a GMRES cycle. By then BiCGSTAB has amplified rounding errors too far to compare."""
    steps = (15 if method == "bicgstab" else 37) if is_long else 5
    A = sparse(poisson(20), device=device)
    b, options = random_like(A, 400).requires_grad_(), {"rtol": 0, "max_iterations": steps, "preconditioner": None}
    x, info = tsolve.solve_ex(A, b, method=method, backend=backend, **options)
    x.sum().backward()
    assert info.iterations == info.adjoint.iterations == steps and info.status == 1
    if method != "cgs":
        assert_near(x, tsolve.solve(A, b, method=method, **options))


@every_route(ITERATIVE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fixed_budget_far_beyond_convergence_stays_accurate(backend, device, method, dtype):
    A = suited_to(method, N, dtype, device)
    b = random_like(A, N)
    x = tsolve.solve(A, b, method=method, backend=backend, rtol=0, max_iterations=150)
    assert relative_residual(A, x, b) <= 10 * torch.finfo(dtype).eps


@every_route([*ITERATIVE, "auto"])
def test_the_iteration_limit_is_exact_and_is_an_error(backend, device, method):
    A = sparse(poisson(20), device=device)
    with pytest.raises(tsolve.SolveError, match=rf"iteration limit.*after 37 iterations.*backend='{backend}'"):
        tsolve.solve(A, random_like(A, 400), method=method, backend=backend, max_iterations=37)


@every_route(["bicgstab", "cgs"])
def test_a_breakdown_is_overcome_by_another_shadow_vector(backend, device, method):
    A = sparse(np.diag([1.0, -1.0]), device=device)
    x = tsolve.solve(A, ones(A), method=method, preconditioner=None, backend=backend)
    assert x.tolist() == pytest.approx([1, -1])


@every_backend()
def test_gmres_says_that_it_stagnates(backend, device):
    A = sparse([[0.0, 1.0], [-1.0, 0.0]], device=device)
    b = torch.tensor([1.0, 0.0], dtype=A.dtype, device=device)
    with pytest.raises(tsolve.SolveError, match=r"stagnated.*larger restart"):
        tsolve.solve(A, b, method=tsolve.GMRES(restart=1), preconditioner=None, backend=backend)
    for method in ("auto", "gmres"):
        assert tsolve.solve(A, b, method=method, backend=backend).tolist() == pytest.approx([0, 1])


@every_route()
def test_a_krylov_space_that_ends_early(backend, device, method, capfd):
    shifts = [0, 1] if method in ("gmres", "direct") else [0]
    for shift in shifts:  # The identity, and cycles of length 3.
        A = sparse(np.kron(np.eye(N // 3), np.roll(np.eye(3), shift, 0)), device=device)
        b = torch.eye(N, dtype=A.dtype, device=device)[0]
        x, info = tsolve.solve_ex(A, b, method=method, preconditioner=None, backend=backend)
        assert_near(x, b.roll(-1).roll(3) if shift else b)
        assert info.converged and info.iterations <= 1 + 2 * shift
    assert "DLASCL" not in capfd.readouterr().out


@every_route()
def test_guesses_and_zero_columns(backend, device, method):
    A = suited_to(method, N, device=device)
    b = random_like(A, N, 3) * torch.tensor([1, 0, 1], device=device)
    x0 = torch.linalg.solve(A.to_dense(), b) * torch.tensor([1, 1, 0.5], device=device)
    before = [t.clone() for t in (A.values, b, x0)]
    x, info = tsolve.solve_ex(A, b, x0=x0, method=method, backend=backend)
    assert_near(x, torch.linalg.solve(A.to_dense(), b))
    assert (info.iterations > 0).tolist() == [False, False, True]
    assert all(map(torch.equal, before, (A.values, b, x0)))
    assert tsolve.solve_ex(A, b[:, :0], method=method, backend=backend)[1].backend == backend


@every_route()
def test_scale_does_not_matter(backend, device, method):
    for dtype, of_a, of_b in [
        *[(torch.float32, *pair) for pair in [(1, 1e-30), (1, 1e30), (1e-30, 1), (1e30, 1e30), (3e3, 1), (1e-5, 1)]],
        *[(torch.float64, *pair) for pair in [(1, 1e-12), (1e200, 1e200), (1e-200, 1e-250)]],
    ]:
        A = suited_to(method, N, dtype, device)
        b = random_like(A, N)
        for preconditioner in ("auto", None):
            options = {"method": method, "preconditioner": preconditioner, "backend": backend}
            x, info = tsolve.solve_ex(A.with_values(A.values * of_a), b * of_b, **options)
            assert_near(x * (of_a / of_b), torch.linalg.solve(A.to_dense(), b), 20 * default_rtol(dtype))
            assert info.converged and info.iterations <= 2 * N


@every_route(ITERATIVE)
def test_atol_stops_the_solve(backend, device, method):
    A = sparse(poisson(20), device=device)
    b = 1e4 * random_like(A, 400)
    x = tsolve.solve(A, b, method=method, rtol=0, atol=1e2, backend=backend)
    assert 1e-1 < relative_residual(A, x, b) * float(b.norm()) <= 1e2


@every_route(["cg", "minres", "bicgstab", "direct"])
def test_the_rounding_floor_warns_early(backend, device, method):
    A = sparse(poisson(96), torch.float32, device)
    with pytest.warns(tsolve.PrecisionWarning):
        x, info = tsolve.solve_ex(A, ones(A), method=method, backend=backend)
    assert info.status == 2 and info.iterations < 1500 and relative_residual(A, x, ones(A)) < 1e-3


@every_route()
def test_an_impossible_tolerance_ends_at_the_floor(backend, device, method):
    A = suited_to(method, 1000, device=device)
    b = random_like(A, 1000)
    with pytest.warns(tsolve.PrecisionWarning):
        x, info = tsolve.solve_ex(A, b, method=method, rtol=1e-30, backend=backend)
    assert relative_residual(A, x, b) < 1e-15 and info.iterations < 4000


@every_route()
def test_singular_systems(backend, device, method):
    A = sparse(graph_laplacian(8, True), device=device)
    with pytest.raises(tsolve.SolveError, match=r"singular.*boundary condition"):
        tsolve.solve(A, ones(A), method=method, backend=backend)
    if method in (*HERMITIAN_ONLY, "auto"):
        b = random_like(A, 64)
        b -= b.mean()
        assert relative_residual(A, tsolve.solve(A, b, method=method, backend=backend), b) <= 1e-8


@every_route(["cg", "minres", "gmres"])
def test_a_large_singular_system_does_not_run_to_the_iteration_limit(backend, device, method):
    A = sparse(graph_laplacian(70, True), device=device)
    _, info = tsolve.solve_ex(A, 1 + random_like(A, 70**2), method=method, backend=backend)
    assert info.status == 8 and info.iterations < 10_000


@every_route()
def test_bad_members_of_a_batch_are_flagged_and_the_others_are_solved(backend, device, method):
    A = suited_to(method, N, device=device)
    without_row_2 = A.values * (A.pattern.rows != 2)
    batch = A.with_values(torch.stack((A.values * torch.nan, A.values, without_row_2)))
    x, info = tsolve.solve_ex(batch, ones(A), method=method, backend=backend)
    assert info.status.tolist() == [9, 0, 8] and info.iterations[[0, 2]].tolist() == [0, 0]
    assert_near(x[1], torch.linalg.solve(A.to_dense(), ones(A)))


@every_route(HERMITIAN_ONLY)
def test_an_unsuited_matrix_is_named_with_a_method_that_the_back_end_has(backend, device, method):
    A = sparse(sp.diags_array([-3.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(60, 60)), device=device)
    with pytest.raises(tsolve.SolveError, match=r"not symmetric.*gmres") as caught:
        tsolve.solve(A, random_like(A, 60), method=method, backend=backend)
    assert ("bicgstab" in str(caught.value)) == (backend != "cupy")
    assert ("direct" in str(caught.value)) == (backend != "jax")
    if method == "cg":
        A = sparse(np.diag([1.0, -1.0]), device=device)
        with pytest.raises(
            tsolve.SolveError, match=f"not positive definite.*{'gmres' if backend == 'jax' else 'minres'}"
        ):
            tsolve.solve(A, ones(A), method=method, backend=backend)


@every_route(ITERATIVE)
def test_a_failure_of_the_adjoint_alone_is_named(backend, device, method):
    A = sparse(tridiagonal(60), device=device)
    eigenvector = torch.sin(torch.arange(1, 61, dtype=A.dtype, device=device) * torch.pi / 61).requires_grad_()
    x = tsolve.solve(A, eigenvector, method=method, max_iterations=3, backend=backend)
    with pytest.raises(tsolve.SolveError, match=r"the adjoint solve failed.*iteration limit"):
        x.backward(random_like(A, 60))


@every_route(ITERATIVE)
def test_jacobi_takes_effect(backend, device, method):
    weights = sp.diags_array(np.logspace(0, 2, 400))
    A = sparse(weights @ dominant(400, hermitian=True) @ weights, device=device)
    b, options = random_like(A, 400), {"method": method, "backend": backend, "max_iterations": 60}
    assert tsolve.solve_ex(A, b, preconditioner="jacobi", **options)[1].converged
    assert not tsolve.solve_ex(A, b, preconditioner=None, **options)[1].converged


@every_route(ITERATIVE, PLACES + THROUGH_THE_HOST, without=["jax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_functions_as_operator_and_as_preconditioner(backend, device, method, dtype):
    dense = suited_to(method, N, dtype, device).to_dense()
    inverse, b = torch.linalg.inv(dense), random_like(dense, N).requires_grad_()
    A = tsolve.LinearOperator(lambda x, matrix: matrix @ x, (N, N), (dense.requires_grad_(),))
    x, info = tsolve.solve_ex(A, b, method=method, preconditioner=lambda r: inverse @ r, backend=backend)
    expected = torch.linalg.solve(dense, b)
    assert_near(x, expected, 1e-4)
    for pair in zip(*(torch.autograd.grad(y.abs().square().sum(), (dense, b)) for y in (x, expected)), strict=True):
        assert_near(*pair, 1e-4)
    most = {"gmres": N if backend == "cupy" else 1, "minres": 4}.get(method, 1)
    assert info.preconditioner == "callable" and max(info.iterations, info.adjoint.iterations) <= most


@every_route(ITERATIVE, without=["jax"])
@pytest.mark.parametrize("preconditioner", [torch.zeros_like, lambda r: r * torch.nan], ids=["zero", "nan"])
def test_a_useless_preconditioner_is_an_error(backend, device, method, preconditioner):
    A = sparse(poisson(5), device=device)
    with pytest.raises(tsolve.SolveError, match="preconditioner") as caught:
        tsolve.solve(A, random_like(A, 25), method=method, preconditioner=preconditioner, backend=backend)
    assert caught.value.x.isfinite().all()


@every_backend(without=["jax"])
def test_a_triangle_that_cannot_be_solved_is_named(backend, device):
    A = sparse(tridiagonal(5), device=device)
    at_2_2, at_3_2 = ((A.pattern.rows == row) & (A.pattern.cols == 2) for row in (2, 3))
    for where, value, message in [
        (at_2_2, 0, "system 1: A is singular: the diagonal entry in row 2"),
        (at_2_2, torch.inf, "system 1: A has a non-finite value.* row 2, column 2"),
        (at_3_2, torch.nan, "system 1: A has a non-finite value.* row 3, column 2"),
    ]:
        batch = A.with_values(torch.stack((A.values, A.values.masked_fill(where, value))))
        with pytest.raises(tsolve.SolveError, match=message) as caught:
            tsolve.solve_triangular(batch, ones(A), upper=False, backend=backend)
        assert_near(A.to_dense().tril() @ caught.value.x[0], ones(A))
        assert caught.value.info.backend == backend and not caught.value.x[1].isfinite().all()
    with pytest.raises(tsolve.SolveError, match="row 0 is zero or missing"):
        tsolve.solve_triangular(A.tril(-1), ones(A), upper=False, backend=backend)
    with pytest.raises(tsolve.SolveError, match="b has a non-finite value"):
        tsolve.solve_triangular(A, ones(A) * torch.nan, upper=False, backend=backend)


@every_backend(without=["jax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_triangle_whose_rows_differ_widely_in_scale(backend, device, dtype):
    A = sparse([[1e25, 0], [1e-25, 1e-25]], dtype, device)
    assert_near(tsolve.solve_triangular(A, A @ ones(A), upper=False, backend=backend), ones(A), 1e-6)


@every_route(["cg", "direct"])
def test_a_solver_notices_new_values(backend, device, method):
    A = suited_to("cg", N, device=device)
    solver = tsolve.Solver(A, method=method, backend=backend)
    first = solver.solve(ones(A))
    A.values.mul_(2)
    assert_near(solver.solve(ones(A)), first / 2)
