"""The part of a Cholesky factorisation that follows from the pattern alone, and is kept with it."""

import itertools
from collections.abc import Callable

import numpy as np

from ..._kernels.cholesky.compiling import Array
from ..._kernels.cholesky.dissection import nested_dissection
from ..._kernels.cholesky.ordering import Graph, graph_of, minimum_degree
from ..._kernels.cholesky.panels import MAX_WIDTH, Layout, layout_of
from ..._kernels.cholesky.tree import supernodes_of
from ...backend import Matrix

# Multiply-adds between two chances to stop, which take a fraction of a second.
_WORK_PER_STAGE = 2e9


# Nested dissection is tried where it takes less time than it should save in three factorisations. Its own time, in
# multiply-adds for each unknown and for each edge:
_DISSECTION_PER_UNKNOWN, _DISSECTION_PER_EDGE, _SAVED_BY_DISSECTION = 1e5, 5e3, 3 * 0.6

# It also has kernels of its own to compile.
_LEAST_TO_DISSECT = 1e9


class Analysis:
    """The order and the sizes come first, so that a factor which is too large is never laid out."""

    def __init__(self, A: Matrix, ordering: Callable[[Graph], Array]) -> None:
        self._indices = A.crow.numpy(), A.cols.numpy()
        graph = graph_of(*self._indices)
        self._supernodes = supernodes_of(graph, ordering(graph))
        self._layout: tuple[Layout, list[tuple[int, int]]] | None = None

        widths, below = (sizes.astype(float) for sizes in (self._supernodes.widths, self._supernodes.below))
        self.entries = int((widths * (below + (widths + 1) / 2)).sum())
        """In the supernodes, on and below the diagonal."""
        self.multiply_adds = float((widths * (below * (below + widths) + widths * widths / 3)).sum() / 2)
        self._rows = int((widths + below).sum())
        self._padding = int((widths * (np.minimum(widths, MAX_WIDTH) - 1) / 2).sum())
        self._buffer = int((np.minimum(widths, MAX_WIDTH) * (widths + below)).max())

    def factor_bytes(self, itemsize: int) -> int:
        return itemsize * (self.entries + self._padding)

    def working_bytes(self, itemsize: int) -> int:
        """What the layout and the work arrays take beside the factors."""
        n, entries = map(len, self._indices)
        return itemsize * (self._buffer + 4 * n) + 8 * self._rows + 20 * entries + 64 * n

    def laid_out(self) -> tuple[Layout, list[tuple[int, int]]]:
        """The layout, and its panels in stages."""
        if self._layout is None:
            layout = layout_of(*self._indices, graph_of(*self._indices), self._supernodes)
            self._layout = layout, _stages(layout)
        return self._layout


def _stages(layout: Layout) -> list[tuple[int, int]]:
    panels = layout.panels
    sources, begins, ends = panels.updates.T
    heights, widths = np.diff(panels.row_starts).astype(float), np.diff(panels.column_starts)
    work = np.append(0, ((heights[sources] - begins) * (ends - begins) * widths[sources]).cumsum())
    cuts = np.flatnonzero(np.diff(work[panels.update_starts[:-1]] // _WORK_PER_STAGE)) + 1
    return list(itertools.pairwise([0, *cuts.tolist(), len(widths)]))


def _by(ordering: Callable[[Graph], Array], A: Matrix) -> Analysis:
    if ordering not in A.kept:
        A.kept.setdefault(ordering, Analysis(A, ordering))
    return A.kept[ordering]


def by_minimum_degree(A: Matrix) -> Analysis:
    return _by(minimum_degree, A)


def analysis_of(A: Matrix) -> Analysis:
    """With the order that leaves the least arithmetic, of those that are worth finding."""
    first, price = by_minimum_degree(A), _DISSECTION_PER_UNKNOWN * A.shape[0] + _DISSECTION_PER_EDGE * len(A.cols)
    if first.multiply_adds < max(_LEAST_TO_DISSECT, price / _SAVED_BY_DISSECTION):
        return first
    return min(first, _by(nested_dissection, A), key=lambda analysis: analysis.multiply_adds)
