"""The finest level: the user's matrix as one of blocks between nodes, in the pattern's internal order."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.blocks import pattern_of_blocks
from ...._kernels.indexing import expand_starts
from ...._kernels.portable import widen
from ...._operators.ranks import ALONE
from ...._operators.stored import StoredOperator
from ...._sparse.indices.bandwidth import Order
from ..completion import sorted_structure
from .fields import Arrangement, Numbering
from .grid import Grid, Matrix, grid_of
from .partition import Partition, starts_of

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
        return grid.matrix(blocks)

    def in_slots(self, x: Tensor) -> Tensor:
        """From (systems, the rank's unknowns, …) to the same for the grid, with zeros in the empty slots."""
        arrival, block = self.grid.arrival, self.grid.block
        if self.slots is not None:
            x = x.new_zeros(len(x), arrival.count * block, *x.shape[2:]).index_copy_(1, self.slots, x)
        return self.grid.gathered(x)


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.unique` with its inverse, but quick for keys that come in runs or in order."""
    keys, in_runs = keys.unique_consecutive(return_inverse=True)
    if (keys[1:] > keys[:-1]).all():
        return keys, in_runs.int()
    keys, inverse = keys.unique(return_inverse=True)
    return keys, inverse.int()[in_runs]


def _from_dense_blocks(A: StoredOperator, block: int, order: Order | None) -> Nodes | None:
    """If the pattern is made of these blocks, they need no sorting. None if one is missing from the diagonal."""
    csr, _, entries = (A.structure.by_rows.sorting.csr, None, None) if order is None else A.structure.reordered(order)
    starts, cols = pattern_of_blocks(csr, block)
    rows, count = expand_starts(starts, len(cols)), len(starts) - 1
    if int((rows == cols).sum()) < count:
        return None
    if block > 1:
        # A row of ℓ blocks that starts at block s starts at entry s b². Its k-th block starts k b later, and each
        # further row of that block ℓ b later again.
        begins, lengths = starts.index_select(0, rows), starts.diff().index_select(0, rows)
        within = torch.arange(block).to(cols)
        firsts = block * (torch.arange(len(cols), dtype=cols.dtype, device=cols.device) + (block - 1) * begins)
        places = ((firsts[:, None] + block * lengths[:, None] * within)[..., None] + within).flatten()
        entries = places if entries is None else entries.index_select(0, places)
    grid = Grid(sorted_structure(rows, cols, (count, count)), Partition.whole(count, cols.device), block)
    return Nodes(grid, None if order is None else order.places.long(), None, entries, has_gaps=False)


def _from_slots(A: StoredOperator, slots: Tensor, block: int, order: Order | None) -> Nodes:
    n, device = len(slots), slots.device
    count = int(slots.max()) // block + 1 if n else 0
    places = torch.arange(n, device=device) if order is None else order.places.long()
    if order is not None:  # A node goes where its first unknown does.
        firsts = places.new_zeros(count).scatter_reduce_(0, slots // block, places, "amin", include_self=False)
        slots = firsts.argsort().argsort()[slots // block] * block + slots % block
    starts = starts_of(count, A.ranks)
    first, total = int(starts[A.ranks.rank]), max(1, int(starts[-1]))

    # A block's key is its position in the rank's rows, counted in row-major order.
    rows, cols, of_columns = A.whole_row_indices(slots + first * block)
    chunks = list(zip(rows.split(_CHUNK), cols.split(_CHUNK), strict=True))
    of_rows, of_cols = slots // block * total, of_columns // block
    found = [_distinct(of_rows.index_select(0, i).add_(of_cols.index_select(0, j))) for i, j in chunks]
    keys = _distinct(torch.cat([own for own, _ in found]))[0]
    if int((keys // total + first == keys % total).sum()) < count:
        keys = torch.cat((keys, torch.arange(count, device=device) * (total + 1) + first)).unique()
    if A.ranks.anywhere(len(keys) * block**2 >= 2**31):
        raise ValueError(f"with blocks of {block} × {block}, multigrid's matrix would have 2³¹ entries or more")

    sources, done = rows.new_full((len(keys) * block**2,), len(rows)), 0
    of_rows, of_cols = (slots % block * block).int(), (of_columns % block).int()
    for (i, j), (own, inverse) in zip(chunks, found, strict=True):
        targets = (block**2 * torch.searchsorted(keys, own, out_int32=True)).index_select(0, inverse)
        targets += of_rows.index_select(0, i).add_(of_cols.index_select(0, j))
        sources[targets], done = torch.arange(done, done + len(i), dtype=rows.dtype, device=device), done + len(i)
    grid = grid_of(sorted_structure(keys // total, keys % total, (count, total)), block, starts, A.ranks, rows[:0])
    if order is None and torch.equal(slots, torch.arange(count * block, device=device)):
        return Nodes(grid, None, None, sources, has_gaps=len(sources) > len(rows))
    places = places.new_full((count * block,), -1).index_copy_(0, slots, places).int()
    return Nodes(grid, slots, places, sources, has_gaps=len(sources) > len(rows))


def nodes_of(A: StoredOperator, numbering: Numbering) -> Nodes:
    (block, arrangement), order = numbering, A.structure.internal_order
    is_by_node = A.ranks is ALONE and arrangement is Arrangement.BY_NODE
    is_dense = is_by_node and block in (1, A.structure.by_rows.profile.block)
    if is_dense and (nodes := _from_dense_blocks(A, block, order)):
        return nodes
    return _from_slots(A, numbering.slots(A), block, order)
