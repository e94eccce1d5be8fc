"""Matrices of dense blocks, in torch operations. Tiles are (systems, tiles, size, size), flattened."""

import torch
from torch import Tensor

from ..indexing import Csr, expand_starts


def blocks_times(csr: Csr, values: Tensor, x: Tensor, *, moduli: bool = False) -> Tensor:
    factors = x.unflatten(1, (-1, 1, values.shape[3]))[:, csr.cols]
    terms = ((values.abs() if moduli else values) * factors).sum(-1)
    sums = terms.new_zeros(len(values), len(csr.starts) - 1, values.shape[2])
    return sums.index_add_(1, expand_starts(csr.starts, len(csr.cols)), terms).flatten(1)


def multiply_blocks(rows: Tensor, c: Csr, width: int, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    result = a_values.new_zeros(len(a_values), len(c.cols), a_values.shape[2], b_values.shape[3])
    places, a_rows = rows.long() * width + c.cols, expand_starts(a.starts, len(a.cols))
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
