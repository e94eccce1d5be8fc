"""Dirichlet conditions, imposed without changing a system's size or symmetry."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels import kernels_for
from .._torch.autocast import upcast
from .._torch.capture import refuse_capture
from .._torch.compile import computed, later, now
from .._torch.internals import outside_transforms
from .._torch.untracked import unwrap
from . import algebra as _algebra
from .dense_products import sampled, times_dense
from .indices.validation import as_indices, check_range
from .matrix import SparseMatrix, square_matrix
from .operands import broadcasts_to, check_dense, common_dtype, converted, fold_for
from .sides import as_side


def dirichlet(A: Any, b: Any, fixed: Any, values: complex | Tensor = 0.0) -> tuple[SparseMatrix, Tensor]:
    """The system whose solution is `values` at the fixed unknowns, and meets the other rows of A x = b.

    With g the prescribed values and zero elsewhere, the free rows become (b − A g) and lose their fixed columns.
    A fixed row i becomes aᵢᵢ xᵢ = aᵢᵢ gᵢ: keeping the diagonal keeps the row's scale, and a Hermitian matrix's
    spectrum within its old bounds. The entries that are cut stay as stored zeros, so the pattern does not depend
    on `fixed`.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes.
        b: as in `solve`.
        fixed: indices, or a boolean mask of shape (n,) or (*batch, n). Of a repeated index the last value counts.
        values: a number, or a tensor shaped like b with a row for each index. For a mask it has a row for each
            unknown, or for each True of a 1-D mask. A 1-D tensor serves all columns and members.
    """
    A = square_matrix(A)
    b, values = as_side("b", b, A.values), upcast(values)
    fold, n = fold_for(A.shape, b), A.shape[-1]
    batch, is_vector = fold.batch, fold.columns is None
    b = converted(b.unsqueeze(-1) if is_vector else b, common_dtype("A", A.values, "b", b))
    mask, g = _prescribed(_as_fixed(fixed, batch, n, b.device), _as_columns(values, b, batch, is_vector), n)

    A = A.coalesce()
    pivots = _pivots(A)
    if isinstance(values, Tensor) or values != 0:
        b = b - times_dense(A.pattern, A.values, g)
    b = torch.where(mask.unsqueeze(-1), pivots.unsqueeze(-1) * g, b)
    return _decoupled(A, mask, pivots), b.squeeze(-1) if is_vector else b


def _as_fixed(fixed: Any, batch: Sequence[int], n: int, device: torch.device) -> Tensor:
    if isinstance(fixed, (list, tuple, range, np.ndarray)):
        if not torch.compiler.is_compiling():
            refuse_capture(device, "`fixed` would be copied from the host. Give it as a tensor on the device")
        fixed = fixed.copy() if isinstance(fixed, np.ndarray) else fixed
        fixed = torch.as_tensor(fixed, dtype=None if len(fixed) else torch.int64, device=device)
    if not isinstance(fixed, Tensor) or fixed.dtype not in (torch.bool, torch.int32, torch.int64):
        kind = fixed.dtype if isinstance(fixed, Tensor) else type(fixed).__name__
        raise TypeError(f"fixed must be int32 or int64 indices or a boolean mask, got {kind}")
    if fixed.device != device:
        raise ValueError(f"fixed is on {fixed.device} but A is on {device}")
    if fixed.dtype != torch.bool:
        return _checked_indices(as_indices("fixed", fixed), n)
    if fixed.shape[-1:] != (n,) or not broadcasts_to(fixed.shape[:-1], batch):
        raise ValueError(f"fixed is a mask of shape {tuple(fixed.shape)}, but the unknowns are {(*batch, n)}")
    return fixed


def _in_range(fixed: Tensor, n: int) -> Tensor:
    """A copy, so that in a compiled graph whatever uses the indices comes after their check."""
    if not kernels_for(fixed.device).is_capturing(fixed.device):  # In a replay, torch's own indexing asserts it.
        check_range("fixed", fixed, n)
    return fixed.clone(memory_format=torch.contiguous_format)


def _checked_indices(fixed: Tensor, n: int) -> Tensor:
    if torch.compiler.is_compiling():
        return computed(later(_in_range, now(unwrap, fixed), n), tuple(fixed.shape), fixed.dtype, fixed.device)
    with outside_transforms():
        return _in_range(unwrap(fixed), n)


def _as_columns(values: Any, b: Tensor, batch: Sequence[int], is_vector: bool) -> Tensor:
    """As (*batch, rows, columns), where any size may be 1."""
    values = values.item() if isinstance(values, np.generic) else values
    if isinstance(values, (int, float, complex)):
        dtype = torch.promote_types(b.dtype, torch.complex64) if isinstance(values, complex) else b.dtype
        return b.new_ones(1, 1, dtype=dtype) * values
    if isinstance(values, (list, tuple, np.ndarray)):
        dtype = torch.promote_types(b.dtype, torch.complex64) if np.iscomplexobj(values) else b.dtype
        values = b.new_tensor(np.array(values), dtype=dtype)
    given = values.reshape(1) if isinstance(values, Tensor) and values.ndim == 0 else values
    check_dense("values", given)
    columns = given.unsqueeze(-1) if is_vector or given.ndim == 1 else given
    if not broadcasts_to(columns.shape, (*batch, columns.shape[-2], b.shape[-1])):
        raise ValueError(f"values of shape {tuple(values.shape)} does not fit the batch and the columns of b")
    return converted(columns, common_dtype("b", b, "values", columns))


def _prescribed(fixed: Tensor, values: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The mask, and g."""
    *batch, rows, columns = values.shape
    if fixed.dtype == torch.bool:
        if rows == 1 or rows == n:
            return fixed, torch.where(fixed.unsqueeze(-1), values, 0)
        if fixed.ndim > 1:
            raise ValueError(f"values must have a row for each of the {n} unknowns of a batch of masks, got {rows}")
        if not torch.compiler.is_compiling():
            refuse_capture(fixed.device, "the host counts a mask's elements. Give values a row for each unknown")
        fixed = fixed.nonzero().squeeze(1)
    if rows != 1 and rows != fixed.shape[0]:
        raise ValueError(f"values must have a row for each of the {fixed.shape[0]} fixed unknowns, got {rows}")
    turns = torch.arange(fixed.shape[0], device=fixed.device)
    last = turns.new_full((n,), -1).scatter_reduce(0, fixed.long(), turns, "amax")
    # All but one copy of an index add zero, so the order of the additions does not matter.
    winners = torch.where((last[fixed] == turns).unsqueeze(-1), values, 0)
    return last >= 0, values.new_zeros(*batch, n, columns).index_add(-2, fixed, winners)


def _pivots(A: SparseMatrix) -> Tensor:
    """The diagonal. A zero becomes the largest power of two up to ‖A‖∞, with the sign of the trace: a number of the
    matrix's scale whose derivative is zero."""
    diagonal, magnitudes = A.diagonal(), A.values.detach().abs()
    if A.shape[-1] == 0:
        return diagonal
    norm = times_dense(A.pattern, magnitudes, magnitudes.new_ones(A.shape[-1])).amax(-1, keepdim=True)
    power = norm.log2().nan_to_num(0, 0, 0).floor().exp2()
    return torch.where(diagonal != 0, diagonal, power.copysign(diagonal.detach().real.sum(-1, keepdim=True)))


def _decoupled(A: SparseMatrix, mask: Tensor, pivots: Tensor) -> SparseMatrix:
    """A without its fixed rows and columns, but for the pivots."""
    free = (~mask).to(torch.float32)
    pattern, kept = sampled(A.pattern, free.unsqueeze(-1), free.unsqueeze(-2))
    inner = torch.where(kept != 0, _algebra.spread(A._stored, pattern._batch).values, 0)
    on_diagonal = torch.where(mask, pivots, 0).flatten(-len(pattern._batch) - 1)
    return SparseMatrix(pattern, inner) + SparseMatrix(_algebra.diagonal_pattern(pattern)[0], on_diagonal)
