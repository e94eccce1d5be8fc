"""The indices of a pattern, as the layers below the public interface see them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._kernels import kernels_for, plain, resolved
from ..._kernels.indexing import Csr, expand_starts
from ..._kernels.interface import Kernels
from ..._kernels.profile import Profile, profile_of
from ..._torch.untracked import untracked, unwrap
from .bandwidth import Order, Reordered, better_order, in_order
from .sorting import Sorting, sort_entries
from .triangle import triangle_of
from .validation import check_range

# Kernels step a little past the end of a row or an array before they test for it.
_LARGEST_FOR_INT32 = 2**31 - 2**20

# From here on, a sampled product gains more from going row by row than it loses to putting the entries back in order.
_MANY_COLUMNS = 16

_QUICK_TO_ANALYSE = 2**22

# A shorter vector stays in a near cache whatever its order.
_FEWEST_TO_REORDER = 2**14


def _index_dtype(shape: tuple[int, int], entries: int) -> torch.dtype:
    return torch.int32 if max(*shape, entries) <= _LARGEST_FOR_INT32 else torch.int64


class Orientation:
    """A pattern read by rows or by columns, with all that follows from its indices alone.

    Each part is worked out when it is first needed, and lives as long as the pattern.
    """

    def __init__(self, rows: Tensor, cols: Tensor, height: int, members: int) -> None:
        self.rows, self.cols, self.height, self.members = rows, cols, height, members
        self.shortcuts: tuple[Any, ...] = ()
        """Kept here for `_sparse/shortcuts.py`, since a transposed structure is a passing view."""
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
            return sort_entries(self.rows, self.cols, self.height)

    @cached_property
    def places(self) -> Tensor | None:
        """Where each given entry is among the distinct ones, or None if that is where it was given."""
        _, order, runs = self.sorting
        if order is None:
            return None
        with untracked(order.device):
            if runs is None:
                in_order = torch.arange(len(order), dtype=order.dtype, device=order.device)
            else:
                in_order = expand_starts(runs, len(order))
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
        return self.kernels.take(values, indices)


class Structure:
    """Checked indices in the order given, in the narrowest dtype that holds them.

    A structure and its transpose share their two orientations, but neither refers to the other: without
    a cycle, their memory is returned the moment they are dropped.

    A batch whose members have different patterns is one block-diagonal structure: see `members.py`.
    """

    def __init__(self, by_rows: Orientation, by_cols: Orientation) -> None:
        self.by_rows, self.by_cols = by_rows, by_cols
        self.rows, self.cols = by_rows.rows, by_rows.cols
        self.shape = by_rows.height, by_cols.height
        self.entries, self.members = self.rows.shape[0], by_rows.members

    @classmethod
    def from_coordinates(cls, rows: Tensor, cols: Tensor, shape: tuple[int, int], members: int = 1) -> "Structure":
        rows, cols = unwrap(rows), unwrap(cols)
        dtype = _index_dtype(shape, len(rows))
        with untracked(rows.device):
            check_range("rows", rows, shape[0])
            check_range("cols", cols, shape[1])
            rows, cols = (t.to(dtype, copy=True, memory_format=torch.contiguous_format) for t in (rows, cols))
        return cls(Orientation(rows, cols, shape[0], members), Orientation(cols, rows, shape[1], members))

    @classmethod
    def from_sorted(cls, rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> "Structure":
        """Of distinct entries in row-major order that tsolve itself has found, so they need no check or copy."""
        rows, cols = (indices.to(_index_dtype(shape, len(rows))).contiguous() for indices in (rows, cols))
        structure = cls(Orientation(rows, cols, shape[0], 1), Orientation(cols, rows, shape[1], 1))
        starts = torch.nn.functional.pad(torch.bincount(rows, minlength=shape[0]).cumsum(0, dtype=rows.dtype), (1, 0))
        structure.by_rows.sorting = Sorting(Csr(starts, cols), None, None)
        return structure

    def transposed(self) -> "Structure":
        return Structure(self.by_cols, self.by_rows)

    @property
    def storage(self) -> str | None:
        """None if it is not chosen yet, and choosing would take more time and memory than printing a matrix should."""
        if "profile" not in vars(self.by_rows) and self.entries + self.shape[0] > _QUICK_TO_ANALYSE:
            return None
        return self.by_rows.kernels.storage_name(self.by_rows.profile)

    @property
    def n(self) -> int:
        """The rows of one system."""
        return self.shape[0] // max(1, self.members)

    @property
    def is_symmetric(self) -> bool:
        """Whether every entry has a mirror image that is stored too."""
        if "is symmetric" not in (kept := self.by_rows.kept):
            kept["is symmetric"] = all(map(torch.equal, self.by_rows.sorting.csr, self.by_cols.sorting.csr))
        return kept["is symmetric"]

    @property
    def internal_order(self) -> Order | None:
        """Of a square pattern, if it is better than the user's. Its transpose has the same."""
        if self.shape[0] < _FEWEST_TO_REORDER or self.members > 1 or not self.entries:
            return None
        if Order not in (kept := self.by_rows.kept):
            with untracked(self.rows.device):
                order = better_order(self.rows, self.cols, self.by_rows.profile)
            self.by_cols.kept.setdefault(Order, kept.setdefault(Order, order))
        return kept[Order]

    def reordered(self, order: Order) -> Reordered:
        """In the internal order."""
        if Reordered not in (kept := self.by_rows.kept):
            with untracked(self.rows.device):
                twin = self.by_cols.kept.get(Reordered)
                found = twin if twin and self.is_symmetric else in_order(self.by_rows.profile, order)
            kept.setdefault(Reordered, found)
        return kept[Reordered]

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        """(systems, entries) values times (systems, n, columns), or (entries,) values times (n,) or (n, columns)."""
        assert values.dtype == x.dtype
        orientation = self.by_rows
        if x.element_size() == 2 and orientation.sorting.runs is not None:  # The duplicates' sum must not be rounded.
            return self.product(values.float(), x.float()).to(x.dtype)
        multiply = orientation.kernels.product(orientation.product_layout, x.dtype, x.shape)
        return multiply(*orientation.distinct(values), resolved(x))

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> tuple[Tensor, Tensor] | None:
        """Those of the product for the values and for x, if the device finds them in one pass."""
        orientation = self.by_cols
        _, order, runs = orientation.sorting
        gradients = orientation.kernels.both_gradients(orientation.product_layout, y_bar.dtype, y_bar.shape)
        if gradients is None or runs is not None:
            return None
        return gradients(resolved(values), order, resolved(y_bar), resolved(x))

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at each entry, in the shape that `product` takes values in."""
        orientation, u, v = self.by_rows, resolved(u), resolved(v)
        if u.ndim == 1 or u.shape[-1] < _MANY_COLUMNS:
            return orientation.kernels.sampled_product(self.rows, self.cols, u, v)
        in_order = orientation.kernels.sampled_rows(orientation.product_layout, u, v)
        return in_order if orientation.places is None else orientation.take(in_order, orientation.places)

    def sampled_sparse_product(self, u: "Structure", u_values: Tensor, v: "Structure", v_values: Tensor) -> Tensor:
        """u vᴴ at each entry, for sparse u and v with (systems, entries) values."""
        if u_values.element_size() == 2:
            return self.sampled_sparse_product(u, u_values.float(), v, v_values.float()).to(u_values.dtype)
        indices = [self.rows, self.cols, *u.by_rows.sorting.csr, *v.by_rows.sorting.csr]
        if any(index.dtype == torch.int64 for index in indices):
            indices = [index.long() for index in indices]
        left, right = (Csr(*indices[2:4]), u.by_rows.gather(u_values)), (Csr(*indices[4:]), v.by_rows.gather(v_values))
        return self.by_rows.kernels.sampled_sparse_product(indices[0], indices[1], *left, *right)
