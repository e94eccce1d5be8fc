"""The fronts of a tree in padded batches, and the two walks through them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ... import kernels_for
from ..analysis import Analysis
from ..layout import PIVOT_BLOCK, Array
from ..symbolic.fronts import starts_of
from ..symbolic.stacks import depths_of

# A batch's temporaries are a few times its fronts, so it is held to this share of the factors, unless it is tiny.
_LARGEST_SHARE, _TINY = 1 / 16, 2**20


class Batch(NamedTuple):
    """Fronts of one level. Their pivots are padded to `width`, and the rows below those to `size`."""

    width: int
    size: int
    span: slice
    """Of its fronts, among those of the level."""
    rows: Tensor
    """(fronts, size), in the order of elimination. Padding has n."""
    is_padding: Tensor
    panel_rows: Tensor
    panel_columns: Tensor
    """Their sum is an entry's place in the panels."""
    parent_rows: Tensor
    parent_columns: Tensor
    """Their sum is an update's place in the level above. Padding has some place in the same parent."""
    entries: Tensor
    entry_places: Tensor
    """A's entries by their number in row-major order, and their places in the span."""

    @property
    def pivots(self) -> Tensor:
        return self.rows[:, : self.width]

    @property
    def blocks(self) -> list[tuple[slice, slice]]:
        """Each block of pivots, and the rows after it."""
        ends = [*range(0, self.width, PIVOT_BLOCK), self.width]
        return [(slice(begin, end), slice(end, None)) for begin, end in itertools.pairwise(ends)]

    def _in_panels(self) -> tuple[Tensor, Tensor]:
        is_padding = self.is_padding[:, :, None] | self.is_padding[:, None, : self.width]
        return (self.panel_rows[:, :, None] + self.panel_columns[:, None]).masked_fill_(is_padding, -1), is_padding

    def read(self, panels: Tensor) -> Tensor:
        """(…, fronts, size, width), with zeros as padding."""
        places, is_padding = self._in_panels()
        return panels[..., places].masked_fill_(is_padding, 0)

    def write(self, panels: Tensor, own: Tensor) -> None:
        """The panels must end with a spare element, which takes the padding."""
        panels[..., self._in_panels()[0]] = own

    def in_parents(self) -> Tensor:
        return self.parent_rows[:, :, None] + self.parent_columns[:, None]

    def fronts_in(self, level: Tensor) -> Tensor:
        return level[:, self.span].unflatten(1, (-1, self.size, self.size))


class _Grouping(NamedTuple):
    """Which fronts share a batch, and for each front its padded shape and its place in its level."""

    levels: list[list[Array]]
    widths: Array
    sizes: Array
    starts: Array
    rooms: list[int]


def _grouping(analysis: Analysis) -> _Grouping:
    if _Grouping in analysis.kept:
        return analysis.kept[_Grouping]
    depths, widths = depths_of(analysis.fronts), analysis.fronts["width"].copy()
    sizes, starts = analysis.fronts["size"].copy(), np.empty_like(widths)
    keys = np.stack((np.ceil(np.log2(widths.clip(PIVOT_BLOCK))), np.ceil(np.log(sizes.clip(16)) / np.log(1.5)), depths))
    order, largest = np.lexsort(keys), max(_TINY, int(_LARGEST_SHARE * analysis.entries))
    levels: list[list[Array]] = [[] for _ in range(depths.max() + 1)]
    rooms = [0] * len(levels)
    for group in np.split(order, 1 + np.flatnonzero(np.diff(keys[:, order]).any(0))):
        count, depth = min(len(group), -(-len(group) * sizes[group].max() ** 2 // largest)), depths[group[0]]
        for batch in np.array_split(group[widths[group].argsort(kind="stable")], count):
            width, below = widths[batch].max(), (sizes[batch] - widths[batch]).max()
            widths[batch], sizes[batch] = width, width + below
            starts[batch] = rooms[depth] + np.arange(len(batch)) * (width + below) ** 2
            rooms[depth] += int(len(batch) * (width + below) ** 2)
            levels[depth].append(batch)
    return analysis.kept.setdefault(_Grouping, _Grouping(levels, widths, sizes, starts, rooms))


def working_entries(analysis: Analysis) -> int:
    """What a walk takes for each copy: two levels, and the temporaries of a batch."""
    levels, _, sizes, _, rooms = _grouping(analysis)
    largest = max(len(batch) * int(sizes[batch[0]]) ** 2 for level in levels for batch in level)
    return max(map(sum, itertools.pairwise([0, *rooms]))) + 3 * largest


def _batch_of(analysis: Analysis, numbers: Array, device: torch.device) -> Batch:
    tree, grouping = analysis.tree, _grouping(analysis)
    fronts, n = tree.fronts[numbers, None], tree.orders.shape[1]
    width, size, start = (int(field[numbers[0]]) for field in (grouping.widths, grouping.sizes, grouping.starts))

    def padded(row: Array, number: Array) -> Array:
        return np.where(
            row < tree.fronts["width"][number], row, row + grouping.widths[number] - tree.fronts["width"][number]
        )

    slots = np.arange(size)
    own = np.where(slots < width, slots, slots - width + fronts["width"])
    is_padding = own >= np.where(slots < width, fronts["width"], fronts["size"])
    listed, parents = fronts["row_start"] + own * ~is_padding, fronts["parent"]
    in_parent = np.where(is_padding, slots % grouping.sizes[parents], padded(tree.positions[listed], parents))[
        :, width:
    ]

    # Side 0 has the entries in a pivot's column, and side 1 those in its row.
    owners, pivots = np.nonzero(~is_padding[:, :width])
    buckets = (tree.fronts["first"][numbers[owners]] + pivots + n * np.arange(2)[:, None]).ravel()
    counts = tree.entry_starts[buckets + 1] - tree.entry_starts[buckets]
    entries, others = tree.entries[
        np.repeat(tree.entry_starts[buckets] - starts_of(counts)[:-1], counts) + np.arange(counts.sum())
    ].T
    owners, pivots = (np.repeat(np.tile(each, 2), counts) for each in (owners, pivots))
    others = padded(others, numbers[owners])
    places = np.where(np.repeat(buckets < n, counts), others * size + pivots, pivots * size + others)

    rows, columns = np.where(is_padding, n, tree.rows[listed]), fronts["value_start"] + slots[:width] * fronts["size"]
    parent_rows = grouping.starts[parents] + in_parent * grouping.sizes[parents]
    arrays = rows, is_padding, own, columns, parent_rows, in_parent, entries, owners * size**2 + places
    span = slice(start, start + len(numbers) * size**2)
    return Batch(width, size, span, *(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


def levels_of(analysis: Analysis, device: torch.device) -> list[list[Batch]]:
    """The roots first. They are kept with the analysis."""
    if (key := (Batch, device)) not in analysis.kept:
        with untracked(device):
            levels = [[_batch_of(analysis, batch, device) for batch in level] for level in _grouping(analysis).levels]
        analysis.kept.setdefault(key, levels)
    kernels_for(device).in_use(*(tensor for level in analysis.kept[key] for batch in level for tensor in batch[3:]))
    return analysis.kept[key]


def walk_up(analysis: Analysis, values: Tensor) -> Iterator[tuple[Batch, Tensor]]:
    """Each batch with its (copies, fronts, size, size) fronts, assembled from the (copies, entries) values and the
    children's updates. The caller leaves the update below the pivots, with zeros as its padding."""
    rooms = _grouping(analysis).rooms
    level, copies = values.new_zeros(len(values), rooms[-1]), torch.arange(len(values), device=values.device)
    for batches, room in zip(levels_of(analysis, values.device)[::-1], [0, *rooms][-2::-1], strict=True):
        above = values.new_zeros(len(values), room)
        for batch in batches:
            level[:, batch.span][:, batch.entry_places] += values[:, batch.entries]
            yield batch, (fronts := batch.fronts_in(level))
            if room:  # Unlike `index_add_`, this sums in a fixed order.
                places = copies[:, None, None, None], batch.in_parents()
                above.index_put_(places, fronts[..., batch.width :, batch.width :], accumulate=True)
        level = above


def walk_down(analysis: Analysis, result: Tensor) -> Iterator[tuple[Batch, Tensor]]:
    """Each batch with its fronts, in which the part below the pivots is taken from the parents. The caller fills in the
    rest, and the (copies, entries) result gets that at A's entries."""
    level = result[:, :0]
    for batches, room in zip(levels_of(analysis, result.device), _grouping(analysis).rooms, strict=True):
        above = level  # This frees the one before, so that there are never three.
        level = result.new_empty(len(result), room)
        for batch in batches:
            fronts = batch.fronts_in(level)
            if batch.size > batch.width:
                fronts[..., batch.width :, batch.width :] = above[:, batch.in_parents()]
            yield batch, fronts
            result[:, batch.entries] = level[:, batch.span][:, batch.entry_places]
