"""The direct solve on the coarsest level, by a dense inverse in double precision."""

import torch
from torch import Tensor

from ...._kernels import kernels_for
from ...._kernels.readback import Reader
from .grid import Grid, Matrix

# Beyond the first of these sizes, n³ may be this many times the entries of the finest level, up to the second.
_ALWAYS_INVERTED, _NEVER_INVERTED, _CUBE_FOR_AN_ENTRY = 200, 1500, 4

# Singular values from this share of the largest are inverted, whatever the rounding errors.
_NEVER_NOISE = 1e-3

_PROJECTOR_POWER = 8


def is_small_enough(grid: Grid, finest_entries: int) -> bool:
    most = min(max(_ALWAYS_INVERTED, (_CUBE_FOR_AN_ENTRY * finest_entries) ** (1 / 3)), _NEVER_INVERTED)
    return grid.nodes.is_whole and grid.unknowns <= most


def scaled_inverse(A: Matrix, diagonal: Tensor, finest: int, eps: float, reader: Reader) -> Tensor:
    """Of D^-½ A D^-½. The rounding errors of the finest level's unknowns gather here, and each is about eps."""
    pattern, n, size, is_empty = A.grid.pattern, A.grid.unknowns, A.grid.block, diagonal == 0
    dense = A.values.new_zeros(len(diagonal), n, n)
    dense.view(len(dense), n // size, size, n // size, size).transpose(2, 3)[:, pattern.rows, pattern.cols] = A.values
    roots = (diagonal + is_empty).rsqrt_()
    dense.mul_(roots[:, :, None]).mul_(roots[:, None, :]).diagonal(0, 1, 2).add_(is_empty)
    return _bounded_inverse(dense, min(max(eps**0.75, eps * finest / n), _NEVER_NOISE), reader)


def _bounded_inverse(dense: Tensor, least: float, reader: Reader) -> Tensor:
    """Of matrices whose norms are about 1. On eigenvectors whose values are well under `least` it is the identity.

    Inverting those would blow up whatever noise b has in the null space, and could give them either sign. A power of
    least (A + least I)⁻¹ is nearly the projector on them, so it is added to A.
    """
    invert = kernels_for(dense.device).invert
    inverse = invert(dense)
    is_suspect = ~(torch.linalg.matrix_norm(inverse) < 1 / least)
    if not reader.holds(_bounded_inverse, is_suspect.any()):
        return inverse
    shifted = dense + least * torch.eye(dense.shape[-1], dtype=dense.dtype, device=dense.device)
    projector = torch.linalg.matrix_power(least * invert(shifted), _PROJECTOR_POWER)
    return invert(dense + projector).nan_to_num_(0, 0, 0).where(is_suspect[:, None, None], inverse)
