"""Diagonal matrices, and matrices that are made of blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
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


def diags(v: Tensor, offset: int = 0) -> SparseMatrix:
    """The square matrix with v on one diagonal, as in `torch.diag`.

    Args:
        v: of shape (*batch, n). It becomes the matrix's values, and is not copied.
        offset: above the main diagonal if positive, and below it if negative. The matrix has n + |offset| rows.
    """
    check_dense("v", v, allow_half=True)
    if not isinstance(offset, (int, np.integer, torch.SymInt)):
        raise TypeError(f"offset must be an integer, got {type(offset).__name__}. For several diagonals, add matrices")
    # A compiled graph cannot look into the cache. It makes the indices each time, and they are recognised as it runs.
    make = _diagonal if torch.compiler.is_compiling() else _kept_diagonal
    return SparseMatrix(make(v.shape[-1], int(offset), v.device), v)


def kron(A: Any, B: Any) -> SparseMatrix:
    """The Kronecker product, whose block (i, j) is A[i, j] * B.

    Each operand is whatever `as_sparse` takes. Batches broadcast, and the product is taken member by member.
    """
    return SparseMatrix(*_algebra.kronecker(as_sparse(A)._stored, as_sparse(B)._stored))


def block_diag(*matrices: Any) -> SparseMatrix:
    """The matrices along the diagonal of one. Each is whatever `as_sparse` takes, and their batches broadcast."""
    if not matrices:
        raise ValueError("block_diag needs at least one matrix")
    blocks = [as_sparse(matrix)._stored for matrix in matrices]
    tops, lefts = (_starts([each.pattern._shape[axis] for each in blocks]) for axis in (0, 1))
    names, corners = [f"matrices[{at}]" for at in range(len(blocks))], list(zip(tops[:-1], lefts[:-1], strict=True))
    return SparseMatrix(*_algebra.placed(blocks, names, corners, (tops[-1], lefts[-1])))


def block(blocks: Sequence[Sequence[Any]]) -> SparseMatrix:
    """One matrix from rows of blocks, such as `block([[A, B.T], [B, None]])`, as in `scipy.sparse.block_array`.

    Each block is whatever `as_sparse` takes, or None for zeros, and their batches broadcast. The result's values are
    those of the blocks, one after another.
    """
    if not isinstance(blocks, (list, tuple)) or not all(isinstance(row, (list, tuple)) for row in blocks):
        raise TypeError("blocks must be a list of rows, each a list of matrices or None, such as [[A, B], [C, None]]")
    if any(len(row) != len(blocks[0]) for row in blocks):
        raise ValueError(f"the rows have {[len(row) for row in blocks]} blocks: put None where a block is zero")
    places = [(i, j) for i, row in enumerate(blocks) for j, each in enumerate(row) if each is not None]
    if not places:
        raise ValueError("block needs at least one matrix")
    given, names = [as_sparse(blocks[i][j])._stored for i, j in places], [f"blocks[{i}][{j}]" for i, j in places]
    tops, lefts = (_starts(_common_sizes(given, names, places, axis)) for axis in (0, 1))
    corners = [(tops[i], lefts[j]) for i, j in places]
    return SparseMatrix(*_algebra.placed(given, names, corners, (tops[-1], lefts[-1])))


def _common_sizes(
    blocks: Sequence[_algebra.Stored], names: Sequence[str], places: Sequence[tuple[int, int]], axis: int
) -> list[int]:
    """The height of each row of blocks, or the width of each column. One that holds only None has size zero."""
    first: dict[int, tuple[str, int]] = {}
    for each, name, place in zip(blocks, names, places, strict=True):
        size = each.pattern._shape[axis]
        other, expected = first.setdefault(place[axis], (name, size))
        if size != expected:
            raise ValueError(f"{name} has {size} {('rows', 'columns')[axis]}, but {other} has {expected}")
    return [first[at][1] if at in first else 0 for at in range(max(first) + 1)]


def _starts(sizes: Sequence[int]) -> list[int]:
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size)
    return starts


@functools.lru_cache(maxsize=_MAX_DIAGONALS)
def _kept_diagonal(length: int, offset: int, device: torch.device) -> Pattern:
    with untracked(device):
        return _diagonal(length, offset, device)


def _diagonal(length: int, offset: int, device: torch.device) -> Pattern:
    """The narrowest indices, so that a result gets the index dtype of the other operand."""
    n = length + abs(offset)
    steps = torch.arange(length, dtype=torch.int32 if n < 2**31 else torch.int64, device=device)
    return Pattern(steps + max(-offset, 0), steps + max(offset, 0), (n, n))
