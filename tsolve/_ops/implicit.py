"""The derivative rules for an x that is defined by an equation f(x, *params) = 0.

With J = ∂f/∂x and λ = J⁻ᴴ x̄, the gradient for the params is f's pullback of −λ, and the tangent is −J⁻¹ ḟ. But λ is
itself the root of an equation, Jᴴ(x, params) λ − x̄ = 0. So each rule calls the same primitive on that equation, and
derivatives of every order follow. Only x and the params are saved, so memory does not depend on the steps.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._operators.functions import vjp
from .._torch import autograd
from .._torch.autocast import without_autocast
from .._torch.shortcuts import retains_graph


class Equation(Protocol):
    def residual(self, x: Tensor, /, *params: Tensor) -> Tensor:
        """f, on vectors and in differentiable operations. The other methods need not be."""

    def solve(self, x0: Any, params: Sequence[Tensor], /) -> tuple[Tensor, Tensor | None]:
        """The root, and any report."""

    def solve_linearised(self, b: Tensor, x: Tensor, params: Sequence[Tensor], /, *, adjoint: bool) -> Tensor:
        """J⁻¹b or J⁻ᴴb, at the root x."""

    def release(self) -> None:
        """Free what only the derivatives need."""


@dataclass(frozen=True)
class _LinearisedEquation:
    """J y = b, or Jᴴ y = b, where J is another equation's Jacobian at its root x. Its params are b, x and that
    equation's params."""

    base: Equation
    is_adjoint: bool

    def residual(self, y: Tensor, *all_params: Tensor) -> Tensor:
        b, x, *params = all_params

        def at_params(x: Tensor) -> Tensor:
            return self.base.residual(x, *params)

        return (vjp(at_params, [x], y)[0] if self.is_adjoint else _jvp(at_params, [x], [y], x)) - b

    def solve(self, _: Any, params: Sequence[Tensor]) -> tuple[Tensor, None]:
        return self.base.solve_linearised(params[0], params[1], params[2:], adjoint=self.is_adjoint), None

    def solve_linearised(self, c: Tensor, y: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        return self.base.solve_linearised(c, params[1], params[2:], adjoint=adjoint != self.is_adjoint)

    def release(self) -> None:
        """It holds nothing of its own."""


def _jvp(function: Callable[..., Tensor], inputs: Sequence[Tensor], dots: Sequence[Tensor], like: Tensor) -> Tensor:
    """By reverse mode twice, which works inside any forward mode. `like` is like the function's result."""
    return vjp(functools.partial(vjp, function, inputs), [torch.zeros_like(like)], tuple(dots))[0]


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
    multiplier = Implicit.apply(_LinearisedEquation(equation, is_adjoint=True), None, x_bar, x, *params)[0]
    return vjp(_varying(equation, x, params, places), [params[place] for place in places], -multiplier)


class Implicit(autograd.Primitive):
    @staticmethod
    def forward(equation: Equation, x0: Tensor | None, *params: Tensor) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad(), without_autocast((params[0] if x0 is None else x0).device):
            return equation.solve(x0, [param.detach() for param in params])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
        ctx.equation, _, *params = inputs
        autograd.save_solution(ctx, *output, params)

    @staticmethod
    def backward(ctx: Any, x_bar: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        places = [place for place, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        if x_bar is None or not places:
            return (None,) * len(ctx.needs_input_grad)
        x, *params = ctx.saved_tensors
        with without_autocast(x.device):
            gradients = dict(zip(places, _gradients(ctx.equation, x, params, places, x_bar), strict=True))
        if not retains_graph():
            ctx.equation.release()
        return None, None, *map(gradients.get, range(len(params)))

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor | None) -> tuple[Tensor, None]:
        given = {place: dot for place, dot in enumerate(dots[2:]) if dot is not None}
        with autograd.primals(ctx.saved_tensors) as (x, *params), without_autocast(x.device):
            residual = _varying(ctx.equation, x, params, list(given))
            change = _jvp(residual, [params[place] for place in given], list(given.values()), x)
            return Implicit.apply(_LinearisedEquation(ctx.equation, is_adjoint=False), None, -change, x, *params)[
                0
            ], None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        """f takes one set of params at a time."""
        operands = list(zip(inputs, dims, strict=True))
        slices = ([t if dim is None else t.select(dim, i) for t, dim in operands] for i in range(info.batch_size))
        xs, reports = zip(*(Implicit.apply(*arguments) for arguments in slices), strict=True)
        report, report_dim = (None, None) if reports[0] is None else (torch.stack(reports), 0)
        return (torch.stack(xs), report), (0, report_dim)
