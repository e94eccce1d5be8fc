"""A solve that fails says so, and says why."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    HERMITIAN_ONLY,
    KRYLOV,
    METHODS,
    assert_near,
    graph_laplacian,
    poisson,
    random_like,
    relative_residual,
    sparse,
    suited_to,
    tridiagonal,
)

import tsolve

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_laplacian_without_a_dirichlet_row_is_singular(method, dtype, weighted, device):
    A = sparse(graph_laplacian(8, weighted), dtype, device)
    with pytest.raises(tsolve.SolveError, match=r"singular.*boundary condition"):
        tsolve.solve(A, torch.ones(64, dtype=dtype, device=device), method=method)


@every_method
def test_singularity_is_found_whatever_the_null_vector(method, device):
    signs = sp.diags_array(np.random.default_rng(0).uniform(0.5, 2, 36) * (-1.0) ** np.arange(36))
    A = sparse(signs @ graph_laplacian(6, True) @ signs, device=device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, random_like(A, 36), method=method)


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab"])
def test_a_large_singular_system_does_not_run_to_the_iteration_limit(method, device):
    A = sparse(graph_laplacian(260, True), device=device)
    _, info = tsolve.solve_ex(A, 1 + random_like(A, 260**2), method=method)
    assert info.status == 8 and info.iterations < 10_000


@pytest.mark.parametrize("method", [*HERMITIAN_ONLY, "auto"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_singular_system_with_a_solution_is_solved(method, weighted, device):
    A = sparse(graph_laplacian(8, weighted), device=device)
    b = random_like(A, 64)
    b -= b.mean()
    assert relative_residual(A, tsolve.solve(A, b, method=method), b) <= 1e-8
    with pytest.raises(tsolve.SolveError, match="iteration limit"):
        tsolve.solve(A, b, method=method, max_iterations=2)


@every_method
@pytest.mark.parametrize("stored", [False, True], ids=["no entries", "stored zeros"])
def test_an_empty_row_is_named_at_once(method, stored, device):
    index = torch.tensor([0, 1, 2, 3] if stored else [0, 1, 3], device=device)
    A = tsolve.SparseMatrix.from_coo(index, index, (index != 2).double(), (4, 4))
    with pytest.raises(tsolve.SolveError, match="singular: row 2 is empty") as caught:
        tsolve.solve(A, torch.ones(4, dtype=A.dtype, device=device), method=method)
    assert caught.value.info.iterations == 0


def test_a_matrix_without_entries(device):
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    A = tsolve.SparseMatrix.from_coo(nothing, nothing, nothing.float(), (3, 3))
    assert not tsolve.solve(A, torch.zeros(3, device=device)).any()
    with pytest.raises(tsolve.SolveError, match="row 0 is empty"):
        tsolve.solve(A, torch.ones(3, device=device))


@every_method
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_non_finite_input_is_named_at_once(method, poison, device):
    for operand, message in [
        ("A", "A has a non-finite value.* row 1, column 0"),
        ("b", "b has.* row 2"),
        ("x0", "x0 has"),
    ]:
        A = sparse(tridiagonal(5), device=device)
        tensors = {"A": A.values, "b": random_like(A, 5), "x0": random_like(A, 5)}
        tensors[operand][2] = poison
        with pytest.raises(tsolve.SolveError, match=message) as caught:
            tsolve.solve(A, tensors["b"], x0=tensors["x0"], method=method)
        assert caught.value.info.iterations == 0 and caught.value.x.isnan().all()


@pytest.mark.parametrize("method", HERMITIAN_ONLY)
@pytest.mark.parametrize("n", [60, 5000])
def test_a_nonsymmetric_matrix_is_named_with_a_method_that_fits(method, n, device):
    A = sparse(sp.diags_array([-3.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(n, n)), device=device)
    with pytest.raises(tsolve.SolveError, match=r"not symmetric.*bicgstab") as caught:
        tsolve.solve(A, random_like(A, n), method=method)
    assert caught.value.info.iterations < 5000


def test_a_complex_symmetric_matrix_is_not_hermitian(device):
    A = sparse(tridiagonal(60, 0.1 + 2j), torch.complex128, device)
    with pytest.raises(tsolve.SolveError, match="not Hermitian"):
        tsolve.solve(A, random_like(A, 60), method="cg")


@pytest.mark.parametrize("preconditioner", [None, "jacobi", lambda r: r])
@pytest.mark.parametrize("matrix", [np.diag([1.0, -1.0]), poisson(12, shift=-2.1)], ids=["diagonal", "shifted"])
@pytest.mark.usefixtures("both_kinds_of_steps")
def test_an_indefinite_matrix_is_named_with_a_method_that_fits(matrix, preconditioner, device):
    A = sparse(matrix, device=device)
    b = torch.ones(A.shape[0], dtype=A.dtype, device=device)
    with pytest.raises(tsolve.SolveError, match=r"not positive definite.*minres"):
        tsolve.solve(A, b, method="cg", preconditioner=preconditioner)
    assert relative_residual(A, tsolve.solve(A, b, method="minres", preconditioner=preconditioner), b) <= 1e-8


@pytest.mark.parametrize("method", [*KRYLOV, "auto"])
def test_the_error_says_where_and_how_far(method, device):
    A = sparse(poisson(10), device=device)
    b = torch.zeros(2, 3, 100, 2, dtype=A.dtype, device=device)
    b[1, 2, :, 0] = random_like(A, 100)
    with pytest.raises(tsolve.SolveError, match=r"system \(1, 2\), column 0: it reached the iteration limit") as caught:
        tsolve.solve(A.with_values(A.values.expand(3, -1)), b, method=method, max_iterations=3)
    error = pickle.loads(pickle.dumps(caught.value))
    reached = relative_residual(A, error.x[1, 2, :, 0], b[1, 2, :, 0])
    assert isinstance(error, torch.linalg.LinAlgError) and f"{reached:.2e} after 3 iterations" in str(error)
    assert (~error.info.converged).nonzero().tolist() == [[1, 2, 0]] and error.info.method in str(error)


@every_method
@pytest.mark.parametrize("fault", ["singular", "nan"])
def test_one_bad_member_of_a_batch_is_flagged_and_the_others_are_solved(method, fault, device):
    good, bad = sparse(poisson(5), device=device), sparse(graph_laplacian(5, True), device=device)
    values = torch.stack((good.values, bad.values * (1 if fault == "singular" else torch.nan), 2 * good.values))
    A, b = good.with_values(values.requires_grad_()), torch.ones(25, dtype=good.dtype, device=device)
    x, info = tsolve.solve_ex(A, b, method=method)
    assert info.status.tolist() == [0, 8 if fault == "singular" else 9, 0]
    assert_near(x[[0, 2]], torch.linalg.solve(A.to_dense()[[0, 2]], b))
    with pytest.raises(tsolve.SolveError, match="system 1"):
        tsolve.solve(A, b, method=method)
    if fault == "singular":  # A loss that leaves the flagged member out has an ordinary gradient.
        assert torch.autograd.grad(x[info.converged].sum(), values)[0].isfinite().all()


@every_method
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_solution_that_the_dtype_cannot_hold(method, scale, device):
    A = suited_to(method, 10, torch.float32, device)
    with pytest.raises(tsolve.SolveError, match=r"outside the range of torch.float32"):
        tsolve.solve(A.with_values(A.values * scale), random_like(A, 10) / scale, method=method)


@pytest.mark.parametrize("method", KRYLOV)
@pytest.mark.parametrize("preconditioner", [torch.zeros_like, lambda r: r * torch.nan], ids=["zero", "nan"])
@pytest.mark.usefixtures("both_kinds_of_steps")
def test_a_useless_preconditioner_is_an_error_and_not_a_wrong_answer(method, preconditioner, device):
    A = sparse(poisson(5), device=device)
    with pytest.raises(tsolve.SolveError, match="preconditioner") as caught:
        tsolve.solve(A, random_like(A, 25), method=method, preconditioner=preconditioner)
    assert caught.value.x.isfinite().all()


@pytest.mark.parametrize("method", KRYLOV)
def test_a_failure_of_the_adjoint_alone_is_named(method, device):
    A = sparse(tridiagonal(60), device=device)
    eigenvector = torch.sin(torch.arange(1, 61, dtype=A.dtype, device=device) * torch.pi / 61).requires_grad_()
    weights = random_like(A, 60)
    x = tsolve.solve(A, eigenvector, method=method, max_iterations=3)
    with pytest.raises(tsolve.SolveError, match=r"the adjoint solve failed.*iteration limit"):
        x.backward(weights)

    x, info = tsolve.solve_ex(A, eigenvector, method=method, max_iterations=3)
    assert info.converged and info.adjoint is None
    with pytest.warns(RuntimeWarning, match="the adjoint solve failed") as caught:
        x.backward(weights)
    assert not info.adjoint.converged and caught[0].filename == __file__


def test_small_dirichlet_rows_beside_large_ones_are_not_taken_for_singularity(device):
    matrix = sp.lil_array(1e6 * tridiagonal(50))
    matrix[[0, 49], :] = np.eye(50)[[0, 49]]
    A = sparse(matrix, torch.float32, device)
    with pytest.raises(tsolve.SolveError, match="iteration limit"):
        tsolve.solve(A, torch.ones(50, device=device), max_iterations=3)


def test_auto_accepts_a_proof_that_there_is_no_solution(device):
    A = sparse(0.37 * graph_laplacian(20, False), device=device)
    b = random_like(A, 400)
    _, info = tsolve.solve_ex(A, b - b.mean() + 1e-5)
    assert info.status == 8 and info.method == "cg"


def test_an_empty_column_does_not_hide_an_infinite_x():
    A, b = sparse([[1.0, 0], [1, 0]]), torch.ones(2, dtype=torch.float64)
    with pytest.raises(tsolve.SolveError) as caught:
        tsolve.solve(A, b, method=lambda A, b: torch.tensor([1, torch.inf], dtype=b.dtype) * b)
    assert caught.value.x.isfinite().all()
