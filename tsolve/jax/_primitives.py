"""The solve, the product and the sampled product as JAX primitives. `_evaluation.py` gives their shapes.

The tangent of x = A⁻¹ b is A⁻¹ (ḃ − Ȧ x), and JAX finds the gradient by transposing that. Each rule is written in terms
of the primitives again, so derivatives of every order follow. JAX transposes without conjugating, whereas tsolve solves
with Aᴴ, so A⁻ᵀ b is conj(A⁻ᴴ conj(b)).
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.util import weakref_cache_key_types
from jax.interpreters import ad, batching

from .._sparse.pattern import Pattern
from . import _evaluation as evaluation
from ._evaluation import Call, Operands
from ._exchange import primitive

# JAX caches the types of a primitive's results under its parameters. That would keep thousands of patterns alive, each
# with its factors, unless the cache refers to them weakly.
weakref_cache_key_types.update((Pattern, Call))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _zero_tangent(primal: Any) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _size_of(operands: Sequence[Any], axes: Sequence[int | None]) -> int:
    return next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)


def _in_front(operand: Any, axis: int | None, size: int) -> Any:
    """The mapped axis comes first. An operand that has none gets one of this size."""
    return jax.lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0)


def _type(like: Any, shape: Sequence[int], dtype: Any = None) -> Any:
    """A result is whole on each device. Inside `shard_map` it varies over the same axes as the operands."""
    whole = like.sharding.update(spec=jax.P())
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=whole)


def _varying_alike(*operands: Any) -> list[Any]:
    """Inside `shard_map`, an operand that all shards have in common is cast to one that varies. The transpose of that
    cast adds up the shards' gradients."""
    own = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    lacking = [tuple(frozenset.union(*own) - axes) for axes in own]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, lacking, strict=True)]


def _axis_of_rows(pattern: Pattern, values: Any) -> int:
    return values.ndim - 1 + len(pattern._batch)


# The products. Each is linear in either operand, and the transposes of each are products again.


def product(pattern: Pattern, values: Any, x: Any, *, transposed: bool = False) -> Any:
    return _product.bind(*_varying_alike(values, x), pattern=pattern, transposed=transposed)[0]


def _sampled_product(pattern: Pattern, u: Any, v: Any, outer: Sequence[int]) -> Any:
    return _sampled.bind(u, v, pattern=pattern, outer=tuple(outer))[0]


def _product_types(values: Any, x: Any, *, pattern: Pattern, transposed: bool) -> list[Any]:
    axis = _axis_of_rows(pattern, values)
    return [_type(x, (*x.shape[:axis], pattern._shape[transposed], *x.shape[axis + 1 :]))]


def _sampled_types(u: Any, v: Any, *, pattern: Pattern, outer: tuple[int, ...]) -> list[Any]:
    return [_type(u, (*outer, pattern.nnz))]


def _bilinear_jvp(bilinear: Any, primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    pairs = [pair for pair in ((tangents[0], primals[1]), (primals[0], tangents[1])) if not any(map(_is_zero, pair))]
    tangent = functools.reduce(operator.add, (bilinear.bind(*pair, **parameters)[0] for pair in pairs))
    return bilinear.bind(*primals, **parameters), [tangent]


def _product_transpose(cotangents: Sequence[Any], values: Any, x: Any, *, pattern: Pattern, transposed: bool) -> Any:
    if _is_zero(y_bar := cotangents[0]):
        return None, None
    if ad.is_undefined_primal(x):
        return None, product(pattern, values, y_bar, transposed=not transposed)
    u, v = (x, y_bar) if transposed else (y_bar, x)
    return _sampled_product(pattern, u, v, values.aval.shape[:-1]), None


def _sampled_transpose(cotangents: Sequence[Any], u: Any, v: Any, *, pattern: Pattern, outer: tuple[int, ...]) -> Any:
    if _is_zero(values_bar := cotangents[0]):
        return None, None
    if ad.is_undefined_primal(u):
        return product(pattern, values_bar, v), None
    return None, product(pattern, values_bar, u, transposed=True)


def _product_vmap(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    values, x = _in_front(operands[0], axes[0], 1), _in_front(operands[1], axes[1], _size_of(operands, axes))
    return _product.bind(values, x, **parameters), [0]


def _sampled_vmap(operands: Sequence[Any], axes: Sequence[int | None], *, pattern: Pattern, outer: Any) -> Any:
    size = _size_of(operands, axes)
    u, v = (_in_front(operand, axis, size) for operand, axis in zip(operands, axes, strict=True))
    return [_sampled_product(pattern, u, v, (size, *outer))], [0]


_product = primitive("tsolve_product", evaluation.product, _product_types)
ad.primitive_jvps[_product] = functools.partial(_bilinear_jvp, _product)
ad.primitive_transposes[_product] = _product_transpose
batching.primitive_batchers[_product] = _product_vmap

_sampled = primitive("tsolve_sampled_product", evaluation.sampled_product, _sampled_types)
ad.primitive_jvps[_sampled] = functools.partial(_bilinear_jvp, _sampled)
ad.primitive_transposes[_sampled] = _sampled_transpose
batching.primitive_batchers[_sampled] = _sampled_vmap


# The solve.


def solve(operands: Operands, call: Call, role: str = "forward", adjoint: bool = False, expects: int = 0) -> list[Any]:
    """
    Args:
        role: "forward", "tangent" or "adjoint", which decides the tolerance and the words of an error.
        adjoint: whether the matrix is Aᴴ.
        expects: the solves for derivatives that will follow this one, less 1 if it is one of those itself.
    """
    leaves, tree = jax.tree.flatten(operands)
    return _solve.bind(*_varying_alike(*leaves), tree=tree, call=call, role=role, adjoint=adjoint, expects=expects)


def _solve_types(values: Any, b: Any, *_: Any, call: Call, role: str, **__: Any) -> list[Any]:
    x, axis = _type(b, b.shape), _axis_of_rows(call.pattern, values)
    if not evaluation.has_info(call, role):
        return [x]
    tasks = b.shape[:axis] + b.shape[axis + 1 :]
    return [x, _type(b, tasks, jnp.int32), _type(b, tasks, jnp.int32), _type(b, tasks, jnp.finfo(b.dtype).dtype)]


def _solve_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, call: Call, role: str, adjoint: bool, expects: int
) -> Any:
    given, dots = tree.unflatten(primals), tree.unflatten(tangents)
    if not all(map(_is_zero, dots.null_vectors)):
        raise ValueError(
            "nullspace is being differentiated, but derivatives hold only for changes of A that keep its null space. "
            "Pass jax.lax.stop_gradient(nullspace) if yours do."
        )
    is_constant = _is_zero(dots.values) and _is_zero(dots.b)
    x, *info = results = solve(given, call, role, adjoint, expects + (not is_constant))
    if is_constant:
        return results, list(map(_zero_tangent, results))
    change = dots.b
    if not _is_zero(dots.values):
        values_dot = jnp.conj(dots.values) if adjoint else dots.values
        from_values = -product(call.pattern, values_dot, x, transposed=adjoint)
        change = from_values if _is_zero(change) else change + from_values
    (x_dot,) = solve(given._replace(b=change, x0=None, earlier=x), call, "tangent", adjoint, -1)
    return results, [x_dot, *map(_zero_tangent, info)]


def _solve_transpose(
    cotangents: Sequence[Any], *leaves: Any, tree: Any, call: Call, role: str, adjoint: bool, expects: int
) -> list[Any]:
    given, bars = tree.unflatten(leaves), [None] * len(leaves)
    if any(map(ad.is_undefined_primal, (given.values, *given.null_vectors))):
        raise TypeError("a solve is linear in b alone, so it cannot be transposed in its values: use jax.vjp")
    if not _is_zero(cotangents[0]):
        (y,) = solve(given._replace(b=jnp.conj(cotangents[0]), x0=None), call, "adjoint", not adjoint, expects)
        bars[1] = jnp.conj(y)
    return bars


def _solve_vmap(leaves: Sequence[Any], axes: Sequence[int | None], *, tree: Any, call: Call, **settings: Any) -> Any:
    given, mapped, size = tree.unflatten(leaves), tree.unflatten(axes), _size_of(leaves, axes)
    if any(axis is not None for axis in mapped.null_vectors):
        raise ValueError("vmap cannot map over nullspace, which is the same for all systems of a batch")
    values, b = _in_front(given.values, mapped.values, 1), _in_front(given.b, mapped.b, size)
    x0 = None if given.x0 is None else _in_front(given.x0, mapped.x0, size)
    results = solve(given._replace(values=values, b=b, x0=x0), call, **settings)
    return results, [0] * len(results)


_solve = primitive("tsolve_solve", evaluation.solve, _solve_types)
ad.primitive_jvps[_solve] = _solve_jvp
ad.primitive_transposes[_solve] = _solve_transpose
batching.primitive_batchers[_solve] = _solve_vmap
