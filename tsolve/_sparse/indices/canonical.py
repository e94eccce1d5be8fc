"""Row-major order without duplicates, and the way there from the order the user gave."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels import kernels_for, plain, resolved
from ..._kernels.indexing import Csr, expand_starts
from ..._kernels.interface import Kernels
from ..._kernels.profile import Profile, profile_of
from ..._torch.untracked import untracked
from .triangle import triangle_of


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
        self.shortcuts: tuple[Any, ...] = ()
        """Kept here for `_autograd/shortcuts.py`, since a transposed structure is a passing view."""
        self.kept: dict[Any, Any] = {}
        """What the layers above have worked out from these indices alone."""
        self._schedules: dict[tuple[bool, bool], Any] = {}
        self._triangles: dict[tuple[bool, bool], Tensor | None] = {}

    @cached_property
    def kernels(self) -> Kernels:
        return kernels_for(self.rows.device)

    @cached_property
    def sorting(self) -> Sorting:
        with untracked(self.rows.device):
            return _sort(self.rows, self.cols, self.height)

    @cached_property
    def places(self) -> Tensor | None:
        """Where each given entry is among the distinct ones, or None if that is where it was given."""
        _, order, runs = self.sorting
        if order is None:
            return None
        with untracked(order.device):
            in_order = (
                torch.arange(len(order), dtype=order.dtype, device=order.device)
                if runs is None
                else expand_starts(runs, len(order))
            )
            return torch.empty_like(order).index_put_((order,), in_order)

    @cached_property
    def profile(self) -> Profile:
        with untracked(self.rows.device):
            return profile_of(self.sorting.csr, max(1, self.members))

    @cached_property
    def layout(self) -> Any:
        """How this device stores the pattern for the solvers."""
        with untracked(self.rows.device):
            return self.kernels.arrange(self.profile)

    @cached_property
    def product_layout(self) -> Any:
        if self.kernels.arrange_for_products is self.kernels.arrange:
            return self.layout
        with untracked(self.rows.device):
            return self.kernels.arrange_for_products(self.profile)

    def schedule(self, *, upper: bool, unit: bool) -> Any:
        """How this device solves with one triangle. It takes the values that `distinct` returns."""
        if (upper, unit) not in self._schedules:
            with untracked(self.rows.device):
                csr, order, runs = self.sorting
                triangle = triangle_of(csr, order if runs is None else None, upper=upper, unit=unit)
                schedule = self.kernels.schedule(triangle)
            self._schedules[upper, unit] = schedule
        return self._schedules[upper, unit]

    def inside_triangle(self, *, upper: bool, unit: bool) -> Tensor | None:
        """A mask of the given entries that substitution reads, or None if it reads them all."""
        if (upper, unit) not in self._triangles:
            with untracked(self.rows.device):
                inside = (self.cols - self.rows if upper else self.rows - self.cols) >= int(unit)
                mask = None if inside.all() else inside
            self._triangles[upper, unit] = mask
        if (mask := self._triangles[upper, unit]) is not None:
            self.kernels.in_use(mask)
        return mask

    def distinct(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """(systems, entries) values with duplicates summed, and where the entries of this order are among them, or
        None if they are in it. May alias `values`."""
        _, order, runs = self.sorting
        if order is None or runs is None:
            return resolved(values), order
        return self.kernels.sum_runs(torch.atleast_2d(plain(values)), order, runs), None

    def gather(self, values: Tensor) -> Tensor:
        """The distinct values in this order. May alias `values`."""
        values, order = self.distinct(plain(values))
        return values if order is None else self.take(values, order)

    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        """values[..., indices], for indices that are kept with a pattern."""
        self.kernels.in_use(indices)
        return values.index_select(-1, indices)
