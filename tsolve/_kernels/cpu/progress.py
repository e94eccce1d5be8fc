"""The part of a task's state that all compiled Krylov loops share: the iteration count and the stopping test.

A SIMD pack iterates until all its columns have stopped. A column that stops early is still computed, and may fill with
NaN, but its x and its state no longer change. Its steps have length zero, or it would go on converging into the
subnormal numbers, on which some processors are very slow.
"""

from typing import Any

from ..interface import BUDGET, ESTIMATE, FIRST_SQUARES, ITERATIONS, STATUS, TOLERANCE, Status
from .scalars import epsilon_of
from .simd import as_packs, where
from .team import Array, Team, inline_in_order, jit, wait

RUNNING, CONVERGED, ITERATION_LIMIT = float(Status.RUNNING), float(Status.CONVERGED), float(Status.ITERATION_LIMIT)
BREAKDOWN, NOT_POSITIVE_DEFINITE = float(Status.BREAKDOWN), float(Status.NOT_POSITIVE_DEFINITE)


@inline_in_order
def arrays_of(task: int, states: Array, rhs: Array, solutions: Array, work: Array) -> tuple[Array, Array, Array, Array]:
    return as_packs(states)[task], as_packs(rhs)[task], as_packs(solutions)[task], as_packs(work)[task]


@inline_in_order
def resume(state: Array) -> tuple[Any, Any, Any, Any]:
    return state[ITERATIONS], state[FIRST_SQUARES], state[ESTIMATE], state[STATUS]


@inline_in_order
def stop_if(stop: Any, condition: Any, reason: float) -> Any:
    return where((stop == RUNNING) & condition, reason, stop)


@inline_in_order
def count_step(state: Array, x: Array, iterations: Any, estimate: Any, stop: Any, reached: Any) -> tuple[Any, Any, Any]:
    """The iterations, estimate and stop after a step that reached this estimate."""
    iterations = where(stop == RUNNING, iterations + 1.0, iterations)
    estimate = where(stop == RUNNING, reached, estimate)
    stop = stop_if(stop, reached <= state[TOLERANCE], CONVERGED)
    stop = stop_if(stop, (epsilon_of(x) ** 2 * reached >= 1.0) | (reached != reached), BREAKDOWN)
    return iterations, estimate, stop_if(stop, iterations >= state[BUDGET], ITERATION_LIMIT)


@jit
def suspend(team: Team, state: Array, iterations: Any, first_squares: Any, estimate: Any, stop: Any) -> bool:
    """Save the progress. True for the one thread that did, which then saves the method's scalars."""
    wait(team)
    if team.rank == 0:
        state[ITERATIONS], state[FIRST_SQUARES] = iterations, first_squares
        state[ESTIMATE], state[STATUS] = estimate, stop
    return team.rank == 0
