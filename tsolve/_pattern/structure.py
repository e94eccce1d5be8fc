"""A pattern as the layers below the public interface see it."""

import torch
from torch import Tensor

from .._kernels import kernels_for, plain
from .._kernels.indexing import expand_starts
from .._kernels.interface import Csr
from .canonical import Canonical
from .untracked import untracked, unwrap
from .validation import check_range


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
        self.entries, self.members = len(self.rows), by_rows.members

    @classmethod
    def from_coordinates(cls, rows: Tensor, cols: Tensor, shape: tuple[int, int], members: int = 1) -> "Structure":
        rows, cols = unwrap(rows), unwrap(cols)
        dtype = torch.int32 if max(*shape, len(rows)) < torch.iinfo(torch.int32).max else torch.int64
        with untracked(rows.device):
            check_range("rows", rows, shape[0])
            check_range("cols", cols, shape[1])
            rows, cols = (t.to(dtype, copy=True, memory_format=torch.contiguous_format) for t in (rows, cols))
        return cls(Canonical(rows, cols, shape[0], members), Canonical(cols, rows, shape[1], members))

    def transposed(self) -> "Structure":
        return Structure(self.by_cols, self.by_rows)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        """(systems, entries) values times (systems, n, columns)."""
        if x.element_size() == 2:
            return self.product(values.float(), x.float()).to(x.dtype)
        return kernels_for(x.device).product(self.by_rows.sorting.csr, self.by_rows.gather(values), plain(x))

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at each entry, as (systems, entries)."""
        if u.element_size() == 2:
            return self.sampled_product(u.float(), v.float()).to(u.dtype)
        return kernels_for(u.device).sampled_product(self.rows, self.cols, plain(u), plain(v))

    def sampled_sparse_product(self, u: "Structure", u_values: Tensor, v: "Structure", v_values: Tensor) -> Tensor:
        """u vᴴ at each entry, for sparse u and v with (systems, entries) values."""
        if u_values.element_size() == 2:
            return self.sampled_sparse_product(u, u_values.float(), v, v_values.float()).to(u_values.dtype)
        indices = [self.rows, self.cols, *u.by_rows.sorting.csr, *v.by_rows.sorting.csr]
        if any(index.dtype == torch.int64 for index in indices):
            indices = [index.long() for index in indices]
        left, right = (Csr(*indices[2:4]), u.by_rows.gather(u_values)), (Csr(*indices[4:]), v.by_rows.gather(v_values))
        return kernels_for(self.rows.device).sampled_sparse_product(indices[0], indices[1], *left, *right)

    def coalesced(self) -> "tuple[Structure, Structure] | None":
        """The distinct entries in row-major order, and a one-column structure that has each given entry in
        the row of the distinct one that it adds to. None if the entries are distinct and in order."""
        csr, order, runs = self.by_rows.sorting
        if order is not None and self.by_rows.coalesced is None:
            with untracked(order.device):
                in_order = torch.arange(self.entries, dtype=order.dtype, device=order.device)
                target = torch.empty_like(order)
                target[order] = in_order if runs is None else expand_starts(runs, self.entries)
                rows = expand_starts(csr.starts, len(csr.cols))
                self.by_rows.coalesced = (
                    Structure.from_coordinates(rows, csr.cols, self.shape, self.members),
                    Structure.from_coordinates(target, torch.zeros_like(target), (len(csr.cols), 1)),
                )
        return self.by_rows.coalesced
