"""A small set of unknowns whose removal cuts a graph in two like halves: a first cut, and ways to improve it."""

import numpy as np

from ..compiling import inline, jit, kernel
from ..layout import Array
from .graphs import Graph, edges_of

LEFT, RIGHT, SEPARATOR = range(3)

# A pass gives up when it has moved a whole separator, or this many nodes, without improving on its best cut.
_PATIENCE = 300


def breadth_first(graph: Graph) -> Array:
    """An order in which neighbours are near each other."""
    queue = np.empty(graph.n, np.int32)
    grow(graph, np.ones(graph.n, np.int32), np.zeros(1, np.int32), 2 * graph.n, queue, np.empty(graph.n, np.int8))
    return queue


@kernel
def grow(graph: Graph, weights: Array, seeds: Array, goal: int, queue: Array, sides: Array) -> int:
    """Breadth first, until twice the weight of the left side, plus that of its front, reaches the goal. Returns where
    the last level begins in the queue, whose end may hold the seeds."""
    for node in range(len(sides)):
        sides[node] = RIGHT
    head = reached = unseen = level = 0
    tail = next_level = len(seeds)
    for at in range(tail):
        seed = queue[at] = seeds[at]
        sides[seed], reached = SEPARATOR, reached + weights[seed]
    while reached < goal:
        if head == tail:  # At the end of a component.
            while sides[unseen] != RIGHT:
                unseen += 1
            queue[tail], sides[unseen] = unseen, SEPARATOR
            tail, reached = tail + 1, reached + weights[unseen]
        if head == next_level:
            level, next_level = head, tail
        node = queue[head]
        sides[node], head, reached = LEFT, head + 1, reached + weights[node]
        for at in edges_of(graph, node):
            other = np.uint32(graph.neighbours[at])
            if sides[other] == RIGHT:
                queue[tail], sides[other] = other, SEPARATOR
                tail, reached = tail + 1, reached + weights[other]
    return level


@inline
def _cost(totals: Array) -> float:
    """The separator's weight, over a measure of balance that is flat near even halves and zero if a side is empty."""
    return (totals[SEPARATOR] + 1) / (totals[LEFT] * totals[RIGHT] / max(totals[LEFT] + totals[RIGHT], 1.0) ** 2 + 1e-9)


@inline
def _push(heap: Array, size: int, key: int) -> None:
    while size and heap[(size - 1) // 2] < key:
        heap[size], size = heap[(size - 1) // 2], (size - 1) // 2
    heap[size] = key


@inline
def _pop(heap: Array, size: int) -> int:
    """The largest key. `size` is what remains."""
    largest, at = heap[0], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (heap[2 * at + 2] > heap[2 * at + 1])
        if heap[child] <= heap[size]:
            break
        heap[at], at = heap[child], child
    heap[at] = heap[size]
    return largest


@inline
def _put(weights: Array, sides: Array, totals: Array, node: int, side: int) -> None:
    totals[sides[node]] -= weights[node]
    totals[side] += weights[node]
    sides[node] = side


@jit
def refine(graph: Graph, weights: Array, sides: Array, totals: Array, work: Array, heap: Array) -> float:
    """Shift the separator to each side in turn, until neither helps. Returns its cost."""
    n, cost, failures = len(sides), np.inf, 0
    separator, gains, moved, pushed = work[:n], work[n : 2 * n], work[2 * n : 4 * n], work[4 * n :]
    totals[LEFT] = totals[RIGHT] = totals[SEPARATOR] = 0
    for node in range(n):
        totals[sides[node]] += weights[node]
    side = np.int64(totals[RIGHT] < totals[LEFT])
    while failures < 2:
        count = 0
        for node in range(n):
            separator[count] = node
            count += sides[node] == SEPARATOR
        reached = _shift(graph, weights, sides, totals, side, separator[:count], gains, moved, heap, pushed)
        cost, side, failures = reached, 1 - side, 0 if reached < 0.999 * cost else failures + 1
    return cost


@jit
def _shift(
    graph: Graph,
    weights: Array,
    sides: Array,
    totals: Array,
    side: int,
    separator: Array,
    gains: Array,
    moved: Array,
    heap: Array,
    pushed: Array,
) -> float:
    """Move the separator's nodes to one side, best first, and keep the best cut on the way. Returns its cost.

    A node that leaves pulls its neighbours on the far side into the separator, and its gain is its weight less theirs.
    Gains only grow, so a node's older keys in the heap come up after it has left. Ties go to the latest.
    """
    far, middle = 1 - side, np.int64(SEPARATOR)
    size = pushes = moves = best_moves = fruitless = np.int64(0)
    best, joining = _cost(totals), len(separator)
    while True:
        for number in range(joining):
            node = np.int64(moved[moves - 1 - number] if moves else separator[number])
            gains[node] = weights[node]
            for at in edges_of(graph, node):
                other = np.uint32(graph.neighbours[at])
                gains[node] -= weights[other] * (sides[other] == far)
            _push(heap, size, (np.int64(gains[node]) << 32) + pushes)
            pushed[pushes], size, pushes = node, size + 1, pushes + 1
        joining = 0
        if not size or fruitless > min(len(separator), _PATIENCE):
            break
        size -= 1
        node = np.int64(pushed[_pop(heap, size) & 0xFFFFFFFF])
        if sides[node] != SEPARATOR:
            continue
        _put(weights, sides, totals, node, side)
        moved[moves], moves = node, moves + 1
        for at in edges_of(graph, node):
            pulled = np.uint32(graph.neighbours[at])
            if sides[pulled] != far:
                continue
            for link in edges_of(graph, pulled):
                other = np.uint32(graph.neighbours[link])
                if sides[other] == SEPARATOR:
                    gains[other] += weights[pulled]
                    _push(heap, size, (np.int64(gains[other]) << 32) + pushes)
                    pushed[pushes], size, pushes = other, size + 1, pushes + 1
            moved[moves], moves, joining = pulled, moves + 1, joining + 1
        for number in range(moves - joining, moves):
            _put(weights, sides, totals, np.int64(moved[number]), middle)
        fruitless += 1
        if _cost(totals) < best:
            best, best_moves, fruitless = _cost(totals), moves, np.int64(0)

    for number in range(moves - 1, best_moves - 1, -1):
        node = np.int64(moved[number])
        _put(weights, sides, totals, node, middle if sides[node] == side else far)
    return best
