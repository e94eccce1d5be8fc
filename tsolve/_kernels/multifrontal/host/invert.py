"""Selected inversion (Takahashi, Fagan and Chin, 1973; Erisman and Tinney, 1975): X = A⁻¹ where A or Aᵀ has entries.

It is the factorisation run backwards. A front gets X on the rows below its pivots from its parent, in the place of its
update matrix. With W = F₂₁ F₁₁⁻¹ for each block of pivots, X₂₁ = −X₂₂ W and X₁₁ = F₁₁⁻¹ − X₁₂ W. X₁₂ mirrors X₂₁ if the
matrix is symmetric, and is otherwise −V X₂₂, with V = F₁₁⁻¹ F₁₂.
"""

import numpy as np

from ..compiling import jit, variable
from ..layout import PIVOT_BLOCK, Array, Tree
from .blas import at, multiply
from .factor import Numbers, one_copy
from .pivots import SQUARE
from .schedule import Schedule
from .threads import Team, assignment, join, keep_in_step, parallel_kernel, share, turns_in, wait


def scratch_size(fronts: Array) -> int:
    size = int(fronts["size"].max())
    return size * (size + 2 * PIVOT_BLOCK) + 2 * SQUARE


@jit
def _invert_front(
    team: Team, tree: Tree, number: int, numbers: Numbers, stack: Array, places: Array, X: Array, result: Array
) -> None:
    front, gemm, plain, transposed = tree.fronts[number], numbers.gemm, np.bool_(False), np.bool_(True)
    first, width, size, below = front.first, front.width, front.size, front.size - front.width
    lower, upper = numbers.panels[0][front.value_start :], numbers.panels[-1][front.value_start :]
    is_general, is_hermitian, W, V = (
        len(numbers.panels) == 2,
        numbers.is_hermitian,
        X[size * size :],
        X[size * (size + PIVOT_BLOCK) :],
    )
    scaled_H0, scaled_H1 = V[size * PIVOT_BLOCK :], V[size * PIVOT_BLOCK + SQUARE :]
    for j in range(team.rank, below, team.size):
        for i in range(below):
            X[at((width + j) * size + width + i)] = stack[at(places[number] + j * below + i)]

    for k in range((width - 1) // PIVOT_BLOCK * PIVOT_BLOCK, -1, -PIVOT_BLOCK):
        n = min(PIVOT_BLOCK, width - k)
        rest, corner, (low, high) = size - k - n, k * size + k, share(team, k + n, size)
        if team.rank == 0:
            for j in range(n):
                for i in range(n):
                    of_H1, inverse = upper[at(corner + j * size + i)], numbers.inverse_pivots[first + k + j]
                    scaled_H0[at(j * n + i)] = lower[at(corner + j * size + i)] * inverse
                    scaled_H1[at(j * n + i)] = (of_H1.conjugate() if is_hermitian else of_H1) * inverse
            multiply(gemm, (n, n, n), 1.0, scaled_H1, lower[corner:], transposed, 0.0, X[corner:], (n, size, size))
        wait(team)
        Z0, Z1 = lower[k * size + low :], upper[k * size + low :]
        multiply(gemm, (high - low, n, n), 1.0, Z0, scaled_H0, transposed, 0.0, W[low:], (size, n, size))
        if is_general:
            multiply(gemm, (n, high - low, n), 1.0, scaled_H1, Z1, transposed, 0.0, V[low * n :], (n, size, n))
        wait(team)
        shape, strides = (high - low, n, rest), (size, size, size)
        multiply(gemm, shape, -1.0, X[(k + n) * size + low :], W[k + n :], plain, 0.0, X[k * size + low :], strides)
        if is_general:
            X22, X12 = X[low * size + k + n :], X[low * size + k :]
            multiply(gemm, (n, high - low, rest), -1.0, V[(k + n) * n :], X22, plain, 0.0, X12, (n, size, size))
        for i in range(low, low if is_general else high):
            for j in range(k, k + n):
                X[at(i * size + j)] = X[at(j * size + i)].conjugate() if is_hermitian else X[at(j * size + i)]
        wait(team)
        if team.rank == 0:
            multiply(gemm, (n, n, rest), -1.0, X[corner + n * size :], W[k + n :], plain, 1.0, X[corner:], strides)
            for j in range(0 if is_general else n):  # Rounding errors that are not symmetric would grow block by block.
                for i in range(j + 1):
                    mirrored = X[corner + i * size + j]
                    mean = 0.5 * (X[corner + j * size + i] + (mirrored.conjugate() if is_hermitian else mirrored))
                    X[corner + j * size + i], X[corner + i * size + j] = (
                        mean,
                        mean.conjugate() if is_hermitian else mean,
                    )
    keep_in_step(team, width, variable(3))
    wait(team)

    scales, rows = numbers.scales, tree.rows[front.row_start :]
    for j in range(team.rank, width, team.size):
        for side in range(2):
            bucket = side * scales.shape[1] + first + j
            for entry in range(tree.entry_starts[bucket], tree.entry_starts[bucket + 1]):
                i = tree.entries[at(entry), 1]
                found = X[at(j * size + i if side else i * size + j)]
                result[at(tree.entries[at(entry), 0])] = (
                    found * scales[1 - side, first + j] * scales[side, at(rows[at(i)])]
                )
    for link in range(front.child_start, front.child_end):
        child, update = tree.fronts[tree.children[link]], stack[places[tree.children[link]] :]
        positions, count = tree.positions[child.row_start + child.width :], child.size - child.width
        for j in range(team.rank, count, team.size):
            for i in range(count):
                update[at(j * count + i)] = X[at(positions[at(j)] * size + positions[at(i)])]
    wait(team)


@parallel_kernel
def invert(
    threads: int,
    tree: Tree,
    schedule: Schedule,
    numbers: Numbers,
    result: Array,
    stacks: Array,
    scratch: Array,
    is_cancelled: Array,
) -> None:
    """`result` gets A⁻ᵀ at A's entries. The other arguments are as for `factor`."""
    thread, team_number, team, tasks = join(threads, schedule, len(result))
    for copy in tasks:
        own, stack, places = one_copy(numbers, copy), stacks[team_number], schedule.matrix_places
        for stage in range(len(schedule.widths) - 1, -1, -1):
            for group in turns_in(schedule, stage, team):
                fronts, sharers = assignment(schedule, stage, group, team)
                for step in range(len(fronts) - 1, -1, -1):
                    if is_cancelled[0] and not sharers.width:
                        break
                    X = scratch[thread - sharers.rank]
                    _invert_front(sharers, tree, fronts[step], own, stack, places, X, result[copy])
            wait(team)
