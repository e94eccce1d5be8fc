"""LSMR in three passes a step. `_solvers/least_squares/lsmr.py` derives the recurrence and its names.

The vectors u and v are stored times their lengths β and α, and w times ρ, so that none takes a pass to be normalised.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..interface import SHORTEST_VECTOR, DampedMatrix, LsmrLoop, Reals
from .layout import as_tasks
from .scalars import real_dot
from .team import Array, LaunchDescriptor, Team, inline_in_order, jit, join, kernel, share, share_rows, total, wait

# Multiply-adds in one call of the loop. Python sees Ctrl-C between calls.
_WORK_PER_LAUNCH = 200_000_000

Matrix = tuple[Array, Array, Array]
"""CSR's starts, columns and values."""


@inline_in_order
def _row_times(A: Matrix, row: np.uint64, first_column: np.uint64, x: Array) -> complex:
    """For the member of a batch whose block begins in that column. Two running sums hide the latency of additions."""
    starts, cols, values = A
    at, end, one = np.uint64(starts[row]), np.uint64(starts[row + np.uint64(1)]), np.uint64(1)
    even = odd = x.dtype.type(0)
    while at + one < end:
        even += values[at] * x[np.uint64(cols[at]) - first_column]
        odd += values[at + one] * x[np.uint64(cols[at + one]) - first_column]
        at += one + one
    if at < end:
        even += values[at] * x[np.uint64(cols[at]) - first_column]
    return even + odd


@jit
def _recur(
    team: Team, matrix: Matrix, damp: Array, system: int, source: Array, gain: float, back: float, target: Array
) -> float:
    """target = gain · M source − back · target, or the same with Mᴴ. Returns its length.

    The damp is below the stored rows if the target is the longer vector, and otherwise beside them.
    """
    starts, cols, values = matrix
    is_below, members = target.size > source.size, (damp.shape[0] // len(values))
    d = damp[system]
    height, width = target.size - d.size * is_below, source.size - d.size * (not is_below)
    member, squares = system % members, 0.0
    A = starts[member * height : (member + 1) * height + 1], cols, values[system // members]
    first_column, beside, below = np.uint64(member * width), source[width:], target[height:]
    for row in share_rows(team, A[0]):
        image = _row_times(A, row, first_column, source)
        if beside.size:
            image += d[row] * beside[row]
        target[row] = gain * image - back * target[row]
        squares += real_dot(target[row], target[row])
    for row in share(team, below.size):
        below[row] = gain * d[row] * source[row] - back * below[row]
        squares += real_dot(below[row], below[row])
    return math.sqrt(total(team, squares, 0.0, 0.0)[0])


@inline_in_order
def _inverse(length: float) -> float:
    return 1 / max(length, SHORTEST_VECTOR)


@inline_in_order
def _should_stop(rule: Array, residual: float, normal: float, smallest: float, largest: float) -> bool:
    """As `StoppingRule.is_met`."""
    x_norm, b_norm, tolerance, depth, eps, negligible = rule
    size = np.maximum(x_norm, b_norm / largest if largest > 0 else 0.0)
    error = np.minimum(residual, normal / smallest) / smallest
    backward_error = np.fmin(residual / size, normal / residual) / largest
    is_accurate = error <= tolerance * size and backward_error <= depth
    return is_accurate or not backward_error > eps or smallest < negligible * largest


@kernel
def _lsmr(
    launch: LaunchDescriptor,
    forward: Matrix,
    backward: Matrix,
    damp: Array,
    us: Array,
    work: Array,
    xs: Array,
    rules: Array,
    tables: Array,
    carried: Array,
    steps: int,
) -> None:
    """Traffic for a step: both matrices, a read and a write of u and v, and four reads and three writes of x's size."""
    team, tasks = join(launch)
    for task in tasks:
        system, u, x, rule = task // (launch.tasks // len(damp)), us[task], xs[task], rules[task]
        v, w, y = work[task, 0], work[task, 1], work[task, 2]
        left, smallest, largest, is_stopped = tables[task]
        is_begun, alpha, beta, rho_bar, phi_bar, theta, excess, normal, zz, zd, dd = carried[task]
        if is_stopped:
            continue
        if not is_begun:
            for i in share(team, u.size):
                beta += real_dot(u[i], u[i])
            beta = phi_bar = math.sqrt(total(team, beta, 0.0, 0.0)[0])
            alpha = rho_bar = _recur(team, backward, damp, system, u, _inverse(beta), 0.0, v)
            normal = alpha * beta
            for i in share(team, x.size):
                w[i] = _inverse(alpha) * v[i]
            is_stopped = _should_stop(rule, beta, normal, smallest, largest)

        last = max(0.0, left - steps)
        while left > last and not is_stopped:
            beta = _recur(team, forward, damp, system, v, _inverse(alpha), alpha * _inverse(beta), u)
            alpha = _recur(team, backward, damp, system, u, _inverse(beta), beta * _inverse(alpha), v)
            rho = math.hypot(rho_bar, beta)
            cosine, sine = rho_bar / rho, beta / rho
            zd, dd = zd * theta / rho, (1 + theta**2 * dd) / rho**2
            half_gap = (zz - dd) / 2
            zz = dd + half_gap + math.hypot(half_gap, zd)
            zd = zz * math.sin(math.atan2(zd, half_gap) / 2)

            phi, phi_bar, theta, rho_bar = cosine * phi_bar, sine * phi_bar, sine * alpha, -cosine * alpha
            kept = theta * abs(phi) / math.hypot(theta * phi, normal)
            along, back, normalise, weight = phi / rho, theta / rho, _inverse(alpha), kept**2
            for i in share(team, x.size):
                y[i] += along * w[i]
                x[i] = y[i] + weight * (x[i] - y[i])
                w[i] = normalise * v[i] - back * w[i]

            left, excess, normal = left - 1, weight**2 * (excess + phi**2), kept * normal
            smallest, largest = np.fmin(smallest, 1 / math.sqrt(zz)), np.fmax(largest, math.hypot(rho, theta))
            is_stopped = _should_stop(rule, math.sqrt(phi_bar**2 + excess), normal, smallest, largest)

        wait(team)
        if team.rank == 0:
            for slot, scalar in enumerate((left, smallest, largest, float(is_stopped or left == 0))):
                tables[task, slot] = scalar
            for slot, scalar in enumerate((1.0, alpha, beta, rho_bar, phi_bar, theta, excess, normal, zz, zd, dd)):
                carried[task, slot] = scalar


def lsmr(M: DampedMatrix, b: Tensor, table: Tensor) -> LsmrLoop:
    u, length = as_tasks(b).copy(), M.length
    tasks, matrices = len(u), [tuple(part.numpy() for part in (*csr, values)) for csr, values in M[:2]]
    x, work, carried = np.zeros((tasks, length), u.dtype), np.zeros((tasks, 3, length), u.dtype), np.zeros((tasks, 11))
    cost = len(matrices[0][1]) * len(matrices[0][2]) // len(b) + 2 * (u.shape[1] + length)

    def advance(steps: int, rule: Reals) -> None:
        steps = min(steps, max(1, _WORK_PER_LAUNCH // (2 * tasks * cost)))
        _lsmr(
            tasks, cost, *matrices, M.damp.numpy(), u, work, x, rule.reshape(tasks, -1), as_tasks(table), carried, steps
        )

    return LsmrLoop(torch.from_numpy(x).view(*b.shape[:2], length), advance)
