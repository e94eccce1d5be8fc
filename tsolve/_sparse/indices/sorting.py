"""Row-major order without duplicates, and the way there from the order that the user gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.indexing import Csr


class Sorting(NamedTuple):
    csr: Csr
    order: Tensor | None
    """The given entries in row-major order, or None if they came that way and are distinct."""
    runs: Tensor | None
    """Where each distinct entry's copies start in `order`, or None if there are no duplicates."""


def strictly_ordered(rows: Tensor, cols: Tensor) -> bool:
    return bool(((rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (cols[1:] > cols[:-1]))).all())


def row_major_order(rows: Tensor, cols: Tensor) -> Tensor:
    """Stable sorts, last key first. A combined key would double the memory, and could overflow."""
    if bool((cols[1:] >= cols[:-1]).all()):  # The transpose of a sorted pattern.
        return rows.argsort(stable=True).to(rows.dtype)
    by_col = cols.argsort(stable=True).to(rows.dtype)
    return by_col.index_select(0, rows.index_select(0, by_col).argsort(stable=True))


def sort_entries(rows: Tensor, cols: Tensor, height: int) -> Sorting:
    order = runs = None
    if not strictly_ordered(rows, cols):
        order = row_major_order(rows, cols)
        rows, cols = rows.index_select(0, order), cols.index_select(0, order)
        edges = torch.ones(len(rows) + 1, dtype=torch.bool, device=rows.device)
        edges[1:-1] = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
        if not edges.all():
            runs = edges.nonzero().squeeze(1).to(rows.dtype)
            rows, cols = rows.index_select(0, runs[:-1]), cols.index_select(0, runs[:-1])
    every_row = torch.arange(height + 1, dtype=rows.dtype, device=rows.device)
    starts = torch.searchsorted(rows, every_row, out_int32=rows.dtype == torch.int32)
    return Sorting(Csr(starts, cols), order, runs)
