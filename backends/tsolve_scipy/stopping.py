"""Stop a library's loop from its callback, on the true residual."""

import math
from collections.abc import Callable
from typing import Any

# Convergence often speeds up, so the next check comes before the present rate would reach the tolerance.
_SHARE_OF_THE_WAY = 0.6

# CGS is erratic at first even where it converges, and a restart would throw that work away.
_WELL, _PATIENCE = 1e-2, 8


class Finished(Exception):
    def __init__(self, x: Any) -> None:
        self.x = x


class TrueResidual:
    """A check costs a product, so there are few: at steps 4, 16, 64 and so on, and more as the tolerance nears."""

    def __init__(self, residual_of: Callable[[Any], float], rtol: float) -> None:
        """`residual_of` is relative to ‖b‖."""
        self._residual_of, self._rtol = residual_of, rtol
        self._steps, self._next_check, self._last_check, self._last_residual = 0, 4, 0, 1.0

    def check(self, x: Any) -> None:
        self._steps += 1
        if self._steps < self._next_check:
            return
        residual = self._residual_of(x)
        if residual <= self._rtol:
            raise Finished(x)
        ahead = 3 * self._steps
        if residual < self._last_residual:
            rate = math.log(self._last_residual / residual) / (self._steps - self._last_check)
            ahead = min(ahead, math.ceil(_SHARE_OF_THE_WAY * math.log(residual / self._rtol) / rate))
        self._next_check, self._last_check, self._last_residual = self._steps + ahead, self._steps, residual


class BestIterate:
    """Ends a run that once did well and has since gone as many steps again without doing better."""

    def __init__(self) -> None:
        self.x: Any = None
        self._steps, self._best_step, self._best_residual = 0, 0, 0.5

    def check(self, x: Any, residual: float) -> None:
        self._steps += 1
        if residual < self._best_residual:
            self.x, self._best_step, self._best_residual = x.copy(), self._steps, residual
        elif self._best_residual < _WELL and self._steps >= 2 * self._best_step + _PATIENCE:
            raise Finished(self.x)
