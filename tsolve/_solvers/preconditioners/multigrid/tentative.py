"""The tentative prolongator T, which is the near-nullspace cut into aggregates."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels import kernels_for
from ..completion import reciprocal_or_zero
from .coarsening import Coarsening
from .grid import Matrix, take_blocks

# Added to a unit diagonal, so that a block which is singular has a Cholesky factor.
_SHIFT = 1e-8


class Basis(NamedTuple):
    """What follows from a level's near-nullspace."""

    first_vector: Tensor
    tentative: Tensor
    """T's (1, blocks, fine size, coarse size) values."""


def basis_of(way: Coarsening, nullspace: Tensor, eps: float) -> tuple[Basis, Tensor]:
    """With the near-nullspace of the next level."""
    coarse, own = way.coarse, way.aggregated
    T, R = _orthonormalised(way.members, coarse.arrival.count, nullspace, eps)
    blocks = T.view(1, own.shape[0], way.tiling.height, coarse.block)
    return Basis(nullspace[None, :, 0].contiguous(), take_blocks(blocks, own.rows)), coarse.gathered(R[None])[0]


def decoupled(way: Coarsening, basis: Basis, nullspace: Tensor, coarse: Matrix) -> tuple[Basis, Tensor]:
    """Another basis of each aggregate, in which the coarse matrix's diagonal blocks are diagonal. Where only a corner
    of an aggregate is stiff, its turns and shifts are otherwise so alike that no point smoother can tell them apart."""
    grid, arrival, m = coarse.grid, way.coarse.arrival, way.coarse.block
    S, identity = coarse.unit_scales().view(len(coarse.values), -1, m), torch.eye(m, device=nullspace.device)
    blocks = (take_blocks(coarse.values, grid.blocks_on_diagonal) * S[..., None] * S[..., None, :]).mean(0)
    L, failed = torch.linalg.cholesky_ex(((blocks + blocks.mH) / 2).where(identity == 0, 1 + _SHIFT))
    L = L.where((failed == 0)[:, None, None], identity)
    change = L.mH * (S[0, :, :, None] / S[0, :, None, :])
    inverse = torch.linalg.solve_triangular(change, identity.to(L.dtype).expand_as(L), upper=True)
    own = way.aggregated.cols - (0 if grid.gathers else arrival.first)
    T = torch.einsum("bik,bkj->bij", basis.tentative[0], inverse[own])[None].contiguous()
    return basis._replace(tentative=T), (change @ nullspace.view(-1, m, m)).flatten(0, 1)


def _orthonormalised(members: Tensor, count: int, nullspace: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The (n, m) rows of a T with orthonormal columns, and the coarse near-nullspace R with T R = the fine one.

    `members` has each unknown's aggregate, or −1 for a row of zeros. This is Gram-Schmidt, twice over and in all the
    aggregates at once. A vector that depends on the earlier ones there, to within rounding by eps, leaves a column
    of zeros.
    """
    (n, m), rows = nullspace.shape, (members >= 0).nonzero().squeeze(1)
    T, R = nullspace.new_zeros(n, m), nullspace.new_zeros(m, m, count)
    if not len(rows):
        return T, R.view(count * m, m)
    owners, order = members[rows].sort(stable=True)
    vectors, in_order = nullspace[rows[order]].mT.contiguous(), torch.arange(len(rows), device=rows.device).int()
    runs = torch.searchsorted(owners, torch.arange(count + 1, device=rows.device), out_int32=True)

    def dots(u: Tensor, v: Tensor) -> Tensor:
        return kernels_for(u.device).sum_runs(u.conj() * v, in_order, runs)

    for j, vector in enumerate(vectors.split(1)):
        size = dots(vector, vector).real.sqrt()
        for _ in range(2 if j else 0):
            R[:j, j] += (overlaps := dots(vectors[:j], vector))
            vector -= (overlaps.index_select(1, owners) * vectors[:j]).sum(0)
        left = dots(vector, vector).real.sqrt()
        R[j, j] = left = (left * (left > eps**0.75 * size))[0]
        vector *= reciprocal_or_zero(left)[owners]
    return T.index_copy_(0, rows[order], vectors.mT), R.permute(2, 0, 1).reshape(count * m, m)
