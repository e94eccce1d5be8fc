"""A pattern as the layers below the public interface see it."""

import torch
from torch import Tensor

from .._kernels import kernels_for, plain
from .._kernels.indexing import expand_starts
from .canonical import Canonical
from .untracked import untracked, unwrap
from .validation import check_range


class Structure:
    """Checked indices in the order given, in the narrowest dtype that holds them.

    A structure and its transpose share their two orientations, but neither refers to the other: without
    a cycle, their memory is returned the moment they are dropped.
    """

    def __init__(self, by_rows: Canonical, by_cols: Canonical) -> None:
        self.by_rows, self.by_cols = by_rows, by_cols
        self.rows, self.cols = by_rows.rows, by_rows.cols
        self.shape = by_rows.height, by_cols.height
        self.entries = len(self.rows)

    @classmethod
    def from_coordinates(cls, rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> "Structure":
        rows, cols = unwrap(rows), unwrap(cols)
        dtype = torch.int32 if max(*shape, len(rows)) < torch.iinfo(torch.int32).max else torch.int64
        with untracked(rows.device):
            check_range("rows", rows, shape[0])
            check_range("cols", cols, shape[1])
            rows, cols = (t.to(dtype, copy=True, memory_format=torch.contiguous_format) for t in (rows, cols))
        return cls(Canonical(rows, cols, shape[0]), Canonical(cols, rows, shape[1]))

    def transposed(self) -> "Structure":
        return Structure(self.by_cols, self.by_rows)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        """(systems, entries) values times (systems, n, columns)."""
        return kernels_for(x.device).product(self.by_rows.sorting.csr, self.by_rows.gather(values), plain(x))

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at each entry, as (systems, entries)."""
        return kernels_for(u.device).sampled_product(self.rows, self.cols, plain(u), plain(v))

    def coalesced(self) -> "tuple[Structure, Structure] | None":
        """The distinct entries in row-major order, and a one-column structure that has each given entry in
        the row of the distinct one that it adds to. None if the entries are distinct and in order."""
        csr, order, runs = self.by_rows.sorting
        if order is not None and self.by_rows.coalesced is None:
            with untracked(order.device):
                in_order = torch.arange(self.entries, dtype=order.dtype, device=order.device)
                target = torch.empty_like(order)
                target[order] = in_order if runs is None else expand_starts(runs, self.entries)
                self.by_rows.coalesced = (
                    Structure.from_coordinates(expand_starts(csr.starts, len(csr.cols)), csr.cols, self.shape),
                    Structure.from_coordinates(target, torch.zeros_like(target), (len(csr.cols), 1)),
                )
        return self.by_rows.coalesced
