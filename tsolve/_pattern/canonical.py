"""Row-major order without duplicates, and the way there from the order the user gave."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import kernels_for, plain
from .._kernels.interface import Csr
from .untracked import untracked


class Sorting(NamedTuple):
    csr: Csr
    order: Tensor | None
    """The given entries in row-major order, or None if they came that way and are distinct."""
    runs: Tensor | None
    """Where each distinct entry's copies start in `order`, or None if there are no duplicates."""


def _strictly_ordered(rows: Tensor, cols: Tensor) -> bool:
    return bool(((rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (cols[1:] > cols[:-1]))).all())


def _row_major_order(rows: Tensor, cols: Tensor) -> Tensor:
    """Stable sorts, last key first. A combined key would double the memory, and could overflow."""
    if bool((cols[1:] >= cols[:-1]).all()):  # The transpose of a sorted pattern.
        return rows.argsort(stable=True).to(rows.dtype)
    by_col = cols.argsort(stable=True).to(rows.dtype)
    return by_col.index_select(0, rows.index_select(0, by_col).argsort(stable=True))


def _sort(rows: Tensor, cols: Tensor, height: int) -> Sorting:
    order = runs = None
    if not _strictly_ordered(rows, cols):
        order = _row_major_order(rows, cols)
        rows, cols = rows.index_select(0, order), cols.index_select(0, order)
        edges = torch.ones(len(rows) + 1, dtype=torch.bool, device=rows.device)
        edges[1:-1] = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
        if not edges.all():
            runs = edges.nonzero().squeeze(1).to(rows.dtype)
            rows, cols = rows.index_select(0, runs[:-1]), cols.index_select(0, runs[:-1])
    every_row = torch.arange(height + 1, dtype=rows.dtype, device=rows.device)
    starts = torch.searchsorted(rows, every_row, out_int32=rows.dtype == torch.int32)
    return Sorting(Csr(starts, cols), order, runs)


class Canonical:
    """One orientation of a pattern. Each part is worked out when it is first needed."""

    def __init__(self, rows: Tensor, cols: Tensor, height: int, members: int) -> None:
        self.rows, self.cols, self.height, self.members = rows, cols, height, members
        self.coalesced: Any = None
        """Kept here for `Structure.coalesced`, since a transposed structure is a passing view."""

    @cached_property
    def sorting(self) -> Sorting:
        with untracked(self.rows.device):
            return _sort(self.rows, self.cols, self.height)

    @cached_property
    def layout(self) -> Any:
        """How this device stores the pattern for the solvers."""
        with untracked(self.rows.device):
            return kernels_for(self.rows.device).arrange(self.sorting.csr)

    def gather(self, values: Tensor) -> Tensor:
        """(systems, entries) values in this order, with duplicates summed. May alias `values`."""
        _, order, runs = self.sorting
        if order is None:
            return plain(values)
        if runs is None:
            return plain(values).index_select(1, order)
        return kernels_for(values.device).sum_runs(plain(values), order, runs)
