"""The numeric factorisation."""

from typing import Any, NamedTuple

import numpy as np

from ..compiling import inline, jit, variable
from ..layout import PIVOT_BLOCK, Array, Tree
from .blas import at, multiply
from .pivots import SQUARE, STRIDE, diagonalise
from .schedule import Schedule
from .subnormals import flush_subnormals, restore_mode
from .threads import Team, assignment, join, keep_in_step, parallel_kernel, share, turns_in, wait

# Columns that are updated together, which is enough for BLAS to reach its speed.
WIDE_BLOCK = 4 * PIVOT_BLOCK


class Numbers(NamedTuple):
    """Of all copies of the pattern, or of one. Rows and columns are in the order of their elimination."""

    panels: Array
    """(copies, sides, values)."""
    inverse_pivots: Array
    scales: Array
    """(copies, 2, n): the matrix that is factored is A with its rows and its columns multiplied by these."""
    is_hermitian: bool
    gemm: int


@inline
def one_copy(numbers: Numbers, copy: int) -> Numbers:
    panels, inverse_pivots, scales, is_hermitian, gemm = numbers
    return Numbers(panels[copy], inverse_pivots[copy], scales[copy], is_hermitian, gemm)


def scratch_size(fronts: Array) -> int:
    return WIDE_BLOCK * max(int(fronts["width"].max()), 2 * PIVOT_BLOCK)


@inline
def _owner(team: Team, block: int) -> int:
    """There and back again, since the blocks of a triangle grow shorter."""
    turn = block % (2 * team.size)
    return min(turn, 2 * team.size - 1 - turn)


@jit
def _add_children(
    team: Team, tree: Tree, front: Any, stack: Array, places: Array, begin: int, end: int, block: int, target: Array
) -> None:
    """Extend-add, into the front's columns from `begin` to `end`. `target` starts at the first one's diagonal."""
    stride = front.size - begin
    for link in range(front.child_start, front.child_end):
        child = tree.fronts[tree.children[link]]
        below, update = child.size - child.width, stack[places[tree.children[link]] :]
        positions = tree.positions[child.row_start + child.width :]
        for j in range(below):
            column = positions[at(j)] - begin
            if 0 <= column < end - begin and (team.size == 1 or _owner(team, column // block) == team.rank):
                origin = column * stride - begin
                for i in range(j, below):
                    target[at(origin + positions[at(i)])] += update[at(j * below + i)]


@jit
def _subtract_product(
    numbers: Numbers,
    front: Any,
    side: int,
    rows: tuple[int, int],
    columns: tuple[int, int],
    pivots: tuple[int, int],
    keep: float,
    target: Array,
    stride: int,
    scratch: Array,
) -> None:
    """target = keep · target − Z[rows, pivots] D⁻¹ Z'[columns, pivots]ᵀ, where Z' is the other side."""
    panels, size, width, depth = numbers.panels, front.size, columns[1] - columns[0], pivots[1] - pivots[0]
    start = front.value_start + pivots[0] * size
    other = panels[len(panels) - 1 - side][start + columns[0] :]
    for k in range(depth):
        inverse = numbers.inverse_pivots[front.first + pivots[0] + k]
        for j in range(width):
            entry = other[at(k * size + j)]
            scratch[at(k * width + j)] = (entry.conjugate() if numbers.is_hermitian else entry) * inverse
    shape, own = (rows[1] - rows[0], width, depth), panels[side][start + rows[0] :]
    multiply(numbers.gemm, shape, -1.0, own, scratch, np.bool_(True), keep, target, (size, width, stride))


@inline
def _diagonalise_block(
    numbers: Numbers, front: Any, k: int, n: int, pivots: Array, zero_pivot: float, scratch: Array
) -> None:
    panels, size, sides, first = numbers.panels, front.size, len(numbers.panels), front.first + k
    corner = front.value_start + k * size + k
    lower, upper, H = panels[0][corner:], panels[sides - 1][corner:], scratch[SQUARE:]
    for i in range(n * STRIDE):
        scratch[at(i)] = 0
    for j in range(n):
        for i in range(j, n):
            mirrored = upper[at(j * size + i)]
            scratch[at(i * STRIDE + j)] = mirrored.conjugate() if numbers.is_hermitian else mirrored
            scratch[at(j * STRIDE + i)] = lower[at(j * size + i)]
    diagonalise(scratch, H, n, sides, numbers.is_hermitian, zero_pivot, pivots[first:], numbers.inverse_pivots[first:])
    for side in range(sides):
        for j in range(n):
            for i in range(n):
                panels[side, at(corner + j * size + i)] = H[at(side * SQUARE + j * STRIDE + i)]


@inline
def _finish_block(numbers: Numbers, front: Any, side: int, k: int, n: int, rows: Any, scratch: Array) -> None:
    """Multiply those rows of the block's columns by the other side's H."""
    panels, size, start = numbers.panels, front.size, front.value_start + k * front.size
    own, other, copy = panels[side][start:], panels[len(panels) - 1 - side][start + k :], scratch[SQUARE:]
    for j in range(n):
        for i in range(n):
            entry = other[at(j * size + i)]
            scratch[at(j * n + i)] = entry.conjugate() if numbers.is_hermitian else entry
    for first in range(rows[0], rows[1], WIDE_BLOCK):
        height = min(WIDE_BLOCK, rows[1] - first)
        for j in range(n):
            for i in range(height):
                copy[at(j * height + i)] = own[at(j * size + first + i)]
        multiply(numbers.gemm, (height, n, n), 1.0, copy, scratch, np.bool_(False), 0.0, own[first:], (height, n, size))


@jit
def _factor_front(
    team: Team,
    tree: Tree,
    number: int,
    values: Array,
    numbers: Numbers,
    pivots: Array,
    zero_pivot: float,
    stacks: Array,
    places: Array,
    scratch: Array,
    is_cancelled: Array,
) -> None:
    front, panels, scales, zero = tree.fronts[number], numbers.panels, numbers.scales, variable(0)
    width, size, rows, block = front.width, front.size, tree.rows[front.row_start :], variable(8)
    for side in range(len(panels)):
        panel = panels[side][front.value_start :]
        for j in range(width):
            if team.size == 1 or _owner(team, j // block) == team.rank:
                for i in range(size):
                    panel[at(j * size + i)] = 0
                bucket, scale = side * len(pivots) + front.first + j, scales[1 - side, front.first + j]
                for entry in range(tree.entry_starts[bucket], tree.entry_starts[bucket + 1]):
                    source, i = tree.entries[at(entry), 0], tree.entries[at(entry), 1]
                    panel[at(j * size + i)] = values[at(source)] * scale * scales[side, at(rows[at(i)])]
        _add_children(team, tree, front, stacks[side], places, zero, width, block, panel)
    wait(team)

    # Left-looking. A wide block takes the updates of all earlier ones, and each block in it those of its neighbours.
    for k in range(0, width, PIVOT_BLOCK):
        n, is_first = min(PIVOT_BLOCK, width - k), k % WIDE_BLOCK == 0
        columns = k, min(k + WIDE_BLOCK, width) if is_first else k + n
        own, earlier = share(team, k, size), zero if is_first else k - k % WIDE_BLOCK
        for side in range(len(panels) if k and not is_cancelled[0] else 0):
            target = panels[side][front.value_start + k * size + own[0] :]
            _subtract_product(numbers, front, side, own, columns, (earlier, k), 1.0, target, size, scratch)
        wait(team)
        if team.rank == 0:
            _diagonalise_block(numbers, front, k, n, pivots, zero_pivot, scratch)
        wait(team)
        for side in range(len(panels)):
            _finish_block(numbers, front, side, k, n, share(team, k + n, size), scratch)
        wait(team)
    keep_in_step(team, width, variable(3))

    below = size - width
    block = min(max(below // (32 * team.size) * 8, 24), WIDE_BLOCK)
    for side in range(len(panels)):
        update = stacks[side][places[number] :]
        for j in range(0, below, block):
            if _owner(team, j // block) == team.rank and not is_cancelled[0]:
                own, columns = (width + j, size), (width + j, min(width + j + block, size))
                target = update[j * below + j :]
                _subtract_product(numbers, front, side, own, columns, (zero, width), 0.0, target, below, scratch)
        _add_children(team, tree, front, stacks[side], places, width, size, block, update)


@parallel_kernel
def factor(
    threads: int,
    tree: Tree,
    schedule: Schedule,
    copies: Array,
    values: Array,
    numbers: Numbers,
    pivots: Array,
    zero_pivot: float,
    stacks: Array,
    scratch: Array,
    is_cancelled: Array,
) -> None:
    """`stacks` has a part for each team, and `scratch` for each thread. Once another thread sets `is_cancelled`, the
    arithmetic is skipped, but all threads still meet at their barriers."""
    thread, team_number, team, tasks = join(threads, schedule, len(copies))
    mode = flush_subnormals(stacks)
    for task in tasks:
        copy, stack, places, work = copies[task], stacks[team_number], schedule.matrix_places, scratch[thread]
        given, own, found = values[copy], one_copy(numbers, copy), pivots[copy]
        for stage in range(len(schedule.widths)):
            for group in turns_in(schedule, stage, team):
                fronts, sharers = assignment(schedule, stage, group, team)
                for step in range(len(fronts)):
                    if is_cancelled[0] and not sharers.width:
                        break
                    _factor_front(
                        sharers, tree, fronts[step], given, own, found, zero_pivot, stack, places, work, is_cancelled
                    )
            wait(team)
    restore_mode(stacks, mode)
