"""The direct solve on the coarsest level, by a dense inverse in double precision."""

import torch
from torch import Tensor

from ...._kernels import kernels_for
from ...._kernels.readback import Reader
from .grid import Grid, Matrix

# Beyond the first of these sizes, n³ may be this many times the entries of the finest level, up to the second.
_ALWAYS_INVERTED, _NEVER_INVERTED, _CUBE_FOR_AN_ENTRY = 200, 1500, 24

# Singular values from this share of the largest are inverted, whatever the rounding errors.
_NEVER_NOISE = 1e-3

_PROJECTOR_POWER = 8


def is_small_enough(grid: Grid, finest_entries: int) -> bool:
    most = min(max(_ALWAYS_INVERTED, (_CUBE_FOR_AN_ENTRY * finest_entries) ** (1 / 3)), _NEVER_INVERTED)
    return grid.nodes.is_whole and grid.unknowns <= most


def scaled_inverse(A: Matrix, scales: Tensor, finest: int, eps: float, reader: Reader) -> Tensor:
    """Of S A S, for these scales. The rounding errors of the finest level's unknowns gather here, each about eps."""
    systems, n = scales.shape
    dense = A.values.new_zeros(systems, n * n).index_copy_(1, A.grid.dense_places, A.values.flatten(1))
    dense = dense.view(systems, n, n)
    dense.mul_(scales[:, :, None]).mul_(scales[:, None, :]).diagonal(0, 1, 2).add_(scales == 0)
    return _bounded_inverse(dense, min(max(eps**0.75, eps * finest / n), _NEVER_NOISE), reader)


def _bounded_inverse(dense: Tensor, least: float, reader: Reader) -> Tensor:
    """Of matrices whose norms are about 1. On eigenvectors whose values are well under `least` it is the identity.

    Inverting those would blow up whatever noise b has in the null space, and could give them either sign. A power of
    least (A + least I)⁻¹ is nearly the projector on them, so it is added to A.
    """
    invert = kernels_for(dense.device).invert
    inverse = invert(dense)
    norms = torch.linalg.vector_norm(inverse, dim=(1, 2))
    if not reader.decide(_bounded_inverse, norms, lambda found: int(not (found < 1 / least).all())):
        return inverse
    shifted = dense + least * torch.eye(dense.shape[-1], dtype=dense.dtype, device=dense.device)
    projector = torch.linalg.matrix_power(least * invert(shifted), _PROJECTOR_POWER)
    return invert(dense + projector).nan_to_num_(0, 0, 0).where(~(norms < 1 / least)[:, None, None], inverse)
