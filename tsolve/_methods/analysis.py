"""The part of a Cholesky factorisation that follows from the pattern alone, and is kept with it."""

import itertools

import numpy as np

from .._kernels.cholesky.ordering import graph_of, minimum_degree
from .._kernels.cholesky.panels import MAX_WIDTH, Layout, layout_of
from .._kernels.cholesky.tree import supernodes_of
from ..backend import Matrix

# Multiply-adds between two chances to stop, which take a fraction of a second.
_WORK_PER_STAGE = 2e9


class Analysis:
    """The order and the sizes come first, so that a factor which is too large is never laid out."""

    def __init__(self, A: Matrix) -> None:
        self._indices = A.crow.numpy(), A.cols.numpy()
        graph = graph_of(*self._indices)
        self._supernodes = supernodes_of(graph, minimum_degree(graph))
        self._layout: tuple[Layout, list[tuple[int, int]]] | None = None

        widths, below = (sizes.astype(float) for sizes in (self._supernodes.widths, self._supernodes.below))
        self.supernodes = len(widths)
        self.rows = int((widths + below).sum())
        """Of all supernodes together."""
        self.entries = int((widths * (below + (widths + 1) / 2)).sum())
        """In the supernodes, on and below the diagonal."""
        self.multiply_adds = float((widths * (below * (below + widths) + widths * widths / 3)).sum() / 2)
        self._padding = int((widths * (np.minimum(widths, MAX_WIDTH) - 1) / 2).sum())
        self._buffer = int((np.minimum(widths, MAX_WIDTH) * (widths + below)).max())

    def factor_bytes(self, itemsize: int) -> int:
        return itemsize * (self.entries + self._padding)

    def working_bytes(self, itemsize: int) -> int:
        """What the layout and the work arrays take beside the factors."""
        n, entries = map(len, self._indices)
        return itemsize * (self._buffer + 4 * n) + 8 * self.rows + 20 * entries + 64 * n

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


def analysis_of(A: Matrix) -> Analysis:
    if Analysis not in A.kept:
        A.kept.setdefault(Analysis, Analysis(A))
    return A.kept[Analysis]
