"""Conjugate gradients in two sweeps an iteration."""

import math

from ..interface import CARRIED
from .matrix import row_times
from .progress import BREAKDOWN, INDEFINITE, RUNNING, resume, suspend, verdict
from .scalars import real_dot
from .team import Array, Crew, join, kernel, share_rows, total


@kernel
def cg(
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
    """s = A p follows from s ← A z + β s, so the product need not wait for the new p. The step in x is
    put off until p is read anyway, and r = z / m is never stored.

    Traffic for each row: its entries, six vector reads and four writes.
    """
    team, tasks = join(crew)
    rows = share_rows(team, starts)
    real, jacobi = inverse_pivots.dtype.type, inverse_pivots.size > 0
    for task in tasks:
        state = states[task]
        (iterations, first_squares, stop), estimate = resume(state), 1.0
        if stop != RUNNING:
            continue
        system = task // (crew.tasks // len(values))
        a, m, x = values[system], inverse_pivots[system], solutions[task]
        z, p, s = work[task, 0], work[task, 1], work[task, 2]
        rho, beta, last_curvature = state[CARRIED], state[CARRIED + 1], state[CARRIED + 2]
        if iterations == 0:
            for i in rows:
                z[i] = m[i] * rhs[task, i] if jacobi else rhs[task, i]
                p[i] = s[i] = 0
                rho += real_dot(rhs[task, i], z[i])
                first_squares += real_dot(rhs[task, i], rhs[task, i])
            rho, first_squares, _unused = total(team, rho, first_squares, 0.0)

        alpha = real(0)
        for _ in range(steps):
            curvature, keep = 0.0, real(beta)
            for i in rows:
                s_i = row_times(starts, offsets, a, i, z) + keep * s[i]
                p_i = z[i] + keep * p[i]
                x[i] += alpha * p[i]
                p[i], s[i] = p_i, s_i
                curvature += real_dot(p_i, s_i)
            curvature = total(team, curvature, 0.0, 0.0)[0]
            alpha = real(rho / curvature)
            if curvature == 0 or curvature * last_curvature < 0:
                stop = INDEFINITE
            elif not math.isfinite(alpha):
                stop = BREAKDOWN
            if stop != RUNNING:
                alpha = real(0)
                break

            next_rho = squares = 0.0
            if jacobi:
                for i in rows:
                    z_i = z[i] - alpha * m[i] * s[i]
                    z[i], r_i = z_i, z_i * (real(1) / m[i])
                    next_rho += real_dot(r_i, z_i)
                    squares += real_dot(r_i, r_i)
            else:
                for i in rows:
                    z[i] -= alpha * s[i]
                    squares += real_dot(z[i], z[i])
                next_rho = squares
            next_rho, squares, _unused = total(team, next_rho, squares, 0.0)
            rho, beta, last_curvature = next_rho, next_rho / rho, curvature
            iterations, estimate = iterations + 1, squares / first_squares
            stop = verdict(state, x, iterations, estimate)
            if stop != RUNNING:
                break

        if alpha != 0:
            for i in rows:
                x[i] += alpha * p[i]
        if suspend(team, state, iterations, first_squares, estimate, stop):
            state[CARRIED], state[CARRIED + 1], state[CARRIED + 2] = rho, beta, last_curvature
