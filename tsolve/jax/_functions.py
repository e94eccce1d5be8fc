"""The public functions. They check all that shapes and dtypes decide, so such errors come while JAX traces."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import ArrayLike

from .._solvers.nullspace import check_nullspace
from .._solvers.options import Options
from .._solvers.request import RAISE, REPORT, CallSite
from .._sparse.operands import broadcast_batches, broadcasts_to, check_square, fold_for
from .._sparse.pattern import Pattern
from . import _primitives as primitives
from ._evaluation import Call, Operands, with_vectors

_SOLVABLE = "float32", "float64", "complex64", "complex128"

_OPTIONS = [*(field.name for field in dataclasses.fields(Options) if field.name != "history"), "x0"]


class Info(NamedTuple):
    """What happened in a solve. Each array has x's shape without its n."""

    converged: Array
    status: Array
    iterations: Array
    residual: Array


def solve(pattern: Pattern, values: ArrayLike, b: ArrayLike, **options: Any) -> Array:
    """As `tsolve.solve`, for JAX arrays. It is differentiable in `values` and b to any order.

    Args:
        pattern: where the entries of the square matrix are.
        values: of shape (*batch, entries), in the order in which the pattern's entries were given.
        b: of shape (n,), (n, k), (*batch, n) or (*batch, n, k), read as `tsolve.solve` reads it.
        **options: those of `tsolve.solve`, but for `history` and `backend="jax"`. `x0` and the vectors of `nullspace`
            are arrays, which may be traced. The others are fixed while JAX traces.

    Raises:
        SolveError: if the tolerance was not met, here or in the backward pass. From a compiled program JAX raises an
            error of its own, with the same message.
    """
    return _solve(pattern, values, b, options, RAISE)[0]


def solve_ex(pattern: Pattern, values: ArrayLike, b: ArrayLike, **options: Any) -> tuple[Array, Info]:
    """As `solve`, but returns (x, info) and leaves a numerical failure for the caller to find in `info`.

    `info` is a named tuple of the arrays `converged`, `status`, `iterations` and `residual`, with one entry for each
    system and column. A failure in the backward pass gives a RuntimeWarning.
    """
    x, status, iterations, residual = _solve(pattern, values, b, options, REPORT)
    return x, Info(status == 0, status, iterations, residual)


def matmul(pattern: Pattern, values: ArrayLike, X: ArrayLike) -> Array:
    """A @ X by the rules of `jax.numpy.matmul` for shapes. It is differentiable in `values` and X to any order.

    Args:
        pattern: where the entries of A are. It need not be square.
        values: of shape (*batch, entries), in the order in which the pattern's entries were given.
        X: of shape (n,) or (*batch, n, k).
    """
    values, X = _promoted(pattern, values, "X", X, ("float16", "bfloat16", *_SOLVABLE))
    shape, core = (*values.shape[:-1], *pattern.shape), X.shape[-2:]
    if core[0] != shape[-1]:
        raise ValueError(f"X of shape {X.shape} does not fit A of shape {shape}")
    batch = broadcast_batches(shape[:-2], X.shape[:-2], "A and X")
    return primitives.product(pattern, _padded(pattern, values, batch), jnp.broadcast_to(X, (*batch, *core)))


def _solve(pattern: Pattern, values: Any, b: Any, given: dict[str, Any], on_failure: str) -> list[Any]:
    values, b = _promoted(pattern, values, "b", b, _SOLVABLE)
    check_square(shape := (*values.shape[:-1], *pattern.shape))
    x0, fold = given.pop("x0", None), fold_for(shape, b)
    core = (shape[-1],) if fold.columns is None else (shape[-1], fold.columns)
    b = jnp.broadcast_to(b, (*fold.batch, *core))
    sides, null_vectors = _split_nullspace(given.pop("nullspace", None), shape[-1])
    operands = Operands(_padded(pattern, values, fold.batch), b, null_vectors, _guess(x0, b, core))
    return primitives.solve(operands, Call(pattern, _options(given, sides), on_failure, CallSite()))


def _array(name: str, operand: Any) -> Any:
    if not isinstance(operand, (jax.Array, np.ndarray, list)):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(operand).__name__}")
    if (array := jnp.asarray(operand)).ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    return array


def _promoted(pattern: Any, values: Any, name: str, dense: Any, dtypes: Sequence[str]) -> tuple[Any, Any]:
    """Both operands in one dtype, by JAX's rules."""
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a tsolve.Pattern, got {type(pattern).__name__}")
    values, dense = _array("values", values), _array(name, dense)
    if values.shape[-1] != pattern.nnz:
        raise ValueError(f"values has shape {values.shape}, but the pattern has {pattern.nnz} entries")
    if (dtype := jnp.result_type(values, dense)).name not in dtypes:
        raise TypeError(f"values and {name} must be {', '.join(dtypes[:-1])} or {dtypes[-1]}, got {dtype}")
    return values.astype(dtype), dense.astype(dtype)


def _padded(pattern: Pattern, values: Any, batch: Sequence[int]) -> Any:
    """With as many batch dimensions as the result."""
    return jax.lax.broadcast_to_rank(values, len(batch) - len(pattern._batch) + 1)


def _guess(x0: Any, b: Any, core: Sequence[int]) -> Any:
    if x0 is None:
        return None
    x0 = _array("x0", x0)
    if jnp.iscomplexobj(x0) and not jnp.iscomplexobj(b):
        raise TypeError(f"x0 is {x0.dtype} but the system is real")
    if not (broadcasts_to(x0.shape, b.shape) and len(core) <= x0.ndim and x0.shape[-len(core)] == core[0]):
        raise ValueError(f"x0 of shape {x0.shape} does not fit a solution of shape {b.shape}")
    return jnp.broadcast_to(jax.lax.stop_gradient(x0).astype(b.dtype), b.shape)


def _split_nullspace(choice: Any, n: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Its sides with None for each array, and those arrays, which become operands of the solve."""
    if choice is None:
        return (), ()
    is_pair = isinstance(choice, (tuple, list))
    given = choice if is_pair else [choice]
    vectors = tuple(_array("nullspace", side) for side in given if not isinstance(side, str))
    sides = tuple(side if isinstance(side, str) else None for side in given)
    stand_ins = with_vectors(sides, [torch.empty(each.shape, device="meta") for each in vectors])
    check_nullspace(choice if is_pair and len(sides) < 2 else stand_ins, n)
    return sides, vectors


def _options(given: dict[str, Any], nullspace: tuple[Any, ...]) -> Options:
    if given.pop("history", False):
        raise ValueError("JAX needs the length of a history beforehand, so it takes no history=True: use progress=True")
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise TypeError(f"there is no option {unknown[0]!r}: choose from {', '.join(_OPTIONS)}")
    if traced := [name for name, value in given.items() if isinstance(value, jax.Array)]:
        raise TypeError(f"{traced[0]} must not be a JAX array: pass a Python number, as a static argument under jit")
    (options := Options(**given, nullspace=nullspace)).check()
    if options.backend == "jax":
        raise ValueError("backend='jax' would wait for JAX inside a JAX program: leave it out to use tsolve's kernels")
    return options
