"""The sweeps of `_operators/equilibration.py` as one loop, in which each system stops by itself."""

import math

import numpy as np

from ..interface import BALANCE_TOLERANCE, MAX_EXPONENT, MOST_SWEEPS, PROGRESS_OF_A_SWEEP
from .rows import Rows, matrix_of, row_times
from .team import Array, LaunchDescriptor, greatest, inline_in_order, join, kernel_in_order, share, total, wait


@inline_in_order
def _find_steps(
    pattern: Rows, moduli: Array, system: int, rows: range, own: Array, others: Array, steps: Array
) -> None:
    A, a = matrix_of(pattern, moduli, len(own), system)
    for row in rows:
        norm = own[row] * row_times(A, a, row, others)
        steps[row] = -0.5 * math.log2(norm) if 0 < norm < math.inf else 0.0


@kernel_in_order
def balance(
    launch: LaunchDescriptor,
    by_rows: Rows,
    by_cols: Rows,
    moduli: Array,
    transposed: Array,
    is_active: Array,
    best: Array,
    work: Array,
) -> None:
    """`best` is (systems, sides, n) and starts as the first logarithms. `work` is four such arrays of zeros."""
    (team, systems), (_, sides, n) = join(launch), best.shape
    for system in systems:
        logs, velocity, factors, steps = work[0, system], work[1, system], work[2, system], work[3, system]
        rows, least, count = share(team, n), math.inf, 0
        for side in range(sides):
            for row in rows:
                logs[side, row] = best[system, side, row]
        for _ in range((MOST_SWEEPS + 1) * is_active[system]):
            for side in range(sides):
                for row in rows:
                    factors[side, row] = np.exp2(logs[side, row])
            wait(team)
            _find_steps(by_rows, moduli, system, rows, factors[0], factors[sides - 1], steps[0])
            if sides == 2:
                _find_steps(by_cols, transposed, system, rows, factors[1], factors[0], steps[1])
            largest = slope = 0.0
            for side in range(sides):
                for row in rows:
                    largest, slope = max(largest, abs(steps[side, row])), slope + steps[side, row] * velocity[side, row]
            imbalance = 2 * greatest(team, largest)
            count = (count + 1) * (total(team, slope, 0.0, 0.0)[0] >= 0)
            is_best, momentum = imbalance < max(PROGRESS_OF_A_SWEEP * least, BALANCE_TOLERANCE), count / (count + 3)
            for side in range(sides):
                for row in rows:
                    if is_best:
                        best[system, side, row] = logs[side, row]
                    velocity[side, row] = momentum * velocity[side, row] + steps[side, row]
                    moved = logs[side, row] + momentum * velocity[side, row] + steps[side, row]
                    logs[side, row] = max(-MAX_EXPONENT / 2, min(moved, MAX_EXPONENT / 2))
            if imbalance < BALANCE_TOLERANCE:
                break
            least = imbalance if is_best else least
