"""The host's side of the Krylov loops."""

import math

import numpy as np
import torch
from torch import Tensor

from ..interface import STATE_WIDTH, STOP, Loop, Meanwhile, Packed, Reals, Recurrence, Stop, Sweeps
from .bicgstab import bicgstab
from .bundling import Bundling, bundling_for
from .cg import cg
from .gmres import gmres
from .memory import Arena
from .minres import minres

_METHODS = {"cg": cg, "bicgstab": bicgstab, "minres": minres, "gmres": gmres}

# Multiply-adds in one call of a loop. Python sees Ctrl-C between calls.
_WORK_PER_LAUNCH = 200_000_000

_SPARE_STATE = np.where(np.arange(STATE_WIDTH) == STOP, float(Stop.SPENT), 0)


def prepare(
    method: Recurrence, matrix: Packed, inverse_pivots: Tensor | None, sweeps: Sweeps | None, r: Tensor
) -> Loop:
    layout, values, given, vectors = matrix.layout, matrix.values.numpy(), r.numpy(), method.work_vectors(sweeps)
    if inverse_pivots is None:  # Empty, but of the type that Jacobi's would have: one compilation serves both.
        pivots = np.empty((len(given), 0), given.real.dtype if method.name in ("cg", "minres") else given.dtype)
    else:
        pivots = inverse_pivots.numpy()
    result, shadows = np.zeros_like(given), given if method.shadow is None else method.shadow.numpy()
    may_bundle = sweeps is None and not method.restart
    bundling = bundling_for(layout, *given.shape[:2], is_complex=r.is_complex()) if may_bundle else Bundling(1)
    tasks, run = math.prod(bundling.counts(*given.shape[:2])), _METHODS[method.name]
    scratch = np.empty((tasks, 0 if sweeps is None else sweeps.scratch), given.dtype)

    if bundling.width == 1:
        rhs, shadows, x = (array.reshape(tasks, -1) for array in (given, shadows, result))
        projections = method.projections(r) if method.restart else None
        own = shadows if projections is None else projections.numpy()
        table, work = (
            (None, layout.work) if sweeps is None else (sweeps.table.numpy(), max(layout.work, sweeps.work // 4))
        )
        arrays = values, pivots, table, rhs, own, x, np.empty((tasks, vectors, layout.n), given.dtype), scratch
        return Loop(
            torch.from_numpy(result),
            lambda state, steps, _: run(tasks, work, layout.rows, *arrays, state.reshape(tasks, -1), steps),
            projections,
        )

    numbers = tasks * (3 + vectors) * layout.n
    numbers += tasks // given.shape[1] * (values.shape[1] + layout.n) if bundling.of_systems else 0
    arena = Arena(numbers * bundling.width * given.itemsize, arrays=6)
    if bundling.of_systems:
        values, pivots = (bundling.join(array[:, None], arena, spare=1) for array in (values, pivots))
    rhs, x = bundling.join(given, arena), bundling.join(result, arena)
    shadows = rhs if method.shadow is None else bundling.join(shadows, arena)
    arrays = values, pivots, None, rhs, shadows, x, arena.take((tasks, vectors, layout.n), rhs.dtype), scratch

    def advance(state: Reals, steps: int, meanwhile: Meanwhile) -> None:
        states = bundling.join(state, Arena(tasks * bundling.width * state[0, 0].nbytes, arrays=1), _SPARE_STATE)
        run(tasks, layout.work * bundling.width, layout.rows, *arrays, states, steps)
        bundling.separate(states, state)
        bundling.separate(x, result)

    return Loop(torch.from_numpy(result), advance)


def steps_per_launch(matrix: Packed, tasks: int) -> int:
    entry_cost = 4 if matrix.values.is_complex() else 1
    return max(1, _WORK_PER_LAUNCH // (tasks * matrix.layout.work * entry_cost))
