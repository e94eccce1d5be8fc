"""Iterative refinement: run a solver until the true residual meets the tolerance, or plainly never will.

A recurrence's idea of its residual drifts from the truth, a breakdown ends it early, and factors have rounding errors.
All have one remedy, which is to recompute b − Ax, solve for a correction, and repeat while that helps.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.interface import (
    B_NORM,
    FIRST_FAILURE,
    ITERATIONS,
    MODERATE_EXPONENT,
    R_NORM,
    R_UNIT,
    RESIDUAL,
    RUNNING,
    STATUS,
    SUSPECT_GROWTH,
    UNIT,
    Counts,
    Mask,
    Reals,
    Status,
    Step,
)
from .._operators.ranks import ALONE
from .._torch.capture import refuse_inner_solve
from .conditioning import examined
from .diagnose import has_no_solution, is_hopeless, is_null_vector, proven_cause
from .explain import explanation, floor_warning
from .goal import Goal, Iterate, Outcome
from .info import Record
from .options import Options
from .protocol import Factorisation, LinearSolver, Problem, Result, default_iteration_limit, read_result, table_of
from .repeat import LEEWAY, Repeat
from .stopping import CapturedTest, ResidualTest

# Passes through the factors, or calls of a user's method, for one right-hand side.
_MAX_REFINEMENTS = 10

# Up to this many unknowns a factorisation takes a moment whatever its fill, so a failure is worth one.
_CHEAP_TO_DIAGNOSE = 2000

# The compiled loops count their steps in doubles.
_COUNTABLE = 2**53


class StoppingTest(Protocol):
    def next_problem(self) -> Problem | None:
        """The equation for the next correction, or None if every task has a verdict."""

    def judge(self, run: Result) -> None:
        """Apply that correction where it helps."""


class Begun(NamedTuple):
    """A solve that has not succeeded at once."""

    goal: Goal
    run: Result | None = None
    """Any that `attempt` can carry on from. It has solved for the residual of the goal's start."""


def refine(solver: LinearSolver, state: Any, test: StoppingTest) -> None:
    while (problem := test.next_problem()) is not None:
        test.judge(solver.solve(state, problem))


def _is_moderate(unit: Reals) -> Mask:
    """Whether b is of a size on which scaling would have changed no bit."""
    return np.abs(np.log2(unit)) <= 2 * MODERATE_EXPONENT


def _begun_on_plain_side(goal: Goal, run: Result) -> Begun:
    """From a run on b as it was given."""
    if not _is_moderate(goal.start.norms[UNIT]).all():
        return Begun(goal)
    return Begun(goal, run._replace(x=run.x * torch.from_numpy(goal.start.norms[R_UNIT][..., None]).to(run.x)))


def _has_passed(norms: Reals, rtol: float, leeway: float, eps: float) -> Mask:
    """The usual case of `Goal.is_met`, with an x that is not suspiciously large."""
    _, b, r, product, *weighted = norms
    met = r <= rtol * b
    if weighted:
        b, r, product = weighted[:3]
        met &= r <= leeway * rtol * b
    return met & (eps * product <= SUSPECT_GROWTH * b)


class Refined(LinearSolver):
    """Holds another solver to the contract: its result has the true residual and, for a failure, the cause."""

    def __init__(self, inner: LinearSolver, options: Options, trial: int | None = None) -> None:
        """`trial` is the steps after which "auto" moves on, if that is sooner than the iteration limit."""
        self.inner, self.name, self._options, self.trial = inner, inner.name, options, trial

    def solve(self, state: None, problem: Problem) -> Result:
        problem.A.prepare(test_symmetry=self.inner.tests_symmetry and problem.role == "forward")
        if problem.A.reader.is_capturing:
            return self.captured(problem)
        if isinstance(begun := self.at_once(problem), Result):
            return begun
        goal, first_run = begun
        wanted = goal.screened == RUNNING
        best, status, iterations = self.attempt(goal, wanted, 0, first_run)
        outcome = Outcome(best, np.where(wanted, status, goal.screened), iterations)
        return self.finished(goal, self.with_second_opinions(goal, outcome), self.inner.record_for(goal.scaled))

    def _budget(self, n: int, spent: Counts | int) -> Any:
        limit = self._options.max_iterations
        if not self.inner.is_iterative:
            return _MAX_REFINEMENTS
        if limit is None:
            return self.trial or default_iteration_limit(n)
        remaining = min(int(limit), _COUNTABLE) - spent
        return remaining if self.trial is None else np.minimum(remaining, self.trial)

    def at_once(self, problem: Problem) -> Result | Begun:
        """Most solves succeed in one run, which needs no screening. So start that without a wait, and return the result
        if it succeeded."""
        options, A = self._options, problem.A
        if problem.x0 is None and options.max_iterations != 0 and not (options.history or options.progress):
            if isinstance(self.inner, Factorisation) and A.kernels.IS_ASYNCHRONOUS and A.has_sound_rows:
                return self._in_one_pass(self.inner, problem)
            if options.nullspace is None and self.inner.is_compiled(A):
                return self._in_one_loop(problem)
        return Begun(Goal(problem, options))

    def _in_one_pass(self, inner: Factorisation, problem: Problem) -> Result | Begun:
        """The device gets its work first, so that the host does the rest meanwhile."""
        A, options = problem.A, self._options
        scaled, first = options.working_operator(A), None
        if (first_pass := inner.start(inner.state_for(scaled), problem.b.shape[1])) is None:
            return Begun(Goal(problem, options))
        if scaled is A and A.scale is None and options.nullspace is None:
            run, goal = first_pass(problem._replace(b=plain(problem.b))), Goal(problem, options)
        else:
            first = (goal := Goal(problem, options)).first_residual()
            run = first_pass(goal.correction_problem(first.r))
        unit = None if first is None or goal.scaling is None else first.norms[R_UNIT]
        residual = goal.residual(Step(run.x) if first is None else Step(None, run.x, unit))
        record, (status, norms) = inner.record_for(scaled), A.reader.read(run.status, residual.norms)
        if (final := run.conclude and run.conclude(status)) is None and goal.atol == 0 and goal.rtol < 1:
            met = _has_passed(norms, goal.rtol, goal.leeway, torch.finfo(goal.b.dtype).eps)
            if (met & (norms[R_NORM] < norms[B_NORM])).all():
                report = table_of(status[..., STATUS], status[..., ITERATIONS], norms[R_NORM] / norms[B_NORM])
                return Result(residual.x, report, record=record)
        run = final or run._replace(conclude=None)
        return _begun_on_plain_side(goal, run) if first is None else Begun(goal, run)

    def _in_one_loop(self, problem: Problem) -> Result | Begun:
        """A compiled loop needs no scaling of b either."""
        A: Any = problem.A  # Only a stored one has a compiled loop.
        inner, options = self.inner, self._options
        rtol, atol = options.tolerances(problem.b.dtype, derivative=problem.role != "forward")
        if atol != 0 or A.scale is not None or options.working_operator(A) is not problem.A:
            return Begun(Goal(problem, options))

        def is_hopeless_now(x: Tensor) -> Mask:
            reached = (goal := Goal(problem, options)).measure(Step(x))
            return is_hopeless(goal, inner, reached) | ~_is_moderate(reached.norms[UNIT])

        b, budget, is_fixed = plain(problem.b), int(self._budget(A.n, 0)), options.is_fixed_budget
        eps, is_uneven = torch.finfo(b.dtype).eps, A.is_uneven and not is_fixed
        stopping = (eps * eps, budget, True, None) if is_fixed else (max(rtol, eps), budget, False, is_hopeless_now)
        state, posed = inner.state_for(A), Problem(A, b, None, *problem[3:6], *stopping)
        run = inner.solve(state, posed)
        record, small = inner.record_for(A), inner.as_small_solve(state, posed)  # While a GPU is busy.
        check = (lambda x: A.equilibrated_residual(A.own_scaling, b, Step(x))) if is_uneven else partial(A.residual, b)
        x, table, residual, norms = read_result(run, A, check)
        b_norm, r_norm, steps = norms[B_NORM], norms[R_NORM], table[..., ITERATIONS]
        met = r_norm <= rtol * b_norm if is_fixed else _has_passed(norms, rtol, LEEWAY, eps)
        if np.count_nonzero(np.isfinite(r_norm) & (met | (steps == budget) if is_fixed else met)) == met.size:
            # The status is CONVERGED where the tolerance was met, and otherwise BUDGET_SPENT.
            report = table_of(~met, steps, r_norm / (b_norm + (b_norm == 0)))
            if small is None or A.has_zero_diagonal or steps.max() > small.steps:
                return Result(residual.x, report, record=record)
            repeat = Repeat(small._replace(is_uneven=is_uneven), rtol, budget if is_fixed else None, record)
            return Result(residual.x, report, record=record, repeat=repeat)
        return _begun_on_plain_side(Goal(problem, options), Result(x, torch.from_numpy(table)))

    def captured(self, problem: Problem) -> Result:
        refuse_inner_solve()
        goal, inner = Goal(problem, self._options), self.inner
        state, test = inner.state_for(goal.scaled), CapturedTest(goal, self._budget(goal.A.n, 0), inner.is_iterative)
        refine(inner, state, test)
        return Result(test.best.x, test.progress[..., : RESIDUAL + 1], record=inner.record_for(goal.scaled))

    def attempt(self, goal: Goal, wanted: Mask, spent: Counts | int, first_run: Result | None = None) -> Outcome:
        """Work on the wanted tasks, which have spent that many steps. The status of the others means nothing."""
        if goal.history is not None:
            goal.history.title = self.inner.record_for(goal.scaled).title
        budget = self._budget(goal.A.n, spent) * wanted
        outcome = self._diagnosed(goal, budget, first_run)
        if isinstance(self.inner, Factorisation):
            return self._with_better_pivots(self.inner, goal, outcome, budget)
        if self.trial is None or not self.inner.is_iterative:
            return outcome
        # A trial that happened to end near the rounding floor has not shown that the tolerance is out of reach.
        is_early = (outcome.status == Status.ROUNDING_FLOOR) & (outcome.iterations >= budget)
        if not (more := self._budget(goal.A.n, spent + outcome.iterations) * is_early).any():
            return outcome
        best, status, iterations = self._refined(goal, outcome.best, more, None).outcome
        is_better = (more > 0) & (status < FIRST_FAILURE) & (best.weighted.relative < outcome.best.weighted.relative)
        status = np.where(is_better, status, outcome.status)
        return Outcome(best.where(is_better, outcome.best), status, outcome.iterations + iterations)

    def _with_better_pivots(self, inner: Factorisation, goal: Goal, outcome: Outcome, budget: Counts) -> Outcome:
        while (failed := (budget > 0) & (outcome.status >= FIRST_FAILURE)).any():
            failed &= ~has_no_solution(goal, outcome.best)
            if not (failed.any() and inner.strengthen(inner.state_for(goal.scaled), np.asarray(failed.any(1)))):
                break
            best, status, iterations = self._diagnosed(goal, budget * failed)
            status, iterations = np.where(failed, status, outcome.status), outcome.iterations + iterations
            outcome = Outcome(best.where(failed, outcome.best), status, iterations)
        return outcome

    def _refined(self, goal: Goal, start: Iterate, budget: Counts, first_run: Result | None) -> ResidualTest:
        test = ResidualTest(goal, start, budget, partial(is_hopeless, goal, self.inner))
        if first_run is not None:
            test.judge(first_run)
        refine(self.inner, self.inner.state_for(goal.scaled), test)
        goal.A.reader.remember("rounds", test.rounds)
        return test

    def _diagnosed(self, goal: Goal, budget: Counts, first_run: Result | None = None) -> Outcome:
        if not budget.any():
            unstarted = Status.BUDGET_SPENT if goal.is_fixed_budget else Status.ITERATION_LIMIT
            return Outcome(goal.start, np.full_like(budget, unstarted), budget)
        test = self._refined(goal, goal.start, budget, first_run)
        best, status, iterations = test.outcome
        if (is_at_floor := status == Status.ROUNDING_FLOOR).any():
            has_successor = self.trial is not None
            reached, verdict = examined(goal, self.inner, test.last, budget * is_at_floor, has_successor)
            status = np.where(is_at_floor, verdict, status)
            best = reached.where(is_at_floor & (status < FIRST_FAILURE), best)
        if (failed := status >= FIRST_FAILURE).any():
            status[failed & is_null_vector(goal, test.last)] = Status.SINGULAR
            cause = proven_cause(goal, self.inner, best)
            status = np.where(failed & (cause != RUNNING), cause, status)
            if not self.inner.is_iterative:
                status[status == Status.ITERATION_LIMIT] = Status.STAGNATED
            if isinstance(self.inner, Factorisation):  # A zero pivot, or one so small that x overflows.
                status[np.isin(status, (Status.BREAKDOWN, Status.STAGNATED))] = Status.SINGULAR
        return Outcome(best, status, iterations)

    def with_second_opinions(self, goal: Goal, outcome: Outcome) -> Outcome:
        """Ask other solvers for the cause of a failure that this one cannot tell."""
        A, status, options = goal.A, outcome.status, self._options
        failed = (status >= FIRST_FAILURE) & (goal.screened == RUNNING)
        if not failed.any():
            return outcome
        if (native := self.inner.native_twin()) is not None:
            is_vague = failed & np.isin(status, (Status.ITERATION_LIMIT, Status.STAGNATED, Status.BREAKDOWN))
            verdict = Refined(native, options)._diagnosed(goal, (outcome.iterations + 1) * is_vague).status
            status = np.where(is_vague & (verdict == Status.NOT_POSITIVE_DEFINITE), verdict, status)
        # A Krylov method fails on a singular matrix in many ways. A factorisation fails in one.
        factorisation = options.factorisation(native=True)
        is_cheap = A.entries is not None and A.ranks is ALONE and A.n <= _CHEAP_TO_DIAGNOSE
        if factorisation and is_cheap and (options.may_equilibrate or not A.is_uneven):
            is_vague, history, goal.history = failed & (status != Status.OUT_OF_RANGE), goal.history, None
            robust = Refined(factorisation.configured(is_last_resort=True), options)
            verdict = robust._diagnosed(goal, _MAX_REFINEMENTS * is_vague).status
            status, goal.history = np.where(is_vague & (verdict == Status.SINGULAR), verdict, status), history
            status[is_vague & (status == Status.SINGULAR) & (verdict < FIRST_FAILURE)] = Status.STAGNATED
        return outcome._replace(status=status)

    def finished(self, goal: Goal, outcome: Outcome, record: Record) -> Result:
        best, status, iterations = outcome
        if (is_broken := status == Status.NON_FINITE).any():  # A zero would hide the fault from whatever uses x.
            nan = best._replace(x=torch.full_like(best.x, torch.nan), norms=np.full_like(best.norms, np.nan))
            best = nan.where(is_broken, best)
        if goal.history is not None:
            record.history = goal.history.finish(record.title, iterations, best.plain.relative)
        outcome, table = Outcome(best, status, iterations), table_of(status, iterations, best.plain.relative)
        explain, warning = partial(explanation, goal, self.inner, outcome, record), floor_warning(goal, outcome)
        return Result(best.x, table, record=record, explain=explain, warning=warning)
