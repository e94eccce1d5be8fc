"""Run one method until the true residual meets the tolerance, or until it is plain that it will not.

A recurrence's idea of its residual drifts from the truth, and a breakdown ends it early. Both have one
remedy: recompute b − Ax, solve for a correction, and repeat while that helps.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Reals, Residual, Stop
from .._operators.ranks import Ranks
from .._operators.stored import Operator
from .options import highest_floor
from .protocol import LinearMap, Method, Outcome, Problem
from .status import PENDING, Status, everywhere

# A backward error within this many epsilons counts as the rounding floor. Rounding x to its dtype leaves
# about a fifth of one, so a recurrence need never aim below a fiftieth.
_FLOOR_IN_EPSILONS, _DEEPEST_AIM_IN_EPSILONS = 4, 0.02

# Rounds in a row that may fail to halve the residual. BiCGSTAB tries another shadow vector in each.
_PATIENCE = 3


class Goal(NamedTuple):
    b: Tensor
    target: Reals
    """The residual norm to reach, in `Residual`'s units."""
    fixed_budget: bool


class Result(NamedTuple):
    residual: Residual
    status: Counts
    iterations: Counts


def is_at_floor(residual: Residual) -> Mask:
    size = residual.product_norm + residual.b_norm
    return np.isfinite(size) & (residual.r_norm <= _FLOOR_IN_EPSILONS * torch.finfo(residual.x.dtype).eps * size)


def _is_meaningful(residual: Residual) -> Mask:
    return residual.r_norm < highest_floor(residual.x.dtype) * residual.b_norm


def select(take_new: Mask, new: Residual, old: Residual) -> Residual:
    if everywhere(take_new):
        return new
    mask = torch.from_numpy(take_new[..., None]).to(new.x.device)
    norms = (np.where(take_new, a, b) for a, b in zip(new[2:], old[2:], strict=True))
    return Residual(torch.where(mask, new.x, old.x), torch.where(mask, new.r, old.r), *norms)


def aim(target: Reals | float, eps: float, *, fixed_budget: bool) -> Reals | float:
    """The factor by which a method should reduce its residual, given the factor that is wanted. One run gains no
    more than the precision, and on a fixed budget stops only short of underflow."""
    if fixed_budget:
        return eps * eps
    return max(target, eps) if isinstance(target, float) else np.maximum(target, eps)


def _wanted_reduction(goal: Goal, current: Residual, restarts: int, eps: float) -> Reals:
    # A restart aims below the target, since the last run believed that it was there and was not.
    target = 0.5 * goal.target if restarts else goal.target
    return np.maximum(target, _DEEPEST_AIM_IN_EPSILONS * eps * current.product_norm) / current.r_norm


def _judge_budget(kept: Residual, spent: Mask, strikes: Counts) -> Counts:
    stuck = strikes >= _PATIENCE
    return np.where(
        spent | (stuck & is_at_floor(kept)), Status.BUDGET_SPENT, np.where(stuck, Status.BREAKDOWN, PENDING)
    )


def _judge(trial: Residual, kept: Residual, outcome: Outcome, spent: Mask, strikes: Counts, ranks: Ranks) -> Counts:
    """The status of tasks that are still above their target. The first rule that applies decides."""
    stuck, ended, stop = strikes > 0, spent | (strikes > 0), outcome.stop
    # The scaled problem was solved, yet x did not move or is not finite: the dtype cannot hold it.
    unrepresentable = (stop == Stop.MET) & stuck & _leaves_range(trial, outcome.correction, ranks)
    rules = (
        (ended & is_at_floor(kept) & _is_meaningful(kept), Status.ROUNDING_FLOOR),
        (ended & is_at_floor(trial) & ~_is_meaningful(trial), Status.SINGULAR),
        (unrepresentable, Status.OUT_OF_RANGE),
        (spent, Status.ITERATION_LIMIT),
        (stuck & (stop == Stop.INDEFINITE), Status.NOT_POSITIVE_DEFINITE),
        (stuck & (stop == Stop.STALLED), Status.STAGNATED),
        ((strikes >= _PATIENCE) & (stop == Stop.BREAKDOWN), Status.BREAKDOWN),
        (strikes >= _PATIENCE, Status.STAGNATED),
    )
    return np.select([rule for rule, _ in rules], [int(status) for _, status in rules], PENDING)


def _leaves_range(trial: Residual, correction: Tensor, ranks: Ranks) -> Mask:
    step, size = ranks.largest(correction), ranks.largest(trial.x)
    limits = torch.finfo(correction.dtype)
    return (step.isfinite() & (step > 0) & (size.isinf() | (size < limits.tiny))).cpu().numpy()


def refine(
    operator: Operator,
    method: Method,
    preconditioner: LinearMap | None,
    goal: Goal,
    start: Residual,
    *,
    from_zero: bool,
    budget: Counts,
    is_hopeless: Callable[[Residual], Mask],
    first_run: Outcome | None = None,
) -> Result:
    """Work on the tasks with a positive budget.

    `is_hopeless` is asked about the iterate when a run stalls. `first_run` is one that was already made from `start`.
    """
    current, x = start, None if from_zero else start.x
    eps, active = torch.finfo(goal.b.dtype).eps, budget > 0
    status, iterations, strikes = np.full(budget.shape, PENDING), np.zeros_like(budget), np.zeros_like(budget)

    def is_correction_hopeless(correction: Tensor) -> Mask:
        return is_hopeless(operator.residual(goal.b, x, correction))

    for restarts in itertools.count():
        problem = Problem(
            operator=operator,
            packed=operator.packed,
            ranks=operator.ranks,
            preconditioner=preconditioner,
            r=current.r,
            r_scale=current.unit,
            operator_scale=operator.scale,
            tolerance=aim(_wanted_reduction(goal, current, restarts, eps), eps, fixed_budget=goal.fixed_budget),
            budget=(budget - iterations) * active,
            restarts=restarts,
            is_hopeless=None if goal.fixed_budget else is_correction_hopeless,
        )
        outcome = method.run(problem) if restarts or first_run is None else first_run
        trial = operator.residual(goal.b, x, outcome.correction)
        iterations = iterations + outcome.iterations * active
        met, spent, finite = trial.r_norm <= goal.target, iterations >= budget, np.isfinite(trial.r_norm)
        if everywhere(met | ~active):
            return Result(select(active, trial, current), status * ~active, iterations)

        # A run that was cut short keeps its last iterate: CG's can be the better one with a larger residual.
        keep = (trial.r_norm < current.r_norm) | (finite & (spent | goal.fixed_budget))
        helped = finite & (outcome.iterations > 0) if goal.fixed_budget else trial.r_norm < 0.5 * current.r_norm
        strikes = (strikes + 1) * ~helped
        current = select(active & keep, trial, current)
        if goal.fixed_budget:
            verdict = _judge_budget(current, spent & finite, strikes + _PATIENCE * (spent & ~finite))
        else:
            verdict = _judge(trial, current, outcome, spent, strikes, operator.ranks)
        status = np.where(active, verdict * ~met, status)
        active, x = active & (status == PENDING), current.x
        if not active.any():
            break
    return Result(current, status, iterations)
