"""MINRES in three sweeps an iteration. `_methods/minres.py` derives the recurrence and its names."""

import math

from ..interface import CARRIED
from .matrix import row_times
from .progress import BREAKDOWN, RUNNING, resume, suspend, verdict
from .scalars import real_dot
from .team import Array, Crew, join, kernel, share_rows, total


@kernel
def minres(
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
    """Each new Lanczos vector u and direction w overwrites the one from two steps before. Without Jacobi,
    z is u and the residual's norm is φ̄, so neither z nor r is stored."""
    team, tasks = join(crew)
    rows = share_rows(team, starts)
    real, jacobi = inverse_pivots.dtype.type, inverse_pivots.size > 0
    for task in tasks:
        state = states[task]
        (iterations, first_squares, stop), estimate = resume(state), 1.0
        if stop != RUNNING:
            continue
        system = task // (crew.tasks // len(values))
        a, m, x, r = values[system], inverse_pivots[system], solutions[task], work[task, 5]
        beta, last_beta, phi_bar = state[CARRIED], state[CARRIED + 1], state[CARRIED + 2]
        cosine, sine = state[CARRIED + 3], state[CARRIED + 4]
        delta_bar, epsilon = state[CARRIED + 5], state[CARRIED + 6]
        if iterations == 0:
            squares = 0.0
            for i in rows:
                u_i = rhs[task, i]
                z_i = m[i] * u_i if jacobi else u_i
                work[task, 0, i], work[task, 4, i], r[i] = u_i, z_i, u_i
                work[task, 1, i] = work[task, 2, i] = work[task, 3, i] = 0
                squares += real_dot(u_i, z_i)
                first_squares += real_dot(u_i, u_i)
            squares, first_squares, _unused = total(team, squares, first_squares, 0.0)
            beta = last_beta = phi_bar = math.sqrt(squares)
            cosine = -1.0

        for _ in range(steps):
            parity = iterations % 2
            u, next_u = work[task, parity], work[task, 1 - parity]
            w, next_w = work[task, 2 + parity], work[task, 3 - parity]
            z = work[task, 4] if jacobi else u

            alpha, normalise, back = 0.0, real(1 / beta), real(beta / last_beta)
            for i in rows:
                next_u[i] = normalise * row_times(starts, offsets, a, i, z) - back * next_u[i]
                alpha += real_dot(z[i], next_u[i])
            alpha = total(team, alpha, 0.0, 0.0)[0] / beta

            squares, along = 0.0, real(alpha / beta)
            for i in rows:
                u_i = z_i = next_u[i] - along * u[i]
                next_u[i] = u_i
                if jacobi:
                    z[i] = z_i = m[i] * u_i
                squares += real_dot(u_i, z_i)
            next_beta = math.sqrt(total(team, squares, 0.0, 0.0)[0])

            delta, gamma_bar = cosine * delta_bar + sine * alpha, sine * delta_bar - cosine * alpha
            gamma = math.hypot(gamma_bar, next_beta)
            if not 0 < gamma < math.inf:
                stop = BREAKDOWN
                break
            of_v, of_w, of_older_w = real(1 / (beta * gamma)), real(delta / gamma), real(epsilon / gamma)
            epsilon, delta_bar = sine * next_beta, -cosine * next_beta
            cosine, sine = gamma_bar / gamma, next_beta / gamma
            phi, shrink, turn = real(cosine * phi_bar), real(sine * sine), real(phi_bar * cosine / gamma)
            phi_bar, last_beta, beta = sine * phi_bar, beta, next_beta

            squares = 0.0
            for i in rows:
                z_i = m[i] * u[i] if jacobi else u[i]
                next_w[i] = of_v * z_i - of_w * w[i] - of_older_w * next_w[i]
                x[i] += phi * next_w[i]
                if jacobi:
                    r[i] = shrink * r[i] - turn * next_u[i]
                    squares += real_dot(r[i], r[i])
            iterations += 1
            estimate = (total(team, squares, 0.0, 0.0)[0] if jacobi else phi_bar * phi_bar) / first_squares
            stop = verdict(state, x, iterations, estimate)
            if stop != RUNNING:
                break

        if suspend(team, state, iterations, first_squares, estimate, stop):
            for slot, scalar in enumerate((beta, last_beta, phi_bar, cosine, sine, delta_bar, epsilon)):
                state[CARRIED + slot] = scalar
