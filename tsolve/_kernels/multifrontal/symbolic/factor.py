"""The pattern of the Cholesky factor itself, without the zeros that the fronts store."""

import numpy as np
from scipy.sparse import csr_array

from ..compiling import NONE, kernel
from ..layout import Array, Tree
from .graphs import Graph
from .tree import inverse_of


def places_of_factor(graph: Graph, tree: Tree, most_entries: int) -> csr_array:
    """L, with each entry's place in the panels as its value."""
    order, fronts = tree.orders[0], tree.fronts
    n, owners = len(order), np.repeat(np.arange(len(fronts), dtype=np.int32), fronts["width"])
    starts, cols, places = np.zeros(n + 1, np.int64), np.empty(most_entries, np.int32), np.empty(most_entries, np.int64)
    (parents, marks), slots = np.full((2, n), NONE, np.int32), np.zeros(len(fronts), np.int64)
    _trace_subtrees(graph, tree, inverse_of(order), owners, parents, marks, slots, starts, cols, places)
    return csr_array((places[: starts[-1]], cols[: starts[-1]], starts), (n, n))


@kernel
def _trace_subtrees(
    graph: Graph,
    tree: Tree,
    positions: Array,
    owners: Array,
    parents: Array,
    marks: Array,
    slots: Array,
    starts: Array,
    cols: Array,
    places: Array,
) -> None:
    """Row i of L is the paths up the elimination tree to i from the entries of A's row i. The rows come in ascending
    order, so each front's slot for the current one only moves forward."""
    count = 0
    for row in range(len(positions)):
        first, last = graph.starts[tree.orders[0, row]], graph.starts[tree.orders[0, row] + 1]
        for at in range(first - 1, last):
            column = row if at < first else positions[graph.neighbours[at]]
            while column <= row and marks[column] != row:
                front = tree.fronts[owners[column]]
                while tree.rows[front.row_start + slots[owners[column]]] != row:
                    slots[owners[column]] += 1
                place = front.value_start + (column - front.first) * front.size + slots[owners[column]]
                cols[count], places[count], marks[column], count = column, place, row, count + 1
                if column < row:
                    parents[column] = row if parents[column] == NONE else parents[column]
                    column = parents[column]
        starts[row + 1] = count
