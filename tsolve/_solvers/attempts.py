"""Go through the plan until every task is solved or has a diagnosis."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Reals, Residual
from .._operators.matrix_free import MODERATE_EXPONENT
from .._operators.ranks import ALONE
from .._operators.stored import StoredOperator
from .diagnose import has_no_solution, proven_cause, screen
from .history import Journal
from .info import Record
from .krylov.cg import CG
from .numerics import Numerics
from .plan import Attempt, default_iteration_limit
from .preconditioners.multigrid.hierarchy import Hierarchy
from .preconditioners.multigrid.resetup import renewing
from .preconditioners.swept import Swept
from .progress import ProgressBar
from .protocol import LinearMap, Method, Outcome, Problem
from .refine import Goal, Result, aim, is_at_floor, refine, select
from .status import FIRST_FAILURE, PENDING, Status, everywhere

# Passes through the factors, or calls of a user's method, for one right-hand side.
_MAX_REFINEMENTS = 10

# Up to this many unknowns a factorisation takes a moment whatever its fill, so a failure is worth one.
_CHEAP_TO_DIAGNOSE = 2000


# The compiled loops count their steps in doubles.
_COUNTABLE = 2**53


class Solution(NamedTuple):
    x: Tensor
    status: Counts
    iterations: Counts
    relative_residual: Reals
    record: Record


class Attempts:
    """One solve with A or Aᴴ, for (systems, columns, n) right-hand sides."""

    def __init__(self, numerics: Numerics, b: Tensor, x0: Tensor | None, *, adjoint: bool, role: str) -> None:
        self._numerics, self._b, self._x0, self._adjoint = numerics, b, x0, adjoint
        self._options, self.operator = numerics.options, numerics.operator(b, adjoint=adjoint)
        self._rtol, self._atol = self._options.tolerances(b.dtype, derivative=role != "forward")
        self._plan = numerics.plan(self.operator, b)
        self._journal = self._new_journal(role) if self._options.history or self._options.progress else None

    def _new_journal(self, role: str) -> Journal:
        options, b_norm, bar = self._options, self._start.b_norm + (self._start.b_norm == 0), None
        first = self._start.r_norm / b_norm
        if options.progress and self.operator.ranks.rank == 0:
            budget = options.max_iterations if options.is_fixed_budget else None
            bar = ProgressBar(role, first, self._goal.target / b_norm, budget)
        return Journal(b_norm, first, bar, keeps_history=bool(options.history))

    @cached_property
    def _start(self) -> Residual:
        """A guess is dropped if it is worse than zero by more than one run could make up, as any is for b = 0."""
        if self._x0 is None:
            return self.operator.residual(self._b, None)
        guess = self.operator.residual(self._b, self._x0.clone())
        useful = guess.r_norm * torch.finfo(self._b.dtype).eps < guess.b_norm
        if everywhere(useful):
            return guess
        malformed = self.operator.ranks.any_row(~self._x0.isfinite())  # Kept, to be reported.
        return select(useful | malformed, guess, self.operator.residual(self._b, None))

    @cached_property
    def _goal(self) -> Goal:
        target = np.maximum(self._rtol * self._start.b_norm, self._atol * self._start.unit)
        return Goal(self._b, target, self._options.is_fixed_budget)

    def run(self, *, vectors: bool) -> Solution:
        solution = self._run(vectors)
        if self._journal is not None:
            record = solution.record
            record.history = self._journal.finish(record.title, solution.iterations, solution.relative_residual)
        return solution

    def _run(self, vectors: bool) -> Solution:
        """Most solves succeed in the first run of their first method, and that needs none of the scaling, screening
        and bookkeeping that the others do. So start it on b as it is, and keep its work if it falls short."""
        numerics, operator, b = self._numerics, self.operator, self._b
        first = self._plan.first
        method = numerics.method(first.method, b, adjoint=self._adjoint, vectors=vectors)
        if not self._can_start_at_once(method, first):
            return self._work_through_plan(None, vectors)

        check, budget, fixed = (
            partial(operator.residual, b),
            self._budget(method, first.trial, 0),
            self._options.is_fixed_budget,
        )
        method, preconditioner, name = self._preconditioned(method, first)
        problem = Problem(
            operator=operator,
            packed=operator.packed,
            ranks=operator.ranks,
            preconditioner=preconditioner,
            r=b,
            r_scale=None,
            operator_scale=None,
            tolerance=aim(self._rtol, torch.finfo(b.dtype).eps, fixed_budget=fixed),
            budget=np.full(b.shape[:2], budget),
            restarts=0,
            is_hopeless=None if fixed else lambda x: self._is_hopeless(method, check(x)) | ~_is_moderate(self._start),
            check=check,
        )
        run = method.run(problem)
        reached = run.checked or check(run.correction)
        met = reached.r_norm <= self._rtol * reached.b_norm
        if everywhere(np.isfinite(reached.r_norm) & (met | (run.iterations == budget) if fixed else met)):
            # The status is CONVERGED where the tolerance was met, and otherwise BUDGET_SPENT.
            return _solution(reached, (~met).astype(np.int64), run.iterations, Record(method.name, name))
        if not everywhere(_is_moderate(reached)):
            if self._journal is not None:
                self._journal.start_again()
            return self._work_through_plan(None, vectors)
        unit = torch.from_numpy(reached.unit[..., None]).to(b)
        return self._work_through_plan(Outcome(run.correction * unit, run.iterations, run.stop), vectors)

    def _preconditioned(self, method: Method, attempt: Attempt) -> tuple[Method, LinearMap | None, str | None]:
        M, name = self._numerics.preconditioner(attempt.preconditioner, method, self._b, adjoint=self._adjoint)
        if name == Hierarchy.name:
            method = renewing(method, M.set_up if isinstance(M, Swept) else None)
        if self._journal is not None:
            method = self._journal.following(method, Record(method.name, name).title)
        return method, M, name

    def _can_start_at_once(self, method: Method, first: Attempt) -> bool:
        """A compiled loop ends by itself on any b, so long as the matrix is sound and needs no scaling."""
        return (
            method.compiled
            and isinstance(self.operator, StoredOperator)
            and self.operator.ranks is ALONE
            and self.operator.scale is None
            and self.operator.has_sound_rows
            and not callable(self._options.preconditioner)
            and (self.operator.structure.members == 1 or first.preconditioner in (None, "jacobi"))
            and self._x0 is None
            and self._atol == 0
            and self._options.max_iterations != 0
            and not np.count_nonzero(self._numerics.first_attempt)
        )

    def _work_through_plan(self, first_run: Outcome | None, vectors: bool) -> Solution:
        numerics, limit, record = self._numerics, self._options.max_iterations, Record(backend=self._options.backend)
        status, best = screen(self.operator, self._goal, self._start), self._start
        unsolved = status == PENDING
        iterations, tried = np.zeros(status.shape, np.int64), np.zeros(status.shape, bool)

        def attempts() -> Iterator[Attempt]:
            yield self._plan.first
            if unsolved.any():
                yield from self._plan.rest(ran_out=everywhere(status[unsolved] == Status.ITERATION_LIMIT))

        for position, attempt in enumerate(attempts()):
            wanted = unsolved & (numerics.first_attempt <= position)
            # With nothing to do, the first attempt still says what would have run.
            if not np.count_nonzero(wanted) and (record.method or unsolved.any()):
                continue
            if record.method and (given_up := status[wanted & tried]).size:
                record.fallbacks += (f"{record.title}: {Status(given_up[0]).name.lower().replace('_', ' ')}",)
            method = numerics.method(attempt.method, self._b, adjoint=self._adjoint, vectors=vectors)
            method, preconditioner, record.preconditioner = self._preconditioned(method, attempt)
            record.method = method.name

            budget = self._budget(method, attempt.trial, iterations) * wanted
            result = self._try(method, preconditioner, budget, None if position else first_run)
            if attempt.trial is not None and method.iterative:
                # A trial that happened to end near the rounding floor has not shown that the tolerance is out of reach.
                is_early = (result.status == Status.ROUNDING_FLOOR) & (result.iterations >= budget)
                more = self._budget(method, attempt.trial, iterations + result.iterations) * is_early
                result = self._carry_on(method, preconditioner, more, result)
            solved = wanted & (result.status < FIRST_FAILURE)
            if position:
                numerics.first_attempt[solved.any(1)] = position
            elif everywhere(solved):
                return _solution(*result, record)

            improved = wanted & ~(tried & (best.r_norm <= result.residual.r_norm))
            best, status = select(solved | improved, result.residual, best), np.where(wanted, result.status, status)
            iterations, tried, unsolved = iterations + result.iterations, tried | wanted, unsolved & ~solved
            if limit is not None and method.iterative:  # The user's limit is on all the work together.
                unsolved &= iterations < limit
            if (singular := unsolved & (status == Status.SINGULAR)).any():
                # Without a proof, that verdict is worth a second opinion if a factorisation is cheap.
                final = attempt.trial is None or has_no_solution(self.operator, self._goal, result.residual)
                unsolved &= ~(singular & final)

        singular, last = tried & (status == Status.SINGULAR), self._plan.if_singular
        if last is not None and record.method == "direct" and singular.any():
            method = numerics.method(last.method, self._b, adjoint=self._adjoint, vectors=vectors)
            method, preconditioner, name = self._preconditioned(method, last)
            result = self._try(method, preconditioner, self._budget(method, last.trial, iterations) * singular)
            if (solved := singular & (result.status < FIRST_FAILURE)).any():  # Otherwise their verdict stands.
                record.fallbacks += (f"{record.title}: singular",)
                record.method, record.preconditioner = method.name, name
                best, status = select(solved, result.residual, best), np.where(solved, result.status, status)
            iterations = iterations + result.iterations
        if position == 0 and unsolved.any():
            if numerics.library is not None and record.method == "cg":
                status = self._ask_native_cg(status, unsolved, iterations)
            status = self._ask_the_factors(status, unsolved)
        return _solution(_poisoned(best, status == Status.NON_FINITE), status, iterations, record)

    def _budget(self, method: Method, trial: int | None, spent: Counts | int) -> Counts | int:
        limit = self._options.max_iterations
        if not method.iterative:
            return _MAX_REFINEMENTS
        if limit is None:
            return trial or default_iteration_limit(self.operator.n)
        remaining = min(int(limit), _COUNTABLE) - spent
        return remaining if trial is None else np.minimum(remaining, trial)

    def _try(
        self, method: Method, preconditioner: LinearMap | None, budget: Counts, first_run: Outcome | None = None
    ) -> Result:
        operator, goal = self.operator, self._goal
        if not np.count_nonzero(budget):
            unstarted = Status.BUDGET_SPENT if goal.fixed_budget else Status.ITERATION_LIMIT
            return Result(self._start, np.full_like(budget, unstarted), budget)

        result = refine(
            operator,
            method,
            preconditioner,
            goal,
            self._start,
            from_zero=self._x0 is None,
            budget=budget,
            is_hopeless=partial(self._is_hopeless, method),
            first_run=first_run,
        )
        failed = result.status >= FIRST_FAILURE
        if not np.count_nonzero(failed):
            return result
        cause = proven_cause(operator, method, goal, result.residual)
        status = np.where(failed & (cause != PENDING), cause, result.status)
        if not method.iterative:
            status[status == Status.ITERATION_LIMIT] = Status.STAGNATED
        if method.name == "direct":  # A zero pivot, or one so small that x overflows.
            status[np.isin(status, (Status.BREAKDOWN, Status.STAGNATED))] = Status.SINGULAR
        return result._replace(status=status)

    def _carry_on(self, method: Method, preconditioner: LinearMap | None, budget: Counts, last: Result) -> Result:
        """From a result that stands unless a better one is found."""
        if not np.count_nonzero(budget):
            return last
        is_hopeless = partial(self._is_hopeless, method)
        residual, status, iterations = refine(
            self.operator,
            method,
            preconditioner,
            self._goal,
            last.residual,
            from_zero=False,
            budget=budget,
            is_hopeless=is_hopeless,
        )
        is_better = (budget > 0) & (status < FIRST_FAILURE) & (residual.r_norm < last.residual.r_norm)
        status = np.where(is_better, status, last.status)
        return Result(select(is_better, residual, last.residual), status, last.iterations + iterations)

    def _is_hopeless(self, method: Method, reached: Residual) -> Mask:
        return is_at_floor(reached) | (proven_cause(self.operator, method, self._goal, reached) != PENDING)

    def _ask_native_cg(self, status: Counts, unexplained: Mask, iterations: Counts) -> Counts:
        """Other libraries' CG goes on past a change of sign in the curvature, and never says that it met one."""
        unexplained = unexplained & np.isin(status, (Status.ITERATION_LIMIT, Status.STAGNATED, Status.BREAKDOWN))
        _, preconditioner, _ = self._preconditioned(CG, self._plan.first)
        verdict = self._try(CG, preconditioner, (iterations + 1) * unexplained).status
        return np.where(unexplained & (verdict == Status.NOT_POSITIVE_DEFINITE), verdict, status)

    def _ask_the_factors(self, status: Counts, unexplained: Mask) -> Counts:
        """A Krylov method fails on a singular matrix in many ways. A factorisation fails in one."""
        operator = self.operator
        unexplained = unexplained & (status != Status.OUT_OF_RANGE)
        if not isinstance(operator, StoredOperator) or operator.ranks is not ALONE or operator.n > _CHEAP_TO_DIAGNOSE:
            return status
        direct = self._numerics.factors(None).method(adjoint=self._adjoint)
        verdict = self._try(direct, None, _MAX_REFINEMENTS * unexplained).status
        return np.where(unexplained & (verdict == Status.SINGULAR), Status.SINGULAR, status)


def _is_moderate(residual: Residual) -> Mask:
    """Whether b is of a size on which scaling would have changed no bit."""
    return np.abs(np.log2(residual.unit)) <= 2 * MODERATE_EXPONENT


def _poisoned(best: Residual, broken: Mask) -> Residual:
    """NaN in, NaN out: a zero would hide the fault from whatever looks at the result."""
    nan = best._replace(x=torch.full_like(best.x, torch.nan), r_norm=np.full_like(best.r_norm, np.nan))
    return select(~broken, best, nan)


def _solution(best: Residual, status: Counts, iterations: Counts, record: Record) -> Solution:
    return Solution(best.x, status, iterations, best.r_norm / (best.b_norm + (best.b_norm == 0)), record)
