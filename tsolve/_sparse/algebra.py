"""Sums, multiples, products and parts of sparse matrices, each as a pattern with its values.

Which entries a result has is `indices/symbolic.py`'s business. Here its values come from the primitives.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch import autocast
from .dense_products import sampled, times_dense
from .indices import symbolic
from .operands import (
    accumulator_dtype,
    broadcast_batches,
    broadcasts_to,
    common_dtype,
    converted,
    folded_values,
    is_dense,
)
from .pattern import Pattern

Elementwise = Callable[[Tensor, Any], Tensor]

NUMBERS = int, float, complex, torch.SymInt, torch.SymFloat


class Stored(NamedTuple):
    """What a SparseMatrix holds."""

    pattern: Pattern
    values: Tensor

    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], *self.pattern.shape


def spread(matrix: Stored, batch: Sequence[int]) -> Stored:
    """The matrix broadcast until its pattern has this batch."""
    pattern, values = matrix
    if tuple(batch) == pattern._batch:
        return matrix
    own = (1,) * (len(batch) - len(pattern._batch)) + pattern._batch
    copies = [size if had == 1 else 1 for size, had in zip(batch, own, strict=True)]
    values = values.reshape(*values.shape[:-1], *[1] * len(pattern._batch), pattern.nnz)
    values = values.expand(*values.shape[: -len(batch) - 1], *copies, pattern.nnz)
    return Stored(pattern._broadcast_to(batch), values.flatten(-len(batch) - 1))


def _aligned(matrices: Sequence[Stored], names: Sequence[str]) -> tuple[list[Stored], tuple[int, ...]]:
    """The matrices in one dtype and on patterns of one batch, and the batch to which their values broadcast."""
    widest, dtype, batch = 0, matrices[0].values.dtype, matrices[0].shape()[:-2]
    for at, matrix in enumerate(matrices):
        so_far = matrices[widest].values
        common = common_dtype(names[widest], so_far, names[at], matrix.values)
        widest, dtype = widest if common == so_far.dtype else at, torch.promote_types(dtype, common)
        batch = broadcast_batches(batch, matrix.shape()[:-2], "the operands")
    outer = len(batch) - max([len(m.pattern._batch) for m in matrices])
    return [spread(Stored(m.pattern, converted(m.values, dtype)), batch[outer:]) for m in matrices], batch[:outer]


_SIDES = "the left operand", "the right operand"


def _systems(values: Tensor, outer: Sequence[int]) -> Tensor:
    return values.expand(*outer, values.shape[-1]).reshape(math.prod(outer), values.shape[-1])


def values_at(target: Pattern, matrix: Stored) -> Tensor:
    """The matrix's values at the target's entries. They may be its own tensor."""
    if target._is(matrix.pattern):
        return matrix.values
    return target._resample(matrix.pattern, folded_values(matrix.values)).view(*matrix.values.shape[:-1], target.nnz)


def combine(operation: Elementwise, a: Stored, b: Stored) -> Stored:
    """A + B or A − B."""
    if a.pattern._shape != b.pattern._shape:
        raise ValueError(f"cannot add or subtract shapes {a.shape()} and {b.shape()}")
    (a, b), _ = _aligned([a, b], _SIDES)
    if a.pattern._is(b.pattern) and a.pattern._index_dtype == b.pattern._index_dtype:
        return Stored(a.pattern, operation(a.values, b.values))
    union = Pattern._derived(symbolic.union, [a.pattern, b.pattern], a.pattern.shape, [a.pattern._count])
    return Stored(union, operation(values_at(union, a), values_at(union, b)))


def hadamard(a: Stored, b: Stored) -> Stored:
    """A * B, at the entries that both have."""
    if a.pattern._shape != b.pattern._shape:
        raise ValueError(
            f"cannot multiply shapes {a.shape()} and {b.shape()} entry by entry. The matrix product is A @ B"
        )
    (a, b), _ = _aligned([a, b], _SIDES)
    both = Pattern._derived(symbolic.intersection, [a.pattern, b.pattern], a.pattern.shape, [a.pattern._count])
    return Stored(both, values_at(both, a) * values_at(both, b))


def scale(operation: Elementwise, a: Stored, c: Any) -> Stored:
    """A * c or A / c at A's entries, for a number or a dense tensor that broadcasts."""
    if not is_dense(c):
        return Stored(a.pattern, operation(a.values, _as_number(c)))
    if not broadcasts_to(c.shape[-2:], a.pattern._shape):
        raise ValueError(
            f"a factor of shape {tuple(c.shape)} does not broadcast to a matrix of shape {a.shape()}: write "
            "c[:, None] to scale the rows, or c[..., None, None] to scale each member of a batch"
        )
    if not (c.is_floating_point() or c.is_complex()):  # A count can be beyond the range of half precision.
        working = accumulator_dtype(a.values.dtype)
        pattern, values = scale(operation, Stored(a.pattern, converted(a.values, working)), c.to(working))
        return Stored(pattern, converted(values, a.values.dtype))
    common_dtype("the matrix", a.values, "the factor", c)
    batch, rank = broadcast_batches(a.shape()[:-2], c.shape[:-2], "the matrix and the factor"), len(a.pattern._batch)
    if all(size == 1 for size in c.shape[-rank - 2 :]):
        return Stored(a.pattern, operation(a.values, c.reshape(*c.shape[: -rank - 2], 1)))
    pattern, values = spread(a, batch[len(batch) - rank :])
    return Stored(pattern, operation(values, _at_entries(pattern, torch.atleast_2d(c))))


def _at_entries(pattern: Pattern, c: Tensor) -> Tensor:
    """Where many entries share an element of c, they get it from a sampled product, whose backward sums in a fixed
    order."""
    (height, width), batch = pattern._shape, c.shape[:-2]
    if c.shape[-1] == 1:
        return sampled(pattern, c.expand(*batch, height, 1), c.new_ones(1, width))[1]
    if c.shape[-2] == 1:
        return sampled(pattern, c.new_ones(height, 1), c)[1]
    members, rows, cols = pattern._indices()
    outer = batch[: max(len(batch) - len(pattern._batch), 0)]
    whole = c.expand(*outer, *pattern.shape).reshape(*outer, pattern._count * height, width)
    return whole[..., rows if members is None else members * height + rows, cols]


def _as_number(c: Any) -> Any:
    c = c.item() if isinstance(c, np.generic) else c
    if not isinstance(c, NUMBERS):
        kind = f"a {c.layout} tensor" if isinstance(c, Tensor) else type(c).__name__
        raise TypeError(f"a factor must be a number or a dense torch tensor, got {kind}. The matrix product is A @ B")
    return c


def multiply(a: Stored, b: Stored, backend: str) -> Stored:
    """A B = A (Bᵀ)ᵀ, at the entries that it can have."""
    if a.pattern._shape[1] != b.pattern._shape[0]:
        raise ValueError(f"cannot multiply shapes {a.shape()} and {b.shape()}")
    left, right = autocast.factors(a.values, b.values)
    (a, b), outer = _aligned([Stored(a.pattern, left), Stored(b.pattern, right)], _SIDES)
    shape = *a.pattern.shape[:-1], b.pattern._shape[1]
    pattern = Pattern._derived(symbolic.product, [a.pattern, b.pattern], shape, [a.pattern._count])
    u, v = _systems(a.values, outer), _systems(b.values, outer)
    values = pattern._sampled_sparse_product(a.pattern, u, b.pattern._transposed(), v, backend)
    return Stored(pattern, values.view(*outer, pattern.nnz))


def kronecker(a: Stored, b: Stored) -> Stored:
    (a, b), _ = _aligned([a, b], ["A", "B"])
    shapes, count = (a.pattern._shape, b.pattern._shape), a.pattern._count
    shape = *a.pattern._batch, shapes[0][0] * shapes[1][0], shapes[0][1] * shapes[1][1]
    pattern = Pattern._derived(symbolic.kronecker, [a.pattern, b.pattern], shape, [count])

    def factors(side: int, of: Stored) -> Tensor:
        settings, entries = (count, shapes, side), pattern.nnz
        origins = Pattern._derived(symbolic.kronecker_origins, [pattern], of.pattern.shape, settings, entries)
        return values_at(origins, of)

    return Stored(pattern, factors(0, a) * factors(1, b))


def coalesce(a: Stored) -> Stored:
    pattern = Pattern._derived(symbolic.distinct, [a.pattern], a.pattern.shape, [a.pattern._count])
    return Stored(pattern, values_at(pattern, a))


def _as_offset(name: str, offset: Any, pattern: Pattern) -> int:
    """Beyond the corners all offsets mean the same, so none can overflow an index."""
    if not isinstance(offset, (int, np.integer, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {type(offset).__name__}")
    return max(-pattern._shape[0], min(operator.index(offset), pattern._shape[1]))


def triangle(a: Stored, diagonal: int, *, upper: bool) -> Stored:
    settings = a.pattern._count, _as_offset("diagonal", diagonal, a.pattern), int(upper)
    pattern = Pattern._derived(symbolic.triangle, [a.pattern], a.pattern.shape, settings)
    return Stored(pattern, values_at(pattern, a))


def diagonal_pattern(pattern: Pattern, offset: int = 0) -> tuple[Pattern, int]:
    """Every place on a diagonal, member by member, and its length."""
    offset, (height, width) = _as_offset("offset", offset, pattern), pattern._shape
    length = min(height + min(offset, 0), width - max(offset, 0))
    settings = pattern._count, offset, length
    return Pattern._derived(symbolic.diagonal, [pattern], pattern.shape, settings, pattern._count * length), length


def diagonal(a: Stored, offset: int) -> Tensor:
    pattern, length = diagonal_pattern(a.pattern, offset)
    values = values_at(pattern, a)
    return (values.clone() if values is a.values else values).reshape(*a.shape()[:-2], length)


def dense(a: Stored) -> Tensor:
    pattern, values = a.pattern, a.values.movedim(-1, 0)
    members, rows, cols = pattern._indices()
    height, width = pattern._shape
    rows = rows if members is None else members * height + rows
    elements = values.new_zeros(pattern._count * height, width, *values.shape[1:])
    elements = elements.index_put((rows, cols), values, accumulate=True)
    return elements.movedim((0, 1), (-2, -1)).contiguous().view(a.shape())


def total(a: Stored, dim: Any, keepdim: bool) -> Tensor:
    """The sum along some dimensions. Along the rows or the columns it is a product with ones."""
    shape, outer = a.shape(), a.values.ndim - 1
    dims = _as_dims(dim, len(shape))
    # Partial sums in half precision would be rounded, and could overflow.
    values = converted(a.values, accumulator_dtype(a.values.dtype))
    if of_values := [each for each in dims if each < outer]:
        values = values.sum(of_values, keepdim=True)
    if len(shape) - 1 in dims:
        sums = times_dense(a.pattern, values, values.new_ones(shape[-1])).unsqueeze(-1)
    elif len(shape) - 2 in dims:
        sums = times_dense(a.pattern._transposed(), values, values.new_ones(shape[-2])).unsqueeze(-2)
    else:
        sums = dense(Stored(a.pattern, values))
    return converted(sums.sum(dims, keepdim=keepdim), a.values.dtype)


def _as_dims(dim: Any, rank: int) -> list[int]:
    """As in torch, none at all means every one."""
    given = list(dim) if isinstance(dim, (tuple, list)) else [] if dim is None else [dim]
    if not all(isinstance(each, (int, np.integer)) for each in given):
        raise TypeError(f"dim must be an integer or a tuple of integers, got {dim!r}")
    if not all(-rank <= each < rank for each in given):
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    dims = [int(each) % rank for each in given]
    if len(set(dims)) != len(dims):
        raise ValueError(f"dim names a dimension twice: {dim}")
    return dims or list(range(rank))


def placed(
    blocks: Sequence[Stored], names: Sequence[str], corners: Sequence[tuple[int, int]], shape: tuple[int, int]
) -> Stored:
    """A matrix of this shape, with the first row and column of each block at its corner."""
    blocks, outer = _aligned(blocks, names)
    patterns = [block.pattern for block in blocks]
    values = torch.cat([block.values.expand(*outer, block.pattern.nnz) for block in blocks], -1)
    settings = patterns[0]._count, shape, tuple(corners)
    pattern = Pattern._derived(symbolic.placed, patterns, (*patterns[0]._batch, *shape), settings, values.shape[-1])
    return Stored(pattern, values)
