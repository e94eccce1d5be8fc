"""Solves with the factors: up the tree with one side, and down with the other.

For each block of pivots, y = D⁻¹ H₀ᵀ b₁ and b₂ −= Z₀ y on the way up, and x₁ = H₁ (y − D⁻¹ Z₁ᵀ x₂) on the way down. The
transpose swaps the sides. A Hermitian matrix has conjugates on side 1, so the way down finds the conjugate of x.
Several right-hand sides lie side by side in each row, so that every step is a product.
"""

from typing import Any

import numpy as np

from ..compiling import inline, jit, variable
from ..layout import PIVOT_BLOCK, Array, Tree
from .blas import at, multiply
from .factor import Numbers, one_copy
from .prefetch import prefetch
from .schedule import Schedule
from .subnormals import flush_subnormals, restore_mode
from .threads import Team, assignment, join, keep_in_step, parallel_kernel, share, turns_in, wait

MOST_COLUMNS = 32
"""That go through the tree together."""

# A product reads a small block in strides that the processor cannot foresee. The panels lie in the order of the tree,
# so each block asks for as much memory as it has, this many numbers further on. A tall one streams well by itself.
_AHEAD, _TALLEST = 1024, 1024


@inline
def _prefetch_block(team: Team, panel: Array, k: int, n: int, size: int, ahead: int) -> None:
    if team.size == 1 and size <= _TALLEST:
        prefetch(panel, k * size + ahead, n * size)


@inline
def _gather(
    tree: Tree, front: Any, numbers: Numbers, side: int, b: Array, stack: Array, places: Array, work: Array
) -> None:
    """The front's right-hand side: b at its pivots, and its children's updates."""
    first, width, size, count = front.first, front.width, front.size, len(b)
    for i in range(width):
        row, scale = tree.orders[side, at(first + i)], numbers.scales[side, at(first + i)]
        for c in range(count):
            work[at(i * count + c)] = b[c, at(row)] * scale
    for i in range(width * count, size * count):
        work[at(i)] = 0
    for link in range(front.child_start, front.child_end):
        child, update = tree.fronts[tree.children[link]], stack[places[tree.children[link]] * count :]
        for i in range(child.size - child.width):
            origin = tree.positions[at(child.row_start + child.width + i)] * count
            for c in range(count):
                work[at(origin + c)] += update[at(i * count + c)]


@jit
def _forward(
    team: Team,
    tree: Tree,
    number: int,
    numbers: Numbers,
    side: int,
    b: Array,
    y: Array,
    stack: Array,
    places: Array,
    work: Array,
    own: Array,
) -> None:
    """`work` is the team's. Every thread solves for a block in its `own`, and then updates some rows."""
    front, count, gemm = tree.fronts[number], len(b), numbers.gemm
    first, width, size = front.first, front.width, front.size
    panel, solved = numbers.panels[min(side, len(numbers.panels) - 1)][front.value_start :], own[size * count :]
    if team.rank == 0:
        _gather(tree, front, numbers, side, b, stack, places, work)
    wait(team)
    for k in range(0, width, PIVOT_BLOCK):
        n, strides = min(PIVOT_BLOCK, width - k), (count, size, count)
        low, high = share(team, k + n, size)
        H, Z, rest = panel[k * size + k :], panel[k * size + low :], work[low * count :]
        _prefetch_block(team, panel, k, n, size, _AHEAD)
        multiply(gemm, (count, n, n), 1.0, work[k * count :], H, np.bool_(False), 0.0, solved, strides)
        for i in range(n):
            inverse = numbers.inverse_pivots[at(first + k + i)]
            for c in range(count):
                entry = solved[at(i * count + c)] = solved[at(i * count + c)] * inverse
                if team.rank == 0:
                    y[at((first + k + i) * count + c)] = entry.conjugate() if numbers.is_hermitian else entry
        multiply(gemm, (count, high - low, n), -1.0, solved, Z, np.bool_(True), 1.0, rest, strides)
        wait(team)
    keep_in_step(team, width, variable(1))
    for i in range(0 if team.rank else (size - width) * count):
        stack[at(places[number] * count + i)] = work[at(width * count + i)]


@jit
def _backward(
    team: Team, tree: Tree, number: int, numbers: Numbers, side: int, y: Array, x: Array, work: Array
) -> None:
    """The threads share the pivots of each block."""
    front, count, gemm = tree.fronts[number], len(x), numbers.gemm
    first, width, size = front.first, front.width, front.size
    panel, reduced = numbers.panels[min(side, len(numbers.panels) - 1)][front.value_start :], work[size * count :]
    for i in range(width, width if team.rank else size):
        origin = tree.rows[at(front.row_start + i)] * count
        for c in range(count):
            work[at(i * count + c)] = y[at(origin + c)]

    for k in range((width - 1) // PIVOT_BLOCK * PIVOT_BLOCK, -1, -PIVOT_BLOCK):
        n, strides = min(PIVOT_BLOCK, width - k), (count, size, count)
        low, high = share(team, variable(0), n)
        H, Z, rest = panel[k * size + k :], panel[(k + low) * size + k + n :], work[(k + n) * count :]
        _prefetch_block(team, panel, k, n, size, -_AHEAD)
        wait(team)
        shape = count, high - low, size - k - n
        multiply(gemm, shape, -1.0, rest, Z, np.bool_(False), 0.0, reduced[low * count :], strides)
        for i in range(low, high):
            inverse = numbers.inverse_pivots[at(first + k + i)]
            for c in range(count):
                reduced[at(i * count + c)] = y[at((first + k + i) * count + c)] + inverse * reduced[at(i * count + c)]
        wait(team)
        if team.rank == 0:
            multiply(gemm, (count, n, n), 1.0, reduced, H, np.bool_(True), 0.0, work[k * count :], strides)
    keep_in_step(team, width, variable(2))
    for i in range(0 if team.rank else width):
        row, scale = tree.orders[side, at(first + i)], numbers.scales[side, at(first + i)]
        for c in range(count):
            entry = y[at((first + i) * count + c)] = work[at(i * count + c)]
            x[c, at(row)] = (entry.conjugate() if numbers.is_hermitian else entry) * scale


@parallel_kernel
def solve(
    threads: int,
    tree: Tree,
    schedule: Schedule,
    copies: Array,
    numbers: Numbers,
    side: int,
    b: Array,
    x: Array,
    vectors: Array,
    scratch: Array,
) -> None:
    """b and x are (copies, columns, n), and `side` is 1 for the transpose. `vectors` has room for each team's y and its
    stack, and `scratch` for each thread's front."""
    runs = -(-b.shape[1] // MOST_COLUMNS)
    thread, team_number, team, tasks = join(threads, schedule, len(copies) * runs)
    mode = flush_subnormals(scratch)
    for task in tasks:
        copy, first, y = copies[task // runs], task % runs * MOST_COLUMNS, vectors[team_number]
        given, found = b[copy, first : first + MOST_COLUMNS], x[copy, first : first + MOST_COLUMNS]
        own, stack, places = one_copy(numbers, copy), y[given.size :], schedule.vector_places
        for stage in range(len(schedule.widths)):
            for group in turns_in(schedule, stage, team):
                fronts, sharers = assignment(schedule, stage, group, team)
                work = scratch[thread - sharers.rank]
                for step in range(len(fronts)):
                    _forward(sharers, tree, fronts[step], own, side, given, y, stack, places, work, scratch[thread])
            wait(team)
        for stage in range(len(schedule.widths) - 1, -1, -1):
            for group in turns_in(schedule, stage, team):
                fronts, sharers = assignment(schedule, stage, group, team)
                for step in range(len(fronts) - 1, -1, -1):
                    _backward(sharers, tree, fronts[step], own, 1 - side, y, found, scratch[thread - sharers.rank])
            wait(team)
    restore_mode(scratch, mode)
