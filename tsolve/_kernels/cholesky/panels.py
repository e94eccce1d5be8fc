"""Where the factor's entries are stored.

A *panel* is a supernode, or a slice of a wide one: a dense row-major block, whose first rows are its own columns. Its
other rows fall into runs by the later panel whose columns they are. Each such run is one *update* of that panel.
"""

from typing import NamedTuple

import numpy as np

from .compiling import NONE, Array, inline, kernel
from .ordering import Graph
from .tree import Supernodes, inverse_of

# Wide enough for BLAS to reach its speed. The upper half of each diagonal block is wasted, in memory and in work.
MAX_WIDTH = 192


class Panels(NamedTuple):
    """Panel p has the part from [p] to [p + 1] of the columns, the rows, the values and the updates."""

    column_starts: Array
    row_starts: Array
    value_starts: Array
    update_starts: Array
    rows: Array
    updates: Array
    """For each: the panel that it comes from, and where its run begins and ends among that panel's rows."""


class Layout(NamedTuple):
    order: Array
    panels: Panels
    places: Array
    """Where each entry of A is among the values. For one above the diagonal, ~place of its mirror image."""
    diagonal: Array
    """Where each column's diagonal entry is."""
    tallest: int
    largest: int
    """The most rows, and the most values, of any panel."""


def _starts(counts: Array) -> Array:
    return np.append(0, counts.cumsum(dtype=np.int64))


def _cut(supernodes: Supernodes) -> tuple[Array, Array]:
    """Each panel's first column, and the column that is its parent."""
    pieces = -(-supernodes.widths // MAX_WIDTH)
    owners, firsts = np.repeat(np.arange(len(pieces)), pieces), _starts(pieces)
    piece = np.arange(len(owners)) - firsts[owners]
    first_columns = _starts(supernodes.widths)[owners] + supernodes.widths[owners] * piece // pieces[owners]
    column_starts = np.append(first_columns, len(supernodes.order))
    parents = column_starts[1:].copy()
    parents[firsts[1:] - 1] = supernodes.parents
    return column_starts, parents


def layout_of(starts: Array, cols: Array, graph: Graph, supernodes: Supernodes) -> Layout:
    """From A's CSR indices and their analysis."""
    order, positions = supernodes.order, inverse_of(supernodes.order)
    column_starts, parent_columns = _cut(supernodes)
    widths = np.diff(column_starts)
    owners = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
    parents, update_starts = owners[parent_columns], np.zeros_like(column_starts)

    def trace(row_starts: Array, rows: Array, updates: Array) -> Array:
        heights, (last_rows, last_updates) = np.zeros_like(widths), np.full((2, len(widths)), NONE, np.int64)
        tree, found = (order, positions, owners, parents), (heights, update_starts, row_starts, rows, updates)
        _trace_rows(graph, *tree, last_rows, last_updates, *found)
        return heights

    heights = trace(column_starts, np.empty(0, np.int32), np.empty((0, 3), np.int32))
    row_starts, value_starts = _starts(heights), _starts(heights * widths)
    rows, updates = np.empty(row_starts[-1], np.int32), np.empty((update_starts[-1], 3), np.int32)
    trace(row_starts, rows, updates)

    panels = Panels(column_starts, row_starts, value_starts, update_starts, rows, updates)
    indices, places = (starts.astype(np.int64), cols.astype(np.int32, copy=False)), np.empty(len(cols), np.int64)
    slots, cursors = np.zeros((2, len(order)), np.int64)
    _place_entries(*indices, order, positions, owners, panels, slots, cursors, places)
    diagonal = value_starts[owners] + (np.arange(len(order)) - column_starts[owners]) * (widths[owners] + 1)
    return Layout(order, panels, places, diagonal, int(heights.max()), int((heights * widths).max()))


def coordinates(panels: Panels) -> tuple[Array, Array]:
    """The row and column of every stored value, those above the diagonal included."""
    heights = np.diff(panels.row_starts)
    lengths, firsts = (np.repeat(each, heights) for each in (np.diff(panels.column_starts), panels.column_starts[:-1]))
    cols = np.arange(panels.value_starts[-1])
    cols += np.repeat(firsts - _starts(lengths)[:-1], lengths)
    return np.repeat(panels.rows, lengths), cols.astype(np.int32)


@kernel
def _trace_rows(
    graph: Graph,
    order: Array,
    positions: Array,
    owners: Array,
    parents: Array,
    last_rows: Array,
    last_updates: Array,
    heights: Array,
    update_starts: Array,
    row_starts: Array,
    rows: Array,
    updates: Array,
) -> None:
    """Append each row to the panels of its subtree, which leaves their rows sorted. With no room for them, count."""
    listing, update_count = len(rows) > 0, 0
    for row in range(len(order)):
        target = owners[row]
        if listing:
            rows[row_starts[target] + heights[target]] = row
        heights[target] += 1
        for at in range(graph.starts[order[row]], graph.starts[order[row] + 1]):
            panel = owners[positions[graph.neighbours[at]]]
            while panel < target and last_rows[panel] != row:
                if last_updates[panel] < update_starts[target]:
                    last_updates[panel] = update_count
                    if listing:
                        updates[update_count, 0], updates[update_count, 1] = panel, heights[panel]
                    update_count += 1
                if listing:
                    rows[row_starts[panel] + heights[panel]] = row
                    updates[last_updates[panel], 2] = heights[panel] + 1
                heights[panel] += 1
                last_rows[panel], panel = row, parents[panel]
        update_starts[target + 1] = update_count


@kernel
def _place_entries(
    starts: Array,
    cols: Array,
    order: Array,
    positions: Array,
    owners: Array,
    panels: Panels,
    slots: Array,
    cursors: Array,
    places: Array,
) -> None:
    """A row's entries past the diagonal are mirrored in its own panel. Earlier panels meet their rows in order."""
    for row in range(len(order)):
        own = owners[row]
        if row == panels.column_starts[own]:
            for at in range(panels.row_starts[own], panels.row_starts[own + 1]):
                slots[panels.rows[at]] = at - panels.row_starts[own]
        for at in range(starts[order[row]], starts[order[row] + 1]):
            column = np.int64(positions[cols[at]])
            if column > row:
                places[at] = ~_place(panels, own, slots[column], row)
                continue
            panel = owners[column]
            while panels.rows[panels.row_starts[panel] + cursors[panel]] != row:
                cursors[panel] += 1
            places[at] = _place(panels, panel, cursors[panel], column)


@inline
def _place(panels: Panels, panel: int, slot: int, column: int) -> int:
    first, width = panels.column_starts[panel], panels.column_starts[panel + 1] - panels.column_starts[panel]
    return panels.value_starts[panel] + slot * width + column - first
