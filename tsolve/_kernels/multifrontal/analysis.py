"""The part of a factorisation that follows from the pattern and a matching, and is kept with the pattern."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from .layout import PIVOT_BLOCK, Array, Tree
from .symbolic.dissection import nested_dissection
from .symbolic.factor import places_of_factor
from .symbolic.fronts import fronts_of, starts_of, tree_of
from .symbolic.graphs import Graph, graph_of, quotient
from .symbolic.ordering import minimum_degree
from .symbolic.stacks import depths_of
from .symbolic.tree import inverse_of, supernodes_of


class Pivots(NamedTuple):
    """What a matching has decided. Without one, both are None."""

    columns: Array | None = None
    """The column that goes on the diagonal of each row."""
    pairs: Array | None = None
    """Unknowns that are eliminated one right after the other."""

    def equals(self, other: "Pivots") -> bool:
        return all(np.array_equal(np.asarray(own), np.asarray(theirs)) for own, theirs in zip(self, other, strict=True))


class Machine(NamedTuple):
    """What the analysis must know of a device. Times are in multiply-adds."""

    per_front: int
    per_step: float
    """Of each block of pivots on the longest path through the tree."""
    most_parts: int
    smallest_part: int
    """Of a nested dissection."""
    dissection_per_unknown: float
    dissection_per_edge: float


HOST = Machine(3_000, 0, 64, 400, 7e4, 2.5e3)
GPU = Machine(20_000, 1e8, 256, 48, 0, 0)

# Nested dissection is tried where it takes less time than it should save in three factorisations. It also has kernels
# of its own to compile.
_SAVED_BY_DISSECTION, _LEAST_TO_DISSECT = 3 * 0.6, 1e9

# With this many unknowns, minimum degree seldom gives a tree that is shallow enough for a GPU.
_SELDOM_SHALLOW = 20_000


class Analysis:
    """The order and the sizes come first, so that factors which are too large are never laid out."""

    def __init__(
        self, starts: Array, cols: Array, pivots: Pivots, graph: Graph, order: Array, machine: Machine
    ) -> None:
        is_tied = np.zeros(len(order), bool)
        if pivots.pairs is not None:
            is_tied[pivots.pairs[:, 0]] = True
        supernodes = supernodes_of(graph, order, is_tied, machine.per_front)
        self.n, self.pivots, self.fronts = graph.n, pivots, fronts_of(supernodes)
        self._indices, self._order, self.given_entries = (starts, cols), supernodes.order, len(cols)
        self.kept: dict[Hashable, Any] = {}
        """Each device's schedules."""

        widths, sizes = (self.fronts[field].astype(float) for field in ("width", "size"))
        self.entries, self.rows = int((widths * sizes).sum()), int(sizes.sum())
        """In the panels of one side."""
        self.multiply_adds = float((sizes**3 - (sizes - widths) ** 3).sum() / 6)
        self.updated_entries = float(((sizes - widths) ** 2).sum() / 2)
        blocks = np.zeros(len(widths))
        np.maximum.at(blocks, depths_of(self.fronts), np.ceil(widths / PIVOT_BLOCK))
        self.steps = int(blocks.sum())
        """The blocks of pivots that must follow each other, if the tree is taken a level at a time."""
        self.time = self.multiply_adds + machine.per_step * self.steps

    @property
    def bytes_to_lay_out(self) -> int:
        n, entries = map(len, self._indices)
        return 0 if "tree" in vars(self) else 8 * self.rows + 28 * entries + 64 * n

    @cached_property
    def tree(self) -> Tree:
        columns = np.arange(self.n, dtype=np.int32) if self.pivots.columns is None else self.pivots.columns
        return tree_of(*self._indices, self.fronts, self._order, columns)

    def coordinates(self) -> Array:
        """The (2, entries) rows and columns of A's entries."""
        starts, cols = self._indices
        rows = np.repeat(np.arange(self.n, dtype=np.int32), np.diff(starts))
        return np.stack((rows, cols if self.pivots.columns is None else self.pivots.columns[cols]))

    def signs_of_matching(self, members: int) -> Array:
        """The parity of the permutation within each member, from the number of its cycles."""
        if "signs" not in self.kept:
            n = self.n
            cycles = connected_components(csr_array((np.ones(n), self.pivots.columns, np.arange(n + 1)), (n, n)))[1]
            counts = np.bincount(np.unique(cycles, return_index=True)[1] // (n // members), minlength=members)
            self.kept["signs"] = 1 - 2 * ((n // members - counts) % 2)
        return self.kept["signs"]

    def places_of_factor(self) -> csr_array:
        return places_of_factor(graph_of(*self._indices), self.tree, self.entries)


def _on_pairs(graph: Graph, pairs: Array) -> tuple[Graph, Callable[[Array], Array]]:
    """The graph with one node for each pair, and the way from an order of its nodes to one of the unknowns."""
    is_second = np.zeros(graph.n, bool)
    is_second[pairs[:, 1]] = True
    nodes, count = (~is_second).cumsum(dtype=np.int32) - 1, len(is_second) - len(pairs)
    nodes[pairs[:, 1]] = nodes[pairs[:, 0]]
    members, bounds = nodes.argsort(kind="stable"), starts_of(np.bincount(nodes, minlength=count))

    def expanded(order: Array) -> Array:
        return (2 * inverse_of(order)[nodes].astype(np.int64) + is_second).argsort().astype(np.int32)

    return quotient(graph, members.astype(np.int32), bounds.astype(np.int32), nodes), expanded


def analyse(starts: Array, cols: Array, pivots: Pivots, machine: Machine, threads: int) -> Analysis:
    """From A's CSR indices, with the order that takes the least time, of those that are worth finding."""
    cols = cols if pivots.columns is None else inverse_of(pivots.columns)[cols]
    graph = graph_of(starts, cols)
    merged, expanded = (graph, lambda order: order) if pivots.pairs is None else _on_pairs(graph, pivots.pairs)
    price = machine.dissection_per_unknown * len(starts) + machine.dissection_per_edge * len(cols)

    def by_degree() -> Analysis:
        return Analysis(starts, cols, pivots, graph, expanded(minimum_degree(merged)), machine)

    # Where dissection counts as free, hardly any large pattern does without it, so the two run side by side.
    first = by_degree() if price or graph.n < _SELDOM_SHALLOW else None
    if first is not None and first.time < max(_LEAST_TO_DISSECT, price / _SAVED_BY_DISSECTION):
        return first
    with ThreadPoolExecutor(threads) as pool:
        other = pool.submit(lambda: first or by_degree())
        order = nested_dissection(merged, max(machine.smallest_part, merged.n // machine.most_parts), pool)
        second = Analysis(starts, cols, pivots, graph, expanded(order), machine)
    return min(other.result(), second, key=lambda analysis: analysis.time)


def analyse_in_order(starts: Array, cols: Array, row_order: Array, column_order: Array) -> Analysis:
    """For the host, with pivots that another factorisation has chosen."""
    pivots = Pivots(columns=column_order[inverse_of(row_order)])
    cols = row_order[inverse_of(column_order)][cols]
    return Analysis(starts, cols, pivots, graph_of(starts, cols), row_order, HOST)
