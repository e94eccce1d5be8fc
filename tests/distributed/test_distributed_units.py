"""Units, null spaces and singular matrices across ranks."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import graph_laplacian, poisson, random_like, sparse
from sharding import assert_part, assert_same_on_all, device_of, is_last, on_three_ranks, shard
from units import floating_body, held_ramp, stokes

import tsolve


def assert_solves(A, inverse, units, b, group, blocks="uneven", nullspace=None, **options):
    """x and the gradient for b of a Hermitian A = D B D, in the units of B, whose inverse is given."""
    S, own, _ = shard(A, group, blocks)
    own_b, weights = (units * b)[own].requires_grad_(), random_like(A, len(b))
    nullspace = nullspace[own] if isinstance(nullspace, torch.Tensor) else nullspace
    with warnings.catch_warnings(action="ignore", category=tsolve.PrecisionWarning):
        x, info = tsolve.solve_ex(S, own_b, nullspace=nullspace, **options)
        x.backward((units * weights)[own])
    assert_part(x * units[own], inverse @ b, own)
    assert_part(own_b.grad * units[own], inverse @ weights, own)
    assert_same_on_all((repr(info), repr(info.adjoint)), group)


@on_three_ranks
@pytest.mark.parametrize(
    ("method", "preconditioner", "blocks"),
    [("auto", "auto", "one empty"), ("cg", "amg", "uneven"), ("minres", None, "even"), ("gmres", "ilu0", "one empty")],
)
def test_each_unknown_in_its_own_units(method, preconditioner, blocks, group):
    B, units, device = poisson(8), 10 ** np.random.default_rng(0).uniform(-12, 12, 64), device_of(group)
    A = sparse(sp.diags_array(units) @ B @ sp.diags_array(units), device=device)
    inverse, units = (torch.from_numpy(array).to(device) for array in (np.linalg.inv(B.toarray()), units))
    assert_solves(A, inverse, units, random_like(A, 64), group, blocks, method=method, preconditioner=preconditioner)


@on_three_ranks
@pytest.mark.parametrize("blocks", ["uneven", "one empty"])
def test_stokes_flow(blocks, group):
    (B, velocities), device = stokes(4), device_of(group)
    A, inverse = sparse(stokes(4, 1e20)[0], device=device), torch.from_numpy(np.linalg.inv(B.toarray())).to(device)
    units = torch.where(torch.arange(len(inverse), device=device) < velocities, 1e10, 1e-10).double()
    assert_solves(A, inverse, units, random_like(A, len(units)), group, blocks)


@pytest.mark.parametrize("settings", [{"penalty": 1e30}, {"modulus": 1e-14}], ids=str)
def test_held_values(settings, group):
    matrix, b, ramp = held_ramp(**settings)
    S, own, _ = shard(sparse(matrix, device=device_of(group)), group)
    x = tsolve.solve(S, torch.from_numpy(b[own]).to(S.device))
    assert_part(x.cpu(), torch.from_numpy(ramp), own)


@on_three_ranks
@pytest.mark.parametrize(("preconditioner", "blocks"), [("auto", "one empty"), ("amg", "uneven")])
@pytest.mark.parametrize("is_elastic", [False, True])
def test_null_spaces(is_elastic, preconditioner, blocks, group):
    matrix, nullspace = floating_body((5, 4)) if is_elastic else (graph_laplacian(8, weighted=True), "constant")
    A = sparse(matrix, device=device_of(group))
    inverse, b = torch.linalg.pinv(A.to_dense(), rtol=1e-10), random_like(A, A.shape[0])
    nullspace = nullspace.to(A.device) if is_elastic else nullspace
    assert_solves(A, inverse, torch.ones_like(b), b, group, blocks, nullspace, preconditioner=preconditioner)


@pytest.mark.parametrize("group", [("gloo", 3)], indirect=True)
def test_a_null_space_that_is_wrong_on_one_rank_is_refused_on_all(group):
    S, own, _ = shard(sparse(graph_laplacian(8, weighted=True)), group)
    b = torch.ones(64, dtype=torch.float64)[own]
    with pytest.raises(ValueError, match="not a null space"):
        tsolve.solve(S, b, nullspace=b + is_last(group))
    with pytest.raises(ValueError, match="nullspace must have shape"):
        tsolve.solve(S, b, nullspace=b[int(is_last(group)) :])
    with pytest.raises(ValueError, match="nullspace must be the same on all ranks"):
        tsolve.solve(S, b, nullspace=b if is_last(group) else "constant")
    with pytest.raises(tsolve.SolveError, match=r"singular.*nullspace="):
        tsolve.solve(S, b)
