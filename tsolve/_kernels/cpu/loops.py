"""The host's side of the Krylov loops."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..interface import (
    ALL_NORMS,
    ASYMMETRY_IN_EPSILONS,
    STATE_WIDTH,
    STATUS,
    Execution,
    Loop,
    Mask,
    Packed,
    Reals,
    Recurrence,
    SmallSolve,
    Statistics,
    Status,
    Sweeps,
)
from .bicgstab import bicgstab
from .cg import cg
from .equilibrated import equilibrated_residual, scratch_for
from .gmres import gmres
from .interleaving import Interleaving, interleaving_for
from .layout import OffsetCsr
from .matrix import residual, statistics
from .memory import Arena
from .minres import minres

_METHODS = {"cg": cg, "bicgstab": bicgstab, "minres": minres, "gmres": gmres}

# Multiply-adds in one call of a loop. Python sees Ctrl-C between calls.
_WORK_PER_LAUNCH = 200_000_000

_SPARE_STATE = np.where(np.arange(STATE_WIDTH) == STATUS, float(Status.ITERATION_LIMIT), 0)


def prepare(
    method: Recurrence, matrix: Packed, inverse_diagonal: Tensor | None, sweeps: Sweeps | None, r: Tensor, table: Tensor
) -> Loop:
    layout, values, given, vectors = matrix.layout, matrix.values.numpy(), r.numpy(), method.work_vectors(sweeps)
    state = table.numpy()
    if inverse_diagonal is None:  # Empty, but of the type that Jacobi's would have: one compilation serves both.
        inverses = np.empty((len(given), 0), given.real.dtype if method.name in ("cg", "minres") else given.dtype)
    else:
        inverses = inverse_diagonal.numpy()
    result, shadows = np.zeros_like(given), given if method.shadow is None else method.shadow.numpy()
    interleaving = Interleaving(1)
    if sweeps is None and not method.restart:
        interleaving = interleaving_for(layout, *given.shape[:2], is_complex=r.is_complex())
    tasks, run = math.prod(interleaving.counts(*given.shape[:2])), _METHODS[method.name]
    scratch = np.empty((tasks, 0 if sweeps is None else sweeps.scratch * sweeps.dtype.itemsize), np.uint8)

    if interleaving.width == 1:
        rhs, shadows, x = (array.reshape(tasks, -1) for array in (given, shadows, result))
        projections = method.projections(r) if method.restart else None
        own = shadows if projections is None else projections.numpy()
        sweep_table = None if sweeps is None else sweeps.table.numpy()
        work = layout.work if sweeps is None else max(layout.work, sweeps.work // 4)
        arrays = values, inverses, sweep_table, rhs, own, x, np.empty((tasks, vectors, layout.n), given.dtype), scratch
        launch = functools.partial(run, tasks, work, layout.rows, *arrays, state.reshape(tasks, -1))
        return Loop(torch.from_numpy(result), lambda steps, _: launch(steps), projections)

    numbers = tasks * (3 + vectors) * layout.n
    numbers += tasks // given.shape[1] * (values.shape[1] + layout.n) if interleaving.of_systems else 0
    arena = Arena(numbers * interleaving.width * given.itemsize, arrays=6)
    if interleaving.of_systems:
        values, inverses = (interleaving.join(array[:, None], arena, spare=1) for array in (values, inverses))
    rhs, x = interleaving.join(given, arena), interleaving.join(result, arena)
    shadows = rhs if method.shadow is None else interleaving.join(shadows, arena)
    arrays = values, inverses, None, rhs, shadows, x, arena.take((tasks, vectors, layout.n), rhs.dtype), scratch

    def advance(steps: int, finished: Mask | None) -> None:
        for_states = Arena(tasks * interleaving.width * state[0, 0].nbytes, arrays=1)
        states = interleaving.join(state, for_states, _SPARE_STATE)
        run(tasks, layout.work * interleaving.width, layout.rows, *arrays, states, steps)
        interleaving.separate(states, state)
        interleaving.separate(x, result)

    return Loop(torch.from_numpy(result), advance)


def steps_per_launch(matrix: Packed, tasks: int) -> int:
    entry_cost = 4 if matrix.values.is_complex() else 1
    return max(1, _WORK_PER_LAUNCH // (tasks * matrix.layout.work * entry_cost))


def plan(layout: OffsetCsr, solve: SmallSolve) -> Execution | None:
    (systems, columns, _), n, run = solve.state.shape, layout.n, _METHODS[solve.method.name]
    if interleaving_for(layout, systems, columns, is_complex=False).width > 1:
        return None
    tasks, vectors, pattern = systems * columns, solve.method.work_vectors(None), (layout.work, layout.rows)
    allowed = ASYMMETRY_IN_EPSILONS * torch.finfo(solve.dtype).eps if solve.test_symmetry else -1.0
    ones = np.ones((systems, n))

    def execute(values: Tensor, b: Tensor) -> tuple[Tensor, list[Reals]]:
        a = values.numpy().reshape(-1, layout.entries)
        rhs = b.numpy().reshape(tasks, n)
        state = solve.state.reshape(tasks, -1).copy()
        diagonal = np.empty((systems, n), a.dtype)
        found = np.empty((len(Statistics._fields), systems))
        norms = np.empty((ALL_NORMS if solve.is_uneven else 4, tasks))
        statistics(systems, *pattern, layout.mirrors, a, allowed, diagonal, found)
        divisors = (abs(diagonal) if solve.by_modulus else diagonal) if solve.jacobi else diagonal[:, :0]
        with np.errstate(all="ignore"):
            inverses = 1 / divisors
        iterate, x, r = np.zeros(rhs.shape, a.dtype), np.empty_like(rhs), np.empty_like(rhs)
        work, scratch = np.empty((tasks, vectors, n), a.dtype), np.empty((tasks, 0), np.uint8)
        run(tasks, *pattern, a, inverses, None, rhs, rhs, iterate, work, scratch, state, solve.steps)
        if solve.is_uneven:
            scaling, step = (ones, ones, found[-1]), (iterate, rhs[:0], norms[0, :0])
            equilibrated_residual(
                tasks, *pattern, a, diagonal, columns, scaling, step, rhs, x, r, norms, *scratch_for(r)
            )
        else:
            residual(tasks, *pattern, a, columns, norms[0, :0], rhs, iterate, rhs[:0], x, r, norms)
        return torch.from_numpy(x.reshape(b.shape)), [found, state, norms]

    return execute
