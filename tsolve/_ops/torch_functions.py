"""The functions of torch that take a SparseMatrix, in terms of tsolve's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._sparse.constructors import block_diag
from .._sparse.matrix import TORCH_FUNCTIONS, SparseMatrix
from .logdet import logdet, slogdet
from .matmul import matmul
from .solve import solve
from .triangular import solve_triangular


def _refuse(out: Any) -> None:
    if out is not None:
        raise TypeError("out= is not supported with a SparseMatrix: use the result that is returned")


def _matmul(input: Any, other: Any, *, out: Any = None) -> Any:
    _refuse(out)
    return matmul(input, other)


def _product_of_ranks(name: str, *ranks: int) -> Callable[..., Any]:
    def product(input: Any, other: Any, /, *, out: Any = None) -> Any:
        if (input.ndim, other.ndim) != ranks or input.shape[:-2] != other.shape[:-2]:
            raise ValueError(f"torch.{name} does not take shapes {tuple(input.shape)} and {tuple(other.shape)}: use @")
        return _matmul(input, other, out=out)

    return product


def _from_the_right(solver: Callable[[Any, Tensor], Tensor], A: Any, B: Any) -> Tensor:
    """X A = B is Aᵀ Xᵀ = Bᵀ. With A's batch in front, Bᵀ cannot be taken for a batch of vectors."""
    if B.ndim < 2:
        raise ValueError(f"with left=False, B must have rows and columns, got shape {tuple(B.shape)}")
    return solver(A.mT, _as_columns(A, B.mT)).mT


def _as_columns(A: Any, B: Any) -> Any:
    return B[None] if B.ndim == A.ndim - 1 else B


def _solve(A: Any, B: Any, *, left: bool = True, out: Any = None) -> Tensor:
    _refuse(out)
    return solve(A, B) if left else _from_the_right(solve, A, B)


def _solve_triangular(
    input: Any, B: Any, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Any = None
) -> Tensor:
    def solver(A: Any, b: Tensor) -> Tensor:
        return solve_triangular(A, b, upper=upper == left, unitriangular=unitriangular)

    _refuse(out)
    if left:  # Unlike `linalg.solve`, torch's function never takes B for a batch of vectors.
        return solver(input, B if B.ndim == 1 else _as_columns(input, B))
    return _from_the_right(solver, input, B)


def _logdet(input: SparseMatrix) -> Tensor:
    return logdet(input)


def _slogdet(input: SparseMatrix, *, out: Any = None) -> tuple[Tensor, Tensor]:
    _refuse(out)
    return slogdet(input)


def register_torch_functions() -> None:
    """No method of Tensor may be among them. Dynamo traces `A @ x` as `Tensor.matmul(x, A)`, with the operands
    exchanged, so it would silently compute `x @ A`."""
    methods = "abs", "clone", "conj", "detach", "sum", "tril", "triu"
    TORCH_FUNCTIONS.update({getattr(torch, name): getattr(SparseMatrix, name) for name in methods})
    TORCH_FUNCTIONS.update(
        {
            torch.matmul: _matmul,
            torch.linalg.matmul: _matmul,
            torch.mm: _product_of_ranks("mm", 2, 2),
            torch.mv: _product_of_ranks("mv", 2, 1),
            torch.bmm: _product_of_ranks("bmm", 3, 3),
            torch.linalg.solve: _solve,
            torch.linalg.solve_triangular: _solve_triangular,
            torch.logdet: _logdet,
            torch.slogdet: _slogdet,
            torch.linalg.slogdet: _slogdet,
            torch.block_diag: block_diag,
        }
    )
