"""Cut a graph in two halves and a separator, in one call that needs no Python, so that threads can share the parts.

The graph is coarsened by merging neighbours, cut where it is small, and the cut is improved on the way back (Karypis
and Kumar, 1998). That finds the right place but a ragged surface, so it competes with a front grown on the graph
itself, which on a regular mesh is flat.
"""

from typing import NamedTuple

import numpy as np

from ..compiling import NONE, inline, jit, kernel, variable
from ..layout import Array
from .graphs import Graph, contract, edges_of
from .separators import LEFT, RIGHT, SEPARATOR, grow, refine

_MERGED_AT_ONCE, _COARSEST, _TRIES_ON_COARSEST, _TRIES_ON_FINEST = 6, 100, 4, 2

# A coarser graph must have at most this share of the nodes. All levels together have room for several times the first.
_MOST_KEPT, _ROOM, _MOST_LEVELS = 0.75, 4, 80


class Part(NamedTuple):
    graph: Graph
    weights: Array
    """The unknowns that each node stands for."""
    nodes: Array
    """Their numbers in the whole graph."""


class _Levels(NamedTuple):
    """The graph and the coarser ones, one after another. Level k has the nodes from firsts[k] to firsts[k + 1]."""

    firsts: Array
    starts: Array
    neighbours: Array
    weights: Array
    merged_into: Array
    sides: Array


class _Scratch(NamedTuple):
    totals: Array
    numbers: Array
    heap: Array
    sides: Array


def bisect(part: Part) -> tuple[Array, list[Part]]:
    """The separator's nodes, and the two halves."""
    n, edges = part.graph.n, int(part.graph.starts[-1] - part.graph.starts[0])
    room = _ROOM * n + 1
    levels = _Levels(
        np.zeros(_MOST_LEVELS, np.int64),
        np.empty(room, np.int64),
        np.empty(_ROOM * edges + 1, np.int32),
        np.empty(room, np.int32),
        np.empty(room, np.int32),
        np.empty(room, np.int8),
    )
    numbers, heap = np.empty(5 * n + edges + 2, np.int32), np.empty(n + edges, np.int64)
    starts, neighbours = np.empty(n + 1, np.int64), np.empty(edges + 1, np.int32)
    result = Part(Graph(starts, neighbours), *np.empty((2, n), np.int32))
    middle, end = _bisect(part, levels, _Scratch(np.empty(3), numbers, heap, np.empty(n, np.int8)), result)
    halves = [
        Part(Graph(starts[first : last + 1], neighbours), result.weights[first:last], result.nodes[first:last])
        for first, last in ((0, middle), (middle, end))
    ]
    return result.nodes[end:], halves


@inline
def _level(levels: _Levels, k: int) -> tuple[Graph, Array, Array]:
    """Its graph, weights and sides."""
    first, end = levels.firsts[k], levels.firsts[k + 1]
    return Graph(levels.starts[first : end + 1], levels.neighbours), levels.weights[first:end], levels.sides[first:end]


@inline
def _aggregate(
    graph: Graph, weights: Array, heaviest: int, members: Array, bounds: Array, merged_into: Array, sums: Array
) -> int:
    """Grow a small ball around each node that is still free, and count the balls. `sums` gets their weights."""
    count = head = tail = bounds[0] = 0
    for node in range(len(weights)):
        merged_into[node] = NONE
    for seed in range(len(weights)):
        if merged_into[seed] != NONE:
            continue
        members[tail], merged_into[seed], sums[count] = seed, count, weights[seed]
        head, tail, end = tail, tail + 1, tail + _MERGED_AT_ONCE
        while head < tail < end:
            for at in edges_of(graph, members[head]):
                other = np.uint32(graph.neighbours[at])
                if merged_into[other] == NONE and tail < end and sums[count] + weights[other] <= heaviest:
                    members[tail], merged_into[other], tail = other, count, tail + 1
                    sums[count] += weights[other]
            head += 1
        count += 1
        bounds[count] = tail
    return count


@inline
def _coarsen(levels: _Levels, total: int, numbers: Array) -> int:
    """Returns the number of the coarsest level."""
    k = variable(0)
    while True:
        (graph, weights, _), first, end = _level(levels, k), levels.firsts[k], levels.firsts[k + 1]
        n, edges = end - first, levels.starts[end] - levels.starts[first]
        if n <= _COARSEST or end + n >= len(levels.starts) or levels.starts[end] + edges >= len(levels.neighbours):
            return k
        members, bounds, merged_into = numbers[:n], numbers[n : 2 * n + 1], levels.merged_into[first:]
        count = _aggregate(graph, weights, 2 * total // _COARSEST, members, bounds, merged_into, levels.weights[end:])
        if count > _MOST_KEPT * n:
            return k
        coarse = Graph(levels.starts[end:], levels.neighbours)
        contract(graph, members, bounds[: count + 1], merged_into, numbers[2 * n + 1 :], coarse)
        levels.firsts[k + 2], k = end + count, k + 1


@jit
def _try_a_front(levels: _Levels, k: int, total: int, draw: int, cost: float, scratch: _Scratch) -> float:
    """Grow one from the nodes that are farthest from a random one. On a mesh of bricks they make up a face. If it costs
    less, it becomes the level's cut. Returns the cost of that."""
    graph, weights, sides = _level(levels, k)
    n, queue, own = len(sides), scratch.numbers, scratch.sides[: len(sides)]
    queue[0] = (draw * 0x2545F491 >> 8) % n
    farthest = grow(graph, weights, queue[:1], 2 * total, queue, own)
    grow(graph, weights, queue[max(farthest, n - 1 - n // 8) : n], total, queue, own)
    own_cost = refine(graph, weights, own, scratch.totals, scratch.numbers, scratch.heap)
    for node in range(n if own_cost < cost else 0):
        sides[node] = own[node]
    return min(cost, own_cost)


@inline
def _split(part: Part, sides: Array, numbers: Array, result: Part) -> tuple[int, int]:
    """Put the left side first and the separator last. Returns where the two sides end."""
    n, count, middle, end = len(sides), 0, 0, 0
    members, bounds, places = numbers[:n], numbers[n : 2 * n + 1], numbers[2 * n + 1 : 3 * n + 1]
    for side in range(3):
        middle, end = (count, end) if side == RIGHT else (middle, count)
        for node in range(n):
            if sides[node] == side:
                places[node] = NONE if side == SEPARATOR else count - middle
                members[count], result.weights[count], result.nodes[count] = node, part.weights[node], part.nodes[node]
                count += 1
    for number in range(n + 1):
        bounds[number] = number
    result.graph.starts[0] = 0
    for side in (LEFT, RIGHT):
        first, last = (middle, end) if side == RIGHT else (0, middle)
        half = Graph(result.graph.starts[first:], result.graph.neighbours)
        contract(part.graph, members, bounds[first : last + 1], places, numbers[3 * n + 1 :], half)
    return middle, end


@kernel
def _bisect(part: Part, levels: _Levels, scratch: _Scratch, result: Part) -> tuple[int, int]:
    n, origin, total, cost = len(part.nodes), part.graph.starts[0], variable(0), np.inf
    levels.firsts[1], levels.starts[0], draw = n, 0, _MOST_LEVELS * np.int64(part.nodes[0] % 2**20)
    for node in range(n):
        levels.starts[node + 1], levels.weights[node] = part.graph.starts[node + 1] - origin, part.weights[node]
        total += part.weights[node]
    for at in range(levels.starts[n]):
        levels.neighbours[at] = part.graph.neighbours[origin + at]

    coarsest = _coarsen(levels, total, scratch.numbers)
    for attempt in range(1, 1 + _TRIES_ON_COARSEST):
        cost = _try_a_front(levels, coarsest, total, draw + attempt, cost, scratch)
    for k in range(coarsest - 1, -1, -1):
        graph, weights, sides = _level(levels, k)
        for node in range(len(sides)):
            sides[node] = levels.sides[levels.firsts[k + 1] + levels.merged_into[levels.firsts[k] + node]]
        cost = refine(graph, weights, sides, scratch.totals, scratch.numbers, scratch.heap)
    for attempt in range(_TRIES_ON_FINEST):
        cost = _try_a_front(levels, variable(0), total, draw + 1 + _TRIES_ON_COARSEST + attempt, cost, scratch)
    return _split(part, levels.sides[:n], scratch.numbers, result)
