"""The public least-squares solve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.augmented import Layout
from .._operators.linear_operator import LinearOperator
from .._solvers.least_squares.solver import LeastSquaresRequest, lsmr_options
from .._solvers.options import Options, check_tolerance
from .._sparse.convert import as_sparse
from .._sparse.fold import broadcast_batches
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import check_dense, common_dtype, converted, is_dense
from .._sparse.sides import fold_for, folded_values, stacked, unstacked
from . import lstsq_rule as primitive


def lstsq(
    A: Any, b: Tensor, *, damp: float | Tensor = 0.0, rtol: float | None = None, max_iterations: int | None = None
) -> Tensor:
    """The x that minimises ‖b − Ax‖² + damp²‖x‖², and the shortest if there are many. Differentiable in A, b and damp
    to any order.

    Args:
        A: an m × n matrix or a batch of them, as anything that `as_sparse` takes, or a LinearOperator.
        b: of shape (m,), (m, k), (*batch, m) or (*batch, m, k), read as `torch.linalg.solve` reads it.
        damp: a number, or a real tensor that broadcasts to A's batch shape.
        rtol: a bound on the relative error of x in every column. By default 1e-8 in double and 1e-5 in single
            precision.
        max_iterations: for each run of LSMR, by default max(1000, 10 (m + n)). With rtol=0 it is a fixed budget: that
            many steps, no error.

    Raises:
        SolveError: if the tolerance was not met, here or in the backward pass. Also for a derivative with respect to
            a rank-deficient A without damp, since there is none.

    Warns:
        PrecisionWarning: if x is as accurate as A's condition allows, but that is short of the tolerance.
    """
    return _lstsq(A, b, damp, lsmr_options(rtol, max_iterations), strict=True)


def lstsq_or_warn(A: Any, b: Tensor) -> Tensor:
    """For `compat`, where a failure in either pass is a RuntimeWarning."""
    return _lstsq(A, b, 0.0, lsmr_options(None, None), strict=False)


def _lstsq(A: Any, b: Tensor, damp: float | Tensor, options: Options, *, strict: bool) -> Tensor:
    if isinstance(A, LinearOperator) and torch.compiler.is_compiling():
        from .._torch import dynamo as _traced_functions

        if _traced_functions.may_break_graph():  # A matvec may be a new closure on every call.
            return _traced_functions.outside_graph(_lstsq, A, b, damp, options, strict=strict)
    options.check(matrix_free=False)
    check_dense("b", b)
    if isinstance(A, LinearOperator):
        fold, dtype, params, members = fold_for(A.shape, b), A._working_dtype(b), A.params, 1
    else:
        A = as_sparse(A)
        check_dense("A", A.values)
        fold, dtype, members = fold_for(A.shape, b), common_dtype("A", A.values, "b", b), A.pattern._count
        params = (folded_values(converted(A.values, dtype)),)
    copies = params[0].shape[0] if isinstance(A, SparseMatrix) else 1
    weights = _damp_for(A.shape[:-2], damp, b)
    if weights is not None:
        params = (*params, weights.reshape(copies, members))
    layout = Layout(A.shape[-2], A.shape[-1], members, weights is not None)
    b = fold.dense(converted(b, dtype))
    b = stacked(b, params[0], members) if isinstance(A, SparseMatrix) else b

    if torch.compiler.is_compiling():
        from . import traced_lstsq as _traced_lstsq

        x = _traced_lstsq.lstsq(A, layout, fold, options, strict, b, params)
    else:
        form = A._form if isinstance(A, LinearOperator) else A.pattern._structure
        whole = primitive.may_be_differentiated(params)
        request = LeastSquaresRequest(form, layout, fold, options, strict=strict, whole=whole)
        x = primitive.lstsq(request, layout, b, params)
    return fold.unfold(unstacked(x, fold, layout.width))


def _damp_for(batch: Sequence[int], damp: float | Tensor, b: Tensor) -> Tensor | None:
    """One for each matrix, or None if there is no damp."""
    if not isinstance(damp, Tensor):
        check_tolerance("damp", damp)
        return None if damp == 0 else b.real.new_ones(batch) * damp
    if not (is_dense(damp) and damp.is_floating_point()):
        raise TypeError(f"damp must be a number or a dense tensor of real floats, got {damp.dtype}")
    if broadcast_batches(batch, damp.shape, "A and damp") != tuple(batch):
        raise ValueError(f"damp of shape {tuple(damp.shape)} does not broadcast to A's batch shape {tuple(batch)}")
    if damp.ndim:  # As in torch's arithmetic, a 0-dimensional tensor is like a number.
        common_dtype("damp", damp, "b", b)
    return damp.to(b.device, b.real.dtype).expand(batch)
