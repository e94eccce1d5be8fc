"""How the product A(params) x depends on the params. That is all the solve's rules need to know of A."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._sparse.products import adjoint_product, product, sampled_product
from .._torch import autograd as transforms
from .._torch.internals import is_transforming
from .matrix_free import MatrixFree


class Opaque(ABC):
    """Stands for a MatrixFree in a compiled graph, where the user's function must not be traced."""

    @abstractmethod
    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> Sequence[Tensor]: ...


class Composite(ABC):
    """A Hermitian matrix that is built around another form."""

    inner: Any

    @abstractmethod
    def pullback(
        self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor
    ) -> list[Tensor | None]: ...

    @abstractmethod
    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor) -> Tensor: ...


def has_entries(form: Any) -> bool:
    if isinstance(form, Composite):
        return has_entries(form.inner)
    return not isinstance(form, (MatrixFree, Opaque))


def pullback(form: Any, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
    """The gradient of Re⟨y, A(params) x⟩ for each wanted param. For stored entries, y xᴴ at the pattern."""
    if isinstance(form, Composite):
        return form.pullback(params, wanted, y, x)
    if has_entries(form):
        return [sampled_product(form, y, x)]
    gradients = iter(_matrix_free_pullback(form, params, wanted, y, x))
    return [next(gradients) if want else None for want in wanted]


def tangent(form: Any, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
    """Ȧ x, or Ȧᴴ x."""
    if isinstance(form, Composite):
        return form.tangent(params, dots, x)
    if has_entries(form):
        assert dots[0] is not None
        return (adjoint_product if adjoint else product)(form, dots[0], x)

    # Re⟨y, Ȧ x⟩ is the pullback's inner product with the dots, so Ȧ x is the gradient of that for y. Reverse
    # mode twice works inside any forward mode, which forward mode itself does not.
    wanted = [dot is not None for dot in dots]

    def gradients(y: Tensor) -> tuple[Tensor, ...]:
        return _matrix_free_pullback(form, params, wanted, *((x, y) if adjoint else (y, x)))

    height = form.shape[adjoint] if isinstance(form, MatrixFree) else x.shape[1]
    return _vjp(
        gradients, [x.new_zeros(x.shape[0], height, x.shape[2])], tuple(dot for dot in dots if dot is not None)
    )[0]


def _vjp(function: Callable[..., Any], inputs: Sequence[Tensor], cotangent: Any) -> tuple[Tensor, ...]:
    """Plain autograd where it can be used, since torch.func rejects sparse tensors and older Functions in a matvec."""
    if is_transforming():
        return torch.func.vjp(function, *inputs)[1](cotangent)
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh nodes, so that only the direct dependence counts, and not that of x on the same params.
        variables = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        outputs = function(*variables)
    pairs = [(outputs, cotangent)] if isinstance(outputs, Tensor) else zip(outputs, cotangent, strict=True)
    live = [pair for pair in pairs if pair[0].requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, inputs))
    outputs, cotangents = zip(*live, strict=True)
    return torch.autograd.grad(outputs, variables, cotangents, create_graph=higher_order, materialize_grads=True)


def _matrix_free_pullback(
    form: MatrixFree | Opaque, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor
) -> tuple[Tensor, ...]:
    if isinstance(form, Opaque):
        return tuple(form.pullback(params, wanted, y, x))
    if transforms.is_batched_gradient(x):  # Its products would hide that they require grad.

        def for_param(place: int, y: Tensor, x: Tensor) -> Tensor:
            return _matrix_free_pullback(form, params, [i == place for i in range(len(params))], y, x)[0]

        places = [place for place, want in enumerate(wanted) if want]
        return tuple(transforms.on_each_slice(functools.partial(for_param, place), y, x) for place in places)

    def products(*variables: Tensor) -> Tensor:
        supply = iter(variables)
        merged = [next(supply) if want else param for param, want in zip(params, wanted, strict=True)]
        columns = [form.matvec(column.clone(), *merged) for column in x[0].unbind(1)]
        return torch.stack(columns, 1).unsqueeze(0) if columns else torch.zeros_like(y)

    return _vjp(products, [param for param, want in zip(params, wanted, strict=True) if want], y)
