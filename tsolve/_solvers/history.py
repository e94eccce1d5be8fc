"""Follow a solve while it runs, for `history=True` and `progress=True`."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Reals
from .progress import ProgressBar


class History:
    """The relative residuals of one solve. It strings the runs of all restarts and methods together, as
    `info.iterations` counts them."""

    title = ""
    """Of the solver that is running."""

    def __init__(self, first: Reals, bar: ProgressBar | None, *, every_step: bool) -> None:
        self._bar, self.every_step = bar, every_step
        self._before = self._steps = np.zeros(first.shape, np.int64)
        self._latest, self._table = first, first[..., None].copy()

    def begin_run(self, residual: Reals, active: Mask) -> None:
        # A pass through the factors gives no estimate. Its result is the residual that the next pass starts from.
        self._write((self._steps < self._before) & active, self._before, residual)
        self._run_start, self._steps = residual, self._before

    def end_run(self, iterations: Counts) -> None:
        self._before = self._before + iterations

    def note(self, iterations: Counts, estimate: Reals) -> None:
        steps, residual = self._before + iterations, self._run_start * estimate
        has_moved = steps > self._steps
        self._steps, self._latest = np.maximum(steps, self._steps), np.where(has_moved, residual, self._latest)
        self._write(has_moved, self._steps, residual)
        if self._bar is not None:
            self._bar.show(self.title, self._steps, self._latest)

    def _write(self, tasks: Mask, steps: Counts, residuals: Reals) -> None:
        if not self.every_step:
            return
        if (length := int(steps.max()) + 1) > self._table.shape[-1]:
            self._table = np.pad(self._table, ((0, 0), (0, 0), (0, length)), constant_values=np.nan)
        self._table[(*np.nonzero(tasks), steps[tasks])] = residuals[tasks]

    def finish(self, title: str, iterations: Counts, residual: Reals) -> Tensor | None:
        """The history as (systems, steps + 1, columns), if it was asked for. Each task's ends on its true residual."""
        if self._bar is not None:
            self._bar.finish(title, iterations, residual)
        if not self.every_step:
            return None
        self._write(np.ones(residual.shape, bool), iterations, residual)
        table = self._table[..., : int(iterations.max()) + 1]
        table = np.where(np.arange(table.shape[-1]) <= iterations[..., None], table, np.nan)
        return torch.from_numpy(table.swapaxes(1, 2).copy())
