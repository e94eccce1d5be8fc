"""Inexact Newton's method with a backtracking line search.

Two things keep the units of the equations out of its decisions. The error of x is estimated by the Newton correction,
which does not depend on them, and residuals are compared after each row is divided by the size of its row in J.

A small correction alone proves nothing: it is also small where f is steep, as beside a logarithm's pole, and it may
concern only small unknowns. So J must also have been nearly constant along the last full step, in every row. That is
Kantorovich's condition for a root nearby, and no scaling of rows or columns changes it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
_MOST_BENDING = 0.25


def norm(v: Tensor) -> float:
    """The 2-norm, where the squares would overflow or underflow too."""
    largest = float(v.abs().max()) if v.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(v / largest)) if 0 < largest < math.inf else largest


class _Step(NamedTuple):
    """A correction d, with J d and |J||d| where it began."""

    correction: Tensor
    change: Tensor
    size: Tensor

    def bent_rows(self, J_at_end: Linearisation) -> Tensor:
        """Those in which f was far from linear along it."""
        return ~((J_at_end.matrix @ self.correction - self.change).abs() <= _MOST_BENDING * self.size)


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
    _last: _Step | None = None
    _last_was_full: bool = False

    def run(self, max_iterations: int) -> Status:
        self.value = self.function.value(self.x, self.params)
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

        step = _Step(correction, J.matrix @ correction, J.magnitudes(correction))
        size, length = norm(self.x), norm(correction)
        self.error = length / size if size and is_accurate else math.inf
        last_length = math.inf if self._last is None else norm(self._last.correction)
        is_linear = self._was_linear(J, is_growing=length > 2 * last_length)
        is_trusted, self._last = is_linear and self._last_was_full, step
        is_noise = is_accurate and norm(self.value / J.row_sizes) <= _NOISE * torch.finfo(self.x.dtype).eps * size
        if is_trusted and is_noise and self.error > self.rtol and length > last_length / 2:
            return self._at_rounding_floor()

        # So near to the root, rounding errors in f could make the line search refuse a good step.
        is_near = is_noise or self.error <= self.rtol
        if not self._line_search(J, correction, is_lenient=is_near and is_linear):
            if not is_accurate:
                return self._ended(inner, f"{inner_failure}. Try other `linear` options")
            if not is_near and self._is_lost_in_rounding(J, step):
                return self._at_rounding_floor()
            if not (is_near and self._line_search(J, correction, is_lenient=True)):
                return self._ended(Status.STAGNATED, "no step along Newton's direction reduces f. Try a better x0")
        if is_trusted and self.error <= self.rtol and self._residual_passes(J):
            return Status.CONVERGED
        return Status.CONVERGED if self._ends_at_zero() else Status.RUNNING

    def _was_linear(self, J: Linearisation, *, is_growing: bool) -> bool:
        """Whether J held along the last step. It never does at a kink or a multiple root, so a row that is solved to
        rounding is excused, unless the corrections grow as they do on leaving a pole."""
        if self._last is None:
            return True
        bent = self._last.bent_rows(J)
        return not (bent if is_growing else bent & (self.value.abs() > self._rounding(J))).any()

    def _rounding(self, J: Linearisation) -> Tensor:
        return _NOISE * torch.finfo(self.x.dtype).eps * J.magnitudes(self.x)

    def _is_lost_in_rounding(self, J: Linearisation, step: _Step) -> bool:
        """If J holds along a step that should cancel f and does not, the cause is cancellation inside f."""
        if norm((self.value + step.change) / J.row_sizes) > norm(self.value / J.row_sizes) / 2:
            return False
        end = self.x + step.correction
        is_finite = bool(self.function.value(end, self.params).isfinite().all())
        return is_finite and not step.bent_rows(Linearisation(self.function, end, self.params)).any()

    def _forcing_term(self) -> float:
        """Eisenstat and Walker's second choice: the inner tolerance tightens as the convergence turns quadratic."""
        gain = self.history[-1] / self.history[-2] if len(self.history) > 1 else 0.0
        return min(max(0.9 * min(gain, 1) ** 2, _TIGHTEST), _LOOSEST)

    def _line_search(self, J: Linearisation, correction: Tensor, *, is_lenient: bool) -> bool:
        """Halve the step until f is finite and, unless it is lenient, Armijo's condition holds."""
        rounding = self._rounding(J)

        def merit(value: Tensor) -> float:
            """Without the rounding errors of large unknowns, which would hide the progress of small ones."""
            return norm((value.abs() - rounding).clamp(min=0) / J.row_sizes)

        fraction, before = 1.0, math.inf if is_lenient else merit(self.value)
        while fraction >= _SHORTEST_STEP:
            x = self.x + fraction * correction
            value = self.function.value(x, self.params)
            if (after := merit(value)) == 0 or after < (1 - _SUFFICIENT_DECREASE * fraction) * before:
                self.x, self.value, self._last_was_full = x, value, fraction == 1
                self.history.append(norm(value))
                return True
            fraction /= 2
        return False

    def _residual_passes(self, J: Linearisation) -> bool:
        """Small unknowns hide in a norm of x. So each equation should also be met relative to its own terms, and to
        f(x0). Rounding can forbid that, and the steps go on only while they halve the residuals that miss it."""
        residual = self.value.abs()
        allowed = self.rtol * J.magnitudes(self.x).clamp(max=self.history[0] / math.sqrt(residual.numel()))
        before, after = (norm(value.where(residual > allowed, 0) / J.row_sizes) for value in (J.value, self.value))
        is_settled = after == 0 or after > before / 2
        return is_settled and norm(residual / J.row_sizes) <= self.rtol * norm(self.x)

    def _ends_at_zero(self) -> bool:
        """No correction is small relative to a root at zero. So try that point, once x has all but vanished."""
        if norm(self.x) > self.rtol * self._first_size:
            return False
        zero = torch.zeros_like(self.x)
        value = self.function.value(zero, self.params)
        if is_root := not value.any():
            self.x, self.value, self.history[-1] = zero, value, 0.0
        return is_root

    def _at_rounding_floor(self) -> Status:
        if self.error > 0.1:
            return self._ended(
                Status.STAGNATED, "rounding errors in f leave x no digits. If x is negligible, give an atol"
            )
        digits = round(-math.log10(self.error))
        return self._ended(Status.ROUNDING_FLOOR, f"rounding errors in f leave x with about {digits} digits")

    def _ended(self, status: Status, reason: str) -> Status:
        self.reason = reason
        return status
