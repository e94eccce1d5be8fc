"""torch's dense and sparse tensors. Gradients cross in both directions."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._sparse.algebra import Stored
from .._sparse.indices import notations
from .._sparse.pattern import Pattern, handle_from
from .._torch.autograd import has_tangent
from .._torch.handles import resolve
from .._torch.internals import coo_indices, is_wrapped
from . import writing
from .reading import check_matrix_shape, floating, stacked_pattern
from .torch_gradients import Refill, StoredValues, compressed_indices

# The backward of torch's CSR constructor makes a dense matrix. Beyond this many elements it is bypassed.
_TOO_LARGE_TO_DENSIFY = 2**24

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *_BLOCKED)


def read(A: Tensor) -> Stored:
    check_matrix_shape(A.shape)
    return _from_dense(A) if A.layout == torch.strided else _from_sparse(A)


def _from_dense(A: Tensor) -> Stored:
    # A zero has a derivative like any other element, and under a transform the values cannot be looked at.
    if torch.compiler.is_compiling() or A.requires_grad or is_wrapped(A) or has_tangent(A):
        everywhere = torch.arange(A.shape[-2] * A.shape[-1], device=A.device)
        rows, cols = everywhere // max(A.shape[-1], 1), everywhere % max(A.shape[-1], 1)
        return Stored(Pattern._recognised(rows, cols, A.shape[-2:]), floating(A.flatten(-2)))
    rows, cols = (A != 0).unsqueeze(0).flatten(0, -3).any(0).nonzero().unbind(1)
    return Stored(Pattern._recognised(rows, cols, A.shape[-2:]), floating(A[..., rows, cols]))


def _pattern_of(A: Tensor) -> Pattern:
    *batch, height, width = A.shape
    if A.layout == torch.sparse_coo:
        return stacked_pattern(coo_indices(A), A.shape)
    starts, others = compressed_indices(A)
    by_columns = A.layout == torch.sparse_csc
    if A.layout in _BLOCKED:
        sizes = height, width, *A.values().shape[-2:], int(A.layout == torch.sparse_bsr)
        handle = handle_from(notations.blocked, [starts, others], sizes)
    else:
        handle = handle_from(notations.compressed, [starts, others], (width, height) if by_columns else (height, width))
    structure = resolve(handle)
    shape = (height, width) if structure.members == 1 else (*batch, height, width)
    return Pattern._holding(handle, shape, structure.entries, others.dtype, A.device, by_columns)


def _values_behind_constructor(A: Tensor, pattern: Pattern) -> Tensor | None:
    """The tensor that A was built from, where the backward of torch's CSR constructor cannot be used: it
    permutes the gradients of unsorted indices, and always makes a dense matrix."""
    if A.layout != torch.sparse_csr or A.grad_fn is None or "SparseCompressedTensor" not in A.grad_fn.name():
        return None
    is_sorted = pattern._structure.by_rows.sorting.order is None
    if is_sorted and (A.retains_grad or A.shape.numel() <= _TOO_LARGE_TO_DENSIFY):
        return None
    return A.grad_fn._saved_values  # type: ignore[attr-defined]


def _from_sparse(A: Tensor) -> Stored:
    if A.dense_dim():
        raise ValueError(f"a sparse tensor with dense dimensions is not a matrix, and this one has {A.dense_dim()}")
    pattern = _pattern_of(A)
    values = _values_behind_constructor(A, pattern)
    if values is None:
        values = StoredValues.apply(A, pattern._structure)
    shape = (pattern.nnz,) if pattern._batch else (*A.shape[:-2], pattern.nnz)
    return Stored(pattern, floating(values if values.shape == shape else values.reshape(shape)))


def write(matrix: Stored, layout: torch.layout, blocksize: Any) -> Tensor:
    if layout not in _LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(str, _LAYOUTS))}, got {layout!r}")
    if layout in _BLOCKED:
        _check_blocksize(blocksize, matrix.pattern._shape)
    elif blocksize is not None:
        raise ValueError(f"blocksize is for torch.sparse_bsr and torch.sparse_bsc, not for {layout}")
    return _to_coo(matrix) if layout == torch.sparse_coo else _to_compressed(matrix, layout, blocksize or ())


def _check_blocksize(blocksize: Any, shape: tuple[int, int]) -> None:
    if not isinstance(blocksize, (tuple, list)) or [isinstance(size, Integral) for size in blocksize] != [True, True]:
        raise TypeError(f"blocksize must be two integers, the rows and columns of a block, got {blocksize!r}")
    if any(size < 1 or whole % size for whole, size in zip(shape, blocksize, strict=True)):
        raise ValueError(f"blocks of shape {tuple(blocksize)} do not tile a matrix of shape {shape}")


def _to_coo(matrix: Stored) -> Tensor:
    values, indices = writing.coo(matrix)
    values = values.clone(memory_format=torch.contiguous_format)
    template = torch.sparse_coo_tensor(
        torch.stack(indices).long(), values.detach(), matrix.shape(), is_coalesced=True, check_invariants=False
    )
    return Refill.apply(values, template)


def _to_compressed(matrix: Stored, layout: torch.layout, block: Sequence[int]) -> Tensor:
    by_columns = layout in (torch.sparse_csc, torch.sparse_bsc)
    oriented = writing.transposed(matrix) if by_columns else matrix
    if block:
        values, starts, others = writing.bsr(oriented, *(block[::-1] if by_columns else block))
        values = values.mT if by_columns else values
    else:
        values, starts, others = writing.csr(oriented)
    starts, others = (t.repeat(*matrix.values.shape[:-1], *[1] * t.ndim) for t in (starts, others))
    values = values.clone(memory_format=torch.contiguous_format).view(*others.shape, *block)
    template = torch.sparse_compressed_tensor(
        starts, others, values.detach(), matrix.shape(), layout=layout, check_invariants=False
    )
    return Refill.apply(values, template)
