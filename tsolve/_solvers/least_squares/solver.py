"""Solves with the augmented matrix, which are all that `lstsq` and its derivatives of any order need.

For the tall M of `_operators/damped.py`, and a constant γ of about its size,

    K = [ γI  M ]        K⁺ = [ (I − MM⁺) / γ      M⁺ᴴ     ]
        [ Mᴴ  0 ],            [      M⁺        −γ M⁺M⁺ᴴ ].

So x is the lower part of K⁺(b, 0) for a tall A, and the upper part of K⁺(0, b) for a wide one. γ changes neither. It
keeps the other part, which the derivative for A needs, in the same range.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..._kernels import plain
from ..._kernels.interface import FIRST_FAILURE, Mask, Reals, Status
from ..._kernels.portable.residuals import unit_of, widen
from ..._operators.damped import DampedOperator
from ..._operators.protocol import Form
from ..info import Record
from ..messages import CHECK_THE_CODE, RIGHT_HAND_SIDES, non_finite_vector
from ..options import Options
from ..protocol import LinearSolver, Problem, Result, Task, table_of
from .error_bound import where
from .lsmr import LSMR
from .pseudoinverse import Fit
from .routes import Routes

_BETTER_CONDITION = "raise damp, or bring the weights of A's rows and columns closer together"
_FLOOR_WARNING = (
    "this least-squares solve, or one for its derivative, reached the rounding floor before its tolerance. The "
    "result is as accurate as A's condition allows. Raise rtol or damp, or even out the weights of A's rows."
)

_CAUSES = {
    Status.ITERATION_LIMIT: ("it reached the iteration limit", f"Raise max_iterations, {_BETTER_CONDITION}"),
    Status.STAGNATED: ("the error stagnated", "Check that A's products are linear, and exact but for rounding"),
    Status.SINGULAR: (
        "A is too ill-conditioned for its precision, so rounding errors decide x",
        f"Remove columns that are nearly dependent, {_BETTER_CONDITION}",
    ),
    Status.NON_FINITE: ("a product with A is non-finite", CHECK_THE_CODE),
    Status.OUT_OF_RANGE: ("the solution is outside the range of its dtype", "Rescale A or b"),
}


def _largest(vectors: Tensor) -> Tensor:
    return vectors.abs().amax(-1, keepdim=True)


def _only(is_kept: Mask, vectors: Tensor, filler: float) -> Tensor:
    return vectors if is_kept.all() else where(is_kept, vectors, filler)


def _leaves_range(rounded: Tensor, exact: Tensor) -> Mask:
    size, exact_size = torch.stack((_largest(rounded), _largest(exact))).cpu().numpy()[..., 0]
    return np.isinf(size) | ((size < torch.finfo(rounded.dtype).tiny) & (exact_size != 0))


class AugmentedSolver(LinearSolver):
    """Gives K⁺b."""

    name, serves_adjoint = LSMR.name, True

    def __init__(self, form: Form, options: Options, whole: bool) -> None:
        """`whole` is False if A and damp need no derivative. The block with M⁺M⁺ᴴ then counts as zero."""
        self._options, self._whole = options, whole

    def setup(self, symbolic: None, A: DampedOperator) -> Routes:
        return Routes(A, self._options)

    def solve(self, state: Routes, problem: Problem) -> Result:
        M, b, options = problem.A, plain(problem.b), self._options
        of_f, of_g = map(_largest, widen(b).split(M.shape, -1))
        sizes = torch.stack((of_f, of_g, M.given_size.expand_as(of_f))).cpu().numpy()[..., 0]
        is_finite, unit = np.isfinite(sizes).all(0), unit_of(of_f.maximum(of_g))
        has_f, has_g = (size[is_finite].any() for size in sizes[:2])  # A forward solve has only one of them.
        f, g = _only(is_finite, widen(b) * unit, 0).split(M.shape, -1)
        fits = [
            state.apply(M, f, adjoint=False, exact_residual=self._whole) if has_f else Fit.of_zero(f, g.shape),
            state.apply(M, g, adjoint=True) if has_g else Fit.of_zero(g, f.shape),
        ]
        upper, lower = fits[0].r + fits[1].x, fits[0].x
        if self._whole and has_g:
            fits.append(state.apply(M, _only(fits[1].status < FIRST_FAILURE, fits[1].x, 0), adjoint=False))
            lower = lower - fits[2].x

        exact = torch.cat((upper, lower), -1)
        x = _only(is_finite, exact * (M.scale / unit), torch.nan).to(b.dtype)
        table = np.max([(fit.status, fit.iterations, fit.error) for fit in fits], 0)
        table[0, (table[0] < FIRST_FAILURE) & _leaves_range(x, exact)] = Status.OUT_OF_RANGE
        table[0, ~is_finite] = Status.NON_FINITE
        explain = partial(_explanation, problem, table)
        if problem.varies_params and (table[0] < FIRST_FAILURE).all() and not options.is_fixed_budget:
            rank = np.broadcast_to(state.test_rank(M), table.shape)
            if (rank[0] >= FIRST_FAILURE).any():
                table, explain = rank, partial(_rank_explanation, rank)
        warning = _FLOOR_WARNING if (table[0] == Status.ROUNDING_FLOOR).any() else None
        return Result(x, table_of(*table), record=Record(self.name), explain=explain, warning=warning)


def _cause(table: Reals, task: Task) -> str:
    status, iterations, error = (row[task] for row in table)
    cause, remedy = _CAUSES[Status(int(status))]
    return f"{cause}. The relative error may be {error:.2e} after {iterations:.0f} iterations (lsmr). {remedy}"


def _explanation(problem: Problem, table: Reals, task: Task) -> str:
    if table[0][task] != Status.NON_FINITE:
        return _cause(table, task)
    M, b, side = problem.A, problem.b[task], RIGHT_HAND_SIDES[problem.role]
    if not M.damp.expand_as(M.scale)[task[0]].isfinite():
        return f"damp is non-finite (NaN or Inf). {CHECK_THE_CODE}"
    if len(rows := (~M.row_sizes[task[0], 0].isfinite()).nonzero()):
        return f"A is non-finite (NaN or Inf) in row {int(rows[0])}. {CHECK_THE_CODE}"
    given = M.layout.part_for(b, equations=problem.role != "adjoint")
    cause = non_finite_vector(side, given) or non_finite_vector(side, b) or _CAUSES[Status.NON_FINITE][0]
    return f"{cause}. {CHECK_THE_CODE}"


def _rank_explanation(table: Reals, task: Task) -> str:
    if table[0][task] != Status.SINGULAR:
        return f"in confirming that A has full rank, {_cause(table, task)}"
    return (
        "A is rank-deficient to working precision, and x jumps where the rank changes, so it has no derivative with "
        "respect to A. Raise damp, remove the dependent columns or rows, or detach A"
    )
