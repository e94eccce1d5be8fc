"""The root of f(x, *params) = 0: its entry points, and its derivative rules.

With J = ∂f/∂x and λ = J⁻ᴴ x̄, the gradient for the params is f's pullback of −λ, and the tangent is −J⁻¹ ḟ. But λ is
itself the root of an equation, Jᴴ(x, params) λ − x̄ = 0. So each rule calls the same primitive on that equation, and
derivatives of every order follow. Only x and the params are saved, so memory does not depend on the steps.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.functions import vjp
from .._solvers.info import Info
from .._solvers.nonlinear.closures import refuse_captured_tensors
from .._solvers.nonlinear.jacobian import JacobianOption, NonlinearFunction
from .._sparse.operands import check_dense, is_dense
from .._sparse.pattern import Pattern
from .._torch import autograd
from .._torch.capture import refuse_capture
from .._torch.compile import eagerly
from .._torch.internals import is_transforming
from .equations import ONE_VECTOR, Equation, LinearisedEquation, UsersEquation, jvp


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
    params = (params,) if isinstance(params, Tensor) else tuple(params)
    function, guess = _checked_function(f, x0, params, jacobian), x0.detach().reshape(-1)
    is_differentiated = autograd.is_recorded(*params) or is_transforming()
    equation = UsersEquation(function, x0.dtype, *settings, raises=raises, is_differentiated=is_differentiated)
    refuse_captured_tensors(function, guess, params)
    x, report = _Root.apply(equation, guess, *params)
    return x.reshape(x0.shape), Info(report, ONE_VECTOR, equation.record)


def _checked_function(f: Any, x0: Tensor, params: Sequence[Any], jacobian: Any) -> NonlinearFunction:
    if not callable(f):
        raise TypeError("f must be callable")
    check_dense("x0", torch.atleast_1d(x0) if is_dense(x0) else x0)
    refuse_capture(x0.device, "the host runs each step of Newton's method, and decides when to stop")
    if not all(map(is_dense, params)):
        raise TypeError("params must be dense tensors. For a sparse matrix, pass its values")
    if isinstance(jacobian, Pattern):
        if jacobian.shape != (x0.numel(),) * 2:
            raise ValueError(f"x0 has {x0.numel()} entries, but the jacobian has shape {tuple(jacobian.shape)}")
        if jacobian.device != x0.device:
            raise ValueError(f"the jacobian is on {jacobian.device} but x0 is on {x0.device}")
    elif not (jacobian is None or callable(jacobian)):
        raise TypeError(f"jacobian must be None, a Pattern or a callable, got {type(jacobian).__name__}")
    return NonlinearFunction(f, x0.shape, jacobian)


def _varying(equation: Equation, x: Tensor, params: Sequence[Tensor], places: Sequence[int]) -> Callable[..., Tensor]:
    """The equation's residual at x, as a function of the params at these places."""

    def residual(*variables: Tensor) -> Tensor:
        chosen = dict(zip(places, variables, strict=True))
        return equation.residual(x, *(chosen.get(place, param) for place, param in enumerate(params)))

    return residual


def _gradients(
    equation: Equation, x: Tensor, params: Sequence[Tensor], places: Sequence[int], x_bar: Tensor
) -> Sequence[Tensor]:
    if autograd.is_batched_gradient(x_bar):

        def for_param(place: int, x_bar: Tensor, _: Tensor) -> Tensor:
            return _gradients(equation, x, params, [place], x_bar)[0]

        return [autograd.on_each_slice(functools.partial(for_param, place), x_bar, x_bar) for place in places]
    multiplier = _Root.apply(LinearisedEquation(equation, is_adjoint=True), None, x_bar, x, *params)[0]
    return vjp(_varying(equation, x, params, places), [params[place] for place in places], -multiplier)


class _Root(autograd.Primitive):
    @staticmethod
    def forward(equation: Equation, x0: Tensor | None, *params: Tensor) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad(), torch.autocast((params[0] if x0 is None else x0).device.type, enabled=False):
            return equation.solve(x0, [param.detach() for param in params])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
        ctx.equation, _, *params = inputs
        ctx.set_materialize_grads(False)
        if output[1] is not None:
            ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[0], *params)
        ctx.save_for_forward(output[0], *params)

    @staticmethod
    def backward(ctx: Any, x_bar: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        places = [place for place, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        if x_bar is None or not places:
            return (None,) * len(ctx.needs_input_grad)
        x, *params = ctx.saved_tensors
        gradients = dict(zip(places, _gradients(ctx.equation, x, params, places, x_bar), strict=True))
        return None, None, *map(gradients.get, range(len(params)))

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor | None) -> tuple[Tensor, None]:
        given = {place: dot for place, dot in enumerate(dots[2:]) if dot is not None}
        with autograd.primals(ctx.saved_tensors) as (x, *params):
            residual = _varying(ctx.equation, x, params, list(given))
            change = jvp(residual, [params[place] for place in given], list(given.values()), x)
            return _Root.apply(LinearisedEquation(ctx.equation, is_adjoint=False), None, -change, x, *params)[0], None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        """f takes one set of params at a time."""
        operands = list(zip(inputs, dims, strict=True))
        slices = ([t if dim is None else t.select(dim, i) for t, dim in operands] for i in range(info.batch_size))
        xs, reports = zip(*(_Root.apply(*arguments) for arguments in slices), strict=True)
        report, report_dim = (None, None) if reports[0] is None else (torch.stack(reports), 0)
        return (torch.stack(xs), report), (0, report_dim)
