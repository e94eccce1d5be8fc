"""The launches that go through a tree of fronts, each with the tiles that its blocks of threads work on."""

from typing import NamedTuple

import numpy as np

from ...multifrontal.layout import PIVOT_BLOCK, Array
from ...multifrontal.symbolic.fronts import starts_of
from ...multifrontal.symbolic.stacks import depths_of
from ..runtime.compiler import LARGE_TILE, SMALL_TILE, SOLVED_TOGETHER, TALL_FRONT, UPDATED_TOGETHER
from ..runtime.launcher import WARP

# In a level, these come in this order for each block or run of pivots. The last is for the level as a whole.
FACTOR_KERNELS = "assemble", "diagonalise", "finish_block", "update_pivot_columns", "form_update_matrix"
SOLVE_KERNELS = "forward", "forward_below", "backward", "backward_below"
INVERSE_KERNELS = "pick_entries", "invert_block", "invert_below", "gather_from_parent"


# In a level whose fronts are mostly smaller than this, large tiles would be mostly empty.
_FILLS_LARGE_TILES = 200


class Tasks(NamedTuple):
    """Of one kernel, with an element for each block of threads."""

    front: Array
    pivot: Array
    row: Array
    column: Array


class Launches(NamedTuple):
    phases: list[tuple[int, int, int, int]]
    """Each has the kernel's number, its first task, their count, and the first pivot."""
    tasks: Array
    """The front, row and column of each."""


def _steps(begins: Array, ends: Array, step: Array | int) -> tuple[Array, Array]:
    """All of range(begin, end, step) for each pair, and which pair each belongs to."""
    counts = np.maximum(0, -((begins - ends) // step))
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, begins[owners] + np.broadcast_to(step, counts.shape)[owners] * (
        np.arange(len(owners)) - starts_of(counts)[owners]
    )


def _lower_tiles(front: Array, pivot: Array, origins: Array, ends: Array, sizes: Array, tiles: Array) -> Tasks:
    """Those on and below the diagonal, in the columns from each origin to each end."""
    of_columns, columns = _steps(origins, ends, tiles)
    of_tiles, rows = _steps(columns, sizes[of_columns], tiles[of_columns])
    return Tasks(front[of_columns][of_tiles], pivot[of_columns][of_tiles], rows, columns[of_tiles])


def _in_order(depths: Array, *kernels: Tasks) -> Launches:
    """The deepest level first."""
    numbers = np.repeat(np.arange(len(kernels)), [len(tasks.front) for tasks in kernels])
    front, pivot, row, column = map(np.concatenate, zip(*kernels, strict=True))
    keys = ((depths.max() - depths[front]) * (pivot.max() + 1) + pivot) * len(kernels) + numbers
    order = keys.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    phases = numbers[order[firsts]], firsts, np.diff(firsts, append=len(order)), pivot[order[firsts]]
    tasks = np.stack((front, row, column), 1)[order].astype(np.int32)
    return Launches(list(zip(*(column.tolist() for column in phases), strict=True)), tasks)


def factor_launches(fronts: Array) -> Launches:
    """With small tiles, the kernels' numbers follow those with large ones."""
    every, widths, sizes, depths = np.arange(len(fronts)), fronts["width"], fronts["size"], depths_of(fronts)
    is_small = (np.bincount(depths, sizes**2.0 * (sizes - _FILLS_LARGE_TILES)) < 0)[depths]
    tiles, (front, pivot) = np.where(is_small, SMALL_TILE, LARGE_TILE), _steps(0 * every, widths, PIVOT_BLOCK)
    after = np.minimum(pivot + PIVOT_BLOCK, widths[front])
    within = after % UPDATED_TOGETHER
    updated = np.where(within, np.minimum(widths[front], after - within + UPDATED_TOGETHER), widths[front])
    block, row = _steps(after, sizes[front], tiles[front])
    phases, tasks = _in_order(
        depths,
        _lower_tiles(every, 0 * every, 0 * every, widths, sizes, tiles),
        Tasks(front, pivot, pivot, pivot),
        Tasks(front[block], pivot[block], row, pivot[block]),
        _lower_tiles(front, pivot, after, updated, sizes[front], tiles[front]),
        _lower_tiles(every, np.full_like(every, widths.max()), widths, sizes, sizes, tiles),
    )
    offsets = (len(FACTOR_KERNELS) * is_small[tasks[[first for _, first, _, _ in phases], 0]]).tolist()
    return Launches([(phase[0] + offset, *phase[1:]) for phase, offset in zip(phases, offsets, strict=True)], tasks)


def solve_launches(fronts: Array) -> Launches:
    """Up the tree, and down it."""
    depths, (front, pivot) = depths_of(fronts), _steps(0 * fronts["width"], fronts["width"], SOLVED_TOGETHER)
    end, size = np.minimum(pivot + SOLVED_TOGETHER, fronts["width"][front]), fronts["size"][front]
    is_tall, runs = size - end > TALL_FRONT, Tasks(front, pivot, pivot, pivot)

    def below(begins: Array, ends: Array, step: int) -> Tasks:
        run, first = _steps(begins, ends * is_tall, step)
        return Tasks(front[run], pivot[run], first, first)

    up, down = _in_order(depths, runs, below(end, size, WARP)), _in_order(depths, runs, below(pivot, end, 1))
    later = [(2 + number, len(up.tasks) + first, count, k) for number, first, count, k in reversed(down.phases)]
    return Launches(up.phases + later, np.concatenate((up.tasks, down.tasks)))


def inverse_launches(fronts: Array) -> Launches:
    """Those of a factorisation, backwards."""
    every, widths, sizes = np.arange(len(fronts)), fronts["width"], fronts["size"]
    (picking, column), (front, pivot) = (_steps(0 * every, widths, step) for step in (LARGE_TILE, PIVOT_BLOCK))
    block, row = _steps(np.minimum(pivot + PIVOT_BLOCK, widths[front]), sizes[front], LARGE_TILE)
    of_columns, columns = _steps(widths, sizes, LARGE_TILE)
    of_tiles, rows = _steps(widths[of_columns], sizes[of_columns], LARGE_TILE)
    up = _in_order(
        depths_of(fronts),
        Tasks(picking, 0 * column, column, column),
        Tasks(front, pivot, pivot, pivot),
        Tasks(front[block], pivot[block], row, pivot[block]),
        Tasks(of_columns[of_tiles], np.full_like(rows, widths.max()), rows, columns[of_tiles]),
    )
    return up._replace(phases=up.phases[::-1])
