"""The rows of each front, and where its children's update matrices and A's entries go in it."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..compiling import NONE, kernel
from ..layout import FRONT, Array, Tree
from .graphs import Graph, edges_of, graph_of
from .tree import Supernodes, inverse_of

# A pattern with more entries takes far longer than a thread takes to start.
_WORTH_THREADS = 100_000


def starts_of(counts: Array) -> Array:
    return np.append(0, counts.cumsum(dtype=np.int64))


def fronts_of(supernodes: Supernodes) -> Array:
    """This takes no more memory than the supernodes do, so it can tell whether the rest would fit."""
    widths, count = supernodes.widths, len(supernodes.widths)
    fronts, sizes = np.empty(count, FRONT), widths + supernodes.below
    fronts["width"], fronts["size"] = widths, sizes
    for field, counts in (("first", widths), ("row_start", sizes), ("value_start", sizes * widths)):
        fronts[field] = starts_of(counts)[:-1]
    # A root's NONE lies before every front, and so stays NONE.
    fronts["parent"] = fronts["first"].searchsorted(supernodes.parents, "right") - 1
    child_ends = np.bincount(fronts["parent"] + 1, minlength=count + 1).cumsum()
    fronts["child_start"], fronts["child_end"] = child_ends[:-1], child_ends[1:]
    return fronts


def tree_of(starts: Array, cols: Array, fronts: Array, order: Array, matched: Array) -> Tree:
    """`starts` and `cols` are those of the matrix whose column j is A's column matched[j]."""
    n, places = len(order), inverse_of(order)
    owners = np.repeat(np.arange(len(fronts), dtype=np.int32), fronts["width"])
    children = fronts["parent"].argsort(kind="stable").astype(np.int32)
    rows, positions = np.zeros((2, fronts["size"].sum()), np.int32)
    entry_starts, entries = np.zeros(2 * n + 2, np.int64), np.empty((len(cols), 2), np.int32)
    tree = Tree(fronts, children, rows, positions, entry_starts[:-1], entries, np.stack((order, matched[order])))
    indices = starts.astype(np.int64), cols.astype(np.int32, copy=False)
    steps = (
        lambda: _sort_entries(*indices, places, entry_starts, entries),
        lambda: _trace_rows(graph_of(*indices), order, owners[places], owners, np.zeros(len(fronts), np.int64), tree),
    )
    with ThreadPoolExecutor(len(steps)) as pool:
        list((pool.map if len(cols) > _WORTH_THREADS else map)(operator.call, steps))
    _place_entries(tree, np.empty(n, np.int32))
    return tree


def sources_of_rows(tree: Tree, places: Array) -> tuple[Array, Array]:
    """For each row of each front, where its children's updates of a vector have a term for it, as starts and places."""
    starts, sources = np.zeros(len(tree.rows) + 2, np.int32), np.empty(len(tree.rows), np.int32)
    _sort_sources(tree, places, starts, sources)
    return starts[:-1], sources


@kernel
def _sort_sources(tree: Tree, places: Array, starts: Array, sources: Array) -> None:
    """A counting sort, as in `_sort_entries`."""
    for is_counting in (True, False):
        for number in range(len(tree.fronts)):
            child = tree.fronts[number]
            for i in range(child.size - child.width):
                row = tree.fronts[child.parent].row_start + tree.positions[child.row_start + child.width + i]
                if not is_counting:
                    sources[starts[row + 1]] = places[number] + i
                starts[row + 1 + is_counting] += 1
        for row in range(len(tree.rows) * is_counting):
            starts[row + 2] += starts[row + 1]


@kernel
def _trace_rows(graph: Graph, order: Array, homes: Array, owners: Array, filled: Array, tree: Tree) -> None:
    """A row is in the fronts on the paths up to its own from those of its entries. So each front gets its rows in
    ascending order. `homes` and `owners` give the front of each unknown, and of each column of the factor."""
    fronts, rows = tree.fronts, tree.rows
    for row in range(len(order)):
        own = owners[row]
        rows[fronts[own].row_start + filled[own]] = row
        filled[own] += 1
        previous = np.int64(NONE)
        for at in edges_of(graph, order[row]):
            number, below = np.int64(homes[np.uint32(graph.neighbours[at])]), np.int64(NONE)
            if number == previous:
                continue
            previous = number
            while number <= own:
                end = fronts[number].row_start + filled[number]
                is_new = rows[end - 1] != row
                filled[number] += is_new
                if below != NONE:
                    tree.positions[below] = filled[number] - 1
                if not is_new:
                    break
                rows[end], below, number = row, end, fronts[number].parent


@kernel
def _sort_entries(starts: Array, cols: Array, places: Array, entry_starts: Array, entries: Array) -> None:
    """By side and column, in a counting sort. Each bucket's cursor ends as the start of the next."""
    n = len(places)
    for is_counting in (True, False):
        for i in range(n):
            for at in range(starts[i], starts[i + 1]):
                row, column = places[i], places[cols[at]]
                bucket = column if row >= column else n + row
                if not is_counting:
                    entries[entry_starts[bucket + 1], 0], entries[entry_starts[bucket + 1], 1] = at, max(row, column)
                entry_starts[bucket + 1 + is_counting] += 1
        for bucket in range(2 * n * is_counting):
            entry_starts[bucket + 2] += entry_starts[bucket + 1]


@kernel
def _place_entries(tree: Tree, slots: Array) -> None:
    for number in range(len(tree.fronts)):
        front = tree.fronts[number]
        for slot in range(front.size):
            slots[tree.rows[front.row_start + slot]] = slot
        for side in range(2):
            first = side * len(slots) + front.first
            for at in range(tree.entry_starts[first], tree.entry_starts[first + front.width]):
                tree.entries[at, 1] = slots[tree.entries[at, 1]]
