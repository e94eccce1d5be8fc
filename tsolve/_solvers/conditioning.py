"""Tell an ill-conditioned system from a singular one, when its residual is at the rounding floor.

That residual says little, since a huge x leaves a large one whether x is right or not. The corrections of iterative
refinement with an extra-precise residual say more: they shrink only if there is a solution, and the last is the error
of x (Demmel and others, 2006). But rounding its entries makes a singular matrix into one that has an inverse. So x must
also stay put when the entries move by as much again (small-sample condition estimation: Kenney and Laub, 1994).
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import STATUS, Counts, Mask, Reals, Status, Step
from .._kernels.portable.residuals import unit_of, widen
from .._kernels.probes import probe
from .._operators.precise import rounding_errors
from .diagnose import has_constant_null_vector, is_null_vector
from .goal import Goal, Iterate, highest_floor
from .protocol import LinearSolver, concluded

# An x with a larger relative error has no correct digit.
_LARGEST_ERROR = 0.1

_MOST_CORRECTIONS, _SAMPLES = 20, 3

# A large x gives itself away as a null vector of an even, Hermitian matrix. For the others that takes a solve,
# which is worth it from these residuals on, in epsilons. x is suspect if a rounding error then moves it this far.
_FLOOR_IF_GENERAL, _FLOOR_IF_UNEVEN, _SUSPECT_CHANGE = 100, 1e4, 0.01

# That is 1e-7 in double precision, where a solve seldom ends so high.
_FLOOR_IN_ANY_CASE = 4.5e8


def examined(
    goal: Goal, solver: LinearSolver, reached: Iterate, budget: Counts, has_successor: bool
) -> tuple[Iterate, Counts]:
    """The iterate with an estimate of its error, and a status for each task that has a budget."""
    weighted, wanted, study = reached.weighted, budget > 0, _Study(goal, solver, reached.x, budget)
    is_null, is_large = is_null_vector(goal, reached), ~(weighted.relative < highest_floor(goal.b.dtype))
    floor = weighted.relative / weighted.eps
    is_suspect = wanted & (is_null | is_large | weighted.has_grown | (floor > _FLOOR_IN_ANY_CASE))
    if (is_high := wanted & ~is_suspect & (floor > _FLOOR_IF_GENERAL)).any():
        if solver.is_iterative:  # Factors make that solve cheap, and a pivot that they have replaced keeps x moderate.
            is_high &= ~goal.scaled.is_hermitian[:, None] | (goal.A.is_uneven & (floor > _FLOOR_IF_UNEVEN))
        is_suspect |= is_high & ~(study.response_to_noise(is_high) < _SUSPECT_CHANGE)
    if not is_suspect.any():
        return reached, np.full(budget.shape, Status.ROUNDING_FLOOR)

    error = study.refine(is_suspect)
    error = np.maximum(error, study.sensitivity(is_suspect & (error < _LARGEST_ERROR)))
    has_digits = is_suspect & (error < _LARGEST_ERROR)
    # An iteration that cannot solve for a correction has found nothing, unless a null vector is known.
    is_open = study.has_failed & solver.is_iterative & ~is_null & ~has_constant_null_vector(goal)
    undecided = np.where(is_large | has_successor, Status.STAGNATED, Status.ROUNDING_FLOOR)
    status = np.where(is_suspect & ~has_digits, np.where(is_open, undecided, Status.SINGULAR), Status.ROUNDING_FLOOR)
    refined = goal.measure(Step(study.solution()))._replace(error=error)
    status[has_digits & goal.is_met(refined) & (error <= goal.rtol)] = Status.CONVERGED
    return refined.where(has_digits, reached), status


class _Study:
    """Further solves about one x, in the units of the equilibrated matrix and in double precision."""

    def __init__(self, goal: Goal, solver: LinearSolver, x: Tensor, budget: Counts) -> None:
        self._goal, self._solver, self._budget, self._A = goal, solver, budget, goal.scaled
        self._x, self.has_failed = goal.scaled_solution(x), np.zeros(budget.shape, bool)

    @cached_property
    def _sizes(self) -> Tensor:
        """An error counts against the terms of its own row, so that a part with small units does not escape."""
        sizes, scaling = self._magnitudes(self._x), self._A.scaling or self._goal.scaling
        spread = 1 if scaling is None else scaling.spread[:, None, None]
        return sizes.maximum(self._A.ranks.largest(sizes)[..., None] / spread)

    def response_to_noise(self, wanted: Mask) -> Reals:
        """The change of x if each equation is off by about a rounding error of its terms."""
        noise = torch.finfo(self._goal.b.dtype).eps * probe(self._x, 0)
        return self._solve(noise * self._magnitudes(self._x), wanted)[1] if wanted.any() else np.zeros(wanted.shape)

    def solution(self) -> Tensor:
        scaling = self._A.scaling
        return (self._x if scaling is None else self._x * scaling.columns[:, None]).to(self._goal.b.dtype)

    def refine(self, wanted: Mask) -> Reals:
        """Apply corrections while they or the residual halve, and return the error of x. It is infinite unless the
        residual gets to its tolerance, since any correction is small beside an x that has run off along a null vector.

        The residual is that of x and its corrections as an unrounded sum, so the dtype sets it no floor.
        """
        eps, b = torch.finfo(self._goal.b.dtype).eps, self._goal.scaled_side()
        r = self._A.precise_residual(b, self._x)
        target, miss = max(self._goal.rtol, eps) * self._largest_in_range(b), self._largest_in_range(r)
        error, least = np.full(wanted.shape, np.inf), np.full(wanted.shape, eps)
        for count in range(_MOST_CORRECTIONS):
            correction, size = self._solve(r, wanted)
            if count == 0 and self._A.entries is None:  # Its residual is no more precise than the solve's was.
                least = size
            correction = correction.where(torch.from_numpy(wanted[..., None]).to(r.device), 0)
            self._x, r = self._x + correction, self._A.precise_residual(r, correction)
            before, miss = miss, self._largest_in_range(r)
            has_halved, error = (size < 0.5 * error) | (miss < 0.5 * before), np.where(wanted, size, error)
            if not (wanted := wanted & has_halved & np.isfinite(size) & ((size > eps) | (miss > target))).any():
                break
        return np.where(miss <= target, np.maximum(error, least), np.inf)

    def _largest_in_range(self, r: Tensor) -> Reals:
        nullspace = self._goal.nullspace
        return self._A.ranks.largest(r if nullspace is None else nullspace.in_range(r)).cpu().numpy()

    def sensitivity(self, wanted: Mask) -> Reals:
        """The largest change of x, to first order, under a few samples of rounding errors in the entries."""
        largest = np.zeros(wanted.shape)
        if (A := self._A.entries) is not None and wanted.any():
            for seed in range(_SAMPLES):
                change = A.product_with(rounding_errors(A.given_values, seed), self._x, adjoint=A.is_adjoint)
                largest = np.where(wanted, np.maximum(largest, self._solve(change, wanted)[1]), 0)
        return largest

    def _magnitudes(self, x: Tensor) -> Tensor:
        unit = unit_of(self._A.ranks.largest(x))[..., None]
        return self._A.magnitudes((x * unit).to(self._goal.b.dtype)) / unit

    def _solve(self, r: Tensor, wanted: Mask) -> tuple[Tensor, Reals]:
        """A⁻¹ r, and its size relative to x, which is infinite where the solver has failed."""
        goal, A, largest = self._goal, self._A, self._A.ranks.largest(r)
        unit, is_zero = unit_of(largest)[..., None], (largest == 0).cpu().numpy()
        problem = goal.correction_problem(
            (r * unit).to(goal.b.dtype).contiguous(),
            # r is noise, of which the most harmful eigenvector has a share of about 1 / √n.
            tolerance=0.01 / math.sqrt(A.n),
            budget=self._budget * (wanted & ~is_zero),
            unit=unit.squeeze(-1).cpu().numpy(),
        )
        if not problem.budgets.any():
            return torch.zeros_like(r), np.zeros(wanted.shape)
        x, table = concluded(self._solver.solve(self._solver.state_for(A), problem), A)
        x = widen(x if goal.nullspace is None else goal.nullspace.shortest(x)) / unit
        x = x if A.scale is None else x * A.scale[:, None, None]
        has_failed = wanted & ~is_zero & (table[..., STATUS] != Status.CONVERGED)
        self.has_failed |= has_failed
        size = A.ranks.largest(self._magnitudes(x) / self._sizes).nan_to_num(torch.inf).cpu().numpy()
        return x, np.where(has_failed, np.inf, size)
