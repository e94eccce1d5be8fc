"""Whether a cycle may run in single precision under an iteration in double.

Rounding a smooth correction leaves noise whose energy is about ε √κ times its own, for the condition number κ of the
scaled matrix (Tamstorf, Benzaken and McCormick, 2021). So single precision costs no steps until κ nears 1 / ε².
"""

import torch
from torch import Tensor

from ...._operators.stored import StoredOperator
from .levels import Level, Plan

# A smaller matrix stays in the cache, where half the bytes gain little.
_FEWEST_ENTRIES = 2**17

_MOST_CONDITION = 1e11

# One vector in single precision cannot hold the residuals of equations whose units differ by more than this.
_WIDEST_UNITS = 2.0**56


def suits_single_precision(levels: list[Level], plan: Plan, units: Tensor | None, inverse: Tensor | None) -> bool:
    """As far as this rank can tell."""
    finest = levels[0].A
    if finest.grid.nodes.ranks.count(finest.values[0].numel()) < _FEWEST_ENTRIES:
        return False
    # A coarse unknown stands for a vector v of the finest level. Its mass is vᴴ D v there, so mass over energy bounds κ
    # from below. That finds a stiff inclusion which has become one node, and the last level's inverse finds the rest.
    masses, bounds = (levels[0].roots * (1 if units is None else units)).square(), []
    for level, way, (_, T) in zip(levels[1:], plan.ways, plan.bases, strict=True):
        own, arrival, block = way.aggregated, way.coarse.arrival, way.coarse.block
        of_blocks = masses.view(len(masses), own.shape[0], T.shape[2], 1)[:, own.rows] * T.abs().square()
        masses = masses.new_zeros(len(masses), arrival.count, block)
        masses = masses.index_add_(1, own.cols - arrival.first, of_blocks.sum(2)).flatten(1)
        masses = way.coarse.gathered(masses)
        bounds.append(masses * level.scales.square())
    if bounds and inverse is not None:
        bounds.append((bounds[-1] * inverse.diagonal(0, 1, 2).abs()).sum(1))
    return not any(bool((bound > _MOST_CONDITION).any()) for bound in bounds)


def has_extreme_units(A: StoredOperator) -> bool:
    """As with a penalty of 1e60. That may change with the values while the aggregates stay."""
    if (scaling := A.scaling) is None:
        return False
    factors, largest = scaling.columns, A.ranks.largest
    return A.reader.holds(has_extreme_units, (largest(factors) * largest(1 / factors) > _WIDEST_UNITS).any())


def in_single_precision(dtype: torch.dtype) -> torch.dtype:
    return torch.complex64 if dtype.is_complex else torch.float32
