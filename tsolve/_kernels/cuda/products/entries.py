"""The host's side of entries.cu."""

import math

import torch
from torch import Tensor

from ...indexing import Csr, as_systems
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, in_use, kernel, lane_bits

_WIDEST_LOAD = 16

# The entries of the shorter row that one lane looks up, in the product of two sparse rows.
_LOOKUPS_PER_LANE = 8


def column_block_for(dtype: torch.dtype, columns: int) -> int:
    """The columns that one instruction can load from any row."""
    return math.gcd(columns, _WIDEST_LOAD // dtype.itemsize)


def aligned(dense: Tensor, width: int) -> Tensor:
    """A view may start anywhere. Narrower loads would serve it too, but would sum in another order."""
    return dense.clone() if dense.data_ptr() % (width * dense.element_size()) else dense


def sum_runs(values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
    (systems, entries), count = values.shape, runs.shape[0] - 1
    sums = values.new_empty(systems, count)
    function = kernel(Program("entries", values.dtype, order.dtype), "sum_runs", values.device)
    FlatLaunch(function, systems, count, entries, count, values, order, runs)(sums.data_ptr())
    in_use(order, runs)
    return sums


def sampled_product(rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
    (systems, height, columns), entries = as_systems(u.shape), rows.shape[0]
    width, result = column_block_for(u.dtype, columns), u.new_empty(*u.shape[:-2], entries)
    function = kernel(Program("entries", u.dtype, rows.dtype, column_block=width), "sample", u.device)
    factors = height, as_systems(v.shape)[1], columns, aligned(u, width), aligned(v, width)
    lanes = lane_bits(columns / width / 2)
    FlatLaunch(function, systems, entries << lanes, (entries, rows, cols), factors, lanes)(result.data_ptr())
    in_use(rows, cols)
    return result


def sampled_sparse_product(rows: Tensor, cols: Tensor, u: Csr, u_values: Tensor, v: Csr, v_values: Tensor) -> Tensor:
    systems, entries = u_values.shape[0], rows.shape[0]
    result = u_values.new_empty(systems, entries)
    lanes = lane_bits(min(len(csr.cols) / len(csr.starts) for csr in (u, v)) / _LOOKUPS_PER_LANE)
    operands = [(len(csr.cols), *csr, values) for csr, values in ((u, u_values), (v, v_values))]
    function = kernel(Program("entries", result.dtype, rows.dtype), "sample_sparse", rows.device)
    FlatLaunch(function, systems, entries << lanes, (entries, rows, cols), *operands, lanes)(result.data_ptr())
    in_use(rows, cols, *u, *v)
    return result
