"""Restarted GMRES, preconditioned on the right, with modified Gram-Schmidt. A launch takes whole cycles."""

import math

from ..interface import STAGNATION, Status
from .progress import BREAKDOWN, RUNNING, count_step, resume, stop_if, suspend
from .rows import Rows, matrix_of, row_times
from .scalars import conjugate, dot, narrow, narrow_real, quotient, real_dot, wide
from .sweeps import precondition
from .team import Array, LaunchDescriptor, Team, jit, jit_in_order, join, kernel, share_rows, total, wait

STAGNATED = float(Status.STAGNATED)


@jit
def _orthogonalise(team: Team, rows: range, w: Array, basis: Array, column: Array) -> float:
    """Returns what is left of ‖w‖. Each pass subtracts one vector, and meanwhile finds the overlap with the next."""
    zero, last = wide(narrow(w, 0)), narrow(w, 0)
    for k in range(len(basis)):
        overlap, v, before = zero, basis[k], basis[max(k - 1, 0)]
        for i in rows:
            w[i] = w_i = w[i] - last * before[i]
            overlap += dot(v[i], w_i)
        overlap = total(team, overlap, 0.0, 0.0)[0]
        last = narrow(w, overlap)
        if team.rank == 0:
            column[k] = overlap
    squares, before = 0.0, basis[-1]
    for i in rows:
        w[i] = w_i = w[i] - last * before[i]
        squares += real_dot(w_i, w_i)
    return math.sqrt(total(team, squares, 0.0, 0.0)[0])


@jit_in_order
def _rotate(small: Array, j: int, below: float) -> float:
    """Apply the Givens rotations to Hessenberg column j. Returns the residual's norm, or NaN on breakdown."""
    column, cosines, sines, projected = small[j], small[-3], small[-2], small[-1]
    for k in range(j):
        upper, lower = column[k], column[k + 1]
        column[k] = conjugate(cosines[k]) * upper + sines[k] * lower
        column[k + 1] = cosines[k] * lower - sines[k] * upper
    radius = math.hypot(abs(column[j]), below)
    cosines[j], sines[j], column[j] = column[j] * (1 / radius), below * (1 / radius), radius
    projected[j], projected[j + 1] = conjugate(cosines[j]) * projected[j], -sines[j] * projected[j]
    return abs(projected[j + 1]) if radius < math.inf else math.nan


@jit_in_order
def _solve_projected(small: Array, length: int) -> None:
    weights = small[-1]
    for j in range(length - 1, -1, -1):
        weights[j] = quotient(weights[j], small[j, j])
        for k in range(j):
            weights[k] -= small[j, k] * weights[j]


@kernel
def gmres(
    launch: LaunchDescriptor,
    pattern: Rows,
    values: Array,
    inverse_diagonal: Array,
    sweeps: Array | None,
    rhs: Array,
    projections: Array,
    solutions: Array,
    work: Array,
    scratches: Array,
    states: Array,
    steps: int,
) -> None:
    """`projections[task]` has a row for each column of the rotated Hessenberg matrix, and then the cosines, sines and
    right-hand side. Only the team's first thread writes it, and it broadcasts what the others need."""
    team, tasks = join(launch)
    jacobi, restart = inverse_diagonal.size > 0, work.shape[1] - 3
    for task in tasks:
        state, x, basis, small = states[task], solutions[task], work[task], projections[task]
        iterations, first_squares, estimate, stop = resume(state)
        if stop != RUNNING:
            continue
        system = task // (launch.tasks // len(inverse_diagonal))
        (A, a), m = matrix_of(pattern, values, x.size, system), inverse_diagonal[system]
        rows, r, w, z = share_rows(team, A[0]), basis[restart], basis[restart + 1], basis[restart + 2]
        squares, last_iteration = 0.0, iterations + steps
        for i in rows:
            r[i] = r_i = r[i] if iterations > 0 else rhs[task, i]
            squares += real_dot(r_i, r_i)
        squares = total(team, squares, 0.0, 0.0)[0]
        first_squares = first_squares if iterations > 0 else squares

        while stop == RUNNING and iterations < last_iteration:
            size, length = math.sqrt(squares), 0
            if team.rank == 0:
                small[-1, 0] = size
            while length < restart and stop == RUNNING:
                v, newest, normalise = basis[length], w if length else r, narrow_real(x, 1 / size)
                for i in rows:
                    v[i] = normalise * newest[i]
                    if jacobi:
                        z[i] = m[i] * v[i]
                precondition(team, sweeps, system, v, z, scratches[task])
                wait(team)
                direction = z if jacobi or sweeps is not None else v
                for i in rows:
                    w[i] = row_times(A, a, i, direction)
                size = _orthogonalise(team, rows, w, basis[: length + 1], small[length])
                reached = total(team, _rotate(small, length, size) if team.rank == 0 else 0.0, 0.0, 0.0)[0]
                stop = stop_if(stop, math.isnan(reached), BREAKDOWN)
                length += stop == RUNNING
                relative = reached**2 / first_squares
                iterations, estimate, stop = count_step(state, x, iterations, estimate, stop, relative)

            if team.rank == 0:
                _solve_projected(small, length)
            wait(team)
            for i in rows:
                w[i] = 0
            for k in range(length):
                weight, v = narrow(x, small[-1, k]), basis[k]
                for i in rows:
                    w[i] += weight * v[i]
            precondition(team, sweeps, system, w, z, scratches[task])
            for i in rows if length else range(rows.start, rows.start):
                z[i] = z[i] if sweeps is not None else m[i] * w[i] if jacobi else w[i]
                x[i] += z[i]
            wait(team)
            before, squares = squares, 0.0
            for i in rows if stop == RUNNING else range(rows.start, rows.start):
                r[i] -= row_times(A, a, i, z)
                squares += real_dot(r[i], r[i])
            squares = total(team, squares, 0.0, 0.0)[0]
            stop = stop_if(stop, not 0 < squares < STAGNATION**2 * before, STAGNATED)

        suspend(team, state, iterations, first_squares, estimate, stop)
