"""The log-determinant and its rules.

d log det A = tr(A⁻¹ Ȧ), so the derivative for each entry is that entry of A⁻ᵀ. The second derivative, −tr(A⁻¹ Ȧ A⁻¹ Ḃ),
reads A⁻¹ outside the pattern, and is refused. That is a primitive of its own, so only a pass that needs it fails.
"""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor

from .._solvers.direct.determinant import second_derivative_error
from .._sparse.products import product, sampled_product
from .._torch import autograd as transforms
from .._torch.shortcuts import retains_graph


class Determines(Protocol):
    """A LogDeterminant, or its stand-in."""

    @property
    def form(self) -> Any: ...
    @property
    def members(self) -> int: ...
    @property
    def n(self) -> int: ...
    def value(self, values: Tensor) -> Tensor: ...
    def derivative(self, values: Tensor) -> Tensor: ...
    def refuse(self, cotangent: Tensor) -> Tensor: ...
    def release(self) -> None: ...


def logdet(request: Determines, values: Tensor) -> Tensor:
    """From (copies, entries) to (copies, members)."""
    return _LogDet.apply(request, values)


def _sum_of_each_member(request: Determines, terms: Tensor) -> Tensor:
    if request.members == 1:
        return terms.sum(1, keepdim=True)
    ones = torch.ones(terms.shape[0], request.members * request.n, 1, dtype=terms.dtype, device=terms.device)
    return product(request.form, terms, ones).reshape(terms.shape[0], request.members, request.n).sum(2)


def _at_each_entry(request: Determines, weights: Tensor) -> Tensor:
    """The adjoint of that sum, up to broadcasting."""
    if request.members == 1:
        return weights
    shape = weights.shape[0], request.members * request.n, 1
    of_rows = weights.unsqueeze(2).expand(-1, -1, request.n).reshape(shape)
    return sampled_product(request.form, of_rows, torch.ones(shape, dtype=weights.dtype, device=weights.device))


def _mapped(function: Any, size: int, dim: int, request: Determines, values: Tensor) -> tuple[Tensor, int]:
    return transforms.as_more_systems(functools.partial(function.apply, request), [(values, dim)], size)


class _LogDet(transforms.Primitive):
    @staticmethod
    def forward(request: Determines, values: Tensor) -> Tensor:
        return request.value(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.request, values = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values)
        ctx.save_for_forward(values)

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor | None) -> tuple[None, Tensor | None]:
        if result_bar is None:
            return None, None
        derivative = _Derivative.apply(ctx.request, *ctx.saved_tensors)
        if not retains_graph():
            ctx.request.release()
        return None, _at_each_entry(ctx.request, result_bar) * derivative.conj()

    @staticmethod
    def jvp(ctx: Any, _: None, values_dot: Tensor) -> Tensor:
        with transforms.primals(ctx.saved_tensors) as (values,):
            return _sum_of_each_member(ctx.request, _Derivative.apply(ctx.request, values) * values_dot)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], request: Determines, values: Tensor) -> tuple[Tensor, int]:
        return _mapped(_LogDet, info.batch_size, dims[1], request, values)


class _Derivative(transforms.Primitive):
    @staticmethod
    def forward(request: Determines, values: Tensor) -> Tensor:
        return request.derivative(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.request = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, derivative_bar: Tensor | None) -> tuple[None, Tensor | None]:
        return None, None if derivative_bar is None else ctx.request.refuse(derivative_bar)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        raise second_derivative_error()

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], request: Determines, values: Tensor) -> tuple[Tensor, int]:
        return _mapped(_Derivative, info.batch_size, dims[1], request, values)
