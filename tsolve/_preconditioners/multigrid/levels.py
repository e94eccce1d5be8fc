"""The numbers of a hierarchy, on the patterns of its coarsenings."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.portable import widen
from ..._pattern.structure import Structure
from ..swept import Completion, on_adjoint, reciprocal_or_zero
from .coarsening import Coarsening, coarsen, filtered_values, l1_diagonal

# A level with at most this many unknowns is solved by its dense inverse.
_FEW_UNKNOWNS = 200


class Transfer(NamedTuple):
    structure: Structure
    values: Tensor
    adjoint_values: Tensor


class Level(NamedTuple):
    structure: Structure
    values: Tensor
    weights: Tensor
    """The smoother's D⁻¹."""
    prolongator: Transfer | None = None
    inverse: Tensor | None = None


def _multiply(c: Structure, a: Structure, a_values: Tensor, b: Structure, b_values: Tensor) -> Tensor:
    at_c, at_a, at_b = (structure.by_rows.sorting.csr for structure in (c, a, b))
    return c.by_rows.kernels.multiply_sparse(c.rows, at_c, at_a, a_values, at_b, b_values)


def _descend(fine: Completion, values: Tensor, way: Coarsening) -> tuple[Level, Tensor]:
    """The level, and the values of the next."""
    A, F, P = fine.structure, way.filtered.structure, way.prolongator
    weights = reciprocal_or_zero(l1_diagonal(fine, values))
    filtered = filtered_values(fine, way.filtered, way.nullspace, values)
    of_filtered = weights if filtered is values else reciprocal_or_zero(l1_diagonal(way.filtered, filtered))
    smoother = F.by_rows.take((-way.damping * of_filtered).to(values.dtype), F.rows).mul_(filtered)
    smoother.index_add_(1, way.filtered.diagonal, torch.ones_like(weights, dtype=values.dtype))

    p = _multiply(P, F, smoother, way.tentative, way.tentative_values.expand(len(values), -1).contiguous())
    transfer = Transfer(P, p, on_adjoint(P, p))
    applied = _multiply(way.applied, A, values, P, p)
    coarse = _multiply(way.coarse.structure, P.transposed(), transfer.adjoint_values, way.applied, applied)
    return Level(A, values, weights.to(values.dtype), transfer), coarse


def _last(pattern: Completion, values: Tensor) -> Level:
    """The diagonal is enlarged a little, so that a singular matrix has an inverse too, and a positive definite one."""
    A, n, diagonal = pattern.structure, pattern.structure.shape[0], l1_diagonal(pattern, values)
    level = Level(A, values, reciprocal_or_zero(diagonal).to(values.dtype))
    if n > _FEW_UNKNOWNS:
        return level
    dense = widen(values.new_zeros(len(values), n, n))
    dense[:, A.rows, A.cols] = widen(values)
    dense.diagonal(0, 1, 2).add_((torch.finfo(values.dtype).eps ** 0.75 * diagonal).where(diagonal > 0, 1))
    return level._replace(inverse=torch.linalg.inv_ex(dense).inverse.to(values.dtype))


def refresh(fine: Completion, values: Tensor, ways: list[Coarsening]) -> list[Level]:
    levels = []
    for way in ways:
        level, values = _descend(fine, values, way)
        levels.append(level)
        fine = way.coarse
    return [*levels, _last(fine, values)]


def build(fine: Completion, values: Tensor, nullspace: Tensor, block: int) -> tuple[list[Level], list[Coarsening]]:
    levels, ways = [], []
    while len(nullspace) > _FEW_UNKNOWNS and (found := coarsen(fine, values, nullspace, block)) is not None:
        way, nullspace = found
        level, values = _descend(fine, values, way)
        levels.append(level)
        ways.append(way)
        fine, block = way.coarse, nullspace.shape[1]
    return [*levels, _last(fine, values)], ways
