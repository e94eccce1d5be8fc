"""When refinement stops: the test on the true residual, on the host and in a captured graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import (
    ITERATIONS,
    PATIENCE,
    R_UNIT,
    RUNNING,
    STATUS,
    Counts,
    Mask,
    Reals,
    Residual,
    Statistics,
    Status,
    Step,
)
from .goal import Goal, Iterate, Outcome, highest_floor
from .protocol import Problem, Result, read_result

# A replay cannot add rounds, so it has this many more than the warm-up needed. A spare one takes no step.
_SPARE_ROUNDS, _SPARE_PASSES_THROUGH_FACTORS = 2, 1


def _measures(reached: Iterate) -> Reals:
    """On an even matrix all three fall together."""
    return np.stack((reached.plain.r, reached.weighted.relative, reached.remainder))


class ResidualTest:
    """The progress of one solver towards a goal, on the tasks that have a budget. It lives for one refinement."""

    def __init__(self, goal: Goal, start: Iterate, budget: Counts, is_hopeless: Callable[[Iterate], Mask]) -> None:
        self._goal, self._budget, self._is_hopeless = goal, budget, is_hopeless
        self._active, self._status = budget > 0, np.full(budget.shape, RUNNING)
        self._iterations, self._poor_rounds, self.rounds = np.zeros_like(budget), np.zeros_like(budget), 0
        self._best, self._lowest = start, _measures(start)
        self.last = start
        """Each task's final trial, or its best iterate if that is at the rounding floor."""

    @property
    def outcome(self) -> Outcome:
        return Outcome(self._best, self._status, self._iterations)

    def next_problem(self) -> Problem | None:
        if not self._active.any():
            return None
        goal, best = self._goal, self._best
        # A restart aims below the target, since the last run believed that it was there and was not.
        margin = 0.5 if self.rounds else 1
        plain, weighted = margin * goal.target, margin * goal.weighted_target(best)
        reduction = np.fmin(best.plain.reduction_for(plain), best.weighted.reduction_for(weighted))
        # A run that diverged in a null space has aimed too deep.
        least = goal.least_reduction ** (1 if goal.nullspace is None else 0.5**self._poor_rounds)
        if goal.history is not None:
            goal.history.begin_run(best.plain.relative, self._active)

        def is_hopeless(correction: Tensor) -> Mask:
            return self._is_hopeless(goal.measure(goal.step_from(best, correction)))

        return goal.correction_problem(
            best.r,
            tolerance=goal.least_reduction if goal.is_fixed_budget else np.maximum(reduction, least),
            budget=(self._budget - self._iterations) * self._active,
            is_fixed_budget=goal.is_fixed_budget,
            is_hopeless=None if goal.is_fixed_budget else is_hopeless,
            restarts=self.rounds,
            unit=best.norms[R_UNIT],
            listener=goal.history,
        )

    def judge(self, run: Result) -> None:
        goal, active, best = self._goal, self._active, self._best
        correction, table, residual, norms = read_result(run, goal.A, lambda x: goal.residual(goal.step_from(best, x)))
        trial, steps = Iterate.of(residual, norms), table[..., ITERATIONS].astype(np.int64) * active
        self._iterations, self.rounds = self._iterations + steps, self.rounds + 1
        if goal.history is not None:
            goal.history.end_run(steps)
        met = goal.is_met(trial, self._iterations) & (goal.is_fixed_budget | ~trial.weighted.has_grown)
        spent, finite = self._iterations >= self._budget, np.isfinite(trial.plain.r)
        if not (active & ~met).any():
            self._best, self._status = trial.where(active, best), self._status * ~active
            self._active = np.zeros_like(active)
            return
        helped = finite & (steps > 0 if goal.is_fixed_budget else self._has_halved(trial))
        # A run that was cut short keeps its last iterate: CG's can be the better one with a larger residual.
        is_better = met | helped | (trial.remainder < best.remainder) | (finite & (spent | goal.is_fixed_budget))
        self._best, self._poor_rounds = trial.where(active & is_better, best), (self._poor_rounds + 1) * ~helped
        self._lowest = np.fmin(self._lowest, _measures(self._best))
        if goal.is_fixed_budget:
            verdict = self._verdict_on_budget(spent, finite)
        else:
            self.last = self._best.where(goal.is_at_floor(self._best), trial).where(active, self.last)
            verdict = self._verdict(trial, correction, table[..., STATUS], spent)
        self._status = np.where(active, verdict * ~met, self._status)
        self._active = active & (self._status == RUNNING)

    def _has_halved(self, trial: Iterate) -> Mask:
        """While large rows hide small ones, a round shows its progress in the remainder alone."""
        goal, best, (plain, weighted, remainder) = self._goal, self._best, _measures(trial) < 0.5 * self._lowest
        is_settled = best.plain.is_at_floor & (best.weighted.r <= goal.weighted_target(best))
        return plain | ((weighted | remainder) & ~is_settled)

    def _verdict_on_budget(self, spent: Mask, finite: Mask) -> Counts:
        stuck = (self._poor_rounds >= PATIENCE) | (spent & ~finite)
        is_done = (spent & finite) | (stuck & self._best.plain.is_at_floor)
        return np.where(is_done, Status.BUDGET_SPENT, np.where(stuck, Status.BREAKDOWN, RUNNING))

    def _verdict(self, trial: Iterate, correction: Tensor, stop: Reals, spent: Mask) -> Counts:
        """The status of tasks that are still above their target. The first rule that applies decides."""
        goal, stuck, is_exhausted = self._goal, self._poor_rounds > 0, self._poor_rounds >= PATIENCE
        is_final = stuck if goal.nullspace is None else is_exhausted
        rules = (
            ((spent | stuck) & goal.is_at_floor(self.last), Status.ROUNDING_FLOOR),
            ((stop == Status.CONVERGED) & stuck & self._leaves_range(trial, correction), Status.OUT_OF_RANGE),
            (spent, Status.ITERATION_LIMIT),
            (is_final & (stop == Status.NOT_POSITIVE_DEFINITE), Status.NOT_POSITIVE_DEFINITE),
            (is_final & (stop == Status.STAGNATED), Status.STAGNATED),
            (is_exhausted & (stop == Status.BREAKDOWN), Status.BREAKDOWN),
            (is_exhausted, Status.STAGNATED),
        )
        return np.select([rule for rule, _ in rules], [int(status) for _, status in rules], RUNNING)

    def _leaves_range(self, trial: Iterate, correction: Tensor) -> Mask:
        """Whether the scaled problem has a solution that the dtype cannot hold once the scaling is undone."""
        step, size = map(self._goal.A.ranks.largest, (correction, trial.x))
        is_outside = size.isinf() | (size < torch.finfo(correction.dtype).tiny)
        return (step.isfinite() & (step > 0) & is_outside).cpu().numpy()


class CapturedTest:
    """The same test as a kernel, for a fixed number of rounds. It lives while one solve is captured."""

    _unit: Tensor

    def __init__(self, goal: Goal, budget: int, is_iterative: bool) -> None:
        self._goal, self._budget, self._round = goal, budget, 0
        spare = _SPARE_ROUNDS if is_iterative else _SPARE_PASSES_THROUGH_FACTORS
        self._rounds = spare + max(goal.A.reader.recall("rounds"), default=1)
        self.best = goal.first_residual()
        self._judge(None, None, self.best)

    def next_problem(self) -> Problem | None:
        if self._round == self._rounds:
            return None
        return self._goal.correction_problem(
            self.best.r, budget=self._budget, restarts=self._round, loop_state=self._loop_state
        )

    def judge(self, run: Result) -> None:
        self._round += 1
        self._judge(self.progress, run.status, self._goal.residual(Step(self.best.x, run.x, self._unit)))

    def _judge(self, before: Tensor | None, run: Tensor | None, trial: Residual) -> None:
        from .._kernels.cuda.krylov.refinement import judge

        goal, entries, is_last = self._goal, self._goal.A.entries, self._round == self._rounds
        assert entries is not None
        limits = self._budget, highest_floor(goal.b.dtype), goal.least_reduction, goal.leeway
        settings = goal.rtol, goal.atol, *limits, goal.is_fixed_budget, is_last
        broken_rows = entries.statistics_table[Statistics._fields.index("broken_rows")]
        self.progress, self._unit, self._loop_state = judge(settings, broken_rows, before, run, trial, self.best)
