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
from typing import Any

import torch
from torch import Tensor

from ..._kernels.interface import Status
from ..info import Info
from .jacobian import Linearisation, NonlinearFunction, noise_level

InnerSolve = Callable[[Any, Tensor, float], tuple[Tensor, Info]]
"""(J, b, rtol) -> (x, info)."""

# The bounds of the inner tolerance. A correction with less than two digits would be no estimate of the error.
_LOOSEST, _TIGHTEST = 1e-2, 1e-4
_SUFFICIENT_DECREASE, _MOST_HALVINGS = 1e-4, 60
_MOST_BENDING = 0.25


def norm(v: Tensor) -> float:
    """The 2-norm, where the squares would overflow or underflow too."""
    largest = float(v.abs().max()) if v.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(v / largest)) if 0 < largest < math.inf else largest


def _has_decreased(J: Linearisation, value: Tensor, fraction: float, row_sizes: Tensor) -> bool:
    """Armijo's condition. It leaves out the rounding errors of large unknowns, which would hide the small ones."""
    before, after = (norm((f.abs() - J.rounding).clamp(min=0) / row_sizes) for f in (J.value, value))
    return bool(row_sizes.isfinite().all()) and (after == 0 or after < (1 - _SUFFICIENT_DECREASE * fraction) * before)


class _Step:
    """A correction d, and what J predicted of it."""

    def __init__(self, J: Linearisation, correction: Tensor) -> None:
        self.correction, self.length = correction, norm(correction)
        self._change, self._size = J.matrix @ correction, J.magnitudes(correction)
        self._prediction = J.value + self._change

    def is_linear(self, end: Linearisation, *, is_strict: bool = False) -> bool:
        """Whether J held along it in every row. It never does at a kink or a multiple root, so a row that is solved
        to rounding is excused, unless the test is strict."""
        is_bent = ~(self._bending(end) <= _MOST_BENDING * self._size)
        return not (is_bent if is_strict else is_bent & (end.value.abs() > end.rounding)).any()

    def ends_in_noise(self, end: Linearisation) -> bool:
        """What neither the inexact solve nor the change of J explains of f comes from cancellation inside f."""
        explained = self._prediction.abs() + self._bending(end)
        return norm(explained / end.row_sizes) < norm(end.value / end.row_sizes) / 4

    def _bending(self, end: Linearisation) -> Tensor:
        return (end.matrix @ self.correction - self._change).abs()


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
    _last_full_step: _Step | None = None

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
        if not (is_accurate or float(info.residual) < 1):
            return self._failed_inside(inner)

        step, size = _Step(J, correction), norm(self.x)
        self.error = step.length / size if size and is_accurate else math.inf
        last = self._last_full_step
        # Beside a pole a whole row seems solved to rounding, but there the corrections grow.
        is_trusted = last is not None and last.is_linear(J, is_strict=step.length > 2 * last.length)
        is_noise = is_accurate and norm(self.value / J.row_sizes) <= noise_level(self.x) * size
        if last is not None and is_trusted and is_noise and self.error > self.rtol and step.length > last.length / 2:
            return self._at_rounding_floor()

        status = self._line_search(J, step, is_near=is_noise or self.error <= self.rtol)
        if status != Status.RUNNING:
            return status if is_accurate else self._failed_inside(inner)
        is_done = is_trusted and self.error <= self.rtol and self._residual_passes(J)
        return Status.CONVERGED if is_done or self._ends_at_zero() else Status.RUNNING

    def _forcing_term(self) -> float:
        """Eisenstat and Walker's second choice: the inner tolerance tightens as the convergence turns quadratic."""
        gain = self.history[-1] / self.history[-2] if len(self.history) > 1 else 0.0
        return min(max(0.9 * min(gain, 1) ** 2, _TIGHTEST), _LOOSEST)

    def _line_search(self, J: Linearisation, step: _Step, *, is_near: bool) -> Status:
        """Halve the step until f has decreased enough. Near the root, rounding errors in f can hide the decrease."""
        for halvings in range(_MOST_HALVINGS):
            fraction = 0.5**halvings
            x = self.x + fraction * step.correction
            value = self.function.value(x, self.params)
            if not value.isfinite().all():
                continue
            is_accepted = _has_decreased(J, value, fraction, J.row_sizes)
            if not (is_accepted or halvings):
                end = Linearisation(self.function, x, self.params)
                if self.error > self.rtol and step.ends_in_noise(end):
                    return self._at_rounding_floor()
                # A row may have changed to a branch in other units, as on making or losing contact.
                row_sizes = J.row_sizes.maximum(end.row_sizes)
                is_accepted = (is_near and step.is_linear(end)) or _has_decreased(J, value, fraction, row_sizes)
            if is_accepted:
                self.x, self.value, self._last_full_step = x, value, None if halvings else step
                self.history.append(norm(value))
                return Status.RUNNING
        return self._ended(Status.STAGNATED, "no step along Newton's direction reduces f. Try a better x0")

    def _residual_passes(self, J: Linearisation) -> bool:
        """Small unknowns hide in a norm of x. So each equation should also be met relative to its own terms, and to
        f(x0). Rounding can forbid that, and the steps go on only while they halve the residuals that miss it."""
        residual = self.value.abs()
        allowed = self.rtol * J.terms.clamp(max=self.history[0] / math.sqrt(residual.numel()))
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

    def _failed_inside(self, status: Status) -> Status:
        cause = status.name.lower().replace("_", " ")
        return self._ended(status, f"the solve with its Jacobian failed ({cause}). Try another x0, or `linear` options")

    def _ended(self, status: Status, reason: str) -> Status:
        self.reason = reason
        return status
