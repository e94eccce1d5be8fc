"""Selected inversion, as `host/invert.py` describes it."""

import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ... import kernels_for
from ..analysis import Analysis
from ..layout import Kind
from .batches import Batch, walk_down


def both_sides(batch: Batch, panels: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """From (copies, sides, values) to (copies, fronts, size, width) for each side."""
    own = batch.read(panels)
    return own[:, 0], own[:, 0].conj() if kind.is_hermitian else own[:, -1]


def at_pivots(batch: Batch, vectors: Tensor) -> Tensor:
    """From (copies, n) to (copies, fronts, width), with zeros as padding."""
    return vectors[:, batch.pivots.clamp(max=vectors.shape[1] - 1)].masked_fill_(batch.is_padding[:, : batch.width], 0)


def scaled_values(analysis: Analysis, values: Tensor, scales: Tensor) -> Tensor:
    """R A C, from the (copies, 2, n) scales of A's rows and columns."""
    if (key := (scaled_values, values.device)) not in analysis.kept:
        with untracked(values.device):
            analysis.kept.setdefault(key, torch.from_numpy(analysis.coordinates()).to(values.device))
    kernels_for(values.device).in_use(coordinates := analysis.kept[key])
    return (values * scales[:, 0, coordinates[0]]).mul_(scales[:, 1, coordinates[1]])


def transposed_inverse(analysis: Analysis, kind: Kind, panels: Tensor, inverse_pivots: Tensor) -> Tensor:
    """Y = A⁻ᵀ at the entries of the matrix that was factored. With Wₛ = Zₛ D⁻¹ Hₛᵀ for each block of pivots,

    Y₂₁ = −Y₂₂ W₁,    Y₁₂ = −W₀ᵀ Y₂₂    and    Y₁₁ = H₀ D⁻¹ H₁ᵀ − Y₁₂ W₁.
    """
    result = panels.new_empty(len(panels), analysis.given_entries)
    for batch, Y in walk_down(analysis, result):
        (lower, upper), negated = both_sides(batch, panels, kind), at_pivots(batch, inverse_pivots).neg_()
        for block, rest in reversed(batch.blocks):
            first, second = (side[..., block, block] * negated[..., None, block] for side in (lower, upper))
            minus_W1 = upper[..., rest, block] @ second.mT
            Y[..., rest, block] = Y[..., rest, rest] @ minus_W1
            Y[..., block, rest] = first @ lower[..., rest, block].mT @ Y[..., rest, rest]
            Y[..., block, block] = Y[..., block, rest] @ minus_W1 - first @ upper[..., block, block].mT
    return result
