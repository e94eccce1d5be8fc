"""Find x = A⁺b by LSMR, to a bound on its error that is recomputed from x.

A small backward error says little about a least-squares solution, whose sensitivity can be the square of the condition
number. So the tolerance is on the error itself. With σ the smallest nonzero singular value, r = b − Ax and any s,

    ‖x − A⁺b‖ = ‖A⁺r‖ ≤ ‖r − s‖ / σ + ‖Aᴴs‖ / σ².

s = 0 suits a system that has a solution. Otherwise s is the residual of the last correction, which is r but for
rounding errors. With r itself, those would be divided by σ² where they deserve only σ.

σ is LSMR's estimate, and a singular value far below the others shows only once the residual is small. So a run
goes on until its backward error is the square of the tolerance, too.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Counts, Mask, Reals
from ..krylov.lsmr import Progress, Spectrum, StoppingRule, lsmr
from ..options import highest_floor
from ..protocol import LinearMap
from ..status import PENDING, Status

# A backward error of this many epsilons may be all rounding. Below it, LSMR on a rank-deficient matrix starts to
# take the rounding errors for singular values.
_NOISE_IN_EPSILONS = 32


class Goal(NamedTuple):
    rtol: float
    limit: int
    fixed_budget: bool
    dtype: torch.dtype
    """The user's, whose precision is that of A's entries."""
    product_eps: float
    wanted: int
    """The error is relative to this many leading elements of x. The others come from damp."""


class Fit(NamedTuple):
    x: Tensor
    r: Tensor
    status: Counts
    iterations: Counts
    error: Reals
    """The bound, relative to ‖x‖."""
    is_consistent: Mask
    """Whether Ax = b, as far as the tolerance can tell."""


def _norms(*vectors: Tensor) -> Reals:
    return torch.stack([torch.linalg.vector_norm(vector, dim=-1) for vector in vectors]).cpu().numpy()


def _ratio(a: Reals, b: Reals) -> Reals:
    return np.where(a == 0, 0, a / b)


def _size(x_norm: Reals, b_norm: Reals, spectrum: Spectrum) -> Reals:
    """What errors are relative to. Where b is all but orthogonal to the range, x has no digits to get right."""
    return np.maximum(x_norm, np.where(spectrum.largest > 0, b_norm / spectrum.largest, 0))


def _stopping_rule(goal: Goal, b_norm: Reals, x: Tensor, correction: Tensor) -> StoppingRule:
    (x_norm,) = _norms((x + correction)[..., : goal.wanted])
    depth = max(goal.rtol**2, torch.finfo(goal.dtype).eps, _NOISE_IN_EPSILONS * goal.product_eps)

    def should_stop(progress: Progress) -> Mask:
        residual, normal, (smallest, largest) = progress
        size = _size(x_norm, b_norm, progress.spectrum)
        error = np.minimum(residual, normal / smallest) / smallest
        backward_error = np.fmin(residual / size, normal / residual) / largest
        # Half the tolerance leaves room for the recurrence's drift.
        is_met = (error <= 0.5 * goal.rtol * size) & (backward_error <= depth)
        return is_met | ~(backward_error > goal.product_eps)

    return should_stop


def _judge(goal: Goal, reached: Progress, size: Reals, error: Reals, is_stuck: Mask, is_spent: Mask) -> Counts:
    """The first rule that applies decides."""
    residual, normal, (smallest, largest) = reached
    is_at_floor = is_stuck & (normal <= _NOISE_IN_EPSILONS * goal.product_eps * largest * (residual + largest * size))
    rules = (
        (~np.isfinite(residual + normal), Status.NON_FINITE),
        (np.full(error.shape, goal.fixed_budget), Status.BUDGET_SPENT),
        (smallest <= torch.finfo(goal.dtype).eps * largest, Status.SINGULAR),
        (error <= goal.rtol, Status.CONVERGED),
        (is_spent, Status.ITERATION_LIMIT),
        (is_at_floor & (error < highest_floor(goal.dtype)), Status.ROUNDING_FLOOR),
        (is_at_floor, Status.SINGULAR),
        (is_stuck, Status.STAGNATED),
    )
    return np.select([rule for rule, _ in rules], [int(status) for _, status in rules], PENDING)


def fit(A: LinearMap, AH: LinearMap, b: Tensor, width: int, goal: Goal) -> Fit:
    """Carry on from the true residual for as long as each round halves the bound.

    A and b are of moderate sizes, and in double precision. Where b is zero there is no work.
    """
    x, r, (b_norm,), tasks = b.new_zeros(*b.shape[:2], width), b, _norms(b), b.shape[:2]
    status, iterations = np.where(b_norm == 0, 0, PENDING), np.zeros(tasks, np.int64)
    spectrum = Spectrum(np.full(tasks, np.inf), np.zeros(tasks))
    error, is_consistent = np.where(b_norm == 0, 0, np.inf), np.ones(tasks, bool)
    while (active := status == PENDING).any():
        budget = (goal.limit - iterations) * active
        correction, steps, spectrum = lsmr(A, AH, r, budget, spectrum, partial(_stopping_rule, goal, b_norm, x))
        x, s, iterations = x + correction, r - A(correction), iterations + steps
        r = b - A(x)
        x_norm, r_norm, drift, normal = _norms(x[..., : goal.wanted], r, r - s, AH(s))

        # Before its first step LSMR knows no singular value, and only Aᴴb = 0 shows that x = 0 is right.
        sigma, size = np.where(iterations > 0, spectrum.smallest, 0), _size(x_norm, b_norm, spectrum)
        if_consistent = _ratio(r_norm, sigma * size)
        bound = np.minimum(if_consistent, _ratio(drift + _ratio(normal, sigma), sigma * size))
        is_stuck, is_spent = ~(bound < 0.5 * error), iterations >= goal.limit
        verdict = _judge(goal, Progress(r_norm, normal, spectrum), size, bound, is_stuck, is_spent)
        status, error = np.where(active, verdict, status), np.where(active, bound, error)
        is_consistent = np.where(active, if_consistent <= 2 * np.maximum(bound, goal.rtol), is_consistent)
    return Fit(x, r, status, iterations, error, is_consistent)
