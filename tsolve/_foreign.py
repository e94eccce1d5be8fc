"""Other libraries' matrices, as a pattern and its values."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._autograd.torch_sparse import StoredValues, compressed_indices
from ._driver.handles import resolve
from ._pattern import notations
from ._sparsity import Pattern, handle_from

# The backward of torch's CSR constructor makes a dense matrix. Beyond this many elements it is bypassed.
_TOO_LARGE_TO_DENSIFY = 2**24


Parts = tuple[Pattern, Tensor]


def is_matrix(A: Any) -> bool:
    # If SciPy's sparse module has not been imported, A cannot be one of its matrices.
    return isinstance(A, Tensor) or ((scipy := sys.modules.get("scipy.sparse")) is not None and scipy.issparse(A))


def read_matrix(A: Any) -> Parts:
    if not is_matrix(A):
        raise TypeError(f"expected a SparseMatrix, a torch tensor or a SciPy sparse matrix, got {type(A).__name__}")
    if not isinstance(A, Tensor):
        return _from_scipy(A)
    if A.ndim < 2:
        raise ValueError(f"a matrix must have at least two dimensions, got shape {tuple(A.shape)}")
    return _from_dense(A) if A.layout == torch.strided else _from_torch_sparse(A)


def _floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() or values.is_complex() else values.to(torch.float64)


def _from_scipy(A: Any) -> Parts:
    if A.ndim != 2:
        raise ValueError(f"a SciPy matrix must have two dimensions, got shape {A.shape}")
    # SciPy's conversions trust the indices, so the formats that users fill by hand come to our checks as they are.
    if A.format == "csc":
        pattern, values = _from_scipy(A.T)
        return pattern._transposed(), values
    A = A if A.format == "csr" else A.tocoo()
    values = _floating(torch.from_numpy(np.array(A.data, A.data.dtype.newbyteorder("="))))
    if A.format == "csr":
        return Pattern._recognised(A.indptr, A.indices, A.shape, compressed=True), values
    return Pattern._recognised(A.row, A.col, A.shape), values


def _from_dense(A: Tensor) -> Parts:
    # A zero has a derivative like any other element, and under a transform the values cannot be looked at.
    if (
        torch.compiler.is_compiling()
        or A.requires_grad
        or torch._C._functorch.is_functorch_wrapped_tensor(A)
        or forward_ad.unpack_dual(A).tangent is not None
    ):
        everywhere = torch.arange(A.shape[-2] * A.shape[-1], device=A.device)
        rows, cols = everywhere // max(A.shape[-1], 1), everywhere % max(A.shape[-1], 1)
        return Pattern._recognised(rows, cols, A.shape[-2:]), _floating(A.flatten(-2))
    rows, cols = (A != 0).unsqueeze(0).flatten(0, -3).any(0).nonzero().unbind(1)
    return Pattern._recognised(rows, cols, A.shape[-2:]), _floating(A[..., rows, cols])


def _torch_pattern(A: Tensor) -> Pattern:
    *batch, height, width = A.shape
    if A.layout == torch.sparse_coo:
        indices = A._indices()
        handle = handle_from(notations.stacked_coordinates, [indices], A.shape)
        return Pattern._holding(handle, A.shape, indices.shape[1], indices.dtype, A.device)
    starts, others = compressed_indices(A)
    by_columns = A.layout == torch.sparse_csc
    if A.layout in (torch.sparse_bsr, torch.sparse_bsc):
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


def _from_torch_sparse(A: Tensor) -> Parts:
    if A.dense_dim():
        raise ValueError(f"a sparse tensor with dense dimensions is not a matrix, and this one has {A.dense_dim()}")
    pattern = _torch_pattern(A)
    values = _values_behind_constructor(A, pattern)
    if values is None:
        values = StoredValues.apply(A, pattern._structure)
    shape = (pattern.nnz,) if pattern._batch else (*A.shape[:-2], pattern.nnz)
    return pattern, _floating(values if values.shape == shape else values.reshape(shape))
