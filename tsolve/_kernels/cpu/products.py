"""Products that read values as they are, without packing them first."""

from typing import Any

import numpy as np

from .chunks import in_chunks
from .rows import ONE, TWO, Rows, column_of, long_runs_times, runs_of, runs_times
from .simd import load, store
from .team import Array, LaunchDescriptor, inline, join, kernel, kernel_in_order, place_at, share, share_rows, wait

_LONG_ROW = np.uint64(96)


@kernel_in_order
def sum_runs(launch: LaunchDescriptor, values: Array, order: Array, runs: Array, sums: Array) -> None:
    team, systems = join(launch)
    for system in systems:
        for run in share_rows(team, runs):
            running = values.dtype.type(0)
            for at in runs_of(runs, run):
                running += values[system, np.uint64(order[at])]
            sums[system, run] = running


@kernel_in_order
def gather(launch: LaunchDescriptor, values: Array, order: Array, ordered: Array) -> None:
    team, systems = join(launch)
    for system in systems:
        for at in share(team, order.size):
            ordered[system, at] = values[system, np.uint64(order[at])]


@in_chunks
def _multiply_chunks(
    total: Any, column: int, rows: Rows, a: Array, row: np.uint64, first: np.uint64, last: np.uint64, x: Array, y: Array
) -> None:
    _, offsets, block = rows
    for run in range(first, last):
        at, col = run * np.uint64(len(block)), np.int64(row) + offsets[run]
        for k in range(len(block)):
            total += a[at + np.uint64(k)] * load(x, (col + k) * y.size + column, total)
    store(y, column, total)


@kernel_in_order
def product(launch: LaunchDescriptor, rows: Rows, values: Array, dense: Array, result: Array, carries: Array) -> None:
    """Threads get equal shares of rows plus entries (merge-based CSR). A thread that stops inside a row leaves its
    partial sum in `carries`, to be added afterwards. `dense` has its last two dimensions flattened."""
    team, systems = join(launch)
    starts, (_, height, columns) = rows[0], result.shape
    first_row, first = place_at(starts, team.rank, team.size)
    last_row, last = place_at(starts, team.rank + 1, team.size)
    for system in systems:
        a, x, y, begin = values[system], dense[system], result[system], first
        for row in range(first_row, min(last_row + ONE, np.uint64(height))):
            end, target = (np.uint64(starts[row + ONE]), y[row]) if row < last_row else (last, carries[team.rank])
            if columns == 1 and len(rows[2]) == 1 and end >= begin + _LONG_ROW:
                target[0] = long_runs_times(rows, a, row, begin, end, x)
            elif columns == 1:
                target[0] = runs_times(rows, a, row, begin, end, x)
            else:
                _multiply_chunks(x, 0, columns, (rows, a, row, begin, end, x, target))
            begin = end

        wait(team)
        for rank in range(team.size - 1 if team.rank == 0 else 0):
            row = place_at(starts, rank + 1, team.size)[0]
            for column in range(columns if row < height else 0):
                y[row, column] += carries[rank, column]
        wait(team)


@kernel
def sampled_product(
    launch: LaunchDescriptor, rows: Array, cols: Array, left: Array, right: Array, result: Array
) -> None:
    team, systems = join(launch)
    columns = np.uint64(left.shape[2])
    for system in systems:
        u, v = left[system], right[system]
        for at in share(team, rows.size):
            row, col = np.uint64(rows[at]), np.uint64(cols[at])
            running = u.dtype.type(0)
            for column in range(columns):
                running += u[row, column] * v[col, column].conjugate()
            result[system, at] = running


@kernel
def sampled_rows(launch: LaunchDescriptor, rows: Rows, left: Array, right: Array, result: Array) -> None:
    """Four entries at a time, which share the loads of u and hide the latency of each other's sums."""
    team, systems = join(launch)
    columns, block = np.uint64(left.shape[2]), np.uint64(len(rows[2]))
    first_row, first = place_at(rows[0], team.rank, team.size)
    last_row, last = place_at(rows[0], team.rank + 1, team.size)
    for system in systems:
        v, sums, begin = right[system], result[system], first * block
        for row in range(first_row, min(last_row + ONE, np.uint64(left.shape[1]))):
            u, end = left[system, row], (np.uint64(rows[0][row + ONE]) if row < last_row else last) * block
            for i in range(begin, end, TWO + TWO):
                j, k, m = min(i + ONE, end - ONE), min(i + TWO, end - ONE), min(i + TWO + ONE, end - ONE)
                v_i, v_j = v[column_of(rows, row, i)], v[column_of(rows, row, j)]
                v_k, v_m = v[column_of(rows, row, k)], v[column_of(rows, row, m)]
                of_i = of_j = of_k = of_m = u.dtype.type(0)
                for column in range(columns):
                    of_i += u[column] * v_i[column].conjugate()
                    of_j += u[column] * v_j[column].conjugate()
                    of_k += u[column] * v_k[column].conjugate()
                    of_m += u[column] * v_m[column].conjugate()
                sums[m], sums[k], sums[j], sums[i] = of_m, of_k, of_j, of_i
            begin = end


@inline
def first_not_below(cols: Array, at: np.uint64, end: np.uint64, wanted: int) -> np.uint64:
    """Galloping search, so that intersecting a short row with a long one costs a logarithm for each short entry."""
    stride = ONE
    while at + stride < end and cols[at + stride] < wanted:
        at, stride = at + stride, stride + stride
    while stride > ONE:
        stride >>= ONE
        if at + stride < end and cols[at + stride] < wanted:
            at += stride
    return at + ONE


@kernel_in_order
def sampled_sparse_product(
    launch: LaunchDescriptor,
    rows: Array,
    cols: Array,
    u_starts: Array,
    u_cols: Array,
    u_values: Array,
    v_starts: Array,
    v_cols: Array,
    v_values: Array,
    result: Array,
) -> None:
    team, systems = join(launch)
    for system in systems:
        u, v = u_values[system], v_values[system]
        for at in share(team, rows.size):
            row, col, running = np.uint64(rows[at]), np.uint64(cols[at]), u.dtype.type(0)
            i, i_end = np.uint64(u_starts[row]), np.uint64(u_starts[row + ONE])
            j, j_end = np.uint64(v_starts[col]), np.uint64(v_starts[col + ONE])
            while i < i_end and j < j_end:
                if u_cols[i] < v_cols[j]:
                    i = first_not_below(u_cols, i, i_end, v_cols[j])
                elif v_cols[j] < u_cols[i]:
                    j = first_not_below(v_cols, j, j_end, u_cols[i])
                else:
                    running += u[i] * v[j].conjugate()
                    i, j = i + ONE, j + ONE
            result[system, at] = running
