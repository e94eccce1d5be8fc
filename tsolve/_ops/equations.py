"""The equations whose roots `root` finds: the user's, and the linear ones of its derivatives.

Each has a differentiable `residual`, a `solve` for its root, and a `solve_linearised` with its Jacobian at that root.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from .._kernels.interface import Status
from .._operators.functions import vjp
from .._solvers.call_site import CallSite
from .._solvers.info import Info, Record
from .._solvers.nonlinear.closures import Fingerprint
from .._solvers.nonlinear.jacobian import Linearisation, NonlinearFunction
from .._solvers.nonlinear.newton import Newton
from .._solvers.options import Options, check_tolerance
from .._solvers.protocol import check_count
from .._sparse.errors import PrecisionWarning, SolveError
from .._sparse.operands import Fold
from .solve import solve, solve_ex

_DEFAULT_ITERATIONS = 100
ONE_VECTOR = Fold((), (), None)


def _checked_linear(linear: Any, *, has_entries: bool) -> dict[str, Any]:
    if not isinstance(linear, Mapping):
        raise TypeError(f"linear must be a dict of solve's options, got {type(linear).__name__}")
    allowed = [option.name for option in fields(Options) if option.name != "atol"]
    if unknown := [name for name in linear if name not in allowed]:
        raise ValueError(f"linear takes no {unknown[0]!r}: choose from {', '.join(allowed)}")
    Options(**linear).check(has_entries=has_entries)
    return {name: value for name, value in linear.items() if not (name == "rtol" and value is None)}


class UsersEquation:
    """One call of the user's. It also makes the solves for the derivatives, and decides whether to raise or warn."""

    def __init__(
        self,
        function: NonlinearFunction,
        dtype: torch.dtype,
        rtol: float | None,
        atol: float,
        max_iterations: int | None,
        linear: Mapping[str, Any] | None,
        *,
        raises: bool,
        is_differentiated: bool,
    ) -> None:
        default = Options().tolerances(dtype, derivative=False)[0]
        self._rtol, self._atol = default if rtol is None else rtol, atol
        self._max_iterations = _DEFAULT_ITERATIONS if max_iterations is None else max_iterations
        check_tolerance("rtol", self._rtol)
        check_tolerance("atol", atol)
        check_count("max_iterations", self._max_iterations, 0)
        self._linear = _checked_linear({} if linear is None else linear, has_entries=function.jacobian is not None)
        self._derivative_options: dict[str, Any] = {"rtol": min(self._rtol or default, default)} | self._linear
        self.residual, self.record, self._raises, self._site = function, Record("newton"), raises, CallSite()
        self._is_differentiated, self._has_run = is_differentiated, False
        self._fingerprint: Fingerprint | None = None

    def solve(self, x0: Any, params: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        def inner_solve(J: Any, b: Tensor, rtol: float) -> tuple[Tensor, Info]:
            options: dict[str, Any] = {"rtol": rtol} | self._linear
            return solve_ex(J, b, **options)

        newton = Newton(self.residual, params, inner_solve, float(self._rtol), float(self._atol), x0.clone())
        status, steps = newton.run(self._max_iterations), len(newton.history) - 1
        history = x0.new_tensor(newton.history, dtype=torch.float64) / (newton.history[0] or 1.0)
        report = history.new_tensor([status, steps, float(history[-1])]).view(1, 3, 1)
        # Under vmap there is a run for each slice. Their histories differ in length, so none is kept.
        self.record.history, self._has_run = None if self._has_run else history, True
        if self._is_differentiated and self._fingerprint is None and status <= Status.ROUNDING_FLOOR:
            self._fingerprint = Fingerprint(self.residual, newton.x, params)

        if self._raises and status == Status.ROUNDING_FLOOR:
            self._site.warn(f"root is short of rtol={self._rtol:g}: {newton.reason}.", PrecisionWarning)
        elif self._raises and status != Status.CONVERGED:
            latest = ", ".join(f"{size:.1e}" for size in newton.history[-5:])
            message = f"Newton's method found no root in {steps} steps: {newton.reason}. The latest ‖f‖: {latest}."
            info = Info(report, ONE_VECTOR, Record("newton", history=history))
            raise SolveError(message, newton.x.reshape(self.residual.shape), info)
        return newton.x, report

    def solve_linearised(self, b: Tensor, x: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        if not b.any():
            return torch.zeros_like(b)
        if self._fingerprint is not None:
            self._fingerprint.verify()
        J = Linearisation(self.residual, x, params)
        matrix = J.adjoint_matrix() if adjoint else J.matrix
        if self._raises:
            return solve(matrix, b, **self._derivative_options)
        y, info = solve_ex(matrix, b, **self._derivative_options)
        if adjoint:
            self.record.adjoint = info
        if info.status > Status.ROUNDING_FLOOR:
            self._site.warn(f"the solve for a derivative of root failed: {info}", RuntimeWarning)
        return y


@dataclass(frozen=True)
class LinearisedEquation:
    """J y = b, or Jᴴ y = b, where J is another equation's Jacobian at its root x. Its params are b, x and that
    equation's params."""

    base: "Equation"
    is_adjoint: bool

    def residual(self, y: Tensor, b: Tensor, x: Tensor, *params: Tensor) -> Tensor:
        def at_params(x: Tensor) -> Tensor:
            return self.base.residual(x, *params)

        return (vjp(at_params, [x], y)[0] if self.is_adjoint else jvp(at_params, [x], [y], x)) - b

    def solve(self, _: Any, params: Sequence[Tensor]) -> tuple[Tensor, None]:
        return self.base.solve_linearised(params[0], params[1], params[2:], adjoint=self.is_adjoint), None

    def solve_linearised(self, c: Tensor, y: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        return self.base.solve_linearised(c, params[1], params[2:], adjoint=adjoint != self.is_adjoint)


Equation = UsersEquation | LinearisedEquation


def jvp(function: Callable[..., Tensor], inputs: Sequence[Tensor], dots: Sequence[Tensor], like: Tensor) -> Tensor:
    """By reverse mode twice, which works inside any forward mode. `like` is like the function's result."""
    return vjp(functools.partial(vjp, function, inputs), [torch.zeros_like(like)], tuple(dots))[0]
