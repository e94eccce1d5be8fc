"""Nested dissection (George, 1973): eliminate both halves of a graph before the separator between them, and recur.

On a 3D mesh that takes far less arithmetic than minimum degree, which still orders the small parts. On any graph it
makes the tree of fronts wide and shallow.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..layout import Array
from .ordering import Graph, minimum_degree
from .separators import LEFT, RIGHT, SEPARATOR, Weighted, separate, subgraph

_SMALLEST_PART = 400

# The threads of smaller parts would mostly wait for Python's lock.
_WORTH_A_THREAD = 5000

_Part = tuple[Weighted, Array]
"""A graph, and the unknowns that are its nodes."""


def _halved(smallest: int, part: _Part) -> tuple[Array, list[_Part]]:
    """Its separator, and those of its halves that are to be cut again."""
    graph, unknowns = part
    sides = separate(graph, np.random.default_rng(unknowns[0]))
    halves = (np.flatnonzero(sides == side) for side in (LEFT, RIGHT))
    # A part that has barely shrunk has no good separator.
    wanted = [nodes for nodes in halves if smallest < len(nodes) < 0.9 * len(unknowns)]
    return unknowns[sides == SEPARATOR], [(subgraph(graph, nodes), unknowns[nodes]) for nodes in wanted]


def nested_dissection(graph: Graph, most_parts: int, threads: int) -> Array:
    """The unknowns in the order of their elimination, which does not depend on the threads."""
    n, separators = len(graph.starts) - 1, list[Array]()
    parts = [(Weighted(*graph, np.ones_like(graph.neighbours), np.ones(n, np.int32)), np.arange(n))]
    halved = functools.partial(_halved, max(_SMALLEST_PART, n // most_parts))
    with ThreadPoolExecutor(threads) as pool:
        while parts:
            cuts = list(pool.map(halved, parts) if n >= _WORTH_A_THREAD * len(parts) else map(halved, parts))
            separators += [separator for separator, _ in cuts]
            parts = [half for _, halves in cuts for half in halves]
    return minimum_degree(graph, np.concatenate(separators[::-1]))
