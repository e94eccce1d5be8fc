"""Sparse LU by SciPy's SuperLU, on the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backend import Matrix
from .separate import Solve

# The backward error beyond which diagonal pivots are judged unstable. Refinement mends anything smaller.
_UNSTABLE = 1e-10


def _superlu(matrix: Any, **options: Any) -> Any:
    """The factors, or None if a pivot is exactly zero."""
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _is_stable(matrix: Any, lu: Any) -> bool:
    b = matrix @ np.random.default_rng(0).uniform(1, 2, matrix.shape[0])
    x = lu.solve(b)
    with np.errstate(all="ignore"):
        return bool(np.abs(b - matrix @ x).max() <= _UNSTABLE * (abs(matrix) @ np.abs(x)).max())


def with_partial_pivoting(matrix: Any) -> Any:
    """The same for any CSC matrix. SuperLU assumes that each column has a pivot, and can crash if one has none."""
    from scipy.sparse.csgraph import structural_rank

    return _superlu(matrix) if structural_rank(matrix.T) == matrix.shape[0] else None


def lower_upper(A: Matrix) -> Any:
    """SciPy's factors, or None if A is singular.

    An ordering of A + Aᵀ gives about half the fill of a column ordering, but only while the pivots stay
    on the diagonal. That is safe for definite matrices and for most others, so it is tried and tested.
    """
    from scipy.sparse import csr_array

    values, cols, crow = (t.cpu().numpy() for t in (A.values, A.cols, A.crow))
    matrix = csr_array((values, cols, crow), shape=A.shape).tocsc()
    if not matrix.diagonal().all():
        return with_partial_pivoting(matrix)
    if np.array_equal(matrix.indptr, crow) and np.array_equal(matrix.indices, cols):
        lu = _superlu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        if lu is not None and _is_stable(matrix, lu):
            return lu
    return _superlu(matrix)


class _HostFactors:
    def __init__(self, lu: Any, A: Matrix) -> None:
        self._lu, self.nbytes = lu, lu.nnz * (A.values.itemsize + 4)  # Each entry has an index.

    def __call__(self, b: Tensor, adjoint: bool) -> Tensor:
        return torch.from_numpy(self._lu.solve(b.numpy(), "NH"[adjoint]))


def factor(A: Matrix) -> Solve | None:
    return None if (lu := lower_upper(A)) is None else _HostFactors(lu, A)
