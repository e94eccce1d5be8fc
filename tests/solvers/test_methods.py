"""Direct solves, a user's own method, and what a Solver keeps."""

import copy

import pytest
import torch
from problems import (
    METHODS,
    assert_near,
    dense,
    dominant,
    poisson,
    random_like,
    saddle_point,
    sparse,
    suited_to,
    tridiagonal,
)

import tsolve


@pytest.mark.parametrize(
    ("matrix", "orderings"),
    [
        (poisson(6), ["MMD_AT_PLUS_A"]),
        (dominant(30, hermitian=False), ["COLAMD"]),
        (saddle_point(), ["COLAMD"]),
        (tridiagonal(30, 1e-14), ["MMD_AT_PLUS_A", "COLAMD"]),
    ],
    ids=["symmetric", "nonsymmetric", "zero diagonal", "unstable without pivoting"],
)
def test_superlu_orders_symmetrically_where_it_can_and_its_factors_serve_the_adjoint(matrix, orderings, factorisations):
    A = sparse(matrix)
    b = random_like(A, A.shape[0]).requires_grad_()
    tsolve.solve(A, b, method="direct", backend="scipy").sum().backward()
    assert factorisations == orderings
    assert_near(b.grad, A.to_dense().inverse().sum(0))


def test_direct_on_a_structurally_singular_matrix():
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(sparse([[1.0, 0, 0], [2, 0, 0], [1, 1, 1]]), torch.ones(3, dtype=torch.float64), method="direct")


@pytest.mark.parametrize("shape", [(8,), (8, 3), (2, 8, 3)])
def test_a_users_method_gets_the_adjoint_gradient(shape, device):
    A, seen = suited_to("auto", 8, torch.complex128, device), []

    def by_dense_lu(A, b):
        seen.append((type(A), b.ndim))
        return torch.linalg.solve(A.to_dense(), b)

    leaves = A.values.requires_grad_(), random_like(A, *shape).requires_grad_()
    x, info = tsolve.solve_ex(A, leaves[1], method=by_dense_lu)
    expected = torch.linalg.solve(dense(A.pattern, A.values), leaves[1])
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, leaves[1].detach()) for y in (x, expected)))
    assert info.method == "callable" and seen == [(tsolve.SparseMatrix, min(len(shape), 2))] * 2


def test_a_users_method_is_checked(device):
    A = suited_to("auto", 8, device=device)
    for careless in (lambda A, b: b, lambda A, b: b * torch.nan, lambda A, b: 0 * b):
        with pytest.raises(tsolve.SolveError, match="callable's result does not solve"):
            tsolve.solve(A, random_like(A, 8), method=careless)


def test_a_users_method_on_an_operator(device):
    matrix = suited_to("auto", 8, device=device).to_dense()
    b = torch.ones(8, dtype=matrix.dtype, device=device, requires_grad=True)
    A, identity = tsolve.LinearOperator(lambda x: matrix @ x, (8, 8)), torch.eye(8, dtype=b.dtype, device=device)
    tsolve.solve(A, b, method=lambda A, b: torch.linalg.solve(A @ identity, b)).sum().backward()
    assert_near(b.grad, matrix.inverse().sum(0))


def test_a_solver_factors_once(factored, device):
    A = suited_to("auto", 20, device=device)
    solver = tsolve.Solver(A.with_values(A.values.requires_grad_()), method="direct")
    for shape in [(20,), (20, 3), (2, 20, 1)]:
        b = random_like(A, *shape)
        x, info = solver.solve_ex(b)
        x.sum().backward()
        assert_near(x, torch.linalg.solve(A.to_dense(), b))
        assert info.adjoint.converged.all()
    assert factored == [1]
    assert_near(copy.deepcopy(solver).solve(b), x, 1e-14)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("source", ["SparseMatrix", "torch", "dense"])
def test_a_solver_notices_values_that_changed_behind_its_back(method, source, device):
    A = suited_to(method, 10, device=device)
    A = {"SparseMatrix": A, "torch": A.to_torch(), "dense": A.to_dense()}[source]
    solver, b = tsolve.Solver(A, method=method), random_like(A, 10)
    before = solver.solve(b)
    (A if source == "dense" else A.values if source == "SparseMatrix" else A.values()).data.mul_(2)
    assert_near(solver.solve(b, x0=before), before / 2)


def test_a_solver_notices_a_changed_pattern(device):
    A, b = torch.eye(2, device=device), torch.ones(2, device=device)
    solver = tsolve.Solver(A)
    solver.solve(b)
    A[0, 1] = 3
    assert solver.solve(b).tolist() == pytest.approx([-2, 1])
