"""The CUDA kernels: C++ compiled at run time, working on torch's memory and torch's current stream."""

import numpy as np
import torch
from torch import Tensor

from ..interface import (
    ASYMMETRY_IN_EPSILONS,
    WORK_VECTORS,
    Csr,
    Loop,
    Loops,
    Meanwhile,
    Packed,
    Reals,
    Residual,
    Survey,
)
from .compiler import Program
from .launcher import WARP, kernel
from .sliced_ell import SlicedEll

# Entries swept in one launch of a loop, and the most steps: Python sees Ctrl-C between launches, and a GPU that
# drives a display ends a kernel after a few seconds.
_WORK_PER_LAUNCH, _MAX_STEPS_PER_LAUNCH = 4_000_000_000, 4096


def _lanes_for(items: int) -> int:
    """The power of two, up to a warp, that covers this many items."""
    return min(WARP, 1 << max(0, items - 1).bit_length())


def _in_use(*indices: Tensor) -> None:
    """A pattern's tensors are hidden from the user, who thus cannot tell the allocator of other streams."""
    for tensor in indices:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def sum_runs(values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
    sums = values.new_empty(len(values), len(runs) - 1)
    function = kernel(Program("products", values.dtype, order.dtype), "sum_runs", values.device)
    function.launch_flat(sums.numel(), *values.shape, sums.shape[1], values, order, runs, sums)
    _in_use(order, runs)
    return sums


def product(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    (systems, width, columns), height, entries = x.shape, len(csr.starts) - 1, len(csr.cols)
    y, across = x.new_empty(systems, height, columns), _lanes_for(columns)
    lanes = _lanes_for(across * max(1, entries // max(1, 2 * height)))
    function = kernel(Program("products", x.dtype, csr.cols.dtype), "product", x.device)
    sizes = systems, height, width, entries, columns
    function.launch_flat(systems * height * lanes, sizes, lanes, across, *csr, values, x, y)
    _in_use(*csr)
    return y


def sampled_product(rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
    (systems, height, columns), entries = u.shape, len(rows)
    result, lanes = u.new_empty(systems, entries), _lanes_for(columns // 4)
    function = kernel(Program("products", u.dtype, rows.dtype), "sampled_product", u.device)
    sizes = systems, height, v.shape[1], entries, columns
    function.launch_flat(result.numel() * lanes, sizes, lanes, rows, cols, u, v, result)
    _in_use(rows, cols)
    return result


def arrange(csr: Csr) -> SlicedEll:
    return SlicedEll(csr)


def pack(layout: SlicedEll, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Survey]:
    systems, allowed = values.shape[0], ASYMMETRY_IN_EPSILONS if test_symmetry else -1
    packed, pivots = values.new_empty(systems, layout.padded_entries), values.new_empty(systems, layout.n)
    found = np.empty((len(Survey._fields), systems))
    layout.launch(
        "packing", "pack", values.dtype, systems, 1, *layout.csr, values, packed, pivots, allowed, table=found
    )
    return Packed(layout, packed, pivots), Survey(*found)


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    matrix.layout.launch("matrix", "apply", x.dtype, *x.shape[:2], matrix.values, x, y)
    return y


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    (systems, columns, _), r = b.shape, torch.empty_like(b)
    moved = x if x is not None and correction is None else torch.empty_like(b)
    norms, arrays = np.empty((4, systems, columns)), (matrix.values, matrix.scale, b, x, correction, moved, r)
    matrix.layout.launch("matrix", "residual", b.dtype, systems, columns, *arrays, table=norms)
    return Residual(moved, r, *norms)


def _prepare(method: str, matrix: Packed, inverse_pivots: Tensor | None, r: Tensor, shadow: Tensor) -> Loop:
    (systems, columns, n), vectors = r.shape, WORK_VECTORS[method]
    x, work = torch.empty_like(r), r.new_empty(systems * columns * vectors * n)

    def advance(state: Reals, steps: int, meanwhile: Meanwhile) -> None:
        arrays = matrix.values, inverse_pivots, r, shadow, x, work, vectors, steps
        jacobi = inverse_pivots is not None
        matrix.layout.launch(
            method, method, r.dtype, systems, columns, arrays, jacobi=jacobi, table=state, meanwhile=meanwhile
        )

    return Loop(x, advance)


def _steps_per_launch(matrix: Packed, tasks: int) -> int:
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _WORK_PER_LAUNCH // (tasks * matrix.layout.work)))


LOOPS: Loops | None = Loops(_prepare, _steps_per_launch)
