"""Which threads work on which fronts.

First each thread takes whole subtrees. The fronts above those are taken a level at a time: the small ones by one thread
each, and the large ones by teams whose sizes follow their work (Pothen and Sun, 1993).
"""

import heapq
from typing import NamedTuple

import numpy as np

from ..compiling import NONE
from ..layout import PIVOT_BLOCK, Array
from ..symbolic.fronts import starts_of
from ..symbolic.stacks import depths_of, places_by_level, stacked_places, subtree_sums

# With this many subtrees for each thread, their work evens out.
_SUBTREES_PER_THREAD = 4

# In multiply-adds: the time of an entry of a front, of a front of any size, and of a barrier.
_WORK_PER_ENTRY, _WORK_PER_FRONT, _BARRIER = 10, 10_000, 25_000

# A team waits three times for each block of pivots, and each of its threads packs the same operand of a product.
_SHARED_BLOCK, _COST_OF_SHARING = 3 * _BARRIER, 1.1


class Schedule(NamedTuple):
    """A barrier follows each stage. A stage has groups of fronts that do not depend on each other."""

    sequence: Array
    """The fronts of each group, children first."""
    group_starts: Array
    stage_starts: Array
    team_starts: Array
    """For each group, its threads' place among those of all groups."""
    widths: Array
    """For each stage, zero if a thread works alone. Otherwise a group is one front, and this is the widest one's."""
    matrix_places: Array
    vector_places: Array
    """Where each front leaves its update of the matrix, and of a right-hand side, for one side and column."""
    matrix_room: int
    vector_room: int
    threads: int


class _Stage(NamedTuple):
    time: float
    groups: list[list[int]]
    team_sizes: list[int]
    width: int = 0


def work_of(fronts: Array) -> Array:
    """In multiply-adds, for one side."""
    widths, sizes = fronts["width"].astype(float), fronts["size"].astype(float)
    return (sizes**3 - (sizes - widths) ** 3) / 6 + _WORK_PER_ENTRY * sizes**2 + _WORK_PER_FRONT


def _apart(numbers: list[int], work: Array, threads: int) -> _Stage:
    """Each in turn goes to the thread with the least work so far, so the largest should come first."""
    loads, groups = [(0.0, group) for group in range(threads)], [list[int]() for _ in range(threads)]
    for number in numbers:
        load, group = loads[0]
        groups[group].append(number)
        heapq.heapreplace(loads, (load + work[number], group))
    return _Stage(max(loads)[0] + _BARRIER, groups, [1] * threads)


def _in_teams(numbers: list[int], work: Array, widths: Array, threads: int) -> _Stage:
    own, sizes, width = work[numbers], np.ones(len(numbers), np.int64), int(widths[numbers].max())
    for _ in range(threads - len(numbers)):
        sizes[(own / sizes).argmax()] += 1
    time = _COST_OF_SHARING * (own / sizes).max() + _SHARED_BLOCK * (1 + width // PIVOT_BLOCK)
    return _Stage(time, [[number] for number in numbers], sizes.tolist(), width)


def _stages_of_level(numbers: list[int], work: Array, widths: Array, threads: int) -> list[_Stage]:
    """The largest fronts go to teams for as long as that seems to shorten the level."""
    if not numbers:
        return []
    counts = {min(2**k, len(numbers), threads) for k in range(threads.bit_length() + 1)}

    def time_with(stage: _Stage) -> float:
        rest = numbers[len(stage.groups) :]
        in_turn = sum(
            _COST_OF_SHARING * work[k] / threads + _SHARED_BLOCK * (1 + widths[k] // PIVOT_BLOCK) for k in rest
        )
        return stage.time + min(in_turn, _apart(rest, work, threads).time)

    apart = _apart(numbers, work, threads)
    first = min((_in_teams(numbers[:count], work, widths, threads) for count in sorted(counts)), key=time_with)
    if apart.time <= time_with(first):
        return [apart]
    return [first, *_stages_of_level(numbers[len(first.groups) :], work, widths, threads)]


def _stages_above(fronts: Array, is_above: Array, threads: int) -> list[_Stage]:
    """Levels that are not worth a barrier are left to one thread, since a tree may have thousands."""
    work, depths, stages = work_of(fronts), depths_of(fronts), list[_Stage]()
    above = np.flatnonzero(is_above)
    above = above[np.lexsort((-work[above], -depths[above]))]
    for level in np.split(above, np.flatnonzero(np.diff(depths[above])) + 1):
        if work[level].sum() > 4 * _SHARED_BLOCK:
            stages += _stages_of_level(level.tolist(), work, fronts["width"], threads)
        elif stages and stages[-1].team_sizes == [1]:
            stages[-1].groups[0].extend(level.tolist())
        else:
            stages.append(_Stage(0, [level.tolist()], [1]))
    return stages


def _subtrees(fronts: Array, threads: int) -> Array:
    """The thread of each front, or NONE for one above the subtrees."""
    work, parents = subtree_sums(fronts, work_of(fronts)), fronts["parent"]
    is_above = work > work[parents == NONE].sum() / (_SUBTREES_PER_THREAD * threads)
    roots, owners = np.flatnonzero(~is_above & (is_above[parents] | (parents == NONE))), np.full(len(fronts), NONE)
    for thread, own in enumerate(_apart(roots[np.argsort(-work[roots], kind="stable")].tolist(), work, threads).groups):
        owners[own] = thread
    # In postorder, the first root at or after a front is that of its subtree.
    below = np.flatnonzero(~is_above)
    owners[below] = owners[roots[roots.searchsorted(below)]]
    return owners


def _places(fronts: Array, owners: Array, sizes: Array) -> tuple[Array, int]:
    below, base = stacked_places(fronts, owners + 1, sizes * (owners != NONE))
    above, room = places_by_level(fronts, sizes * (owners == NONE))
    return np.where(owners == NONE, base + above, below), base + room


def schedule_for(fronts: Array, threads: int) -> Schedule:
    owners = _subtrees(fronts, threads) if threads > 1 else np.zeros(len(fronts), np.int64)
    first = _Stage(0, [np.flatnonzero(owners == thread).tolist() for thread in range(threads)], [1] * threads)
    stages = [first, *_stages_above(fronts, owners == NONE, threads)]
    groups, below = [group for stage in stages for group in stage.groups], fronts["size"] - fronts["width"]
    (matrices, matrix_room), (vectors, vector_room) = (_places(fronts, owners, n) for n in (below**2, below))
    return Schedule(
        np.array([number for group in groups for number in group]),
        starts_of(np.array([*map(len, groups)])),
        starts_of(np.array([len(stage.groups) for stage in stages])),
        starts_of(np.array([size for stage in stages for size in stage.team_sizes])),
        np.array([stage.width for stage in stages]),
        matrices,
        vectors,
        matrix_room,
        vector_room,
        threads,
    )
