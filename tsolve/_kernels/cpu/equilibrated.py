"""The true residual, in the plain norm and with weighted rows, as `Kernels.equilibrated_residual` describes it."""

import math

import numpy as np

from ..interface import EVEN_SPREAD, FLOOR_IN_EPSILONS
from .matrix import unit_of
from .rows import Rows, column_of, entries_of, matrix_of
from .scalars import wide
from .team import Array, LaunchDescriptor, greatest, join, kernel_in_order, share_rows, total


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
            side = abs(wide(b[row]))
            mean, largest = mean + side / b.size, max(largest, side * R[row])
            step_size = max(step_size, side / abs(wide(diagonal[system, row])))
            old = wide(previous[task, row] if previous.size else x.dtype.type(0))
            x[row] = old + C[row] * wide(correction[task, row]) / correction_unit[task] if correction.size else old
        unit, scaled_unit = unit_of(total(team, mean, 0.0, 0.0)[0]), unit_of(greatest(team, largest))
        step_size = greatest(team, step_size)  # This is also the barrier after which all of x can be read.

        # The first pass takes the norms. They decide which rows the second drops, and by what it scales the others.
        drops, further = False, 1.0
        for is_first in (True, False):
            b2 = r2 = bound2 = weighted_b2 = weighted_r2 = weighted_bound2 = scaled_b2 = scaled_r2 = kept_r2 = 0.0
            for row in rows:
                product, bound = wide(a.dtype.type(0)), 0.0
                if previous.size or correction.size:
                    for at in entries_of(A, row):
                        term = wide(a[at]) * wide(x[column_of(A, row, at)])
                        product += term
                        bound += abs(term)
                r_i, side = wide(b[row]) - product, abs(wide(b[row]))
                miss, weight = abs(r_i), R[row] * scaled_unit
                if is_uneven:
                    # Where x underflows, its rounding errors are no longer relative.
                    least = max(spread**-2 / scaled_unit, limits.tiny / C[row]) / R[row]
                    most = 4 * min(1 / scaled_unit / R[row], abs(wide(diagonal[system, row])) * step_size)
                    weight = 1 / max(min(bound + side, most if side > 0 else np.inf), least)
                is_at_floor, scaled = miss * weight <= limits.eps, (scaled_unit * (R[row] * miss)) ** 2
                r[row] = 0 if drops and is_at_floor else further * (scaled_unit * (R[row] * r_i))
                b2, r2, bound2 = b2 + (side * unit) ** 2, r2 + (miss * unit) ** 2, bound2 + (bound * unit) ** 2
                weighted_b2 += (side * weight) ** 2
                weighted_r2 += (miss * weight) ** 2
                weighted_bound2 += (bound * weight) ** 2
                scaled_b2 += (scaled_unit * (R[row] * side)) ** 2
                scaled_r2, kept_r2 = scaled_r2 + scaled, kept_r2 + (0.0 if is_at_floor else scaled)
            if not is_first:
                break
            squares = total(team, b2, r2, bound2) + total(team, weighted_b2, weighted_r2, weighted_bound2)
            whole, with_all, without_some = total(team, scaled_b2, scaled_r2, kept_r2)
            floor = FLOOR_IN_EPSILONS * limits.eps * (math.sqrt(squares[3]) + math.sqrt(squares[5]))
            drops = is_uneven and math.sqrt(squares[4]) > floor
            left = math.sqrt(without_some if drops else with_all)
            further = unit_of(left) if is_uneven else 1.0
            if team.rank == 0:
                for field, value in enumerate(squares):
                    norms[1 + field, task] = math.sqrt(value)
                norms[0, task], norms[-1, task] = unit, scaled_unit * further
                norms[-2, task] = left / (math.sqrt(whole) if whole else 1.0)
