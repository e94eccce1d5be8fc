"""The part of a task's state that every compiled loop keeps in the same way."""

from ..interface import BUDGET, CEILING, ESTIMATE, ITERATIONS, STOP, TOLERANCE, Stop
from .team import Array, Team, jit, wait

RUNNING, MET, SPENT = int(Stop.RUNNING), int(Stop.MET), int(Stop.SPENT)
BREAKDOWN, INDEFINITE = int(Stop.BREAKDOWN), int(Stop.INDEFINITE)


@jit
def resume(state: Array) -> tuple[int, float, int]:
    return int(state[ITERATIONS]), state[ESTIMATE], int(state[STOP])


@jit
def verdict(state: Array, iterations: int, estimate: float) -> int:
    if estimate <= state[TOLERANCE]:
        return MET
    if not estimate < state[CEILING]:
        return BREAKDOWN
    return SPENT if iterations >= state[BUDGET] else RUNNING


@jit
def suspend(team: Team, state: Array, iterations: int, estimate: float, stop: int) -> bool:
    """Save the progress. True for the one thread that did, which then saves the method's scalars."""
    wait(team)
    if team.rank == 0:
        state[ITERATIONS], state[ESTIMATE], state[STOP] = iterations, estimate, stop
    return team.rank == 0
