"""Nested dissection (George, 1973): eliminate both halves of a graph before the separator between them, and recur.

On a 3D mesh that takes far less arithmetic than minimum degree, which still orders the small parts.
"""

import numpy as np

from .compiling import Array
from .ordering import Graph, minimum_degree
from .separators import LEFT, RIGHT, SEPARATOR, Weighted, separate, subgraph

# Nearly all the arithmetic is in the first few separators.
_SMALLEST_PART, _MOST_PARTS = 400, 64


def nested_dissection(graph: Graph) -> Array:
    """The unknowns in the order of their elimination."""
    n, random, separators = len(graph.starts) - 1, np.random.default_rng(0), [np.empty(0, np.int64)]
    parts = [(Weighted(*graph, np.ones_like(graph.neighbours), np.ones(n, np.int32)), np.arange(n))]
    while parts:
        part, unknowns = parts.pop()
        sides = separate(part, random)
        separators.append(unknowns[sides == SEPARATOR])
        for side in (LEFT, RIGHT):
            nodes = np.flatnonzero(sides == side)
            # A part that has barely shrunk has no good separator.
            if max(_SMALLEST_PART, n // _MOST_PARTS) < len(nodes) < 0.9 * len(unknowns):
                parts.append((subgraph(part, nodes), unknowns[nodes]))
    return minimum_degree(graph, np.concatenate(separators[::-1]))
