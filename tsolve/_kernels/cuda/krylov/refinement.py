"""The host's side of refinement.cu."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ...interface import ALL_NORMS, STATE_WIDTH, Residual
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, kernel

_PROGRESS_WIDTH = 4 + ALL_NORMS


def judge(
    goal: Sequence[float],
    broken_rows: Tensor,
    before: Tensor | None,
    run: Tensor | None,
    trial: Residual,
    best: Residual,
) -> tuple[Tensor, Tensor, Tensor]:
    """Move the vectors of `best` to the trial's where that is better. Returns each task's progress, the unit of its
    residual, and the state for the next loop."""
    (systems, columns, n), x = best.x.shape, best.x
    after, next_run = (x.new_empty(systems, columns, w, dtype=torch.float64) for w in (_PROGRESS_WIDTH, STATE_WIDTH))
    unit = after.new_empty(systems, columns)
    function = kernel(Program("refinement", x.dtype, torch.int32), "judge", x.device)
    settings = n, systems * columns, columns, broken_rows, struct.unpack("8q", struct.pack("6d2q", *goal))
    tables = before, after, run, trial.norms, trial.x, trial.r, best.x, best.r, unit, next_run
    FlatLaunch(function, systems * columns, n, *settings)(*(0 if t is None else t.data_ptr() for t in tables))
    return after, unit, next_run
