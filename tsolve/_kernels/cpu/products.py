"""Products that read values as they are, without packing them first."""

import numpy as np

from .matrix import ONE, entries_of
from .team import Array, Crew, inline, join, kernel, kernel_in_order, share, share_rows


@kernel_in_order
def sum_runs(crew: Crew, values: Array, order: Array, runs: Array, sums: Array) -> None:
    team, systems = join(crew)
    for system in systems:
        for run in share_rows(team, runs):
            running = values.dtype.type(0)
            for at in entries_of(runs, run):
                running += values[system, np.uint64(order[at])]
            sums[system, run] = running


@kernel_in_order
def product(crew: Crew, starts: Array, cols: Array, values: Array, dense: Array, result: Array) -> None:
    team, systems = join(crew)
    columns = np.uint64(dense.shape[2])
    for system in systems:
        a, x, y = values[system], dense[system], result[system]
        for row in share_rows(team, starts):
            if columns == 1:
                running = a.dtype.type(0)
                for at in entries_of(starts, row):
                    running += a[at] * x[np.uint64(cols[at]), 0]
                y[row, 0] = running
                continue
            for column in range(columns):
                y[row, column] = 0
            for at in entries_of(starts, row):
                value, col = a[at], np.uint64(cols[at])
                for column in range(columns):
                    y[row, column] += value * x[col, column]


@kernel
def sampled_product(crew: Crew, rows: Array, cols: Array, left: Array, right: Array, result: Array) -> None:
    team, systems = join(crew)
    columns = np.uint64(left.shape[2])
    for system in systems:
        u, v = left[system], right[system]
        for at in share(team, rows.size):
            row, col = np.uint64(rows[at]), np.uint64(cols[at])
            running = u.dtype.type(0)
            for column in range(columns):
                running += u[row, column] * v[col, column].conjugate()
            result[system, at] = running


@inline
def _first_not_below(cols: Array, at: np.uint64, end: np.uint64, wanted: int) -> np.uint64:
    """Strides that double, then halve: a short row costs a long one only a logarithm for each of its entries."""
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
    crew: Crew,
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
    team, systems = join(crew)
    for system in systems:
        u, v = u_values[system], v_values[system]
        for at in share(team, rows.size):
            row, col, running = np.uint64(rows[at]), np.uint64(cols[at]), u.dtype.type(0)
            i, i_end = np.uint64(u_starts[row]), np.uint64(u_starts[row + ONE])
            j, j_end = np.uint64(v_starts[col]), np.uint64(v_starts[col + ONE])
            while i < i_end and j < j_end:
                if u_cols[i] < v_cols[j]:
                    i = _first_not_below(u_cols, i, i_end, v_cols[j])
                elif v_cols[j] < u_cols[i]:
                    j = _first_not_below(v_cols, j, j_end, u_cols[i])
                else:
                    running += u[i] * v[j].conjugate()
                    i, j = i + ONE, j + ONE
            result[system, at] = running
