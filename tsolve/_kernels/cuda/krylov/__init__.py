"""Whole Krylov iterations, each as one kernel."""

from typing import Any

import torch
from torch import Tensor

from ...interface import Loop, Mask, Packed, Recurrence, Sweeps
from ..preconditioners import sweeps_argument

# Entries read in one launch of a loop, and the most steps: Python sees Ctrl-C between launches, and a GPU that
# drives a display ends a kernel after a few seconds.
_WORK_PER_LAUNCH, _MAX_STEPS_PER_LAUNCH = 4_000_000_000, 4096


def prepare(
    method: Recurrence, matrix: Packed, inverse_diagonal: Tensor | None, sweeps: Sweeps | None, r: Tensor, state: Tensor
) -> Loop:
    (systems, columns, n), name = r.shape, method.name
    kind: dict[str, Any] = {"jacobi": inverse_diagonal is not None, "sweeps": sweeps and sweeps.dtype}
    teams = matrix.layout.teams(name, name, r.dtype, systems, columns, **kind)
    padded_columns = columns + -columns % teams.column_block
    vectors = method.work_vectors(sweeps) + teams.further_vectors
    x, work = torch.empty_like(r), r.new_empty(systems * padded_columns * vectors * n)
    shadow = r if method.shadow is None else method.shadow
    projections = method.projections(r) if method.restart else None
    M = sweeps_argument(sweeps, sweeps and r.new_empty(systems, columns, sweeps.scratch, dtype=sweeps.dtype))

    def advance(steps: int, finished: Mask | None) -> None:
        arrays = matrix.values, inverse_diagonal, r, shadow, x, work, projections, columns, vectors, steps
        skipped = finished.ravel() if finished is not None and teams.at_once not in (None, systems * columns) else None
        matrix.layout.launch(name, name, r.dtype, systems, columns, arrays, M, state, finished=skipped, **kind)

    return Loop(x, advance, projections, teams.at_once)


def steps_per_launch(matrix: Packed, tasks: int) -> int:
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _WORK_PER_LAUNCH // (tasks * matrix.layout.work)))
