"""A user's `solve` and `transpose_solve`, as one callable method.

tsolve hands a method the matrix M of the system that it wants solved: A or, for a derivative, Aᴴ.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

import tsolve

from ._lenient import solve_or_warn

Method = Callable[["tsolve.SparseMatrix", Tensor], Tensor]

# The default of most solvers in torchsparsegradutils, SciPy, CuPy and JAX, so one call of those is enough.
USUAL_TOLERANCE = 1e-5


def solve_with(
    A: Any, B: Tensor, forward: Method, adjoint: Method | None = None, *, rtol: Any = None, atol: float = 0.0
) -> Tensor:
    """The tolerances are those that a built-in solver among the two was given. Its rtol counts if it is tighter."""
    rtol = rtol if isinstance(rtol, Real) and 0 < float(rtol) < USUAL_TOLERANCE else USUAL_TOLERANCE
    matrix = tsolve.as_sparse(A)
    if len(matrix.shape) != 2:
        raise ValueError(f"a solve or transpose_solve of your own takes no batch, and A is {tuple(matrix.shape)}")

    def is_the_matrix(M: tsolve.SparseMatrix) -> bool:
        """Aᴴ has A's entries in A's order, with rows and columns exchanged. On a diagonal, only the values tell."""
        if not torch.equal(M.pattern.rows, matrix.pattern.rows):
            return False
        return not torch.equal(M.pattern.rows, M.pattern.cols) or torch.equal(M.values, matrix.values.to(M.dtype))

    def method(M: tsolve.SparseMatrix, b: Tensor) -> Tensor:
        solver = forward if adjoint is None or is_the_matrix(M) else adjoint
        if b.ndim == 1 or b.shape[1] >= B.shape[-1]:
            return solver(M, b)
        # tsolve leaves out the columns that are done, but a guess among the solver's options has them all.
        return solver(M, b[:, torch.arange(B.shape[-1], device=b.device) % b.shape[1]])[:, : b.shape[1]]

    return solve_or_warn(matrix, B, method=method, rtol=rtol, atol=atol).x


def transposed(solver: Method) -> Method:
    """From a solver of Mᵀ x = b to one of M x = b, and the other way round. It hands on Mᴴ, which for M = Aᴴ is A.

    (Mᴴ)ᵀ is the conjugate of M, so b and x are conjugated too.
    """
    return lambda M, b: solver(M.mH, b.conj().resolve_conj()).conj().resolve_conj()


def either_way(solver: Method) -> Method:
    """For a `transpose_solve`, which may or may not transpose: on a symmetric matrix its author cannot tell."""

    def method(M: tsolve.SparseMatrix, b: Tensor) -> Tensor:
        x = solver(M, b)
        solves_transpose = 2 * (b - M.mT @ x).abs().max() < (b - M @ x).abs().max()
        return transposed(solver)(M, b) if solves_transpose else x

    return method


def solution_like(b: Tensor, result: Any) -> Tensor:
    """A solver may return (x, info), another library's array, a wider dtype, or a vector for a column."""
    array = result[0] if isinstance(result, tuple) else result
    x = (array if isinstance(array, Tensor) else torch.from_dlpack(array.copy())).to(b.device, b.dtype)
    return x.reshape(b.shape) if x.squeeze().shape == b.squeeze().shape else x
