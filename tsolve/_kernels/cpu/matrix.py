"""Kernels on a square matrix in CSR, with each column stored as its offset from the row."""

import math
from typing import Any

import numpy as np

from ..interface import MAX_EXPONENT
from .scalars import wide
from .team import Array, Crew, inline, inline_in_order, join, kernel, kernel_in_order, share_rows, total, wait

ONE, TWO = np.uint64(1), np.uint64(2)


@inline
def entries_of(starts: Array, row: np.uint64) -> range:
    return range(np.uint64(starts[row]), np.uint64(starts[row + ONE]))


@inline_in_order
def row_times(starts: Array, offsets: Array, values: Array, row: np.uint64, x: Array) -> Any:
    """One entry of A x.

    Two running sums hide the latency of the additions. They are kept from the vectoriser, whose gathers
    and remainder loops cost more than they save on rows this short.
    """
    at, end = np.uint64(starts[row]), np.uint64(starts[row + ONE])
    even = odd = values.dtype.type(0)
    while at + ONE < end:
        even += values[at] * x[row + np.uint64(offsets[at])]
        odd += values[at + ONE] * x[row + np.uint64(offsets[at + ONE])]
        at += TWO
    if at < end:
        even += values[at] * x[row + np.uint64(offsets[at])]
    return even + odd


@inline
def value_at(starts: Array, offsets: Array, values: Array, row: np.uint64, offset: int) -> Any:
    low, high = np.int64(starts[row]), np.int64(starts[row + ONE])
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] == offset:
            return values[middle]
        low, high = (middle + 1, high) if offsets[middle] < offset else (low, middle)
    return values.dtype.type(0)


@kernel_in_order
def survey(
    crew: Crew, starts: Array, offsets: Array, values: Array, asymmetry_allowed: float, pivots: Array, found: Array
) -> None:
    """A negative `asymmetry_allowed` skips the test for symmetry. It is relative to each row's 1-norm."""
    team, systems = join(crew)
    for system in systems:
        a = values[system]
        filled = exponents = broken = asymmetric = positive = negative = zero = 0.0
        for row in share_rows(team, starts):
            norm, pivot = 0.0, a.dtype.type(0)
            for at in entries_of(starts, row):
                norm += abs(wide(a[at]))
                if offsets[at] == 0:
                    pivot = a[at]
            if asymmetry_allowed >= 0:
                asymmetry = 0.0
                for at in entries_of(starts, row):
                    mirror = value_at(starts, offsets, a, row + np.uint64(offsets[at]), -np.int64(offsets[at]))
                    asymmetry += abs(wide(a[at]) - wide(mirror).conjugate())
                asymmetric += asymmetry > asymmetry_allowed * norm
            if not math.isfinite(norm):
                broken += 1
            elif norm > 0:
                filled += 1
                exponents += math.frexp(norm)[1]
            positive += pivot.real > 0
            negative += pivot.real < 0
            if pivot == 0:
                zero += 1
                pivot = a.dtype.type(norm if 0 < norm < math.inf else 1.0)
            pivots[system, row] = pivot
        sums = total(team, filled, exponents, broken) + total(team, asymmetric, positive, negative)
        sums_of_all = sums + total(team, zero, 0.0, 0.0)[:1]
        if team.rank == 0:
            for field, value in enumerate(sums_of_all):
                found[field, system] = value


@kernel
def apply(crew: Crew, starts: Array, offsets: Array, values: Array, x: Array, y: Array) -> None:
    team, tasks = join(crew)
    for task in tasks:
        a, source, result = values[task // (crew.tasks // len(values))], x[task], y[task]
        for row in share_rows(team, starts):
            result[row] = row_times(starts, offsets, a, row, source)


@kernel_in_order
def residual(
    crew: Crew,
    starts: Array,
    offsets: Array,
    values: Array,
    scale: Array,
    rhs: Array,
    previous: Array,
    correction: Array,
    iterate: Array,
    remainder: Array,
    norms: Array,
) -> None:
    """An empty `previous` or `correction` stands for zero, and an empty `scale` for one."""
    team, tasks = join(crew)
    rows = share_rows(team, starts)
    for task in tasks:
        system = task // (crew.tasks // len(values))
        a, b, x, r = values[system], rhs[task], iterate[task], remainder[task]

        magnitude, weight = 0.0, 1 / b.size
        for row in rows:
            magnitude += abs(wide(b[row])) * weight
        magnitude = total(team, magnitude, 0.0, 0.0)[0]
        exponent = math.frexp(magnitude)[1] if math.isfinite(magnitude) else 0
        unit = math.ldexp(1.0, -max(-MAX_EXPONENT, min(exponent, MAX_EXPONENT)))
        x_unit = unit / scale[system] if scale.size else unit

        step = 1 / x_unit
        for row in rows:
            old = wide(previous[task, row] if previous.size else x.dtype.type(0))
            x[row] = old + wide(correction[task, row]) * step if correction.size else old
        wait(team)

        b_squares = r_squares = product_squares = 0.0
        for row in rows:
            product, bound = wide(a.dtype.type(0)), 0.0
            if previous.size or correction.size:
                for at in entries_of(starts, row):
                    term = wide(a[at]) * wide(x[row + np.uint64(offsets[at])])
                    product += term
                    bound += abs(term)
                product, bound = product * x_unit, bound * x_unit
            target = wide(b[row]) * unit
            miss = target - product
            r[row] = miss
            b_squares += (target.conjugate() * target).real
            r_squares += (miss.conjugate() * miss).real
            product_squares += bound * bound
        squares = total(team, b_squares, r_squares, product_squares)
        if team.rank == 0:
            norms[0, task] = unit
            for field, value in enumerate(squares):
                norms[1 + field, task] = math.sqrt(value)
