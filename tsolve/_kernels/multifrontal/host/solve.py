"""Solves with the factors: up the tree with one side, and down with the other.

For each block of pivots, y = D⁻¹ H₀ᵀ b₁ and b₂ −= Z₀ y on the way up, and x₁ = H₁ (y − D⁻¹ Z₁ᵀ x₂) on the way down. The
transpose swaps the sides. A Hermitian matrix has conjugates on side 1, so the way down finds the conjugate of x.
Several right-hand sides lie side by side in each row, so that every step is a product.
"""

import numpy as np

from ..compiling import jit
from ..layout import PIVOT_BLOCK, Array, Tree
from .blas import at, multiply
from .factor import Numbers, one_copy
from .subnormals import flush_subnormals, restore_mode
from .threads import Schedule, join, parallel_kernel, wait

MOST_COLUMNS = 32
"""That go through the tree together."""


@jit
def _forward(
    tree: Tree, number: int, numbers: Numbers, side: int, b: Array, y: Array, stack: Array, places: Array, work: Array
) -> None:
    front, count, gemm = tree.fronts[number], len(b), numbers.gemm
    first, width, size = front.first, front.width, front.size
    panel, solved = numbers.panels[min(side, len(numbers.panels) - 1)][front.value_start :], work[size * count :]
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

    for k in range(0, width, PIVOT_BLOCK):
        n, strides = min(PIVOT_BLOCK, width - k), (count, size, count)
        H, Z, rest = panel[k * size + k :], panel[k * size + k + n :], work[(k + n) * count :]
        multiply(gemm, (count, n, n), 1.0, work[k * count :], H, np.bool_(False), 0.0, solved, strides)
        for i in range(n):
            inverse = numbers.inverse_pivots[at(first + k + i)]
            for c in range(count):
                entry = solved[at(i * count + c)] = solved[at(i * count + c)] * inverse
                y[at((first + k + i) * count + c)] = entry.conjugate() if numbers.is_hermitian else entry
        multiply(gemm, (count, size - k - n, n), -1.0, solved, Z, np.bool_(True), 1.0, rest, strides)
    for i in range((size - width) * count):
        stack[at(places[number] * count + i)] = work[at(width * count + i)]


@jit
def _backward(tree: Tree, number: int, numbers: Numbers, side: int, y: Array, x: Array, work: Array) -> None:
    front, count, gemm = tree.fronts[number], len(x), numbers.gemm
    first, width, size = front.first, front.width, front.size
    panel, reduced = numbers.panels[min(side, len(numbers.panels) - 1)][front.value_start :], work[size * count :]
    for i in range(width, size):
        origin = tree.rows[at(front.row_start + i)] * count
        for c in range(count):
            work[at(i * count + c)] = y[at(origin + c)]

    for k in range((width - 1) // PIVOT_BLOCK * PIVOT_BLOCK, -1, -PIVOT_BLOCK):
        n, strides = min(PIVOT_BLOCK, width - k), (count, size, count)
        H, Z, rest = panel[k * size + k :], panel[k * size + k + n :], work[(k + n) * count :]
        multiply(gemm, (count, n, size - k - n), -1.0, rest, Z, np.bool_(False), 0.0, reduced, strides)
        for i in range(n):
            inverse = numbers.inverse_pivots[at(first + k + i)]
            for c in range(count):
                reduced[at(i * count + c)] = y[at((first + k + i) * count + c)] + inverse * reduced[at(i * count + c)]
        multiply(gemm, (count, n, n), 1.0, reduced, H, np.bool_(True), 0.0, work[k * count :], strides)
    for i in range(width):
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
    stack, and `scratch` for each thread's front. One thread takes all the fronts above the subtrees."""
    runs, last = -(-b.shape[1] // MOST_COLUMNS), len(schedule.group_starts) - 2
    thread, team_number, team, tasks = join(threads, schedule, len(copies) * runs)
    mode = flush_subnormals(scratch)
    for task in tasks:
        copy, first, y, work = copies[task // runs], task % runs * MOST_COLUMNS, vectors[team_number], scratch[thread]
        given, found = b[copy, first : first + MOST_COLUMNS], x[copy, first : first + MOST_COLUMNS]
        own, stack, places = one_copy(numbers, copy), y[given.size :], schedule.vector_places
        for group in range(last + 1):
            if group == last:
                wait(team)
            if (group % team.size if group < last else 0) == team.rank:
                for step in range(schedule.group_starts[group], schedule.group_starts[group + 1]):
                    _forward(tree, schedule.sequence[step], own, side, given, y, stack, places, work)
        for group in range(last, -1, -1):
            if (group % team.size if group < last else 0) == team.rank:
                for step in range(schedule.group_starts[group + 1] - 1, schedule.group_starts[group] - 1, -1):
                    _backward(tree, schedule.sequence[step], own, 1 - side, y, found, work)
            if group == last:
                wait(team)
        wait(team)
    restore_mode(scratch, mode)
