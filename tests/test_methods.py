"""What "auto" chooses, direct solves, a user's own method, and what a Solver keeps."""

import copy

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import torch
from problems import (
    METHODS,
    assert_near,
    dense,
    dominant,
    poisson,
    random_like,
    relative_residual,
    sparse,
    suited_to,
    tridiagonal,
)

import tsolve
from tsolve._driver import automatic


@pytest.fixture
def factorisations(monkeypatch):
    """The column ordering of each call of SuperLU."""
    calls, splu = [], scipy.sparse.linalg.splu

    def recording(matrix, **options):
        calls.append(options.get("permc_spec", "COLAMD"))
        return splu(matrix, **options)

    monkeypatch.setattr(scipy.sparse.linalg, "splu", recording)
    return calls


def saddle_point():
    constraints = sp.eye_array(5, 36)
    return sp.block_array([[poisson(6), constraints.T], [constraints, None]])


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


def test_auto_goes_on_says_so_and_spares_the_adjoint_the_detour(factorisations, device):
    A = sparse(poisson(12, shift=-2.1), device=device)
    b = random_like(A, 144).requires_grad_()
    x, info = tsolve.solve_ex(A, b)
    x.sum().backward()
    assert relative_residual(A, x, b) <= 1e-8 and "not positive definite" in repr(info)
    assert (info.method, info.fallbacks) == ("direct", ("cg with jacobi: not positive definite",))
    assert (info.adjoint.method, info.adjoint.fallbacks, len(factorisations)) == ("direct", (), 1)


def test_auto_does_not_factor_a_matrix_that_is_too_large(factorisations, monkeypatch, device):
    monkeypatch.setattr(automatic, "available_memory", lambda: 100_000)
    A = sparse(poisson(12, shift=-2.1), device=device)
    _, info = tsolve.solve_ex(A, random_like(A, 144))
    assert info.converged and info.method == "minres" and not factorisations


def test_auto_factors_only_the_members_that_need_it(factorisations, device):
    A = sparse(poisson(12), device=device)
    A = A.with_values(torch.stack((A.values, sparse(poisson(12, shift=-2.1), device=device).values, A.values)))
    b = random_like(A, 3, 144)
    assert_near(tsolve.solve(A, b), torch.linalg.solve(A.to_dense(), b))
    assert len(factorisations) == 1


def test_auto_solves_a_long_singular_chain_whose_b_is_in_the_range(device):
    chain = sp.lil_array(tridiagonal(5000))
    chain[0, 0] = chain[-1, -1] = 1
    A = sparse(chain, device=device)
    b = A @ random_like(A, 5000).cumsum(0)
    x, info = tsolve.solve_ex(A, b)
    assert info.method == "direct" and relative_residual(A, x, b) <= 1e-8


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
def test_direct_orders_symmetrically_where_it_can_and_its_factors_serve_the_adjoint(matrix, orderings, factorisations):
    A = sparse(matrix)
    b = random_like(A, A.shape[0]).requires_grad_()
    tsolve.solve(A, b, method="direct").sum().backward()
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


def test_a_solver_factors_once(factorisations, device):
    A = suited_to("auto", 20, device=device)
    solver = tsolve.Solver(A.with_values(A.values.requires_grad_()), method="direct")
    for shape in [(20,), (20, 3), (2, 20, 1)]:
        b = random_like(A, *shape)
        x, info = solver.solve_ex(b)
        x.sum().backward()
        assert_near(x, torch.linalg.solve(A.to_dense(), b))
        assert info.adjoint.converged.all()
    assert len(factorisations) == 1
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
