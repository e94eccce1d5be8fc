"""A pattern as the layers below the public interface see it."""

import torch
from torch import Tensor

from ..._kernels import resolved
from ..._kernels.indexing import Csr
from ..._torch.untracked import untracked, unwrap
from .canonical import Canonical
from .validation import check_range

# Kernels step a little past the end of a row or an array before they test for it.
_LARGEST_FOR_INT32 = 2**31 - 2**20

# From here on, a sampled product gains more from going row by row than it loses to putting the entries back in order.
_MANY_COLUMNS = 16

_QUICK_TO_ANALYSE = 2**22


class Structure:
    """Checked indices in the order given, in the narrowest dtype that holds them.

    A structure and its transpose share their two orientations, but neither refers to the other: without
    a cycle, their memory is returned the moment they are dropped.

    A batch whose members have different patterns is one block-diagonal structure, of `members` equal blocks.
    """

    def __init__(self, by_rows: Canonical, by_cols: Canonical) -> None:
        self.by_rows, self.by_cols = by_rows, by_cols
        self.rows, self.cols = by_rows.rows, by_rows.cols
        self.shape = by_rows.height, by_cols.height
        self.entries, self.members = self.rows.shape[0], by_rows.members

    @classmethod
    def from_coordinates(cls, rows: Tensor, cols: Tensor, shape: tuple[int, int], members: int = 1) -> "Structure":
        rows, cols = unwrap(rows), unwrap(cols)
        dtype = torch.int32 if max(*shape, len(rows)) <= _LARGEST_FOR_INT32 else torch.int64
        with untracked(rows.device):
            check_range("rows", rows, shape[0])
            check_range("cols", cols, shape[1])
            rows, cols = (t.to(dtype, copy=True, memory_format=torch.contiguous_format) for t in (rows, cols))
        return cls(Canonical(rows, cols, shape[0], members), Canonical(cols, rows, shape[1], members))

    def transposed(self) -> "Structure":
        return Structure(self.by_cols, self.by_rows)

    @property
    def storage(self) -> str | None:
        """None if it is not chosen yet, and choosing would take more time and memory than printing a matrix should."""
        if "profile" not in vars(self.by_rows) and self.entries + self.shape[0] > _QUICK_TO_ANALYSE:
            return None
        return self.by_rows.kernels.storage_name(self.by_rows.profile)

    def member(self, number: int) -> "tuple[Structure, Tensor]":
        """One member of a batch by itself, and which of the entries are its."""
        height, width = (size // self.members for size in self.shape)
        own = (self.rows // height == number).nonzero().squeeze(1)
        return Structure.from_coordinates(self.rows[own] % height, self.cols[own] % width, (height, width)), own

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        """(systems, entries) values times (systems, n, columns), or (entries,) values times (n,) or (n, columns)."""
        assert values.dtype == x.dtype
        canonical = self.by_rows
        if x.element_size() == 2 and canonical.sorting.runs is not None:  # The duplicates' sum must not be rounded.
            return self.product(values.float(), x.float()).to(x.dtype)
        multiply = canonical.kernels.product(canonical.product_layout, x.dtype, x.shape)
        return multiply(*canonical.distinct(values), resolved(x))

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> tuple[Tensor, Tensor] | None:
        """Those of the product for the values and for x, if the device finds them in one pass."""
        canonical = self.by_cols
        _, order, runs = canonical.sorting
        gradients = canonical.kernels.both_gradients(canonical.product_layout, y_bar.dtype, y_bar.shape)
        if gradients is None or runs is not None:
            return None
        return gradients(resolved(values), order, resolved(y_bar), resolved(x))

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at each entry, in the shape that `product` takes values in."""
        canonical, u, v = self.by_rows, resolved(u), resolved(v)
        if u.ndim == 1 or u.shape[-1] < _MANY_COLUMNS:
            return canonical.kernels.sampled_product(self.rows, self.cols, u, v)
        in_order = canonical.kernels.sampled_rows(canonical.product_layout, u, v)
        return in_order if canonical.places is None else canonical.take(in_order, canonical.places)

    def sampled_sparse_product(self, u: "Structure", u_values: Tensor, v: "Structure", v_values: Tensor) -> Tensor:
        """u vᴴ at each entry, for sparse u and v with (systems, entries) values."""
        if u_values.element_size() == 2:
            return self.sampled_sparse_product(u, u_values.float(), v, v_values.float()).to(u_values.dtype)
        indices = [self.rows, self.cols, *u.by_rows.sorting.csr, *v.by_rows.sorting.csr]
        if any(index.dtype == torch.int64 for index in indices):
            indices = [index.long() for index in indices]
        left, right = (Csr(*indices[2:4]), u.by_rows.gather(u_values)), (Csr(*indices[4:]), v.by_rows.gather(v_values))
        return self.by_rows.kernels.sampled_sparse_product(indices[0], indices[1], *left, *right)
