"""The ways in which users write a pattern down. Each takes its index tensors and then its sizes.

A member's indices are checked against its own sizes first: once offset, a bad one would land in a neighbour.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from ..._torch.untracked import untracked, unwrap
from .members import Coordinates, join
from .validation import check_range, check_starts

Notation = Callable[..., Coordinates]


def read(notation: Notation, indices: Sequence[Tensor], sizes: Sequence[int]) -> Coordinates:
    with untracked(indices[0].device):
        return notation(*map(unwrap, indices), *sizes)


def coordinates(rows: Tensor, cols: Tensor, height: int, width: int) -> Coordinates:
    return Coordinates(rows, cols, (height, width))


def member_coordinates(members: Tensor, rows: Tensor, cols: Tensor, count: int, height: int, width: int) -> Coordinates:
    check_range("members", members, count)
    check_range("rows", rows, height)
    check_range("cols", cols, width)
    return join(members, rows, cols, count, height, width)


def stacked_coordinates(indices: Tensor, *shape: int) -> Coordinates:
    """torch's COO, with one row of indices for each dimension."""
    *batch, height, width = shape
    if not batch:
        return coordinates(indices[0], indices[1], height, width)
    members = torch.zeros_like(indices[0])
    for axis, size in enumerate(batch):
        check_range(f"indices[{axis}]", indices[axis], size)
        members = members * size + indices[axis]
    return member_coordinates(members, indices[-2], indices[-1], math.prod(batch), height, width)


def compressed(starts: Tensor, cols: Tensor, height: int, width: int) -> Coordinates:
    """CSR, with any batch dimensions in front. Members that all have one pattern give just that pattern."""
    if starts.shape[:-1] != cols.shape[:-1]:
        raise ValueError(f"crow of shape {tuple(starts.shape)} and cols of shape {tuple(cols.shape)} differ in batch")
    count, entries = cols.shape[:-1].numel(), cols.shape[-1]
    check_starts("crow", starts, height, entries)
    check_range("cols", cols, width)
    if (one_starts := shared(starts)) is not None and (one_cols := shared(cols)) is not None:
        return coordinates(expand_starts(one_starts, entries), one_cols, height, width)
    rows = torch.repeat_interleave(starts.diff().flatten().long(), output_size=count * entries)
    offsets = torch.arange(count, device=cols.device).unsqueeze(1) * width
    return Coordinates(rows, (cols.flatten(0, -2) + offsets).flatten(), (count * height, count * width), count)


def blocked(
    starts: Tensor, others: Tensor, height: int, width: int, down: int, across: int, by_rows: int
) -> Coordinates:
    """BSR, or else BSC, with blocks of `down` × `across`."""
    if height % down or width % across:
        raise ValueError(f"blocks of shape {(down, across)} do not tile a matrix of shape {(height, width)}")
    if by_rows:
        rows, cols, _, count = compressed(starts, others, height // down, width // across)
    else:
        cols, rows, _, count = compressed(starts, others, width // across, height // down)
    return Coordinates(*expand_blocks(rows.long(), cols.long(), (down, across)), (count * height, count * width), count)


def elements(dofs: Tensor, size: int) -> Coordinates:
    """Each row of `dofs` couples all its unknowns to each other."""
    check_range("dofs", dofs, size)
    rows, cols = torch.broadcast_tensors(dofs.unsqueeze(2), dofs.unsqueeze(1))
    return coordinates(rows.flatten(), cols.flatten(), size, size)


def shared(indices: Tensor) -> Tensor | None:
    """The last dimension, if it is the same all through the others."""
    if indices.ndim == 1:
        return indices
    members = indices.flatten(0, -2)
    return members[0] if len(members) and bool((members == members[0]).all()) else None


def expand_blocks(rows: Tensor, cols: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From the positions of blocks to those of their entries, each block in row-major order."""
    down, across = (torch.arange(size, dtype=cols.dtype, device=cols.device) for size in block)
    rows, cols = rows[:, None, None] * block[0] + down[:, None], cols[:, None, None] * block[1] + across
    rows, cols = torch.broadcast_tensors(rows, cols)
    return rows.flatten(), cols.flatten()
