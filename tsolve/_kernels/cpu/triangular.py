"""Substitution, row after row. Threads share out the systems, or the cache lines of a row of columns."""

from typing import Any

import numpy as np

from ..interface import UNIT_PIVOT
from .chunks import in_chunks
from .memory import CACHE_LINE
from .simd import load, store
from .team import Array, LaunchDescriptor, jit, join, kernel_in_order, share


@in_chunks
def _solve_chunks(
    total: Any,
    column: int,
    entries: range,
    cols: Array,
    sources: Array,
    a: Array,
    pivot: Any,
    row: int,
    b: Array,
    x: Array,
) -> None:
    for at in entries:
        total += a[np.uint64(sources[at])] * load(x, cols[at] * x.shape[1] + column, total)
    result = load(b, row * x.shape[1] + column, total) - total
    # Numba's complex division raises on a zero.
    result = result / pivot if pivot != 0 else result * a.dtype.type(np.nan)
    store(x, row * x.shape[1] + column, result)


@jit
def _is_finite(x: Array, first: int, last: int) -> bool:
    """Zero times a number is zero unless the number is NaN or Inf, and such a sum vectorises."""
    zero = poison = x.dtype.type(0)
    if last - first == x.shape[1]:
        for at in range(x.size):
            poison += zero * load(x, at, zero)
    else:
        for row in range(len(x)):
            for column in range(np.uint64(first), np.uint64(last)):
                poison += zero * x[row, column]
    return poison == 0


@kernel_in_order
def substitute(
    launch: LaunchDescriptor,
    begins: Array,
    ends: Array,
    cols: Array,
    sources: Array,
    pivots: Array,
    upper: bool,
    values: Array,
    rhs: Array,
    solutions: Array,
    failed: Array,
) -> None:
    team, systems = join(launch)
    (_, n, columns), per_line = rhs.shape, CACHE_LINE // rhs.itemsize
    lines = share(team, -(-columns // per_line))
    first, last = np.int64(lines.start) * per_line, min(np.int64(lines.stop) * per_line, columns)
    for system in systems:
        a, b, x = values[system], rhs[system], solutions[system]
        zero, one, poison = a.dtype.type(0), a.dtype.type(1), a.dtype.type(0)
        for step in range(n if first < last else 0):
            row = n - 1 - step if upper else step
            pivot = a[pivots[row]] if pivots[row] >= 0 else one if pivots[row] == UNIT_PIVOT else zero
            entries = range(np.uint64(begins[row]), np.uint64(ends[row]))
            _solve_chunks(x, first, last, (entries, cols, sources, a, pivot, row, b, x))
            poison += zero * pivot
        if poison != 0 or not _is_finite(x, first, last):
            failed[0] = True
