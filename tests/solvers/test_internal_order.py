"""A mesh that is numbered at random is solved in an internal order, which the user never sees."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import HERMITIAN_ONLY, KRYLOV, assert_near, nodes_of, random_like, sparse

import tsolve
from tsolve._sparse.indices import structure


@pytest.fixture(autouse=True)
def small_meshes_count(monkeypatch):
    monkeypatch.setattr(structure, "_FEWEST_TO_REORDER", 500)
    monkeypatch.setattr("tsolve._solvers.krylov.method.MOST_WORK", 0)  # A small solve keeps the user's order.


def renumbered(A, block=1):
    """With its entries in no order either, and the old number of each new node."""
    nodes = torch.randperm(A.shape[-1] // block, device=A.device)
    places, entries = (
        (block * nodes.argsort()[:, None] + torch.arange(block).to(nodes)).flatten(),
        torch.randperm(A.pattern.nnz),
    )
    pattern = tsolve.Pattern(places[A.pattern.rows[entries]], places[A.pattern.cols[entries]], A.shape[-2:])
    return tsolve.SparseMatrix(pattern, A.values[..., entries].requires_grad_()), nodes


def assert_solves_like_dense_torch(A, **options):
    b = random_like(A, A.shape[-1], 2)
    (x, info), expected = tsolve.solve_ex(A, b, rtol=1e-11, **options), torch.linalg.solve(A.to_dense(), b)
    assert_near(x, expected, 1e-7)
    assert_near(*(torch.autograd.grad(y, A.values, expected.detach())[0] for y in (x, expected)), 1e-7)
    assert A.pattern._structure.internal_order is not None
    return info


@pytest.mark.parametrize("method", KRYLOV)
@pytest.mark.parametrize("preconditioner", ["jacobi", "amg", "ilu0"])
def test_results_and_gradients_are_in_the_users_order(method, preconditioner, device):
    kappa, drift = torch.randn(2, 30, 24, dtype=torch.float64).exp(), 0.0 if method in HERMITIAN_ONLY else 0.2
    A, _ = renumbered(tsolve.gallery.convection_diffusion((30, 24), (drift, 0.0), kappa).to(device))
    assert_solves_like_dense_torch(A, method=method, preconditioner=preconditioner)


def test_multigrid_takes_the_steps_of_an_orderly_mesh(device):
    whole, points = tsolve.gallery.elasticity((40, 12), device=device), nodes_of((40, 12)).to(device)
    (A, nodes), options = renumbered(whole, 2), {"rtol": 1e-11, "preconditioner": tsolve.AMG(coordinates=points)}
    steps = tsolve.solve_ex(whole, random_like(A, A.shape[0]), **options)[1].iterations
    for method in ("cg", "fgmres"):
        info = assert_solves_like_dense_torch(A, method=method, preconditioner=tsolve.AMG(coordinates=points[nodes]))
        assert info.iterations.max() <= steps + 4


def test_a_pattern_that_is_not_symmetric_and_a_run_of_many_launches(device):
    A = tsolve.gallery.poisson((30, 24), device=device)
    A, _ = renumbered(A.tril())
    assert_solves_like_dense_torch(A, method="bicgstab", preconditioner="amg", history=True)


def test_it_narrows_a_mesh_and_leaves_other_graphs_alone(device):
    grid = tsolve.gallery.poisson((60, 60), device=device)
    A, _ = renumbered(grid)
    places = A.pattern._structure.internal_order.places
    assert (places[A.pattern.rows] - places[A.pattern.cols]).abs().max() <= 120
    tangle = sparse(sp.random_array((2000, 2000), density=0.005, rng=np.random.default_rng(0)), device=device)
    assert all(each.pattern._structure.internal_order is None for each in (grid, tangle))
