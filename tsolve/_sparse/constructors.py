"""Diagonal and block-diagonal matrices."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._torch.untracked import untracked
from . import algebra as _algebra
from .indices.validation import check_size
from .matrix import SparseMatrix, as_sparse
from .operands import HALF_DTYPES, SOLVABLE_DTYPES, check_dense
from .pattern import Pattern

_MAX_DIAGONALS = 8


def eye(n: int, *, dtype: torch.dtype | None = None, device: torch.device | str | int | None = None) -> SparseMatrix:
    """The n × n identity, in torch's default dtype and on its default device unless told otherwise."""
    if dtype is not None and dtype not in (*HALF_DTYPES, *SOLVABLE_DTYPES):
        raise TypeError(f"dtype must be a floating-point or complex torch dtype, got {dtype!r}")
    return diags(torch.ones(check_size("n", n), dtype=dtype, device=device))


def diags(v: Tensor) -> SparseMatrix:
    """The diagonal matrix whose values are v, of shape (*batch, n). It is not copied."""
    check_dense("v", v, allow_half=True)
    # A compiled graph cannot look into the cache. It makes the indices each time, and they are recognised as it runs.
    make = _diagonal if torch.compiler.is_compiling() else _kept_diagonal
    return SparseMatrix(make(v.shape[-1], v.device), v)


def block_diag(*matrices: Any) -> SparseMatrix:
    """The matrices along the diagonal of one. Each is whatever `as_sparse` takes, and their batches broadcast."""
    if not matrices:
        raise ValueError("block_diag needs at least one matrix")
    return SparseMatrix(*_algebra.block_diagonal([as_sparse(matrix)._stored for matrix in matrices]))


@functools.lru_cache(maxsize=_MAX_DIAGONALS)
def _kept_diagonal(n: int, device: torch.device) -> Pattern:
    with untracked(device):
        return _diagonal(n, device)


def _diagonal(n: int, device: torch.device) -> Pattern:
    """The narrowest indices, so that a result gets the index dtype of the other operand."""
    indices = torch.arange(n, dtype=torch.int32 if n < 2**31 else torch.int64, device=device)
    return Pattern(indices, indices, (n, n))
