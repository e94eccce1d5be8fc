"""BiCGSTAB, preconditioned on the right, in five passes over the rows an iteration."""

import math

from ..interface import CARRIED
from .progress import BREAKDOWN, RUNNING, arrays_of, count_step, resume, stop_if, suspend
from .rows import Rows, matrix_of, row_times
from .scalars import dot, narrow, narrow_real, quotient, real_dot, wide
from .simd import anywhere, as_packs, load, store, where
from .sweeps import precondition
from .team import Array, LaunchDescriptor, join, kernel, share_rows, total, wait

# Slots of the state. Each is two doubles wide, to hold a complex number.
RHO, BETA, OMEGA = CARRIED, CARRIED + 2, CARRIED + 4


@kernel
def bicgstab(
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
    """The half-step residual s overwrites r. y = M p and z = M s are p and r themselves if there is no M."""
    team, tasks = join(launch)
    jacobi = inverse_diagonal.size > 0
    for task in tasks:
        state, b, x, vectors = arrays_of(task, states, rhs, solutions, work)
        iterations, first_squares, estimate, stop = resume(state)
        if not anywhere(stop == RUNNING):
            continue
        system, shadow = task // (launch.tasks // len(inverse_diagonal)), as_packs(shadows)[task]
        (A, a), m = matrix_of(pattern, as_packs(values), x.size, system), as_packs(inverse_diagonal)[system]
        rows, r, p, v, t = share_rows(team, A[0]), vectors[0], vectors[1], vectors[2], vectors[3]
        y, z = (vectors[4], vectors[5]) if jacobi or sweeps is not None else (p, r)
        zero, real_zero = wide(narrow(x, 0)), wide(narrow_real(x, 0))
        rho, beta, omega = load(state, RHO, zero), load(state, BETA, x[0]), load(state, OMEGA, x[0])
        if not anywhere(iterations > 0.0):
            for i in rows:
                r[i], p[i], v[i] = b[i], 0, 0
                rho += dot(shadow[i], r[i])
                first_squares += real_dot(r[i], r[i])
            rho, first_squares, _unused = total(team, rho, first_squares, real_zero)

        for _ in range(steps):
            for i in rows:
                p[i] = r[i] + beta * (p[i] - omega * v[i])
                if jacobi:
                    y[i] = m[i] * p[i]
            precondition(team, sweeps, system, p, y, scratches[task])
            wait(team)

            pivot = zero
            for i in rows:
                v[i] = row_times(A, a, i, y)
                pivot += dot(shadow[i], v[i])
            alpha = narrow(x, quotient(rho, total(team, pivot, real_zero, real_zero)[0]))
            stop = where((abs(alpha) > 0.0) & (abs(alpha) < math.inf) | (stop != RUNNING), stop, BREAKDOWN)
            running = stop == RUNNING
            if not anywhere(running):
                break
            alpha = narrow(x, where(running, alpha, zero))

            for i in rows:
                r[i] -= alpha * v[i]
                if jacobi:
                    z[i] = m[i] * r[i]
            precondition(team, sweeps, system, r, z, scratches[task])
            wait(team)

            overlap, t_squares = zero, real_zero
            for i in rows:
                t[i] = row_times(A, a, i, z)
                overlap += dot(t[i], r[i])
                t_squares += real_dot(t[i], t[i])
            overlap, t_squares, _unused = total(team, overlap, t_squares, real_zero)
            omega = narrow(x, where(running & (t_squares > 0.0), quotient(overlap, t_squares), zero))

            next_rho, squares = zero, real_zero
            for i in rows:
                x[i] = where(running, x[i] + (alpha * y[i] + omega * z[i]), x[i])
                r[i] -= omega * t[i]
                next_rho += dot(shadow[i], r[i])
                squares += real_dot(r[i], r[i])
            next_rho, squares, _unused = total(team, next_rho, squares, real_zero)
            iterations, estimate, stop = count_step(state, x, iterations, estimate, stop, squares / first_squares)
            stop = stop_if(stop, abs(omega) == 0.0, BREAKDOWN)
            if not anywhere(stop == RUNNING):
                break
            rho, beta = next_rho, narrow(x, quotient(next_rho, rho) * quotient(alpha, omega))

        if suspend(team, state, iterations, first_squares, estimate, stop):
            store(state, RHO, rho), store(state, BETA, beta), store(state, OMEGA, omega)
