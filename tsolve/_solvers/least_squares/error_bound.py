"""Find x = A⁺b by LSMR, to a bound on its error that is recomputed from x.

A small backward error says little about a least-squares solution, whose sensitivity can be the square of the condition
number. So the tolerance is on the error itself. With σ the smallest nonzero singular value, r = b − Ax and any s,

    ‖x − A⁺b‖ = ‖A⁺r‖ ≤ ‖r − s‖ / σ + ‖Aᴴs‖ / σ².

s = 0 suits a system that has a solution. Otherwise s is the residual of the last correction, which is r but for
rounding errors. With r itself, those would be divided by σ² where they deserve only σ.

σ is LSMR's estimate, and a singular value far below the others shows only once the residual is small. So a run
goes on until its backward error is the square of the tolerance, too.

Where the problem has been scaled, a few elements may dominate ‖x‖ and hide the errors of the rest, as those that a
heavy row pins do. So the error is also measured in other units, as ‖Ex‖ for a diagonal E ≤ 1. There the bound leaves
out ‖r − s‖, which amounts to a change of each entry of A and b by rounding, and so has the same effect in any units.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import ITERATIONS, RUNNING, Counts, Mask, Reals, Status
from ..._operators.damped import DampedOperator
from ..._operators.functions import LinearMap
from ..goal import highest_floor
from ..options import Options
from ..protocol import Problem, Result, default_iteration_limit
from ..refine import refine
from .lsmr import LSMR, Spectrum, StoppingRule, size_of

# A backward error of this many epsilons may be all rounding. Below it, LSMR on a rank-deficient matrix starts to
# take the rounding errors for singular values.
_NOISE_IN_EPSILONS = 32


def _norms(*vectors: Tensor) -> Reals:
    return torch.stack([torch.linalg.vector_norm(vector, dim=-1) for vector in vectors]).cpu().numpy()


def where(condition: Mask, chosen: Tensor, other: Tensor | float) -> Tensor:
    """With one condition for each vector."""
    return torch.where(torch.from_numpy(condition[..., None]).to(chosen.device), chosen, other)


def _ratio(a: Reals, b: Reals) -> Reals:
    return np.where(a == 0, 0, a / b)


class Units(NamedTuple):
    """Weights E for the elements of x, each (systems, 1, length) with a largest element of 1."""

    required: Sequence[Tensor] = ()
    """The tolerance must be met in these units."""
    desired: Sequence[Tensor] = ()
    """It is pursued in these for as long as refinement makes progress."""


class Prior(NamedTuple):
    """What is known of M before a solve, as (systems, 1) arrays."""

    spectrum: Spectrum = Spectrum(np.array(np.inf), np.array(0.0))
    is_stiff: Mask = np.array(False)
    """Whether M has full rank and rows of very different weights. The residual of a heavy row is far below ‖r‖, so a
    run goes on to the precision of the products."""


class ErrorBound:
    """The stopping test of one refinement, and afterwards its result. It goes on while each round halves the bound.

    M and b are of moderate sizes, and in double precision. Where b is zero there is no work.
    """

    def __init__(
        self, M: DampedOperator, b: Tensor, options: Options, prior: Prior, units: Units, *, adjoint: bool
    ) -> None:
        self._M, self._b, self._is_fixed_budget, layout = M, b, options.is_fixed_budget, M.layout
        self._A: LinearMap = M.adjoint_product if adjoint else M
        self._AH: LinearMap = M if adjoint else M.adjoint_product
        self._rtol, limit = options.tolerances(M.dtype, derivative=False)[0], options.max_iterations
        self._limit = default_iteration_limit(layout.height + layout.width) if limit is None else min(int(limit), 2**62)
        # The error is relative to this many leading elements of x. The others come from damp.
        self._wanted = layout.long_side if adjoint else layout.short_side
        noise, self._units = _NOISE_IN_EPSILONS * M.eps, units
        self._depth = np.where(prior.is_stiff, noise, max(self._rtol**2, torch.finfo(M.dtype).eps, noise))

        tasks, (self._b_norm,) = b.shape[:2], _norms(b)
        self.x, self.r = b.new_zeros(*tasks, M.shape[not adjoint]), b
        self.s = b
        """The residual of the last correction. Unlike r, it has no rounding errors of the size of b's."""
        self.status, self.iterations = np.where(self._b_norm == 0, 0, RUNNING), np.zeros(tasks, np.int64)
        self.spectrum = Spectrum(*(np.broadcast_to(end, tasks) for end in prior.spectrum))
        self.error = np.where(self._b_norm == 0, 0, np.inf)
        """The bound, relative to ‖x‖, in the worst of the required units."""
        self._desired_error = self.error
        self._is_polishing = np.zeros(tasks, bool)
        """Whether the plain bound is met, and only that in other units is left."""
        self.is_consistent = np.ones(tasks, bool)
        """Whether Ax = b, as far as the tolerance can tell."""

    def next_problem(self) -> Problem | None:
        active = self.status == RUNNING
        return Problem(self._M, self.r, budget=(self._limit - self.iterations) * active) if active.any() else None

    def _norms_in(self, x: Tensor) -> tuple[Reals, Reals]:
        """‖x‖ and ‖b‖, and below them the same for each problem in the unknowns Ex, with its matrix scaled to ‖A‖."""
        x, units = x[..., : self._wanted], (*self._units.required, *self._units.desired)
        least = [E.amin(-1, keepdim=True).expand(*x.shape[:2], 1) for E in units]
        norms = _norms(x, *(E * x for E in units), *least)
        return norms[: 1 + len(units)], np.concatenate(([self._b_norm], norms[1 + len(units) :] * self._b_norm))

    def rule_near(self, correction: Tensor) -> StoppingRule:
        (x_norms, b_norms), polishing = self._norms_in(self.x + correction), self._is_polishing
        x_norm = np.where(polishing, size_of(x_norms, b_norms, self.spectrum).min(0), x_norms[0])
        negligible = np.where(polishing, torch.finfo(self._M.dtype).eps, 0)
        # Half the tolerance leaves room for the recurrence's drift.
        return StoppingRule(x_norm, b_norms[0] * ~polishing, 0.5 * self._rtol, self._depth, self._M.eps, negligible)

    def judge(self, run: Result) -> None:
        active, x, s = self.status == RUNNING, self.x + run.x, self.r - self._A(run.x)
        r = self._b - self._A(x)
        self.iterations = self.iterations + run.status.numpy()[..., ITERATIONS].astype(np.int64)
        r_norm, s_norm, drift, normal = _norms(r, s, r - s, self._AH(s))

        # Before its first step LSMR knows no singular value, and only Aᴴb = 0 shows that x = 0 is right.
        sigma = np.where(np.isfinite(self.spectrum.smallest), self.spectrum.smallest, 0)
        sizes = size_of(*self._norms_in(x), self.spectrum)
        size = sizes[0]
        if_consistent = _ratio(r_norm, sigma * size)
        bound = np.minimum(if_consistent, _ratio(drift + _ratio(normal, sigma), sigma * size))
        in_units = np.where(sizes < size, _ratio(np.minimum(s_norm, _ratio(normal, sigma)), sigma * sizes), 0)
        required = np.maximum(bound, in_units[: 1 + len(self._units.required)].max(0))
        desired = np.maximum(bound, in_units.max(0))
        status = self._verdict(r_norm, normal, size, bound, required, desired)

        # Polishing can go deep enough to take rounding errors for singular values. The x before it then stands.
        is_spoiled = active & self._is_polishing & ((status == Status.SINGULAR) | (bound > self._rtol))
        self.status[is_spoiled] = np.where(self.error <= self._rtol, Status.CONVERGED, Status.ROUNDING_FLOOR)[
            is_spoiled
        ]
        taken = active & ~is_spoiled
        self.status = np.where(taken, status, self.status)
        self.error, self._desired_error = np.where(taken, (required, desired), (self.error, self._desired_error))
        self.is_consistent = np.where(taken, if_consistent <= 2 * np.maximum(bound, self._rtol), self.is_consistent)
        self._is_polishing = bound <= self._rtol
        if not taken.all():
            x, r, s = (where(taken, new, old) for new, old in ((x, self.x), (r, self.r), (s, self.s)))
        self.x, self.r, self.s = x, r, s

    def _verdict(
        self, residual: Reals, normal: Reals, size: Reals, bound: Reals, required: Reals, desired: Reals
    ) -> Counts:
        """The first rule that applies decides."""
        (smallest, largest), dtype, is_stuck = self.spectrum, self._M.dtype, ~(desired < 0.5 * self._desired_error)
        is_spent = self.iterations >= self._limit
        is_at_floor = is_stuck & (normal <= _NOISE_IN_EPSILONS * self._M.eps * largest * (residual + largest * size))
        rules = (
            (~np.isfinite(residual + normal), Status.NON_FINITE),
            (np.full(bound.shape, self._is_fixed_budget), Status.BUDGET_SPENT),
            (smallest <= torch.finfo(dtype).eps * largest, Status.SINGULAR),
            (np.where(is_stuck | is_spent, required, desired) <= self._rtol, Status.CONVERGED),
            (is_spent, Status.ITERATION_LIMIT),
            (is_at_floor & (bound < highest_floor(dtype)), Status.ROUNDING_FLOOR),
            (is_at_floor, Status.SINGULAR),
            (is_stuck, Status.STAGNATED),
        )
        return np.select([rule for rule, _ in rules], [int(status) for _, status in rules], RUNNING)


_NO_PRIOR, _NO_UNITS = Prior(), Units()


def by_lsmr(
    M: DampedOperator, b: Tensor, options: Options, prior: Prior = _NO_PRIOR, units: Units = _NO_UNITS, *, adjoint: bool
) -> ErrorBound:
    """M⁺b or M⁺ᴴb."""
    refine(LSMR(adjoint=adjoint), fit := ErrorBound(M, b, options, prior, units, adjoint=adjoint), fit)
    return fit
