"""A bar on stderr that fills as the residual falls towards its target, on a logarithmic scale."""

import sys
import time

import numpy as np

from .._kernels.interface import Counts, Reals

_WIDTH = 24

# Seconds between two drawings. Where they are not overwritten, as in a log file, there are fewer.
_PAUSE_ON_A_TERMINAL, _PAUSE = 0.1, 2.0


class ProgressBar:
    def __init__(self, role: str, first: Reals, target: Reals, fixed_budget: int | None) -> None:
        """`first` and `target` are relative residuals. On a fixed budget it is the steps that fill the bar."""
        self._prefix = "" if role == "forward" else f"{role} "
        self._first, self._target, self._fixed_budget = first, target, fixed_budget
        self._pause = _PAUSE_ON_A_TERMINAL if sys.stderr.isatty() else _PAUSE
        self._due, self._drawn = 0.0, 0

    def show(self, title: str, steps: Counts, residuals: Reals) -> None:
        if time.monotonic() >= self._due:
            self._draw(title, steps, residuals, end="")
            self._due = time.monotonic() + self._pause

    def finish(self, title: str, steps: Counts, residuals: Reals) -> None:
        self._draw(title, steps, residuals, end="\n")

    def _share(self, steps: Counts, residuals: Reals) -> float:
        """Of the task that has furthest to go."""
        if self._fixed_budget:
            return int(steps.max()) / self._fixed_budget
        shares = np.log(self._first / residuals) / np.log(self._first / self._target)
        return float(np.where(residuals <= self._target, 1, np.nan_to_num(shares).clip(0, 1)).min())

    def _draw(self, title: str, steps: Counts, residuals: Reals, *, end: str) -> None:
        share = self._share(steps, residuals)
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, ".")
        line = (
            f"{self._prefix}{title} [{bar}] {int(100 * share):3}%  step {steps.max()}  residual {residuals.max():.1e}"
        )
        print(f"\r{line:{self._drawn}}", end=end, file=sys.stderr, flush=True)
        self._drawn = len(line)
