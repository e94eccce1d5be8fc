"""Whole Krylov iterations, each as one kernel."""

from typing import Any

import torch
from torch import Tensor

from ...interface import Loop, Mask, Packed, Recurrence, Sweeps
from ...sweeps import Substitution
from ..preconditioners import sweeps_argument
from ..runtime import transfers
from ..runtime.driver import has_watchdog
from ..runtime.graphs import is_capturing
from ..runtime.launcher import multiprocessors

# Entries read in one launch of a loop, and the most steps: Python sees Ctrl-C between launches, and a GPU that
# drives a display ends a kernel after a few seconds.
_WORK_PER_LAUNCH, _MAX_STEPS_PER_LAUNCH = 4_000_000_000, 4096

# A substitution takes about a microsecond for each level, however few its entries, and a step may apply the
# preconditioner twice. So this many levels take about 0.2 s.
_LEVELS_PER_LAUNCH = 100_000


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

    def advance_in_parts(steps: int, finished: Mask | None) -> None:
        for taken in range(0, steps, most):
            if taken:
                transfers.wait(r.device.index)  # Windows times the launches that it submits together as one.
            advance(min(most, steps - taken), finished)

    most = _steps_under_watchdog(sweeps, systems * columns, method.restart or 1, r.device)
    return Loop(x, advance_in_parts if most else advance, projections, teams.at_once)


def _steps_under_watchdog(sweeps: Sweeps | None, tasks: int, cycle: int, device: torch.device) -> int:
    """The most steps in one launch, in whole cycles, or 0 if the bound of `steps_per_launch` is enough. A captured loop
    cannot be divided, since the number of its steps is not known."""
    levels = sum(sweep.schedule.levels for sweep in sweeps.steps if isinstance(sweep, Substitution)) if sweeps else 0
    if not levels or not has_watchdog(device.index) or is_capturing(device):
        return 0
    waves = -(-tasks // multiprocessors(device))
    return cycle * max(1, _LEVELS_PER_LAUNCH // (cycle * levels * waves))


def steps_for_work(work: int) -> int:
    """The most steps in one launch, if each reads that many entries."""
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _WORK_PER_LAUNCH // work))


def steps_per_launch(matrix: Packed, tasks: int) -> int:
    return steps_for_work(tasks * matrix.layout.work)
