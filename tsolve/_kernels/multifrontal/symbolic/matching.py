"""Choose one entry in each row and column, so that their product is as large as can be (Duff and Koster, 2001).

Pivoting within a block cannot bring a large entry from far away. So the matched columns are moved onto the diagonal
beforehand, or, where that would spoil a symmetric pattern, matched unknowns are kept together (Duff and Pralet, 2005).
"""

import numpy as np

from ..compiling import NONE, inline, kernel
from ..layout import Array

_UNSEEN, _QUEUED, _SETTLED = range(3)


def matched_columns(starts: Array, cols: Array, moduli: Array) -> Array:
    """For each row. Those that a structurally singular matrix leaves over are paired in their order."""
    n = len(starts) - 1
    with np.errstate(divide="ignore"):
        costs = -np.log(moduli)
    columns, rows, sources, seen = np.full((4, n), NONE, np.int32)
    prices, distances, paid, offers = np.zeros((4, n))
    heap = np.empty(len(cols) + 1), np.empty(len(cols) + 1, np.int32)
    search = distances, offers, sources, seen, np.zeros(n, np.int8)
    _match(starts.astype(np.int64), cols.astype(np.int32, copy=False), costs, columns, rows, prices, paid, search, heap)
    columns[columns == NONE] = np.flatnonzero(rows == NONE)
    return columns


def pairs_in(columns: Array, diagonal: Array) -> Array:
    """Cut the matching's cycles into pairs. Each has first the unknown with the larger modulus on the diagonal."""
    pairs = np.empty((len(columns) // 2, 2), np.int32)
    return pairs[: _cut_cycles(columns, diagonal, np.zeros(len(columns), np.bool_), pairs)]


@inline
def _push(keys: Array, items: Array, size: int, key: float, item: int) -> None:
    while size and keys[(size - 1) // 2] > key:
        keys[size], items[size], size = keys[(size - 1) // 2], items[(size - 1) // 2], (size - 1) // 2
    keys[size], items[size] = key, item


@inline
def _pop(keys: Array, items: Array, size: int) -> int:
    """The item with the least key. `size` is what remains."""
    least, at = items[0], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (keys[2 * at + 2] < keys[2 * at + 1])
        if keys[child] >= keys[size]:
            break
        keys[at], items[at], at = keys[child], items[child], child
    keys[at], items[at] = keys[size], items[size]
    return least


@kernel
def _match(
    starts: Array,
    cols: Array,
    costs: Array,
    columns: Array,
    rows: Array,
    prices: Array,
    paid: Array,
    search: tuple[Array, Array, Array, Array, Array],
    heap: tuple[Array, Array],
) -> None:
    """Each row in turn takes the shortest augmenting path, which Dijkstra's search finds. The prices of the columns
    keep every matched entry the cheapest of its row. `paid` is that entry's own cost."""
    (distances, offers, sources, seen, states), (keys, items) = search, heap
    for root in range(len(columns)):
        row, reached, best, free, size, count = np.int64(root), 0.0, np.inf, np.int64(NONE), np.int64(0), 0
        while row != NONE:
            for at in range(starts[row], starts[row + 1]):
                column = np.int64(cols[at])
                distance = reached + costs[at] + prices[column]
                if states[column] == _UNSEEN and distance < best:
                    states[column], distances[column], seen[count], count = _QUEUED, np.inf, column, count + 1
                if states[column] == _QUEUED and distance < min(best, distances[column]):
                    distances[column], offers[column], sources[column] = distance, costs[at], row
                    if rows[column] == NONE:
                        best, free = distance, column
                    else:
                        _push(keys, items, size, distance, column)
                        size += 1
            row = np.int64(NONE)
            while size and keys[0] < best and row == NONE:
                size -= 1
                column = np.int64(_pop(keys, items, size))
                if states[column] == _QUEUED:
                    states[column], row = _SETTLED, np.int64(rows[column])
                    reached = distances[column] - paid[column] - prices[column]

        # The columns of a search that failed can be on no later path, so they stay settled.
        for at in range(count if free != NONE else 0):
            if states[seen[at]] == _SETTLED:
                prices[seen[at]] += best - distances[seen[at]]
            states[seen[at]] = _UNSEEN
        while free != NONE:
            row = np.int64(sources[free])
            rows[free], paid[free] = row, offers[free]
            columns[row], free = free, np.int64(columns[row])


@kernel
def _cut_cycles(columns: Array, diagonal: Array, is_done: Array, pairs: Array) -> int:
    count = 0
    for start in range(len(columns)):
        if is_done[start]:
            continue
        length, largest, unknown = 0, np.int64(start), np.int64(start)
        while not is_done[unknown]:
            is_done[unknown], length = True, length + 1
            largest = unknown if diagonal[unknown] > diagonal[largest] else largest
            unknown = np.int64(columns[unknown])
        # An odd cycle leaves one unknown alone, which had better be that with the largest diagonal entry.
        unknown = np.int64(columns[largest])
        for _ in range(length // 2):
            mate = np.int64(columns[unknown])
            first = np.int64(diagonal[mate] > diagonal[unknown])
            pairs[count, first], pairs[count, 1 - first] = unknown, mate
            count, unknown = count + 1, np.int64(columns[mate])
    return count
