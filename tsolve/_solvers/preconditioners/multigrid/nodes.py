"""The finest level: the user's matrix as one of blocks between nodes, in the pattern's internal order."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.portable import widen
from ...._operators.stored import StoredOperator
from ...._sparse.indices.bandwidth import internal_order
from ..completion import narrow_structure
from .fields import Numbering
from .grid import Grid, Matrix, grid_of
from .partition import starts_of

# The entries are sorted into blocks this many at a time, which bounds the memory.
_CHUNK = 2**24


class Nodes(NamedTuple):
    grid: Grid
    slots: Tensor | None
    """Of each of the user's unknowns."""
    places: Tensor | None
    """For each slot, its place in a vector that is in the internal order, or −1 if it is empty."""
    sources: Tensor | None
    """For each number of each block, its entry of A, or one past their end. All three are None for 0, 1, 2, …"""
    has_gaps: bool

    def matrix(self, values: Tensor) -> Matrix:
        """From the operator's `whole_rows`."""
        grid = self.grid
        if self.sources is not None:
            padded = torch.nn.functional.pad(values, (0, 1)) if self.has_gaps else values
            values = grid.kernels.take(padded, self.sources)
        blocks = widen(values).view(len(values), values.shape[1] // grid.block**2, grid.block, grid.block)
        return Matrix(grid, grid.arriving_blocks.extended(blocks))

    def in_slots(self, x: Tensor) -> Tensor:
        """From (systems, the rank's unknowns, …) to the same for the grid, with zeros in the empty slots."""
        arrival, block = self.grid.arrival, self.grid.block
        if self.slots is not None:
            x = x.new_zeros(len(x), arrival.count * block, *x.shape[2:]).index_copy_(1, self.slots, x)
        return x if arrival is self.grid.nodes else arrival.extended(x, block)


def _unless_counting(indices: Tensor, count: int) -> Tensor | None:
    return None if torch.equal(indices, torch.arange(count, dtype=indices.dtype, device=indices.device)) else indices


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.unique` with its inverse, but quick for keys that come in runs or in order."""
    keys, in_runs = keys.unique_consecutive(return_inverse=True)
    if (keys[1:] > keys[:-1]).all():
        return keys, in_runs.int()
    keys, inverse = keys.unique(return_inverse=True)
    return keys, inverse.int()[in_runs]


def nodes_of(A: StoredOperator, numbering: Numbering) -> Nodes:
    slots, block, order = numbering.slots(A), numbering.block, internal_order(A.structure)
    n, device = len(slots), slots.device
    count = int(slots.max()) // block + 1 if n else 0
    places = torch.arange(n, device=device) if order is None else order.places.long()
    if order is not None:  # A node goes where its first unknown does.
        firsts = places.new_zeros(count).scatter_reduce_(0, slots // block, places, "amin", include_self=False)
        slots = firsts.argsort().argsort()[slots // block] * block + slots % block
    starts = starts_of(count, A.ranks)
    first, total = int(starts[A.ranks.rank]), max(1, int(starts[-1]))

    rows, cols, of_columns = A.whole_row_indices(slots + first * block)
    (row_keys, row_offsets), (col_keys, col_offsets) = (
        (slots // block * total, (slots % block * block).int()),
        (of_columns // block, (of_columns % block).int()),
    )
    chunks = list(zip(rows.split(_CHUNK), cols.split(_CHUNK), strict=True))
    found = [_distinct(row_keys.index_select(0, i).add_(col_keys.index_select(0, j))) for i, j in chunks]
    diagonal = torch.arange(count, device=device) * (total + 1) + first
    keys = _distinct(torch.cat([own for own, _ in found]))[0]
    if int((keys // total + first == keys % total).sum()) < count:
        keys = torch.cat((keys, diagonal)).unique()
    if len(keys) * block**2 >= 2**31:
        raise ValueError(f"with blocks of {block} × {block}, multigrid's matrix would have 2³¹ entries or more")

    sources, done = rows.new_full((len(keys) * block**2,), len(rows)), 0
    for (i, j), (own, inverse) in zip(chunks, found, strict=True):
        targets = (block**2 * torch.searchsorted(keys, own, out_int32=True)).index_select(0, inverse)
        targets += row_offsets.index_select(0, i).add_(col_offsets.index_select(0, j))
        sources[targets], done = torch.arange(done, done + len(i), dtype=rows.dtype, device=device), done + len(i)

    grid = grid_of(narrow_structure(keys // total, keys % total, (count, total)), block, starts, A.ranks, rows[:0])
    places = places.new_full((count * block,), -1).index_copy_(0, slots, places).int()
    is_whole = count * block == n
    return Nodes(
        grid,
        _unless_counting(slots, n) if is_whole else slots,
        _unless_counting(places, n),
        _unless_counting(sources, len(rows)) if len(sources) == len(rows) else sources,
        len(sources) > len(rows),
    )
