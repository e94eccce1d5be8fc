"""The public products."""

from typing import Any

from torch import Tensor

from .._operators.sharded.matrix import ShardedMatrix
from .._sparse.backends import NATIVE, check_name
from .._sparse.dense_products import sampled
from .._sparse.matrix import SparseMatrix, as_sparse
from .._sparse.operands import check_dense, common_dtype, converted, is_dense
from .._sparse.pattern import Pattern
from .._torch import autocast


def matmul(A: Any, B: Any, *, backend: str = "torch") -> Any:
    """A @ B by `torch.matmul`'s rules for shapes: a dense tensor if either is dense, and a SparseMatrix otherwise.

    A sparse operand is whatever `as_sparse` takes, and its gradient is on its entries only. `backend` is "torch",
    "cupy", "scipy" or "jax". A may also be a ShardedMatrix, with a dense B.
    """
    check_name(backend)
    if isinstance(A, ShardedMatrix):
        if backend != NATIVE:
            raise ValueError(f"backend={backend!r} runs in one process, so it takes no ShardedMatrix")
        return A.__matmul__(B)
    # The methods are called by name because torch.compile cannot trace @ between a tensor and an object.
    if is_dense(A) and not is_dense(B):
        return as_sparse(B)._left_times(A, backend)
    return as_sparse(A).__matmul__(B) if backend == NATIVE else as_sparse(A)._times(B, backend)


def sampled_matmul(pattern: Pattern, U: Tensor, V: Tensor) -> SparseMatrix:
    """U @ V at the pattern's entries only.

    Args:
        pattern: of shape (m, n), or (*batch, m, n).
        U, V: of shapes (*batch, m, k) and (*batch, k, n). All batch dimensions broadcast.
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a tsolve.Pattern, got {type(pattern).__name__}")
    check_dense("U", U, allow_half=True)
    check_dense("V", V, allow_half=True)
    U, V = autocast.factors(U, V)
    dtype = common_dtype("U", U, "V", V)
    if U.device != pattern.device:
        raise ValueError(f"U is on {U.device} but the pattern is on {pattern.device}")
    if min(U.ndim, V.ndim) < 2 or U.shape[-1] != V.shape[-2] or (U.shape[-2], V.shape[-1]) != pattern._shape:
        shapes = f"U of shape {tuple(U.shape)} and V of shape {tuple(V.shape)}"
        raise ValueError(f"the product of {shapes} does not fit a pattern of shape {tuple(pattern.shape)}")
    return SparseMatrix(*sampled(pattern, converted(U, dtype), converted(V, dtype)))
