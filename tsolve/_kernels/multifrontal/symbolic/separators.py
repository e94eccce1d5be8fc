"""A small set of unknowns whose removal cuts a graph in two like halves.

The graph is coarsened by merging neighbours, cut where it is small, and the cut is improved on the way back (Karypis
and Kumar, 1998). That finds the right place but a ragged surface, so it competes with a front grown on the graph
itself, which on a regular mesh is flat.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import NONE, inline, kernel
from ..layout import Array

LEFT, RIGHT, SEPARATOR = range(3)

_COARSEST, _TRIES_ON_COARSEST = 100, 4

# A pass gives up when it has moved a whole separator, or this many nodes, without improving on its best cut.
_PATIENCE = 300


class Weighted(NamedTuple):
    """A graph whose nodes and edges each stand for several."""

    starts: Array
    neighbours: Array
    edge_weights: Array
    weights: Array


class _Cut(NamedTuple):
    cost: float
    sides: Array


def separate(graph: Weighted, random: np.random.Generator) -> Array:
    """LEFT, RIGHT or SEPARATOR for each node."""
    return _best([_multilevel(graph, random), _grown(graph, random)]).sides


def subgraph(graph: Weighted, nodes: Array) -> Weighted:
    return _merged(graph, np.stack((nodes, nodes), 1, dtype=np.int32))


def _best(cuts: list[_Cut]) -> _Cut:
    return min(cuts, key=lambda cut: cut.cost)


def _multilevel(graph: Weighted, random: np.random.Generator) -> _Cut:
    n = len(graph.weights)
    if n > _COARSEST:
        pairs, merged_into = np.empty((n, 2), np.int32), np.full(n, NONE, np.int32)
        # Shuffled only locally, which is as good and stays in the cache.
        visits = (np.arange(n) + random.integers(64, size=n)).argsort(kind="stable")
        count = _match(graph, visits, 2 * graph.weights.sum() // _COARSEST, pairs, merged_into)
        if count < 0.9 * n:
            return _refined(graph, _multilevel(_merged(graph, pairs[:count]), random).sides[merged_into])
    return _best([_grown(graph, random) for _ in range(_TRIES_ON_COARSEST)])


def _merged(graph: Weighted, pairs: Array) -> Weighted:
    """With a node for each pair, whose two may be the same. Nodes in no pair are dropped."""
    count, merged_into = len(pairs), np.full(len(graph.weights), NONE, np.int32)
    merged_into[pairs] = np.arange(count)[:, None]
    neighbours, edge_weights = np.empty((2, len(graph.neighbours)), np.int32)
    result = Weighted(np.zeros(count + 1, np.int64), neighbours, edge_weights, np.zeros(count, np.int32))
    _contract(graph, pairs, merged_into, np.full(count, NONE, np.int64), result)
    return result._replace(neighbours=neighbours[: result.starts[-1]], edge_weights=edge_weights[: result.starts[-1]])


def _grown(graph: Weighted, random: np.random.Generator) -> _Cut:
    """From the node that is farthest from a random one."""
    n, total = len(graph.weights), int(graph.weights.sum())
    queue, sides = np.empty(n, np.int32), np.empty(n, np.int8)
    _grow(graph, int(random.integers(n)), 2 * total, queue, sides)
    _grow(graph, int(queue[-1]), total, queue, sides)
    return _refined(graph, sides)


def _refined(graph: Weighted, sides: Array) -> _Cut:
    n, totals = len(sides), np.bincount(sides, graph.weights, 3)
    most_pushes = n + len(graph.neighbours)
    gains, moved = np.empty(n, np.int32), np.empty(2 * n, np.int32)
    heap, pushed = np.empty(most_pushes, np.int64), np.empty(most_pushes, np.int32)
    cost, side, failures = np.inf, int(totals[:SEPARATOR].argmin()), 0
    while failures < 2:
        reached = _shift(graph, sides, totals, side, np.flatnonzero(sides == SEPARATOR), gains, moved, heap, pushed)
        cost, side, failures = reached, 1 - side, 0 if reached < 0.999 * cost else failures + 1
    return _Cut(cost, sides)


@kernel
def _match(graph: Weighted, visits: Array, heaviest: int, pairs: Array, merged_into: Array) -> int:
    """Pair each node with the free neighbour to which it has the heaviest edge, and count the pairs."""
    count = 0
    for visit in range(len(visits)):
        node = mate = visits[visit]
        if merged_into[node] != NONE:
            continue
        best = 0
        for at in range(graph.starts[node], graph.starts[node + 1]):
            other = graph.neighbours[at]
            is_free = merged_into[other] == NONE and graph.weights[node] + graph.weights[other] <= heaviest
            if is_free and graph.edge_weights[at] > best:
                mate, best = other, graph.edge_weights[at]
        merged_into[node] = merged_into[mate] = count
        pairs[count, 0], pairs[count, 1] = node, mate
        count += 1
    return count


@kernel
def _contract(graph: Weighted, pairs: Array, merged_into: Array, last_edge_to: Array, result: Weighted) -> None:
    end = 0
    for merged in range(len(pairs)):
        for half in range(1 + (pairs[merged, 0] != pairs[merged, 1])):
            node = pairs[merged, half]
            result.weights[merged] += graph.weights[node]
            for at in range(graph.starts[node], graph.starts[node + 1]):
                other = merged_into[graph.neighbours[at]]
                if other != NONE and other != merged:
                    if last_edge_to[other] < result.starts[merged]:
                        last_edge_to[other], result.neighbours[end], result.edge_weights[end] = end, other, 0
                        end += 1
                    result.edge_weights[last_edge_to[other]] += graph.edge_weights[at]
        result.starts[merged + 1] = end


@kernel
def _grow(graph: Weighted, seed: int, goal: int, queue: Array, sides: Array) -> None:
    """Breadth first, until twice the weight of the left side, plus that of its front, reaches the goal."""
    for node in range(len(sides)):
        sides[node] = RIGHT
    head = tail = reached = 0
    while reached < goal:
        if head == tail:  # At the start, or at the end of a component.
            while sides[seed] != RIGHT:
                seed = (seed + 1) % len(sides)
            queue[tail], sides[seed] = seed, SEPARATOR
            tail, reached = tail + 1, reached + graph.weights[seed]
        node = queue[head]
        sides[node], head, reached = LEFT, head + 1, reached + graph.weights[node]
        for at in range(graph.starts[node], graph.starts[node + 1]):
            other = graph.neighbours[at]
            if sides[other] == RIGHT:
                queue[tail], sides[other] = other, SEPARATOR
                tail, reached = tail + 1, reached + graph.weights[other]


@inline
def _cost(totals: Array) -> float:
    """The separator's weight, over a measure of balance that is flat near even halves and zero if a side is empty."""
    return (totals[SEPARATOR] + 1) / (totals[LEFT] * totals[RIGHT] / (totals[LEFT] + totals[RIGHT]) ** 2 + 1e-9)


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
def _put(graph: Weighted, sides: Array, totals: Array, node: int, side: int) -> None:
    totals[sides[node]] -= graph.weights[node]
    totals[side] += graph.weights[node]
    sides[node] = side


@kernel
def _shift(
    graph: Weighted,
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
            gains[node] = graph.weights[node]
            for at in range(graph.starts[node], graph.starts[node + 1]):
                gains[node] -= graph.weights[graph.neighbours[at]] * (sides[graph.neighbours[at]] == far)
            _push(heap, size, (np.int64(gains[node]) << 32) + pushes)
            pushed[pushes], size, pushes = node, size + 1, pushes + 1
        joining = 0
        if not size or fruitless > min(len(separator), _PATIENCE):
            break
        size -= 1
        node = np.int64(pushed[_pop(heap, size) & 0xFFFFFFFF])
        if sides[node] != SEPARATOR:
            continue
        _put(graph, sides, totals, node, side)
        moved[moves], moves = node, moves + 1
        for at in range(graph.starts[node], graph.starts[node + 1]):
            pulled = np.int64(graph.neighbours[at])
            if sides[pulled] != far:
                continue
            for link in range(graph.starts[pulled], graph.starts[pulled + 1]):
                other = graph.neighbours[link]
                if sides[other] == SEPARATOR:
                    gains[other] += graph.weights[pulled]
                    _push(heap, size, (np.int64(gains[other]) << 32) + pushes)
                    pushed[pushes], size, pushes = other, size + 1, pushes + 1
            moved[moves], moves, joining = pulled, moves + 1, joining + 1
        for number in range(moves - joining, moves):
            _put(graph, sides, totals, np.int64(moved[number]), middle)
        fruitless += 1
        if _cost(totals) < best:
            best, best_moves, fruitless = _cost(totals), moves, np.int64(0)

    for number in range(moves - 1, best_moves - 1, -1):
        node = np.int64(moved[number])
        _put(graph, sides, totals, node, middle if sides[node] == side else far)
    return best
