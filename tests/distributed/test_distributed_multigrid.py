"""One multigrid hierarchy across the ranks, beside that of one process."""

from unittest import mock

import pytest
import torch
from problems import nodes_of, random_like
from sharding import assert_part, device_of, on_three_ranks, shard

import tsolve
from tsolve import gallery
from tsolve._solvers.preconditioners.multigrid import grid, precision


def gathering_at(entries):
    """So that a small problem has several levels that are shared out, as a large one does."""
    return mock.patch.multiple(grid, _GATHERED_ON_CPU=entries, _GATHERED_ON_GPU=entries)


def steps_and_gradient(A, b, **options):
    x, info = tsolve.solve_ex(A, b, **options)
    (gradient,) = torch.autograd.grad(x, A.values, b.expand_as(x))
    assert info.converged.all() and info.preconditioner == "amg"
    return int(torch.maximum(info.iterations, info.adjoint.iterations).max()), x.detach(), gradient


def assert_like_one_process(A, group, blocks, *, points=None, allowed=1.3, **options):
    A, b = A.with_values(A.values.requires_grad_()), random_like(A, A.shape[-1])
    size = 1 if points is None else points.shape[1]
    S, own, entries = shard(A, group, blocks, size)
    whole = part = options
    if points is not None:
        whole, part = (
            {"preconditioner": tsolve.AMG(coordinates=p)}
            for p in (points, points[own.start // size : own.stop // size])
        )
    steps, x, gradient = steps_and_gradient(A, b, **whole)
    for _ in range(2):  # The second solve refreshes the levels.
        found = steps_and_gradient(S, b[own], **part)
        assert found[0] <= allowed * steps
        assert_part(found[1], x, (..., own), 1e-5)
        assert_part(found[2], gradient, (..., entries), 1e-5)


@pytest.mark.parametrize("shape", [(90, 90), (20, 20, 20)])
def test_diffusion_takes_about_the_steps_of_one_process(shape, group):
    with gathering_at(3000):
        assert_like_one_process(gallery.poisson(shape, device=device_of(group)), group, "even", preconditioner="amg")


@pytest.mark.parametrize("shape", [(60, 20), (24, 6, 6)])
def test_so_does_elasticity(shape, group):
    A, points = gallery.elasticity(shape, device=device_of(group)), nodes_of(shape).to(device_of(group))
    with gathering_at(20_000):
        assert_like_one_process(A, group, "uneven", points=points)


@on_three_ranks
@pytest.mark.parametrize("entries", [0, 3000, 10**6], ids=["never gathered", "gathered", "gathered at once"])
def test_a_batch_in_odd_units_and_single_precision_with_an_empty_rank(entries, group):
    A = gallery.poisson((40, 40), torch.randn(2, 40, 40, dtype=torch.float64).exp(), device=device_of(group))
    A = A * torch.tensor([1e-24, -3e-24], dtype=A.dtype, device=A.device)[:, None, None]
    A, _ = tsolve.dirichlet(A, torch.zeros(2, 1600).to(A.values), torch.arange(0, 1600, 97, device=A.device))
    with gathering_at(entries), mock.patch.object(precision, "_FEWEST_ENTRIES", 0):
        assert_like_one_process(A, group, "one empty", allowed=1.5, method="cg", preconditioner="amg")


@on_three_ranks
def test_the_adjoint_of_a_pattern_that_is_not_symmetric(group):
    A = gallery.convection_diffusion((50, 50), (0.1, 0.2), device=device_of(group))
    ahead = tsolve.SparseMatrix(
        tsolve.Pattern(*torch.arange(2500).to(A.device).unfold(0, 2400, 100), A.shape), A.values.new_full((2400,), 1)
    )
    A = (A + 0.2j * (tsolve.eye(2500, dtype=A.dtype, device=A.device) - ahead)).coalesce()
    with gathering_at(1000):
        assert_like_one_process(A, group, "uneven", method="gmres", preconditioner="amg")


@on_three_ranks
def test_auto_counts_the_unknowns_of_all_ranks(group):
    side = 24 if device_of(group).type == "cpu" else 40
    assert_like_one_process(gallery.poisson((side, side, side), device=device_of(group)), group, "even")


@on_three_ranks
def test_auto_recognises_elasticity_whose_nodes_are_split_between_ranks(group):
    A = gallery.elasticity((26, 20, 20) if device_of(group).type == "cuda" else (25, 20, 19), device=device_of(group))
    assert_like_one_process(A, group, "uneven", allowed=1.5)
