"""Which thread works on which fronts."""

import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from ...cpu.openmp import MEMBERS, barrier, fork, thread_count, thread_number
from ...numba_cache import cached
from ..compiling import NONE, digest_for, inline, jit, variable
from ..layout import Array
from ..symbolic.fronts import starts_of
from ..symbolic.stacks import stacked_places, subtree_sums

# With this many subtrees for each thread, their work evens out.
_SUBTREES_PER_THREAD = 4

# The time of an entry of a front, and of a front of any size, in multiply-adds.
_WORK_PER_ENTRY, _WORK_PER_FRONT = 10, 10_000


class Schedule(NamedTuple):
    """The fronts in groups, each in postorder. Any thread can take a group of whole subtrees. The last is the rest."""

    sequence: Array
    group_starts: Array
    matrix_places: Array
    vector_places: Array
    """Where each front leaves its update of the matrix, and of a right-hand side, for one side and column."""
    matrix_room: int
    vector_room: int


def work_of(fronts: Array) -> Array:
    """In multiply-adds, for one side."""
    widths, sizes = fronts["width"].astype(float), fronts["size"].astype(float)
    return (sizes**3 - (sizes - widths) ** 3) / 6 + _WORK_PER_ENTRY * sizes**2 + _WORK_PER_FRONT


def _groups(fronts: Array, threads: int) -> Array:
    """The largest subtree goes first, each to the group with the least work so far."""
    work, parents = subtree_sums(fronts, work_of(fronts)), fronts["parent"]
    is_above = work > work[parents == NONE].sum() / (_SUBTREES_PER_THREAD * threads)
    roots = np.flatnonzero(~is_above & (is_above[parents] | (parents == NONE)))
    groups, loads = np.full(len(fronts), threads), [(0.0, group) for group in range(threads)]
    for root in roots[np.argsort(-work[roots], kind="stable")].tolist():
        load, groups[root] = loads[0]
        heapq.heapreplace(loads, (load + work[root], loads[0][1]))
    # In postorder, the first root at or after a front is that of its subtree.
    below = np.flatnonzero(~is_above)
    groups[below] = groups[roots[roots.searchsorted(below)]]
    return groups


def schedule_for(fronts: Array, threads: int) -> Schedule:
    groups = _groups(fronts, threads) if threads > 1 else np.zeros(len(fronts), np.int64)
    below, group_starts = fronts["size"] - fronts["width"], starts_of(np.bincount(groups, minlength=threads + 1))
    (matrices, matrix_room), (vectors, vector_room) = (stacked_places(fronts, groups, n) for n in (below**2, below))
    return Schedule(groups.argsort(kind="stable"), group_starts, matrices, vectors, matrix_room, vector_room)


class Team(NamedTuple):
    """One thread's view of the threads with which it shares a system."""

    rank: int
    size: int


def parallel_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Each of `threads` threads calls function(threads, *arguments)."""
    name = f"multifrontal_{function.__name__}"
    MEMBERS[name] = jit(function)

    def entry(threads: int, *arguments: Any) -> None:
        fork(name, threads, (threads,) + arguments)  # noqa: RUF005 (for Numba)

    entry.__qualname__ = f"{name}_{digest_for(function)}"
    return cached(numba.njit(nogil=True, no_cfunc_wrapper=True)(entry))


@inline
def join(threads: int, schedule: Schedule, tasks: int) -> tuple[int, int, Team, range]:
    """This thread's number, that of its team, the team, and its tasks. With a schedule for one thread, each thread is
    a team. The runtime may grant fewer threads than were asked for."""
    rank, size, zero, one = variable(0), variable(1), variable(0), variable(1)
    if threads > 1:
        rank, size = variable(thread_number()), variable(thread_count())
    if len(schedule.group_starts) > 3:
        return rank, zero, Team(rank, size), range(zero, tasks, one)
    return rank, rank, Team(zero, one), range(rank, tasks, size)


@inline
def alone() -> Team:
    return Team(variable(0), variable(1))


@inline
def wait(team: Team) -> None:
    if team.size > 1:
        barrier()


@inline
def share(team: Team, begin: int, end: int) -> tuple[int, int]:
    return begin + (end - begin) * team.rank // team.size, begin + (end - begin) * (team.rank + 1) // team.size
