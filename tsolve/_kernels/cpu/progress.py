"""The part of a task's state that every compiled loop keeps in the same way."""

from ..interface import BUDGET, ESTIMATE, FIRST_SQUARES, ITERATIONS, STOP, TOLERANCE, Stop
from .scalars import epsilon_of
from .team import Array, Team, jit, wait

RUNNING, MET, SPENT = int(Stop.RUNNING), int(Stop.MET), int(Stop.SPENT)
BREAKDOWN, INDEFINITE = int(Stop.BREAKDOWN), int(Stop.INDEFINITE)


@jit
def resume(state: Array) -> tuple[int, float, int]:
    return int(state[ITERATIONS]), state[FIRST_SQUARES], int(state[STOP])


@jit
def verdict(state: Array, x: Array, iterations: int, estimate: float) -> int:
    if estimate <= state[TOLERANCE]:
        return MET
    if not epsilon_of(x) ** 2 * estimate < 1:
        return BREAKDOWN
    return SPENT if iterations >= state[BUDGET] else RUNNING


@jit
def suspend(team: Team, state: Array, iterations: int, first_squares: float, estimate: float, stop: int) -> bool:
    """Save the progress. True for the one thread that did, which then saves the method's scalars."""
    wait(team)
    if team.rank == 0:
        state[ITERATIONS], state[FIRST_SQUARES], state[ESTIMATE], state[STOP] = (
            iterations,
            first_squares,
            estimate,
            stop,
        )
    return team.rank == 0
