"""Products with dense operands: from the user's shapes to the primitives' and back.

A fold puts a pattern's members last among its systems. So (outer · members, n, k) is also (outer, members · n, k),
which is what the block-diagonal structure multiplies.
"""

import math

import torch
from torch import Tensor

from .backends import NATIVE
from .operands import Fold, broadcast_batches, common_dtype, converted
from .pattern import Pattern
from .shortcuts import remember_product


def times_dense(pattern: Pattern, values: Tensor, x: Tensor, backend: str = NATIVE) -> Tensor:
    dtype = common_dtype("the matrix", values, "the dense operand", x)
    is_single = values.ndim == 1 and x.ndim <= 2 and not pattern._batch and not torch.compiler.is_compiling()
    if is_single and backend == NATIVE:
        remember_product(pattern._structure, values, x)
    values, x, (height, width) = converted(values, dtype), converted(x, dtype), pattern._shape
    if is_single:
        return pattern._product(values, x, backend)
    systems, batch = math.prod(values.shape[:-1]), (*values.shape[:-1], *pattern._batch)
    values, stacked = values.reshape(systems, pattern.nnz), pattern._count * width
    if x.ndim > 1 and x.shape[:-2] == batch:  # Nothing is broadcast.
        y = pattern._product(values, x.reshape(systems, stacked, x.shape[-1]), backend)
        return y.view(*batch, height, x.shape[-1])
    fold = Fold(batch, broadcast_batches(batch, x.shape[:-2], "the operands"), x.shape[-1] if x.ndim > 1 else None)
    matrices, columns = fold.tasks
    y = pattern._product(values, fold.dense(x).reshape(systems, stacked, columns), backend)
    return fold.unfold(y.view(matrices, height, columns))


def dense_times(x: Tensor, pattern: Pattern, values: Tensor, backend: str) -> Tensor:
    """x A = (Aᵀ xᵀ)ᵀ."""
    transposed = pattern._transposed()
    if x.ndim == 1:
        return times_dense(transposed, values, x, backend)
    if values.ndim == 1 and not pattern._batch:  # All the rows of a batch are transposed at once.
        return times_dense(transposed, values, x.flatten(0, -2).mT, backend).mT.contiguous().unflatten(0, x.shape[:-1])
    return times_dense(transposed, values, x.mT, backend).mT.contiguous()


def sampled(pattern: Pattern, u: Tensor, v: Tensor) -> tuple[Pattern, Tensor]:
    """u v at the entries. The pattern comes back too, since its batch may have been broadcast."""
    batch = broadcast_batches(u.shape[:-2], v.shape[:-2], "U and V")
    batch = broadcast_batches(pattern._batch, batch, "the pattern and U @ V")
    outer = batch[: len(batch) - len(pattern._batch)]
    pattern = pattern._broadcast_to(batch[len(outer) :])

    def folded(factor: Tensor) -> Tensor:
        length, rank = factor.shape[-2:]
        return factor.expand(*batch, length, rank).reshape(math.prod(outer), pattern._count * length, rank)

    return pattern, pattern._sampled_product(folded(u), folded(v.mH)).view(*outer, pattern.nnz)
