"""The numbers of a hierarchy, on the patterns of its coarsenings.

An equilibrated matrix is scaled anew for each set of values, so the coarsenings are kept in the user's units. `units`
then holds the (copies, n) factors that bring a vector from those to the finest level's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels import kernels_for
from ...._kernels.portable import widen
from ...._kernels.readback import Reader
from ...._sparse.indices.structure import Structure
from ..completion import Completion, l1_diagonal, on_adjoint, reciprocal_or_zero
from . import strength
from .coarsening import Coarsening, coarsen, filtered_values, first_vector

# A level with at most this many unknowns is solved by its dense inverse.
_FEW_UNKNOWNS = 200

# Its singular values from this share of the largest are inverted, whatever the rounding errors.
_NEVER_NOISE = 1e-3

_PROJECTOR_POWER = 8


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


def _descend(fine: Completion, values: Tensor, way: Coarsening, units: Tensor | None) -> tuple[Level, Tensor]:
    """The level, and the values of the next."""
    A, F, P = fine.structure, way.filtered.structure, way.prolongator
    weights = reciprocal_or_zero(l1_diagonal(fine, values))
    filtered = filtered_values(fine, way.filtered, way.nullspace, values, units)
    of_filtered = weights if filtered is values else reciprocal_or_zero(l1_diagonal(way.filtered, filtered))
    smoother = F.by_rows.take((-way.damping * of_filtered).to(values.dtype), F.rows).mul_(filtered)
    smoother.index_add_(1, way.filtered.diagonal, torch.ones_like(weights, dtype=values.dtype))

    tentative = way.tentative_values.expand(len(values), -1)
    if units is not None:
        tentative = tentative * way.tentative.by_rows.take(units, way.tentative.rows)
    p = _multiply(P, F, smoother, way.tentative, tentative.contiguous())
    transfer = Transfer(P, p, on_adjoint(P, p))
    applied = _multiply(way.applied, A, values, P, p)
    coarse = _multiply(way.coarse.structure, P.transposed(), transfer.adjoint_values, way.applied, applied)
    return Level(A, values, weights.to(values.dtype), transfer), coarse


def _last(pattern: Completion, values: Tensor, finest: int, reader: Reader) -> Level:
    """`finest` is the number of unknowns on the first level, whose rounding errors gather here."""
    A, n, diagonal = pattern.structure, pattern.structure.shape[0], l1_diagonal(pattern, values)
    level = Level(A, values, reciprocal_or_zero(diagonal).to(values.dtype))
    if n > _FEW_UNKNOWNS:
        return level
    dense = widen(values.new_zeros(len(values), n, n))
    dense[:, A.rows, A.cols] = widen(values)
    dense.diagonal(0, 1, 2).add_(diagonal == 0)
    roots = widen(diagonal).where(diagonal > 0, 1).rsqrt()
    scales = roots[:, :, None] * roots[:, None, :]
    eps = torch.finfo(values.dtype).eps
    inverse = _bounded_inverse(dense * scales, min(max(eps**0.75, eps * finest / n), _NEVER_NOISE), reader)
    return level._replace(inverse=(inverse * scales).to(values.dtype))


def _bounded_inverse(dense: Tensor, least: float, reader: Reader) -> Tensor:
    """Of matrices whose norms are about 1. On eigenvectors whose values are well under `least` it is the identity.

    Inverting those would blow up whatever noise b has in the null space, and could give them either sign. A power of
    least (A + least I)⁻¹ is nearly the projector on them, so it is added to A.
    """
    invert = kernels_for(dense.device).invert
    inverse = invert(dense)
    is_suspect = ~(torch.linalg.matrix_norm(inverse) * least < 1)
    if not reader.holds(_bounded_inverse, is_suspect.any()):
        return inverse
    shifted = dense + least * torch.eye(dense.shape[-1], dtype=dense.dtype, device=dense.device)
    projector = torch.linalg.matrix_power(least * invert(shifted), _PROJECTOR_POWER)
    return invert(dense + projector).nan_to_num_(0, 0, 0).where(is_suspect[:, None, None], inverse)


def refresh(
    fine: Completion, values: Tensor, units: Tensor | None, ways: list[Coarsening], reader: Reader
) -> list[Level]:
    levels, finest = [], fine.structure.shape[0]
    for way in ways:
        level, values = _descend(fine, values, way, units)
        levels.append(level)
        fine, units = way.coarse, None
    return [*levels, _last(fine, values, finest, reader)]


def build(
    fine: Completion, values: Tensor, units: Tensor | None, nullspace: Tensor, block: int, reader: Reader
) -> tuple[list[Level], list[Coarsening]]:
    levels, ways, finest = [], [], len(nullspace)
    is_stretched = block == nullspace.shape[1] == 1 and strength.is_stretched(
        fine, values, first_vector(nullspace, units)
    )
    while len(nullspace) > _FEW_UNKNOWNS and (found := coarsen(fine, values, units, nullspace, block, is_stretched)):
        way, nullspace = found
        level, values = _descend(fine, values, way, units)
        levels.append(level)
        ways.append(way)
        fine, block, units = way.coarse, nullspace.shape[1], None
    return [*levels, _last(fine, values, finest, reader)], ways
