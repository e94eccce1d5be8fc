"""Matrices of dense blocks, in torch operations. Tiles are (systems, tiles, size, size), flattened."""

import torch
from torch import Tensor

from ..blocks import Lumping, ProductPattern, Relaxation
from ..indexing import Csr, expand_starts


def blocks_times(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    terms = (values * x.unflatten(1, (-1, 1, values.shape[3]))[:, csr.cols]).sum(-1)
    sums = terms.new_zeros(len(values), len(csr.starts) - 1, values.shape[2])
    return sums.index_add_(1, expand_starts(csr.starts, len(csr.cols)), terms).flatten(1)


def unit_scales(diagonal: Tensor) -> Tensor:
    """The S that gives S A S a diagonal of modulus 1, where it is not zero."""
    return diagonal.abs().rsqrt_().nan_to_num_(posinf=1)


def relaxation(
    csr: Csr, values: Tensor, diagonal: Tensor, shift: int, damping: float, lumping: Lumping | None
) -> Relaxation:
    size, rows, S = values.shape[2], expand_starts(csr.starts, len(csr.cols)), unit_scales(diagonal)
    own = slice(shift * size, (shift + len(csr.starts) - 1) * size)
    is_diagonal = (rows + shift == csr.cols)[:, None, None]
    D = blocks_times(csr, values.abs(), S) / S[:, own]
    roots, scales, is_kept = D.sqrt(), D.rsqrt().nan_to_num_(0, 0), torch.ones_like(is_diagonal)
    if not damping:
        return Relaxation(roots, scales, None)
    if lumping is not None:
        is_kept, v = (lumping.places >= 0)[:, None, None], lumping.vector
        lost = (blocks_times(csr, values * ~is_kept, v) / v[:, own]).nan_to_num_(0, 0, 0)
        values = values * is_kept + lost[:, rows, None, None] * is_diagonal
        D = blocks_times(csr, values.abs(), S) / S[:, own]
    weights = (damping / D).nan_to_num_(0, 0).unflatten(1, (-1, size, 1))[:, rows]
    step = is_diagonal * torch.eye(size, device=S.device) - weights * values
    return Relaxation(roots, scales, step[:, is_kept.flatten()])


def multiply_blocks(c: ProductPattern, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    (_, cols), rows, width, _ = c
    result = a_values.new_zeros(len(a_values), len(cols), a_values.shape[2], b_values.shape[3])
    places, a_rows = rows.long() * width + cols, expand_starts(a.starts, len(a.cols))
    lengths, step = b.starts.diff()[a.cols], 0
    while len(live := (lengths > step).nonzero().squeeze(1)):
        at, step = b.starts[a.cols[live]] + step, step + 1
        place = torch.searchsorted(places, a_rows[live].long() * width + b.cols[at])
        result.index_add_(1, place, a_values[:, live] @ b_values[:, at])
    return result


def tile_blocks(
    rows: Tensor, csr: Csr, values: Tensor, left: Tensor, right: Tensor, tile: int, dtype: torch.dtype
) -> Tensor:
    systems, blocks, height, width = values.shape
    scaled = values * left.unflatten(1, (-1, height, 1))[:, rows] * right.unflatten(1, (-1, 1, width))[:, csr.cols]
    down, across = height // tile, width // tile
    tiles = scaled.view(systems, blocks, down, tile, across, tile).transpose(3, 4).flatten(1, 3)
    rows_of_tiles = (rows[:, None] * down + torch.arange(down, device=rows.device)).repeat_interleave(across)
    return tiles[:, rows_of_tiles.argsort(stable=True)].flatten(1).to(dtype)
