"""A bar that fills as the residual falls towards its target, on a logarithmic scale."""

import sys

import numpy as np

from .._kernels.interface import Counts, Reals

# Seconds between two drawings. Where they are not overwritten, as in a log file, there are fewer.
_PAUSE, _PAUSE_IN_A_LOG = 0.1, 2.0


class ProgressBar:
    """That of one solve, on stderr or as a notebook's widget."""

    def __init__(self, role: str, first: Reals, target: Reals, fixed_budget: int | None) -> None:
        """`first` and `target` are relative residuals. On a fixed budget it is the steps that fill the bar."""
        from tqdm.auto import tqdm

        self._prefix = "" if role == "forward" else f"{role} "
        self._first, self._target, self._fixed_budget = first, target, fixed_budget
        is_widget = "ipykernel" in sys.modules
        pause = _PAUSE if is_widget or sys.stderr.isatty() else _PAUSE_IN_A_LOG
        layout = ("{desc} {bar}" if is_widget else "{desc} [{bar:24}]") + " {n:3}%  {unit}"
        self._bar = tqdm(total=100, unit="", bar_format=layout, ascii=".#", mininterval=pause, miniters=0)

    def show(self, title: str, steps: Counts, residuals: Reals) -> None:
        self._bar.desc, self._bar.unit = self._prefix + title, f"step {steps.max()}  residual {residuals.max():.1e}"
        self._bar.update(int(100 * self._share(steps, residuals)) - self._bar.n)

    def finish(self, title: str, steps: Counts, residuals: Reals) -> None:
        self.show(title, steps, residuals)
        self._bar.close()

    def _share(self, steps: Counts, residuals: Reals) -> float:
        """Of the task that has furthest to go."""
        if self._fixed_budget:
            return int(steps.max()) / self._fixed_budget
        shares = np.log(self._first / residuals) / np.log(self._first / self._target)
        return float(np.where(residuals <= self._target, 1, np.nan_to_num(shares).clip(0, 1)).min())
