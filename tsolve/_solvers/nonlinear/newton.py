"""Inexact Newton's method with a backtracking line search.

Two things keep the units of the equations out of its decisions. The error of x is estimated by the Newton correction,
which does not depend on them, and residuals are compared after each row is divided by the size of its row in J.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._kernels.interface import Status
from ..info import Info
from .jacobian import Linearisation, NonlinearFunction

InnerSolve = Callable[[Any, Tensor, float], tuple[Tensor, Info]]
"""(J, b, rtol) -> (x, info)."""

# The bounds of the inner tolerance. A correction with less than two digits would be no estimate of the error.
_LOOSEST, _TIGHTEST = 1e-2, 1e-4
_SUFFICIENT_DECREASE, _SHORTEST_STEP = 1e-4, 2.0**-60
# A residual below this many units of rounding in J x says nothing more about x.
_NOISE = 32


def norm(v: Tensor) -> float:
    """The 2-norm, where the squares would overflow or underflow too."""
    largest = float(v.abs().max()) if v.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(v / largest)) if 0 < largest < math.inf else largest


@dataclass
class Newton:
    """One run from one first guess. Its fields hold the result afterwards."""

    function: NonlinearFunction
    params: Sequence[Tensor]
    inner_solve: InnerSolve
    rtol: float
    atol: float
    x: Tensor
    value: Tensor = field(init=False)
    history: list[float] = field(init=False)
    """‖f‖ before the first step and after each."""
    error: float = math.inf
    """The last correction, relative to x."""
    reason: str = ""
    """Why the tolerance was not met."""
    _length: float = math.inf

    def run(self, max_iterations: int) -> Status:
        self.value = self.function(self.x, *self.params)
        self.history, self._first_size = [norm(self.value)], norm(self.x)
        if not (math.isfinite(self.history[0]) and math.isfinite(self._first_size)):
            return self._ended(Status.NON_FINITE, "x0 or f(x0) holds NaN or Inf")
        while self.history[-1] > self.atol:
            if len(self.history) > max_iterations:
                return self._ended(Status.ITERATION_LIMIT, "it reached max_iterations. Try a better x0")
            if (status := self._step()) != Status.RUNNING:
                return status
        return Status.CONVERGED

    def _step(self) -> Status:
        J = Linearisation(self.function, self.x, self.params)
        correction, info = self.inner_solve(J.matrix, -self.value, self._forcing_term())
        inner = Status(int(info.status))
        is_accurate = inner in (Status.CONVERGED, Status.ROUNDING_FLOOR) or float(info.residual) <= _LOOSEST
        inner_failure = f"the solve with its Jacobian failed ({inner.name.lower().replace('_', ' ')})"
        if not (is_accurate or float(info.residual) < 1):
            return self._ended(inner, f"{inner_failure}. Try another x0, or other `linear` options")

        row_sizes, size, length = J.row_sizes.where(J.row_sizes > 0, 1), norm(self.x), norm(correction)
        merit = norm(self.value / row_sizes)
        is_noise = is_accurate and merit <= _NOISE * torch.finfo(self.x.dtype).eps * size
        is_shrinking, self._length = length <= self._length / 2, length
        self.error = length / size if size and is_accurate else math.inf
        if is_noise and not is_shrinking and self.error > self.rtol:
            return self._at_rounding_floor()

        # So near to the root, rounding errors in f could make the line search refuse a good step.
        if not self._line_search(correction, row_sizes, math.inf if is_noise or self.error <= self.rtol else merit):
            if not is_accurate:
                return self._ended(inner, f"{inner_failure}. Try other `linear` options")
            return self._ended(Status.STAGNATED, "no step along Newton's direction reduces f. Try a better x0")
        if self.error <= self.rtol and self._residual_passes(J, row_sizes):
            return Status.CONVERGED
        return Status.CONVERGED if self._ends_at_zero() else Status.RUNNING

    def _forcing_term(self) -> float:
        """Eisenstat and Walker's second choice: the inner tolerance tightens as the convergence turns quadratic."""
        gain = self.history[-1] / self.history[-2] if len(self.history) > 1 else 0.0
        return min(max(0.9 * min(gain, 1) ** 2, _TIGHTEST), _LOOSEST)

    def _line_search(self, correction: Tensor, row_sizes: Tensor, merit: float) -> bool:
        """Halve the step until Armijo's condition holds. A point where f is not finite fails it."""
        fraction = 1.0
        while fraction >= _SHORTEST_STEP:
            x = self.x + fraction * correction
            value = self.function(x, *self.params)
            if norm(value / row_sizes) < (1 - _SUFFICIENT_DECREASE * fraction) * merit:
                self._move_to(x, value)
                return True
            fraction /= 2
        return False

    def _move_to(self, x: Tensor, value: Tensor) -> None:
        self.x, self.value = x, value
        self.history.append(norm(value))

    def _residual_passes(self, J: Linearisation, row_sizes: Tensor) -> bool:
        """Small unknowns hide in a norm of x. So each equation should also be met relative to its own terms, and to
        f(x0). Rounding can forbid that, and the steps go on only while they halve the residuals that miss it."""
        residual = self.value.abs()
        allowed = self.rtol * J.magnitudes(self.x).clamp(max=self.history[0] / math.sqrt(residual.numel()))
        before, after = (norm(value.where(residual > allowed, 0) / row_sizes) for value in (J.value, self.value))
        is_settled = after == 0 or after > before / 2
        return is_settled and norm(residual / row_sizes) <= self.rtol * norm(self.x)

    def _ends_at_zero(self) -> bool:
        """No correction is small relative to a root at zero. So try that point, once x has all but vanished."""
        if norm(self.x) > self.rtol * self._first_size:
            return False
        zero = torch.zeros_like(self.x)
        value = self.function(zero, *self.params)
        if is_root := not value.any():
            self.x, self.value, self.history[-1] = zero, value, 0.0
        return is_root

    def _at_rounding_floor(self) -> Status:
        if self.error > 0.1:
            return self._ended(Status.SINGULAR, "its Jacobian is singular to working precision, so x has no digits")
        digits = round(-math.log10(self.error))
        return self._ended(Status.ROUNDING_FLOOR, f"rounding errors in f leave x with about {digits} digits")

    def _ended(self, status: Status, reason: str) -> Status:
        self.reason = reason
        return status
