"""The public as_sparse."""

from typing import Any

from .._interop import read_matrix
from .matrix import SparseMatrix


def as_sparse(A: Any) -> SparseMatrix:
    """A as a SparseMatrix. Integer and boolean matrices become float64.

    Args:
        A: a SparseMatrix, which is returned as it is; a torch COO, CSR, CSC, BSR or BSC tensor, whose gradient comes
            back in its own layout; a sparse array or matrix of SciPy, CuPy or JAX, or nvmath's Universal Sparse
            Tensor, which is copied on its own device; or a dense tensor. The entries of a dense tensor are its
            nonzeros, or all its elements if it is being differentiated. The members of a sparse batch may have
            different patterns.
    """
    return A if isinstance(A, SparseMatrix) else SparseMatrix(*read_matrix(A))
