"""The public least-squares solve, which is a solve with the augmented matrix of `_operators/augmented.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.augmented import AugmentedForm
from .._operators.damped import Layout
from .._operators.matrix_free import LinearOperator
from .._solvers.least_squares.solver import AugmentedSolver
from .._solvers.options import Options, check_tolerance
from .._solvers.request import RAISE, WARN, Context, Request
from .._sparse.indices.members import stacked, unstacked
from .._sparse.matrix import solvable_matrix
from .._sparse.operands import broadcast_batches, common_dtype, fold_for, folded_values, is_dense
from .._torch.autograd import is_recorded
from .._torch.compile import eagerly, later, now, traced
from .._torch.internals import is_transforming
from . import traced as tracing
from .solve import dense_side, differentiable_solve, form_of, operands


def lstsq(
    A: Any, b: Any, *, damp: float | Tensor = 0.0, rtol: float | None = None, max_iterations: int | None = None
) -> Tensor:
    """The x that minimises ‖b − Ax‖² + damp²‖x‖², and the shortest if there are many. Differentiable in A, b and damp
    to any order.

    The units of A's rows and columns do not matter: a small column or a light row is not dropped, and the rank is
    that of the equilibrated matrix. "Shortest" and `damp` refer to x in the units given.

    Args:
        A: an m × n matrix or a batch of them, as anything that `as_sparse` takes, or a LinearOperator.
        b: of shape (m,), (m, k), (*batch, m) or (*batch, m, k), as in `solve`.
        damp: a number, or a real tensor that broadcasts to A's batch shape.
        rtol: a bound on the relative error of x in every column. By default 1e-8 in double and 1e-5 in single
            precision.
        max_iterations: for each run of LSMR, by default max(1000, 10 (m + n)). With rtol=0 it is a fixed budget: that
            many steps on the unscaled matrix, no error.

    Raises:
        SolveError: if the tolerance was not met, here or in the backward pass. Also for a derivative with respect to
            a rank-deficient A without damp, since there is none.

    Warns:
        PrecisionWarning: if x is as accurate as A's condition allows, but that is short of the tolerance.
    """
    return _lstsq(A, b, damp, Options(rtol=rtol, max_iterations=max_iterations), RAISE)


def lstsq_or_warn(A: Any, b: Tensor) -> Tensor:
    """For `compat`, where a failure in either pass is a RuntimeWarning."""
    return _lstsq(A, b, 0.0, Options(), WARN)


def _lstsq(A: Any, b: Any, damp: float | Tensor, options: Options, on_failure: str) -> Tensor:
    if torch.compiler.is_compiling() and tracing.prefers_eager(A, options):
        return eagerly(_lstsq, A, b, damp, options, on_failure)
    options.check()
    is_stored = not isinstance(A, LinearOperator)
    A = solvable_matrix(A) if is_stored else A._upcast()
    b = dense_side("b", b, A)
    fold, (b, params), copies, members = fold_for(A.shape, b), operands(A, b), 1, 1
    if is_stored:
        params, members = (folded_values(params[0]),), A.pattern._count
        copies = params[0].shape[0]
    weights = _damp_for(A.shape[:-2], damp, b)
    if weights is not None:
        params = (*params, weights.reshape(copies, members))
    layout = Layout(A.shape[-2], A.shape[-1], members, weights is not None)

    long, damped, short = layout.blocks
    given = stacked(fold.dense(b), copies, members)
    zeros = given.new_zeros(given.shape[0], damped + (long if layout.is_wide else short), given.shape[2])
    side = torch.cat((zeros, given) if layout.is_wide else (given, zeros), 1)  # torch 2.6 cannot pad an empty b.
    if torch.compiler.is_compiling():
        form = later(AugmentedForm, tracing.later_form(A), later(Layout, *layout))
        context = tracing.context(A, form, AugmentedSolver, options, False, (now(_may_be_differentiated, params),))
        stand_in, _ = tracing.request(A, context, fold, on_failure, members, side, params, layout)
        solution, _ = traced(differentiable_solve, stand_in, side, None, params)
    else:
        augmented, whole = AugmentedForm(form_of(A), layout), _may_be_differentiated(params)
        eager = Context(augmented, AugmentedSolver, options, False, True, whole)
        solution, _ = differentiable_solve(Request(eager, fold, on_failure), side, None, params)
    # A copy, since the rules keep the whole solution, and x is only a small part of it.
    x = (solution[:, :long] if layout.is_wide else solution[:, long + damped :]).clone()
    return fold.unfold(unstacked(x, fold.tasks[0], layout.width))


def _may_be_differentiated(params: Sequence[Tensor]) -> bool:
    return is_transforming() or is_recorded(*params)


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
