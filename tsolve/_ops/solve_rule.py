"""The solve x = A⁻¹ b and its rules, the same for every method.

With λ = A⁻ᴴ x̄, the gradient is λ for b and the pullback of −λ xᴴ for A's params. The tangent is
A⁻¹ (ḃ − Ȧ x). Only x and the params are saved, so memory does not depend on the iterations.

As the products do, a substitution also takes one system by itself. It then has no report.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._operators import forms
from .._solvers.least_squares.solver import FOR_MATRIX
from .._sparse.products import as_system
from .._torch import autograd as transforms
from .._torch.internals import is_transforming
from .._torch.shortcuts import retains_graph


class Solves(Protocol):
    """A Request, or its stand-in."""

    @property
    def form(self) -> Any: ...
    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Any]: ...
    def release(self) -> None: ...


def solve(request: Solves, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """x and its report."""
    return _Solve.apply(request, "forward", False, b, x0, *params)


def _derivative_solve(request: Solves, role: str, adjoint: bool, b: Tensor, params: Sequence[Tensor]) -> Tensor:
    if b.ndim < 3 and is_transforming():
        return _derivative_solve(request, role, adjoint, as_system(b), [p[None] for p in params]).view(b.shape)
    if transforms.is_batched_gradient(b):
        return transforms.on_each_slice(lambda b, _: _derivative_solve(request, role, adjoint, b, params), b, b)
    return _Solve.apply(request, role, adjoint, b, None, *params)[0]


def _role(name: str, request: Solves, *, varies_params: bool) -> str:
    """A least-squares solution always has a derivative for b, but not always for A. So its request must know which."""
    return name + FOR_MATRIX if varies_params and isinstance(request.form, forms.Composite) else name


class _Solve(transforms.Primitive):
    @staticmethod
    def forward(
        request: Solves, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, *params: Tensor
    ) -> tuple[Tensor, Any]:
        return request.solve(role, adjoint, b, x0, params)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
        ctx.request, _, ctx.adjoint, _, _, *params = inputs
        ctx.set_materialize_grads(False)
        if output[1] is not None:
            ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[0], *params)
        ctx.save_for_forward(output[0], *params)

    @staticmethod
    def backward(ctx: Any, x_bar: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if x_bar is None:
            return (None,) * len(ctx.needs_input_grad)
        (x, *params), wanted = ctx.saved_tensors, ctx.needs_input_grad[5:]
        role = _role("adjoint", ctx.request, varies_params=any(wanted))
        b_bar = _derivative_solve(ctx.request, role, not ctx.adjoint, x_bar, params)
        if not retains_graph():
            ctx.request.release()  # Or the factors would live as long as anything computed from x.
        params_bar: Sequence[Tensor | None] = [None] * len(params)
        if any(wanted):
            pair = (x, -b_bar) if ctx.adjoint else (-b_bar, x)
            params_bar = forms.pullback(ctx.request.form, params, wanted, *pair)
        return None, None, None, b_bar if ctx.needs_input_grad[3] else None, None, *params_bar

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor | None) -> tuple[Tensor, None]:
        b_dot, params_dot = dots[3], dots[5:]
        with transforms.primals(ctx.saved_tensors) as (x, *params):
            change = torch.zeros_like(x) if b_dot is None else b_dot
            if varies_params := any(dot is not None for dot in params_dot):
                change = change - forms.tangent(ctx.request.form, params, params_dot, x, adjoint=ctx.adjoint)
            role = _role("tangent", ctx.request, varies_params=varies_params)
            return _derivative_solve(ctx.request, role, ctx.adjoint, change, params), None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        size, settings, operands = info.batch_size, inputs[:3], list(zip(inputs[3:], dims[3:], strict=True))

        apply = functools.partial(_Solve.apply, *settings)
        if all(dim is None for dim in dims[5:]):  # One matrix: its factors serve the whole batch.
            return transforms.as_more_columns(lambda b, x0: apply(b, x0, *inputs[5:]), operands[:2], size)
        if forms.has_entries(settings[0].form):
            return transforms.as_more_systems(apply, operands, size)
        # A matvec takes one set of params at a time.
        results = [apply(*(t if dim is None else t.select(dim, i) for t, dim in operands)) for i in range(size)]
        return tuple(torch.stack(outputs) for outputs in zip(*results, strict=True)), (0, 0)
