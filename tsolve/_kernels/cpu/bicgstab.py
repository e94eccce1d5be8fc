"""BiCGSTAB, preconditioned on the right, in five sweeps an iteration."""

import math

from ..interface import CARRIED
from .matrix import row_times
from .progress import BREAKDOWN, RUNNING, resume, suspend, verdict
from .scalars import dot, from_parts, real_dot
from .team import Array, Crew, join, kernel, share_rows, total, wait


@kernel
def bicgstab(
    crew: Crew,
    starts: Array,
    offsets: Array,
    values: Array,
    inverse_pivots: Array,
    rhs: Array,
    shadows: Array,
    solutions: Array,
    work: Array,
    states: Array,
    steps: int,
) -> None:
    """The half-step residual s overwrites r. y = M p and z = M s are p and r themselves without Jacobi."""
    team, tasks = join(crew)
    rows = share_rows(team, starts)
    narrow, jacobi = values.dtype.type, inverse_pivots.size > 0
    for task in tasks:
        state = states[task]
        (iterations, first_squares, stop), estimate = resume(state), 1.0
        if stop != RUNNING:
            continue
        system = task // (crew.tasks // len(values))
        a, m, x, shadow = values[system], inverse_pivots[system], solutions[task], shadows[task]
        r, p, v, t = work[task, 0], work[task, 1], work[task, 2], work[task, 3]
        y, z = (work[task, 4], work[task, 5]) if jacobi else (p, r)
        rho = from_parts(a, state[CARRIED], state[CARRIED + 1])
        beta = narrow(from_parts(a, state[CARRIED + 2], state[CARRIED + 3]))
        omega = narrow(from_parts(a, state[CARRIED + 4], state[CARRIED + 5]))
        zero = from_parts(a, 0.0, 0.0)
        if iterations == 0:
            for i in rows:
                r[i], p[i], v[i] = rhs[task, i], 0, 0
                rho += dot(shadow[i], r[i])
                first_squares += real_dot(r[i], r[i])
            sums = total(team, rho.real, rho.imag, first_squares)
            rho, first_squares = from_parts(a, sums[0], sums[1]), sums[2]

        for _ in range(steps):
            for i in rows:
                p[i] = r[i] + beta * (p[i] - omega * v[i])
                if jacobi:
                    y[i] = m[i] * p[i]
            wait(team)

            pivot = zero
            for i in rows:
                v[i] = row_times(starts, offsets, a, i, y)
                pivot += dot(shadow[i], v[i])
            sums = total(team, pivot.real, pivot.imag, 0.0)
            pivot = from_parts(a, sums[0], sums[1])
            alpha = narrow(rho / pivot if pivot != 0 else zero)
            if not 0 < abs(alpha) < math.inf:
                stop = BREAKDOWN
                break

            for i in rows:
                r[i] -= alpha * v[i]
                if jacobi:
                    z[i] = m[i] * r[i]
            wait(team)

            overlap, t_squares = zero, 0.0
            for i in rows:
                t[i] = row_times(starts, offsets, a, i, z)
                overlap += dot(t[i], r[i])
                t_squares += real_dot(t[i], t[i])
            sums = total(team, overlap.real, overlap.imag, t_squares)
            omega = narrow(from_parts(a, sums[0], sums[1]) / sums[2] if sums[2] > 0 else zero)

            next_rho, squares = zero, 0.0
            for i in rows:
                x[i] += alpha * y[i] + omega * z[i]
                r[i] -= omega * t[i]
                next_rho += dot(shadow[i], r[i])
                squares += real_dot(r[i], r[i])
            sums = total(team, next_rho.real, next_rho.imag, squares)
            iterations, estimate = iterations + 1, sums[2] / first_squares
            stop = verdict(state, x, iterations, estimate)
            if stop == RUNNING and omega == 0:
                stop = BREAKDOWN
            if stop != RUNNING:
                break
            next_rho = from_parts(a, sums[0], sums[1])
            rho, beta = next_rho, narrow(next_rho / rho * (alpha / omega))

        if suspend(team, state, iterations, first_squares, estimate, stop):
            state[CARRIED], state[CARRIED + 1] = rho.real, rho.imag
            state[CARRIED + 2], state[CARRIED + 3] = beta.real, beta.imag
            state[CARRIED + 4], state[CARRIED + 5] = omega.real, omega.imag
