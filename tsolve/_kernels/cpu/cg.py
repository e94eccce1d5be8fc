"""Conjugate gradients in two passes over the rows an iteration."""

import math

from ..interface import CARRIED
from .progress import BREAKDOWN, NOT_POSITIVE_DEFINITE, RUNNING, arrays_of, count_step, resume, stop_if, suspend
from .rows import Rows, matrix_of, row_times
from .scalars import narrow, narrow_real, real_dot, wide
from .simd import anywhere, as_packs, where
from .sweeps import precondition
from .team import Array, LaunchDescriptor, join, kernel, share_rows, total


@kernel
def cg(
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
    """s = A p follows from s ← A z + β s, so the product need not wait for the new p. The step in x is
    put off until p is read anyway, and r = z / m is stored only if M is a list of sweeps.

    Traffic for each row: its entries, six vector reads and four writes.
    """
    team, tasks = join(launch)
    jacobi = inverse_diagonal.size > 0
    for task in tasks:
        state, b, x, vectors = arrays_of(task, states, rhs, solutions, work)
        iterations, first_squares, estimate, stop = resume(state)
        if not anywhere(stop == RUNNING):
            continue
        system = task // (launch.tasks // len(inverse_diagonal))
        A, a = matrix_of(pattern, as_packs(values), x.size, system)
        m, zero = as_packs(inverse_diagonal)[system], wide(narrow_real(x, 0))
        rows, z, p, s = share_rows(team, A[0]), vectors[0], vectors[1], vectors[2]
        rho, beta, last_curvature = state[CARRIED], state[CARRIED + 1], state[CARRIED + 2]
        r = vectors[-1]
        if not anywhere(iterations > 0.0):
            precondition(team, sweeps, system, b, z, scratches[task])
            for i in rows:
                if sweeps is not None:
                    r[i] = b[i]
                else:
                    z[i] = m[i] * b[i] if jacobi else b[i]
                p[i] = s[i] = 0
                rho += real_dot(b[i], z[i])
                first_squares += real_dot(b[i], b[i])
            rho, first_squares, _unused = total(team, rho, first_squares, zero)

        alpha, owed = narrow_real(x, 0), zero != zero  # Which columns of x still lack the last step.
        for _ in range(steps):
            curvature, keep = zero, narrow_real(x, beta)
            for i in rows:
                s_i = row_times(A, a, i, z) + keep * s[i]
                p_i = z[i] + keep * p[i]
                x[i] = where(owed, x[i] + alpha * p[i], x[i])
                p[i], s[i] = p_i, s_i
                curvature += real_dot(p_i, s_i)
            curvature = total(team, curvature, zero, zero)[0]
            alpha = narrow_real(x, rho / curvature)
            stop = stop_if(stop, (curvature == 0.0) | (curvature * last_curvature < 0.0), NOT_POSITIVE_DEFINITE)
            stop = where(math.isfinite(alpha) | (stop != RUNNING), stop, BREAKDOWN)
            owed = stop == RUNNING
            if not anywhere(owed):
                break
            alpha = narrow_real(x, where(owed, alpha, 0.0))

            next_rho = squares = zero
            if sweeps is not None:
                for i in rows:
                    r[i] -= alpha * s[i]
                    squares += real_dot(r[i], r[i])
            elif jacobi:
                for i in rows:
                    z_i = z[i] - alpha * m[i] * s[i]
                    z[i], r_i = z_i, z_i * (narrow(m, 1) / m[i])
                    next_rho += real_dot(r_i, z_i)
                    squares += real_dot(r_i, r_i)
            else:
                for i in rows:
                    z[i] -= alpha * s[i]
                    squares += real_dot(z[i], z[i])
                next_rho = squares
            next_rho, squares, _unused = total(team, next_rho, squares, zero)
            iterations, estimate, stop = count_step(state, x, iterations, estimate, stop, squares / first_squares)
            if not anywhere(stop == RUNNING):
                break
            if sweeps is not None:
                precondition(team, sweeps, system, r, z, scratches[task])
                for i in rows:
                    next_rho += real_dot(r[i], z[i])
                next_rho = total(team, next_rho, zero, zero)[0]
            rho, beta, last_curvature = next_rho, next_rho / rho, curvature

        if anywhere(owed):
            for i in rows:
                x[i] = where(owed, x[i] + alpha * p[i], x[i])
        if suspend(team, state, iterations, first_squares, estimate, stop):
            state[CARRIED], state[CARRIED + 1], state[CARRIED + 2] = rho, beta, last_curvature
