"""Follow a solve while it runs, for `history=True` and `progress=True`."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Reals
from .._kernels.portable import widen
from .krylov.monitor import dot
from .progress import ProgressBar
from .protocol import Method, Outcome, Problem


class Journal:
    """It strings the runs of all restarts and methods together, as `info.iterations` counts them."""

    def __init__(self, b_norm: Reals, first: Reals, bar: ProgressBar | None, *, keeps_history: bool) -> None:
        """`b_norm` is in the units of a scaled residual, and `first` is the relative residual at the start."""
        self._b_norm, self._first, self._bar, self.every_step = b_norm, first, bar, keeps_history
        self.start_again()

    def start_again(self) -> None:
        self._before = self._steps = np.zeros(self._first.shape, np.int64)
        self._latest, self._table = self._first, self._first[..., None].copy()

    def following(self, method: Method, title: str) -> Method:
        def run(problem: Problem) -> Outcome:
            self._title, self._run_start = title, self._relative_norm(problem)
            # A pass through the factors gives no estimate. Its result is the residual that the next pass starts from.
            self._write((self._steps < self._before) & (problem.budget > 0), self._before, self._run_start)
            self._steps = self._before
            outcome = method.run(problem._replace(listener=self))
            self._before = self._before + outcome.iterations
            return outcome

        return method._replace(run=run)

    def _relative_norm(self, problem: Problem) -> Reals:
        if problem.r_scale is None:  # It is b itself.
            return self._first
        r = widen(problem.r)
        return problem.ranks.total(dot(r, r)).real.sqrt().squeeze(-1).cpu().numpy() / self._b_norm

    def note(self, iterations: Counts, estimate: Reals) -> None:
        steps, residual = self._before + iterations, self._run_start * estimate
        has_moved = steps > self._steps
        self._steps, self._latest = np.maximum(steps, self._steps), np.where(has_moved, residual, self._latest)
        self._write(has_moved, self._steps, residual)
        if self._bar is not None:
            self._bar.show(self._title, self._steps, self._latest)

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
