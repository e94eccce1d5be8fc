"""One thread's part in a schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from ...cpu.openmp import MEMBERS, barrier, fork, thread_count, thread_number
from ...numba_cache import cached
from ...numba_pipeline import KERNEL
from ..compiling import digest_for, inline, jit, variable
from ..layout import PIVOT_BLOCK, Array
from .schedule import Schedule


class Team(NamedTuple):
    """One thread's view of the threads with which it shares a system or a front."""

    rank: int
    size: int
    width: int
    """Zero if it meets no barrier. OpenMP's barrier is for all threads, so the teams of a stage keep in step: each goes
    through this many pivots, even if its own front has fewer."""


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Each of `threads` threads calls function(threads, *arguments)."""
    name = f"multifrontal_{function.__name__}"
    MEMBERS[name] = jit(function)

    def entry(threads: int, *arguments: Any) -> None:
        fork(name, threads, (threads,) + arguments)  # noqa: RUF005 (for Numba)

    entry.__qualname__ = f"{name}_{digest_for(function)}"
    return cached(numba.njit(nogil=True, **KERNEL)(entry))


@inline
def join(threads: int, schedule: Schedule, tasks: int) -> tuple[int, int, Team, range]:
    """This thread's number, that of its team, the team, and its tasks. With a schedule for one thread, each thread is
    a team. The runtime may grant fewer threads than were asked for."""
    rank, size, zero, one = variable(0), variable(1), variable(0), variable(1)
    if threads > 1:
        rank, size = variable(thread_number()), variable(thread_count())
    if schedule.threads > 1:
        return rank, zero, Team(rank, size, variable(size > 1)), range(zero, tasks, one)
    return rank, rank, Team(zero, one, zero), range(rank, tasks, size)


@inline
def turns_in(schedule: Schedule, stage: int, whole: Team) -> range:
    """If threads are missing, all that there are share each large front in turn."""
    first, end, one = schedule.stage_starts[stage], schedule.stage_starts[stage + 1], variable(1)
    if not schedule.widths[stage]:
        return range(first + whole.rank, end, whole.size)
    if whole.size < schedule.threads:
        return range(first, end, one)
    group = first
    while schedule.team_starts[group + 1] <= schedule.team_starts[first] + whole.rank:
        group += 1
    return range(group, group + 1, one)


@inline
def assignment(schedule: Schedule, stage: int, group: int, whole: Team) -> tuple[Array, Team]:
    """The group's fronts, and the team for them."""
    rank, size, width = variable(0), variable(1), schedule.widths[stage] * whole.width
    if width and whole.size < schedule.threads:
        rank, size = whole.rank, whole.size
    elif width:
        rank = whole.rank + schedule.team_starts[schedule.stage_starts[stage]] - schedule.team_starts[group]
        size = schedule.team_starts[group + 1] - schedule.team_starts[group]
    return schedule.sequence[schedule.group_starts[group] : schedule.group_starts[group + 1]], Team(rank, size, width)


@inline
def wait(team: Team) -> None:
    if team.width:
        barrier()


@inline
def keep_in_step(team: Team, width: int, barriers: int) -> None:
    """Meet that many barriers for each block of pivots that the stage's widest front has beyond this width."""
    for _ in range(barriers * ((team.width - 1) // PIVOT_BLOCK - (width - 1) // PIVOT_BLOCK)):
        barrier()


@inline
def share(team: Team, begin: int, end: int) -> tuple[int, int]:
    return begin + (end - begin) * team.rank // team.size, begin + (end - begin) * (team.rank + 1) // team.size
