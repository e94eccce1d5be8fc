"""CSR with each column stored as its offset from the row. A run is one row of a dense block, and has one offset.

A kernel takes a pattern as (starts, offsets, block), where `starts` counts runs. The length of the tuple `block` is the
length of a run, which makes that a compile-time constant.
"""

from typing import Any

import numpy as np

from .scalars import narrow
from .team import Array, inline, inline_in_order

ONE, TWO = np.uint64(1), np.uint64(2)

_NOT_STORED = -1

Rows = tuple[Array, Array, tuple[int, ...]]


@inline
def matrix_of(pattern: Rows, values: Array, n: int, system: int) -> tuple[Rows, Array]:
    """One system's rows and values. A batch of different patterns is block diagonal, which leaves offsets unchanged."""
    starts, offsets, block = pattern
    members = (starts.size - 1) // n
    first = system % members * n
    return (starts[first : first + n + 1], offsets, block), values[system // members]


@inline
def runs_of(starts: Array, row: np.uint64) -> range:
    return range(np.uint64(starts[row]), np.uint64(starts[row + ONE]))


@inline
def entries_of(rows: Rows, row: np.uint64) -> range:
    starts, _, block = rows
    return range(np.uint64(starts[row]) * np.uint64(len(block)), np.uint64(starts[row + ONE]) * np.uint64(len(block)))


@inline
def column_of(rows: Rows, row: np.uint64, entry: np.uint64) -> np.uint64:
    _, offsets, block = rows
    return row + np.uint64(offsets[entry // np.uint64(len(block))]) + entry % np.uint64(len(block))


@inline_in_order
def _add_run(total: Any, rows: Rows, values: Array, row: np.uint64, run: np.uint64, x: Array) -> Any:
    _, offsets, block = rows
    at, col = run * np.uint64(len(block)), row + np.uint64(offsets[run])
    for k in range(np.uint64(len(block))):
        total += values[at + k] * x[col + k]
    return total


@inline_in_order
def runs_times(rows: Rows, values: Array, row: np.uint64, run: np.uint64, end: np.uint64, x: Array) -> Any:
    """Part of one entry of A x.

    Two running sums hide the latency of the additions. They are kept from the vectoriser, whose gathers
    and remainder loops cost more than they save on rows this short.
    """
    even = odd = narrow(x, 0)
    while run + ONE < end:
        even, odd = _add_run(even, rows, values, row, run, x), _add_run(odd, rows, values, row, run + ONE, x)
        run += TWO
    if run < end:
        even = _add_run(even, rows, values, row, run, x)
    return even + odd


@inline
def long_runs_times(rows: Rows, values: Array, row: np.uint64, run: np.uint64, end: np.uint64, x: Array) -> Any:
    """The same for many runs of one entry, where the vectoriser does pay."""
    total = narrow(x, 0)
    for at in range(run, end):
        total += values[at] * x[row + np.uint64(rows[1][at])]
    return total


@inline_in_order
def row_times(rows: Rows, values: Array, row: np.uint64, x: Array) -> Any:
    return runs_times(rows, values, row, np.uint64(rows[0][row]), np.uint64(rows[0][row + ONE]), x)


@inline
def _position_of(rows: Rows, row: np.uint64, col: np.uint64) -> Any:
    entries = entries_of(rows, row)
    low, high = np.uint64(entries.start), np.uint64(entries.stop)
    while low < high:
        middle = (low + high) // TWO
        if column_of(rows, row, middle) == col:
            return np.int64(middle)
        low, high = (middle + ONE, high) if column_of(rows, row, middle) < col else (low, middle)
    return _NOT_STORED


@inline
def mirror_of(rows: Rows, mirrors: Array, values: Array, row: np.uint64, entry: np.uint64) -> Any:
    """The value of the transpose at an entry. `mirrors` starts as zeros, and keeps the results of the searches. Threads
    that race for one of them write the same number."""
    if mirrors[entry] == 0:
        mirrors[entry] = _position_of(rows, column_of(rows, row, entry), row) + 2
    position = mirrors[entry] - 2
    return narrow(values, 0) if position == _NOT_STORED else values[np.uint64(position)]
