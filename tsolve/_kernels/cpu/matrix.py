"""A square matrix's statistics and diagonal, its products with each task's vector, and the true residual."""

import math

from ..interface import MAX_EXPONENT
from .rows import Rows, column_of, entries_of, matrix_of, mirror_of, row_times
from .scalars import modulus, wide
from .team import (
    Array,
    LaunchDescriptor,
    greatest,
    inline_in_order,
    join,
    kernel,
    kernel_in_order,
    share_rows,
    total,
    wait,
)


@kernel_in_order
def statistics(
    launch: LaunchDescriptor,
    pattern: Rows,
    mirrors: Array,
    values: Array,
    asymmetry_allowed: float,
    diagonal: Array,
    found: Array,
) -> None:
    """A negative `asymmetry_allowed` skips the test for symmetry. It is relative to each row's 1-norm."""
    team, systems = join(launch)
    for system in systems:
        A, a = matrix_of(pattern, values, diagonal.shape[1], system)
        filled = exponents = broken = asymmetric = positive = negative = zero = 0.0
        largest, least = 0.0, math.inf
        for row in share_rows(team, A[0]):
            norm, a_ii = 0.0, a.dtype.type(0)
            for at in entries_of(A, row):
                norm += modulus(a[at])
                if column_of(A, row, at) == row:
                    a_ii = a[at]
            if asymmetry_allowed >= 0:
                asymmetry = 0.0
                for at in entries_of(A, row):
                    mirror = mirror_of(A, mirrors, a, row, at)
                    asymmetry += modulus(wide(a[at]) - wide(mirror).conjugate())
                asymmetric += asymmetry > asymmetry_allowed * norm
            if not math.isfinite(norm):
                broken += 1
            elif norm > 0:
                filled += 1
                exponents += math.frexp(norm)[1]
                largest = max(largest, norm)
                if a_ii != 0:
                    least = min(least, modulus(a_ii))
                else:
                    for at in entries_of(A, row):
                        if a[at] != 0:
                            least = min(least, modulus(a[at]))
            positive += a_ii.real > 0
            negative += a_ii.real < 0
            if a_ii == 0:
                zero += 1
                a_ii = a.dtype.type(norm if 0 < norm < math.inf else 1.0)
            diagonal[system, row] = a_ii
        sums = total(team, filled, exponents, broken) + total(team, asymmetric, positive, negative)
        rest = total(team, zero, 0.0, 0.0)[0], greatest(team, largest) / -greatest(team, -least)
        if team.rank == 0:
            for field, value in enumerate(sums + rest):
                found[field, system] = value


@kernel
def apply(launch: LaunchDescriptor, pattern: Rows, values: Array, columns: int, x: Array, y: Array) -> None:
    team, tasks = join(launch)
    for task in tasks:
        (A, a), source, result = matrix_of(pattern, values, x.shape[1], task // columns), x[task], y[task]
        for row in share_rows(team, A[0]):
            result[row] = row_times(A, a, row, source)


@kernel_in_order
def magnitudes(launch: LaunchDescriptor, pattern: Rows, values: Array, columns: int, x: Array, y: Array) -> None:
    team, tasks = join(launch)
    for task in tasks:
        (A, a), source, result = matrix_of(pattern, values, x.shape[1], task // columns), x[task], y[task]
        for row in share_rows(team, A[0]):
            bound = 0.0
            for at in entries_of(A, row):
                bound += modulus(a[at]) * modulus(source[column_of(A, row, at)])
            result[row] = bound


@inline_in_order
def unit_of(magnitude: float) -> float:
    exponent = math.frexp(magnitude)[1] if math.isfinite(magnitude) else 0
    return math.ldexp(1.0, -max(-MAX_EXPONENT, min(exponent, MAX_EXPONENT)))


@kernel_in_order
def residual(
    launch: LaunchDescriptor,
    pattern: Rows,
    values: Array,
    columns: int,
    scale: Array,
    rhs: Array,
    previous: Array,
    correction: Array,
    iterate: Array,
    remainder: Array,
    norms: Array,
) -> None:
    """An empty `previous` or `correction` stands for zero, and an empty `scale` for one."""
    team, tasks = join(launch)
    for task in tasks:
        system, b, x, r = task // columns, rhs[task], iterate[task], remainder[task]
        A, a = matrix_of(pattern, values, b.size, system)
        rows = share_rows(team, A[0])

        magnitude, weight = 0.0, 1 / b.size
        for row in rows:
            magnitude += modulus(b[row]) * weight
        unit = unit_of(total(team, magnitude, 0.0, 0.0)[0])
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
                for at in entries_of(A, row):
                    term = wide(a[at]) * wide(x[column_of(A, row, at)])
                    product += term
                    bound += modulus(term)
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
