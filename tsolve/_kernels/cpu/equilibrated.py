"""The true residual, in the plain norm and with weighted rows, as `Kernels.equilibrated_residual` describes it."""

import math

import numpy as np

from ..interface import EVEN_SPREAD, FLOOR_IN_EPSILONS
from .matrix import unit_of
from .rows import Rows, column_of, entries_of, matrix_of
from .scalars import modulus, wide
from .team import Array, LaunchDescriptor, greatest, join, kernel_in_order, share_rows, total


def scratch_for(remainder: Array) -> tuple[Array, Array]:
    """Room for the residual in double precision, and for a mark on each row that is at its rounding floor."""
    dtype = np.promote_types(remainder.dtype, np.float64)
    return remainder if dtype == remainder.dtype else np.empty_like(remainder, dtype), np.empty_like(remainder, bool)


@kernel_in_order
def equilibrated_residual(
    launch: LaunchDescriptor,
    pattern: Rows,
    values: Array,
    diagonal: Array,
    columns: int,
    scaling: tuple[Array, Array, Array],
    step: tuple[Array, Array, Array],
    rhs: Array,
    iterate: Array,
    remainder: Array,
    norms: Array,
    unrounded: Array,
    are_at_floor: Array,
) -> None:
    """`scaling` and `step` have the fields of those classes. An empty array stands for zero."""
    (team, tasks), (previous, correction, correction_unit) = join(launch), step
    limits = np.finfo(rhs.real.dtype)
    for task in tasks:
        system, b, x, r = task // columns, rhs[task], iterate[task], remainder[task]
        R, C, spread = scaling[0][system], scaling[1][system], scaling[2][system]
        is_uneven = spread > EVEN_SPREAD
        A, a = matrix_of(pattern, values, b.size, system)
        rows = share_rows(team, A[0])

        mean = largest = step_size = 0.0
        for row in rows:
            side = modulus(b[row])
            mean, largest = mean + side / b.size, max(largest, side * R[row])
            step_size = max(step_size, side / modulus(diagonal[system, row]))
            old = wide(previous[task, row] if previous.size else x.dtype.type(0))
            x[row] = old + C[row] * wide(correction[task, row]) / correction_unit[task] if correction.size else old
        unit, scaled_unit = unit_of(total(team, mean, 0.0, 0.0)[0]), unit_of(greatest(team, largest))
        step_size = greatest(team, step_size)  # This is also the barrier after which all of x can be read.

        b2 = r2 = bound2 = weighted_b2 = weighted_r2 = weighted_bound2 = scaled_b2 = scaled_r2 = kept_r2 = 0.0
        least_of_all = spread**-2 / scaled_unit
        for row in rows:
            product, bound = wide(a.dtype.type(0)), 0.0
            if previous.size or correction.size:
                for at in entries_of(A, row):
                    term = wide(a[at]) * wide(x[column_of(A, row, at)])
                    product += term
                    bound += modulus(term)
            r_i, side = wide(b[row]) - product, modulus(b[row])
            miss, weight = modulus(r_i), R[row] * scaled_unit
            if is_uneven:
                # Where x underflows, its rounding errors are no longer relative.
                least = max(least_of_all, limits.tiny / C[row]) / R[row]
                most = 4 * min(1 / scaled_unit / R[row], modulus(diagonal[system, row]) * step_size)
                weight = 1 / max(min(bound + side, most if side > 0 else np.inf), least)
            is_at_floor, scaled = miss * weight <= limits.eps, (scaled_unit * (R[row] * miss)) ** 2
            unrounded[task, row], are_at_floor[task, row] = scaled_unit * (R[row] * r_i), is_at_floor
            b2, r2, bound2 = b2 + (side * unit) ** 2, r2 + (miss * unit) ** 2, bound2 + (bound * unit) ** 2
            weighted_b2 += (side * weight) ** 2
            weighted_r2 += (miss * weight) ** 2
            weighted_bound2 += (bound * weight) ** 2
            scaled_b2 += (scaled_unit * (R[row] * side)) ** 2
            scaled_r2, kept_r2 = scaled_r2 + scaled, kept_r2 + (0.0 if is_at_floor else scaled)
        squares = total(team, b2, r2, bound2) + total(team, weighted_b2, weighted_r2, weighted_bound2)
        whole, with_all, without_some = total(team, scaled_b2, scaled_r2, kept_r2)

        # The norms decide which rows are dropped, and by what the others are scaled.
        floor = FLOOR_IN_EPSILONS * limits.eps * (math.sqrt(squares[3]) + math.sqrt(squares[5]))
        drops = is_uneven and math.sqrt(squares[4]) > floor
        left = math.sqrt(without_some if drops else with_all)
        further = unit_of(left) if is_uneven else 1.0
        for row in rows:
            r[row] = 0 if drops and are_at_floor[task, row] else further * unrounded[task, row]
        if team.rank == 0:
            for field, value in enumerate(squares):
                norms[1 + field, task] = math.sqrt(value)
            norms[0, task], norms[-1, task] = unit, scaled_unit * further
            norms[-2, task] = left / (math.sqrt(whole) if whole else 1.0)
