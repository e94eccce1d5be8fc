"""MINRES in three passes an iteration. `_solvers/krylov/minres.py` derives the recurrence and its names."""

import math

from ..interface import CARRIED
from .progress import BREAKDOWN, RUNNING, arrays_of, count_step, resume, suspend
from .rows import Rows, matrix_of, row_times
from .scalars import narrow_real, real_dot, wide
from .simd import anywhere, as_packs, where
from .sweeps import precondition
from .team import Array, LaunchDescriptor, join, kernel, share_rows, total


@kernel
def minres(
    launch: LaunchDescriptor,
    pattern: Rows,
    values: Array,
    inverse_diagonal: Array,
    sweeps: Array | None,
    rhs: Array,
    shadows: Array,
    solutions: Array,
    work: Array,
    scratches: Array,
    states: Array,
    steps: int,
) -> None:
    """Each new Lanczos vector u and direction w overwrites the one from two steps before. Without a preconditioner,
    z is u and the residual's norm is φ̄, so neither z nor r is stored. Sweeps write each new z beside the last."""
    team, tasks = join(launch)
    jacobi = inverse_diagonal.size > 0
    preconditioned, other_z = jacobi or sweeps is not None, 4 if sweeps is None else 6
    for task in tasks:
        state, b, x, vectors = arrays_of(task, states, rhs, solutions, work)
        iterations, first_squares, estimate, stop = resume(state)
        if not anywhere(stop == RUNNING):
            continue
        system = task // (launch.tasks // len(inverse_diagonal))
        A, a = matrix_of(pattern, as_packs(values), x.size, system)
        m, zero = as_packs(inverse_diagonal)[system], wide(narrow_real(x, 0))
        rows, r = share_rows(team, A[0]), vectors[5]
        beta, last_beta, phi_bar = state[CARRIED], state[CARRIED + 1], state[CARRIED + 2]
        cosine, sine = state[CARRIED + 3], state[CARRIED + 4]
        delta_bar, epsilon = state[CARRIED + 5], state[CARRIED + 6]
        if not anywhere(iterations > 0.0):
            squares = zero
            precondition(team, sweeps, system, b, vectors[4], scratches[task])
            for i in rows:
                z_i = vectors[4, i] if sweeps is not None else m[i] * b[i] if jacobi else b[i]
                vectors[0, i], vectors[4, i], r[i] = b[i], z_i, b[i]
                vectors[1, i] = vectors[2, i] = vectors[3, i] = 0
                squares += real_dot(b[i], z_i)
                first_squares += real_dot(b[i], b[i])
            squares, first_squares, _unused = total(team, squares, first_squares, zero)
            beta = last_beta = phi_bar = math.sqrt(squares)
            cosine = zero - 1.0

        parity = int(anywhere((stop == RUNNING) & (iterations % 2.0 == 1.0)))  # The same in all that still run.
        for _ in range(steps):
            u, next_u, w, next_w = vectors[parity], vectors[1 - parity], vectors[2 + parity], vectors[3 - parity]
            z, next_z = (vectors[other_z], vectors[4]) if parity else (vectors[4], vectors[other_z])
            z, parity = z if preconditioned else u, 1 - parity

            alpha, normalise, back = zero, narrow_real(x, 1.0 / beta), narrow_real(x, beta / last_beta)
            for i in rows:
                next_u[i] = normalise * row_times(A, a, i, z) - back * next_u[i]
                alpha += real_dot(z[i], next_u[i])
            alpha = total(team, alpha, zero, zero)[0] / beta

            squares, along = zero, narrow_real(x, alpha / beta)
            for i in rows:
                u_i = z_i = next_u[i] - along * u[i]
                next_u[i] = u_i
                if jacobi:
                    z[i] = z_i = m[i] * u_i
                squares += real_dot(u_i, z_i)
            if sweeps is not None:
                precondition(team, sweeps, system, next_u, next_z, scratches[task])
                squares = zero
                for i in rows:
                    squares += real_dot(next_u[i], next_z[i])
            next_beta = math.sqrt(total(team, squares, zero, zero)[0])

            delta, gamma_bar = cosine * delta_bar + sine * alpha, sine * delta_bar - cosine * alpha
            gamma = math.hypot(gamma_bar, next_beta)
            stop = where((gamma > 0.0) & (gamma < math.inf) | (stop != RUNNING), stop, BREAKDOWN)
            running = stop == RUNNING
            if not anywhere(running):
                break
            of_v, of_w = narrow_real(x, 1.0 / (beta * gamma)), narrow_real(x, delta / gamma)
            of_older_w = narrow_real(x, epsilon / gamma)
            epsilon, delta_bar = sine * next_beta, -cosine * next_beta
            cosine, sine = gamma_bar / gamma, next_beta / gamma
            phi_bar = where(running, phi_bar, 0.0)
            phi, shrink = narrow_real(x, cosine * phi_bar), narrow_real(x, where(running, sine * sine, 0.0))
            turn = narrow_real(x, phi_bar * cosine / gamma)
            phi_bar, last_beta, beta = sine * phi_bar, beta, next_beta

            squares = zero
            for i in rows:
                z_i = m[i] * u[i] if jacobi else z[i]
                next_w[i] = of_v * z_i - of_w * w[i] - of_older_w * next_w[i]
                x[i] = where(running, x[i] + phi * next_w[i], x[i])
                if preconditioned:
                    r[i] = shrink * r[i] - turn * next_u[i]
                    squares += real_dot(r[i], r[i])
            squares = total(team, squares, zero, zero)[0] if preconditioned else phi_bar * phi_bar
            iterations, estimate, stop = count_step(state, x, iterations, estimate, stop, squares / first_squares)
            if not anywhere(stop == RUNNING):
                break

        if suspend(team, state, iterations, first_squares, estimate, stop):
            for slot, scalar in enumerate((beta, last_beta, phi_bar, cosine, sine, delta_bar, epsilon)):
                state[CARRIED + slot] = scalar
