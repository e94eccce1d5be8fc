"""The two sides of A x = b: check that they fit, and fold them into the shapes that the solve primitive takes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .convert import as_sparse
from .fold import Fold, broadcast_batches
from .matrix import SparseMatrix
from .operands import check_dense


def check_square(shape: Sequence[int]) -> None:
    if shape[-2] != shape[-1]:
        raise ValueError(f"A must be square, got shape {tuple(shape)}")


def square_matrix(A: Any) -> SparseMatrix:
    A = as_sparse(A)
    check_dense("A", A.values)
    check_square(A.shape)
    return A


def fold_for(shape: Sequence[int], b: Tensor, *, has_columns: bool = False) -> Fold:
    """`has_columns` is for a part of a b that has them, though the part may look like a batch of vectors."""
    is_vector = not has_columns and (b.ndim == 1 or tuple(b.shape) == tuple(shape[:-1]))
    if b.shape[-1 if is_vector else -2] != shape[-2]:
        raise ValueError(f"b of shape {tuple(b.shape)} does not fit A of shape {tuple(shape)}")
    batch = broadcast_batches(shape[:-2], b.shape[: -1 if is_vector else -2], "A and b")
    return Fold(shape[:-2], batch, None if is_vector else b.shape[-1])


def folded_values(values: Tensor) -> Tensor:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def stacked(folded: Tensor, values: Tensor, members: int) -> Tensor:
    """A batch with different patterns is one block-diagonal matrix, so its members' sides go one below the other."""
    return folded.reshape(values.shape[0], members * folded.shape[1], folded.shape[2])


def unstacked(x: Tensor, fold: Fold, n: int) -> Tensor:
    return x.reshape(fold.tasks[0], n, fold.tasks[1])
