"""The elimination tree and its supernodes, in nearly linear time and without forming the factor's pattern.

Column j's parent is the first row below the diagonal in column j of L. Row i of L is then a subtree: the paths up to i
from the columns of A's row i (Liu, 1990).
"""

from typing import NamedTuple

import numpy as np

from ..compiling import NONE, kernel
from ..layout import Array
from .graphs import Graph, edges_of

# In multiply-adds: the time to store an entry of the factor and solve with it, and to hand on one of an update matrix.
_PER_STORED_ENTRY, _PER_UPDATED_ENTRY = 40, 8


class Supernodes(NamedTuple):
    """Runs of columns of L that are stored with the same rows. Children come before their parents."""

    order: Array
    """The unknown that each column of L belongs to."""
    widths: Array
    below: Array
    """The number of rows under each one's diagonal block."""
    parents: Array
    """The column that is the parent of each one's last, or NONE."""


def inverse_of(order: Array) -> Array:
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order), dtype=order.dtype)
    return positions


def _renumbered(parents: Array, moves: Array) -> Array:
    return np.where(parents == NONE, np.int32(NONE), moves[parents])


def supernodes_of(graph: Graph, order: Array, is_tied: Array, overhead: int) -> Supernodes:
    """For an order with the same fill as the given one.

    Args:
        is_tied: for each unknown, whether it must be in its parent's supernode.
        overhead: the time of a supernode of any size, in multiply-adds.
    """
    n = len(order)
    parents, moves, scratch = np.empty((3, n), np.int32)
    _find_parents(graph, order, inverse_of(order), parents, scratch)
    _postorder(parents, np.ones(n, np.int32), moves, scratch)
    sources = inverse_of(moves)
    order, parents = order[sources], _renumbered(parents[sources], moves)

    counts, tops, widths = np.zeros(n, np.int64), np.empty(n, np.int32), np.ones(n, np.int64)
    latest, shortcuts = np.full(n, NONE, np.int32), np.arange(n, dtype=np.int32)
    _count_columns(graph, order, inverse_of(order), parents, counts, latest, shortcuts)
    _amalgamate(parents, counts, is_tied[order], overhead, widths, tops)
    sources, last = tops.argsort(kind="stable").astype(np.int32), np.flatnonzero(tops == np.arange(n))
    return Supernodes(order[sources], widths[last], counts[last] - 1, _renumbered(parents[last], inverse_of(sources)))


@kernel
def _find_parents(graph: Graph, order: Array, positions: Array, parents: Array, shortcuts: Array) -> None:
    """Each row adopts the roots of the trees that its entries are in. `shortcuts` lead towards those roots."""
    for row in range(len(order)):
        parents[row], shortcuts[row] = NONE, row
        for at in edges_of(graph, order[row]):
            column = positions[np.uint32(graph.neighbours[at])]
            while column < row:
                above, shortcuts[column] = shortcuts[column], row
                if above == column:
                    parents[column] = row
                    break
                column = above


@kernel
def _postorder(parents: Array, sizes: Array, moves: Array, room: Array) -> None:
    """Where to move each column so that every subtree is a run that ends with its root. `sizes` starts as ones."""
    n = room_for_roots = len(parents)
    for column in range(n):
        if parents[column] != NONE:
            sizes[parents[column]] += sizes[column]
    for column in range(n - 1, -1, -1):
        if parents[column] == NONE:
            moves[column] = room[column] = room_for_roots - 1
            room_for_roots -= sizes[column]
        else:
            moves[column] = room[column] = room[parents[column]] - 1
            room[parents[column]] -= sizes[column]


@kernel
def _count_columns(
    graph: Graph, order: Array, positions: Array, parents: Array, counts: Array, latest: Array, shortcuts: Array
) -> None:
    """The entries in each column of L, which is the number of row subtrees that hold it (Gilbert, Ng and Peyton, 1994).

    For one row, put +1 on each of its columns in A, −1 on the lowest common ancestor of each two that are consecutive
    in postorder, and −1 on the row's parent. The sum over a column's descendants is then 1 inside the row's subtree and
    0 outside. The ancestor is the lowest unfinished column above the earlier of the two.
    """
    for column in range(len(order)):
        # On the diagonal, the +1 and the ancestor's −1 cancel, unless the row has nothing else.
        counts[column] += latest[column] == NONE
        for at in edges_of(graph, order[column]):
            row = positions[np.uint32(graph.neighbours[at])]
            if row > column:
                ancestor, latest[row] = latest[row], column
                counts[column] += 1
                if ancestor != NONE:
                    while shortcuts[ancestor] != ancestor:
                        shortcuts[ancestor] = shortcuts[shortcuts[ancestor]]
                        ancestor = shortcuts[ancestor]
                    counts[ancestor] -= 1
        if parents[column] != NONE:
            shortcuts[column] = parents[column]
            counts[parents[column]] += counts[column] - 1


@kernel
def _amalgamate(parents: Array, counts: Array, is_tied: Array, overhead: int, widths: Array, tops: Array) -> None:
    """From the leaves up, join each supernode to its parent's if the work on the zeros that this stores is less than
    that of an update matrix. `tops` gets the last column of each column's supernode, at which `widths` are kept."""
    for column in range(len(parents)):
        tops[column], parent = column, parents[column]
        if parent != NONE:
            below, size = counts[column] - 1, widths[parent] + counts[parent] - 1
            wasted = float(widths[column] * (size - below)) * (size + widths[column] + _PER_STORED_ENTRY)
            if is_tied[column] or wasted <= overhead + _PER_UPDATED_ENTRY * below * below / 2:
                tops[column], widths[parent] = parent, widths[parent] + widths[column]
    for column in range(len(parents) - 1, -1, -1):
        tops[column] = tops[tops[column]]
