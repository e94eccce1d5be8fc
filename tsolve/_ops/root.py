"""The root of f(x, *params) = 0: its entry points, and its equation for the rules of `implicit.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .._kernels.interface import Status
from .._solvers.info import Info, Record
from .._solvers.nonlinear.closures import Fingerprint, refuse_captured_tensors
from .._solvers.nonlinear.jacobian import JacobianOption, Linearisation, NonlinearFunction
from .._solvers.nonlinear.newton import Newton
from .._solvers.nonlinear.refinement import refined
from .._solvers.options import Options, check_tolerance
from .._solvers.protocol import check_count
from .._solvers.request import CallSite
from .._sparse.errors import PrecisionWarning, SolveError
from .._sparse.operands import Fold, check_dense, is_dense
from .._sparse.pattern import Pattern
from .._torch import autograd
from .._torch.autocast import upcast
from .._torch.capture import refuse_capture
from .._torch.compile import eagerly
from .._torch.internals import is_transforming
from .implicit import Implicit
from .solve import solve, solve_ex

_DEFAULT_ITERATIONS = 100
_ONE_VECTOR = Fold((), (), None)


def root(
    f: Callable[..., Tensor],
    x0: Tensor,
    params: Sequence[Tensor] = (),
    *,
    jacobian: JacobianOption = None,
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    linear: Mapping[str, Any] | None = None,
) -> Tensor:
    """An x with f(x, *params) = 0, by Newton's method from x0. It is differentiable in the params to any order.

    Args:
        f: f(x, *params), in differentiable torch operations. Its result has the shape and dtype of x.
        x0: the first guess, of any shape. It gets no gradient.
        params: the tensors that f depends on. Gradients flow to these and to nothing else.
        jacobian: None for matrix-free steps, a Pattern that autograd is to fill, or a callable (x, *params) that
            returns the sparse matrix. Its rows and columns count through the flattened x.
        rtol: a bound on the relative error of x. By default it is 1e-8 in double and 1e-5 in single precision.
        atol: an x with ‖f‖ ≤ atol is accepted too.
        max_iterations: the most Newton steps, by default 100.
        linear: options of `solve` for the solves with the Jacobian, except x0 and atol.

    Raises:
        SolveError: if no root was found, or if a solve for a derivative failed. Its info has the history.

    Warns:
        PrecisionWarning: if x is as accurate as its dtype allows, but that is short of the tolerance.
    """
    return _root(f, x0, params, jacobian, rtol, atol, max_iterations, linear, raises=True)[0]


def root_ex(
    f: Callable[..., Tensor],
    x0: Tensor,
    params: Sequence[Tensor] = (),
    *,
    jacobian: JacobianOption = None,
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    linear: Mapping[str, Any] | None = None,
) -> tuple[Tensor, Info]:
    """As `root`, but returns (x, info) and leaves a numerical failure for the caller to find in `info`.

    Its iterations are Newton steps, and its residual and history are relative to ‖f(x0)‖. A failure in the backward
    pass gives a RuntimeWarning, and is recorded in `info.adjoint`.
    """
    return _root(f, x0, params, jacobian, rtol, atol, max_iterations, linear, raises=False)


def _root(f: Any, x0: Tensor, params: Any, jacobian: Any, *settings: Any, raises: bool) -> tuple[Tensor, Info]:
    if torch.compiler.is_compiling():
        return eagerly(_root, f, x0, params, jacobian, *settings, raises=raises)
    x0, params = upcast(x0), tuple(map(upcast, (params,) if isinstance(params, Tensor) else params))
    function, guess = _checked_function(f, x0, params, jacobian), x0.detach().reshape(-1)
    is_differentiated = autograd.is_recorded(*params) or is_transforming()
    equation = _UsersEquation(function, x0.dtype, *settings, raises=raises, is_differentiated=is_differentiated)
    refuse_captured_tensors(function, guess, params)
    x, report = Implicit.apply(equation, guess, *params)
    if torch.is_grad_enabled() and not is_transforming():  # A branch of f, as for contact, may run only at the root.
        refuse_captured_tensors(function, x, params)
    return x.reshape(x0.shape), Info(report, _ONE_VECTOR, equation.record)


def _checked_function(f: Any, x0: Tensor, params: Sequence[Any], jacobian: Any) -> NonlinearFunction:
    if not callable(f):
        raise TypeError("f must be callable")
    check_dense("x0", torch.atleast_1d(x0) if is_dense(x0) else x0)
    refuse_capture(x0.device, "the host runs each step of Newton's method, and decides when to stop")
    if not all(map(is_dense, params)):
        raise TypeError("params must be dense tensors. Make a number a tensor, and for a sparse matrix pass its values")
    if isinstance(jacobian, Pattern):
        if jacobian.shape != (x0.numel(),) * 2:
            raise ValueError(f"x0 has {x0.numel()} entries, but the jacobian has shape {tuple(jacobian.shape)}")
        if jacobian.device != x0.device:
            raise ValueError(f"the jacobian is on {jacobian.device} but x0 is on {x0.device}")
    elif not (jacobian is None or callable(jacobian)):
        raise TypeError(f"jacobian must be None, a Pattern or a callable, got {type(jacobian).__name__}")
    return NonlinearFunction(f, x0.shape, jacobian)


def _checked_linear(linear: Any, *, has_entries: bool) -> dict[str, Any]:
    if not isinstance(linear, Mapping):
        raise TypeError(f"linear must be a dict of solve's options, got {type(linear).__name__}")
    allowed = [option.name for option in fields(Options) if option.name != "atol"]
    if unknown := [name for name in linear if name not in allowed]:
        raise ValueError(f"linear takes no {unknown[0]!r}: choose from {', '.join(allowed)}")
    (options := Options(**linear)).check()
    try:
        options.check(has_entries=has_entries)
    except ValueError as error:
        raise ValueError(f"{error}. The Jacobian is matrix-free unless jacobian= is a Pattern or a callable") from None
    return {name: value for name, value in linear.items() if not (name == "rtol" and value is None)}


class _UsersEquation:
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
        self._function, self.record, self._raises, self._site = function, Record("newton"), raises, CallSite()
        self._is_differentiated, self._has_run = is_differentiated, False
        self._fingerprint: Fingerprint | None = None

    def residual(self, x: Tensor, *params: Tensor) -> Tensor:
        return self._function(x, *params)

    def solve(self, x0: Any, params: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        def inner_solve(J: Any, b: Tensor, rtol: float) -> tuple[Tensor, Info]:
            options: dict[str, Any] = {"rtol": rtol} | self._linear
            return solve_ex(J, b, **options)

        newton = Newton(self._function, params, inner_solve, float(self._rtol), float(self._atol), x0.clone())
        status, steps = newton.run(self._max_iterations), len(newton.history) - 1
        history = x0.new_tensor(newton.history, dtype=torch.float64) / (newton.history[0] or 1.0)
        report = history.new_tensor([status, steps, float(history[-1])]).view(1, 3, 1)
        # Under vmap there is a run for each slice. Their histories differ in length, so none is kept.
        self.record.history, self._has_run = None if self._has_run else history, True
        if self._is_differentiated and self._fingerprint is None and status <= Status.ROUNDING_FLOOR:
            self._fingerprint = Fingerprint(self._function, newton.x, params)

        if self._raises and status == Status.ROUNDING_FLOOR:
            self._site.warn(f"root is short of rtol={self._rtol:g}: {newton.reason}.", PrecisionWarning)
        elif self._raises and status != Status.CONVERGED:
            latest = ", ".join(f"{size:.1e}" for size in newton.history[-5:])
            message = f"Newton's method found no root in {steps} steps: {newton.reason}. The latest ‖f‖: {latest}."
            info = Info(report, _ONE_VECTOR, Record("newton", history=history))
            raise SolveError(message, newton.x.reshape(self._function.shape), info)
        return newton.x, report

    def solve_linearised(self, b: Tensor, x: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        if not b.any():
            return torch.zeros_like(b)
        if self._fingerprint is not None:
            self._fingerprint.verify()
        J = Linearisation(self._function, x, params)
        matrix = J.adjoint_matrix() if adjoint else J.matrix
        if self._raises:
            return self._checked(matrix, b, solve(matrix, b, **self._derivative_options))
        y, info = solve_ex(matrix, b, **self._derivative_options)
        if adjoint:
            self.record.adjoint = info
        if info.status > Status.ROUNDING_FLOOR:
            self._site.warn(f"the solve for a derivative of root failed: {info}", RuntimeWarning)
            return y
        return self._checked(matrix, b, y)

    def _checked(self, J: Any, b: Tensor, y: Tensor) -> Tensor:
        """y, with at least half of the digits that its solve asked for, or else with a warning."""
        if self._function.jacobian is not None or self._derivative_options["rtol"] == 0:
            return y

        def rough_solve(J: Any, b: Tensor, rtol: float) -> tuple[Tensor, Info]:
            options: dict[str, Any] = self._linear | {"rtol": rtol}
            return solve_ex(J, b, **options)

        y, error = refined(J, b, y, rough_solve, tolerance := math.sqrt(self._derivative_options["rtol"]))
        if error > tolerance:
            digits = f"about {round(-math.log10(error))} digits" if error < 0.1 else "no digit that can be confirmed"
            remedy = "Give its Pattern as the jacobian, or scale the equations and unknowns alike"
            self._site.warn(
                f"a derivative of root has {digits}, as its Jacobian is ill-conditioned. {remedy}.", PrecisionWarning
            )
        return y

    def release(self) -> None:
        self._fingerprint = None
