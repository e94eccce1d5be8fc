"""Go through the attempts of "auto" until every task is solved or has a diagnosis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._kernels.interface import FIRST_FAILURE, RUNNING, Counts, Status
from .._operators.protocol import SquareOperator, Symmetry
from .diagnose import has_no_solution
from .goal import Goal, Outcome
from .protocol import Factorisation, LinearSolver, Result
from .refine import Refined


@dataclass
class Plan:
    """The attempts at solving with one set of values. It lives as long as their set-up."""

    first: Refined
    decide: Callable[[SquareOperator, bool], Sequence[Refined]] | None = None
    """The further attempts, given whether the first only ran out of steps. This may take an analysis of the pattern, so
    it waits until the first has failed."""
    if_singular: Callable[[], Sequence[Refined]] = tuple
    """The attempts at what the factors call singular, since b may be in the range."""
    symmetry: Symmetry | None = None
    """That of the matrix, as far as the plan rests on it."""
    rest: Sequence[Refined] | None = None
    start: Counts | None = None
    """For each system, the attempt that last worked. None while that is the first for all."""
    ran_out: bool = False
    """What `decide` was told."""
    step_time: float = 0.0
    """Of the first attempt, if the time that it takes on this pattern counts towards an analysis."""
    solves: int = 0
    time_spent: float = 0.0
    """On the steps of those solves, if the set-up is a `Solver`'s."""

    def route(self) -> "Route":
        assert self.start is not None and self.rest is not None
        factors_all = isinstance(self.rest[-1].inner, Factorisation) and bool((self.start == len(self.rest)).all())
        return Route(self.start.copy(), self.ran_out, factors_all)

    def follow_route(self, route: "Route", A: SquareOperator) -> None:
        """Start where an earlier plan on the pattern ended, unless this one has no such attempt."""
        if self.decide is not None and route.start.max() <= len(rest := self.decide(A, route.ran_out)):
            self.rest, self.start, self.ran_out = rest, route.start.copy(), route.ran_out


class Route(NamedTuple):
    """What a pattern remembers of a plan whose first attempt failed, or was the factorisation."""

    start: Counts
    ran_out: bool
    factors_all: bool
    """Whether every system ended with the factorisation."""


def follow(plan: Plan, goal: Goal, first_run: Result | None) -> tuple[Result, LinearSolver]:
    """The result, and the solver that ran last. Only the tasks that have failed go on to the next attempt."""
    A, limit, best, status = goal.A, goal.options.max_iterations, goal.start, goal.screened
    unsolved, iterations, tried = status == RUNNING, np.zeros(status.shape, np.int64), np.zeros(status.shape, bool)
    start = np.zeros((len(status), 1), np.int64) if plan.start is None else plan.start
    last, fallbacks = plan.first, list[str]()

    def attempts() -> Iterator[Refined]:
        yield plan.first
        if unsolved.any() and plan.decide is not None:
            if plan.rest is None:
                plan.ran_out = bool((status[unsolved] == Status.ITERATION_LIMIT).all())
                plan.rest = plan.decide(A, plan.ran_out)
            yield from plan.rest

    for position, attempt in enumerate(attempts()):
        if not (wanted := unsolved & (start <= position)).any():
            continue
        if (given_up := status[wanted & tried]).size:
            fallbacks.append(
                f"{last.inner.record_for(goal.scaled).title}: {Status(given_up[0]).name.lower().replace('_', ' ')}"
            )
        last, result = attempt, attempt.attempt(goal, wanted, iterations, None if position else first_run)
        solved = wanted & (result.status < FIRST_FAILURE)
        if position and solved.any():
            start[solved.any(1)], plan.start = position, start
        improved = wanted & ~(tried & (best.remainder <= result.best.remainder))
        best, status = result.best.where(solved | improved, best), np.where(wanted, result.status, status)
        iterations, tried, unsolved = iterations + result.iterations, tried | wanted, unsolved & ~solved
        if limit is not None and attempt.inner.is_iterative:  # The user's limit is on all the work together.
            unsolved &= iterations < limit
        if (singular := unsolved & (status == Status.SINGULAR)).any():
            # Without a proof, that verdict is worth a second opinion if a factorisation is cheap.
            unsolved &= ~(singular & (attempt.trial is None or has_no_solution(goal, result.best)))

    singular = tried & (status == Status.SINGULAR) & isinstance(last.inner, Factorisation)
    if singular.any():
        singular &= ~has_no_solution(goal, best)
    for attempt in plan.if_singular() if singular.any() else ():
        if not singular.any():
            break
        result = attempt.attempt(goal, singular, iterations)
        if (solved := singular & (result.status < FIRST_FAILURE)).any():  # Otherwise the factors' verdict stands.
            fallbacks.append(f"{last.name}: singular")
            last, best, status = attempt, result.best.where(solved, best), np.where(solved, result.status, status)
        iterations, singular = iterations + result.iterations, singular & ~solved

    outcome, record = Outcome(best, status, iterations), last.inner.record_for(goal.scaled)
    if position == 0 and unsolved.any():
        outcome = last.with_second_opinions(goal, outcome)
    record.fallbacks = *fallbacks, *record.fallbacks
    return last.finished(goal, outcome, record), last.inner
