"""The CUDA kernels: C++ compiled at run time, working on torch's memory and torch's current stream."""

import torch
from torch import Tensor

from ..interface import Csr, Loops, Packed, Residual, Survey
from .compiler import Program
from .launcher import WARP, kernel
from .sliced_ell import SlicedEll
from .sliced_ell import arrange as arrange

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


def pack(layout: SlicedEll, values: Tensor) -> tuple[Packed, Survey]:
    systems = len(values)
    packed, pivots = values.new_empty(systems, layout.padded_entries), values.new_empty(systems, layout.n)
    found = values.new_empty(len(Survey._fields), systems, dtype=torch.float64)
    fill = kernel(layout.program("packing", values.dtype), "fill_values", values.device)
    fill.launch_flat(systems * layout.slice_count * WARP, layout.struct, layout.starts, systems, values, packed)
    layout.launch_teams(layout.program("matrix", values.dtype), "survey", systems, 1, packed, pivots, found)
    return Packed(layout, packed, pivots), Survey(*found.cpu().numpy())


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y, layout = torch.empty_like(x), matrix.layout
    layout.launch_teams(layout.program("matrix", x.dtype), "apply", *x.shape[:2], matrix.values, x, y)
    return y


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    moved, r, norms = torch.empty_like(b), torch.empty_like(b), b.new_empty(4, *b.shape[:2], dtype=torch.float64)
    arrays = matrix.values, matrix.scale, b, x, correction, moved, r, norms
    matrix.layout.launch_teams(matrix.layout.program("matrix", b.dtype), "residual", *b.shape[:2], *arrays)
    return Residual(moved, r, *norms.cpu().numpy())


def _advance(
    method: str,
    matrix: Packed,
    inverse_pivots: Tensor | None,
    r: Tensor,
    shadow: Tensor,
    x: Tensor,
    work: Tensor,
    state: Tensor,
    steps: int,
) -> None:
    program = matrix.layout.program(method, r.dtype, jacobi=inverse_pivots is not None)
    arrays = matrix.values, inverse_pivots, r, shadow, x, work, work.shape[2], state, steps
    matrix.layout.launch_teams(program, method, *r.shape[:2], arrays)


def _steps_per_launch(matrix: Packed, tasks: int) -> int:
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _WORK_PER_LAUNCH // (tasks * matrix.layout.work)))


LOOPS: Loops | None = Loops(_advance, _steps_per_launch)
