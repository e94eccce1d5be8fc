"""The product A x and the sampled product (u vᴴ at a pattern's entries). Each is the other's gradient.

The sampled product of two sparse matrices is its own. Each rule is written in terms of these primitives again, so
derivatives of every order follow. Values are (systems, entries), and dense operands (systems, n, columns).

The first two also take one system by itself, with (entries,) values and (n,) or (n, columns) operands, which spares
the graph three views. Only the rules for vmap need the full shapes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from .._torch import autograd as transforms
from .._torch.internals import is_transforming


class Sparsity(Protocol):
    """What the products need of a pattern: a Structure, a Shard, or a stand-in for one."""

    def transposed(self) -> Self: ...
    def product(self, values: Tensor, x: Tensor) -> Tensor: ...
    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> tuple[Tensor, Tensor] | None: ...
    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor: ...


class WholeSparsity(Sparsity, Protocol):
    """That of a whole matrix, which a Shard is not."""

    def sampled_sparse_product(self, u: Any, u_values: Tensor, v: Any, v_values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ProductPatterns:
    """The patterns of w, u and v in w = u vᵀ."""

    w: WholeSparsity
    u: WholeSparsity
    v: WholeSparsity


def as_system(dense: Tensor) -> Tensor:
    return dense[None, :, None] if dense.ndim == 1 else dense[None]


def product(entries: Sparsity, values: Tensor, x: Tensor) -> Tensor:
    if x.ndim < 3 and is_transforming():
        return product(entries, values[None], as_system(x)).squeeze(0 if x.ndim == 2 else (0, 2))
    if transforms.is_batched_gradient(values, x):
        return transforms.on_each_slice(functools.partial(product, entries), values, x)
    return _Product.apply(entries, values, x)


def adjoint_product(entries: Sparsity, values: Tensor, y: Tensor) -> Tensor:
    return product(entries.transposed(), values.conj(), y)


def sampled_product(entries: Sparsity, u: Tensor, v: Tensor) -> Tensor:
    if u.ndim < 3 and is_transforming():
        return sampled_product(entries, as_system(u), as_system(v)).squeeze(0)
    if transforms.is_batched_gradient(u, v):
        return transforms.on_each_slice(functools.partial(sampled_product, entries), u, v)
    return _SampledProduct.apply(entries, u, v)


def sampled_sparse_product(entries: ProductPatterns, u: Tensor, v: Tensor) -> Tensor:
    """u vᵀ at the entries of w. With vᴴ, A @ B would need a lazy conjugate, which vectorised forward mode fails on."""
    if transforms.is_batched_gradient(u, v):
        return transforms.on_each_slice(functools.partial(sampled_sparse_product, entries), u, v)
    return _SampledSparseProduct.apply(entries, u, v)


class _Bilinear(transforms.Primitive):
    function: Callable[..., Tensor]
    """The function above that applies this primitive. The rules call it, since their operands may be batched."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.entries, *operands = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @classmethod
    def jvp(cls, ctx: Any, _: None, a_dot: Tensor | None, b_dot: Tensor | None) -> Tensor:
        with transforms.primals(ctx.saved_tensors) as (a, b):
            terms = [pair for pair in ((a_dot, b), (a, b_dot)) if all(t is not None for t in pair)]
            return functools.reduce(torch.add, [cls.function(ctx.entries, *pair) for pair in terms])

    @classmethod
    def vmap(cls, info: Any, dims: tuple[Any, ...], entries: Any, a: Tensor, b: Tensor) -> tuple[Tensor, int]:
        operands = [(a, dims[1]), (b, dims[2])]
        return transforms.as_more_systems(functools.partial(cls.function, entries), operands, info.batch_size)


class _Product(_Bilinear):
    function = staticmethod(product)

    @staticmethod
    def forward(entries: Sparsity, values: Tensor, x: Tensor) -> Tensor:
        return entries.product(values, x)

    @staticmethod
    def backward(ctx: Any, y_bar: Tensor | None) -> tuple[Tensor | None, ...]:
        if y_bar is None:
            return None, None, None
        values, x = ctx.saved_tensors
        may_fuse = all(ctx.needs_input_grad[1:]) and transforms.is_final_backward(values, x, y_bar)
        if may_fuse and (both := ctx.entries.both_gradients(values, x, y_bar)):
            return None, *both
        values_bar = sampled_product(ctx.entries, y_bar, x) if ctx.needs_input_grad[1] else None
        x_bar = adjoint_product(ctx.entries, values, y_bar) if ctx.needs_input_grad[2] else None
        return None, values_bar, x_bar

    @classmethod
    def vmap(cls, info: Any, dims: tuple[Any, ...], entries: Sparsity, values: Tensor, x: Tensor) -> tuple[Tensor, int]:
        if dims[1] is not None:
            return super().vmap(info, dims, entries, values, x)
        return transforms.as_more_columns(functools.partial(product, entries, values), [(x, dims[2])], info.batch_size)


class _SampledProduct(_Bilinear):
    function = staticmethod(sampled_product)

    @staticmethod
    def forward(entries: Sparsity, u: Tensor, v: Tensor) -> Tensor:
        return entries.sampled_product(u, v)

    @staticmethod
    def backward(ctx: Any, values_bar: Tensor | None) -> tuple[Tensor | None, ...]:
        if values_bar is None:
            return None, None, None
        u, v = ctx.saved_tensors
        u_bar = product(ctx.entries, values_bar, v) if ctx.needs_input_grad[1] else None
        v_bar = adjoint_product(ctx.entries, values_bar, u) if ctx.needs_input_grad[2] else None
        return None, u_bar, v_bar


class _SampledSparseProduct(_Bilinear):
    function = staticmethod(sampled_sparse_product)

    @staticmethod
    def forward(entries: ProductPatterns, u: Tensor, v: Tensor) -> Tensor:
        return entries.w.sampled_sparse_product(entries.u, u, entries.v, v.conj())

    @staticmethod
    def backward(ctx: Any, w_bar: Tensor | None) -> tuple[Tensor | None, ...]:
        if w_bar is None:
            return None, None, None
        (u, v), at, u_bar, v_bar = ctx.saved_tensors, ctx.entries, None, None
        if ctx.needs_input_grad[1]:  # w̄ (vᴴ)ᵀ, at the entries of u.
            u_bar = sampled_sparse_product(ProductPatterns(at.u, at.w, at.v.transposed()), w_bar, v.conj())
        if ctx.needs_input_grad[2]:  # w̄ᵀ (uᴴ)ᵀ, at the entries of v.
            v_bar = sampled_sparse_product(ProductPatterns(at.v, at.w.transposed(), at.u.transposed()), w_bar, u.conj())
        return None, u_bar, v_bar
