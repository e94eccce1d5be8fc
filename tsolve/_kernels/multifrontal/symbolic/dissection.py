"""Nested dissection (George, 1973): eliminate both halves of a graph before the separator between them, and recur.

On a 3D mesh that takes far less arithmetic than minimum degree, which still orders the small parts. On any graph it
makes the tree of fronts wide and shallow.
"""

import functools
from concurrent.futures import Executor

import numpy as np

from ..layout import Array
from .bisection import Part, bisect
from .graphs import Graph, first_twins, subgraph
from .ordering import hubs_of, minimum_degree
from .separators import breadth_first

# The threads of parts with fewer nodes would mostly wait for Python's lock.
_WORTH_A_THREAD = 400

# Below this many levels of separators, each part gets its minimum degree by itself.
_SHARED_LEVELS = 3


def _halved(smallest: int, part: Part) -> tuple[Array, list[Part]]:
    """Its separator, and those of its halves that are to be cut again. One that has barely shrunk has no good cut."""
    separator, halves = bisect(part)
    return separator, [half for half in halves if smallest < len(half.nodes) < 0.9 * len(part.nodes)]


def nested_dissection(graph: Graph, smallest: int, pool: Executor) -> Array:
    """The unknowns in the order of their elimination, which does not depend on the pool's threads. A part is cut if it
    has more than the `smallest` number of them."""
    twins, is_hub, nearby = first_twins(graph), hubs_of(graph), breadth_first(graph)
    weights = np.bincount(twins, minlength=graph.n).astype(np.int32)
    nodes = nearby[((weights > 0) & ~is_hub)[nearby]]
    parts = [Part(subgraph(graph, nodes), weights[nodes], nodes)] if len(nodes) else []
    halved = functools.partial(_halved, max(1, smallest * len(nodes) // graph.n))
    # Hubs have level 0, the separators 1 and more, and all other nodes more than any.
    level, levels, groups = 0, np.where(is_hub, 0, graph.n + 1), np.zeros(graph.n, np.int8)
    while parts:
        for group, part in enumerate(parts if level == _SHARED_LEVELS else (), 1):
            groups[part.nodes] = group
        cuts = list((pool.map if len(parts[0].nodes) >= _WORTH_A_THREAD else map)(halved, parts))
        level, parts = level + 1, [half for _, halves in cuts for half in halves]
        levels[np.concatenate([separator for separator, _ in cuts])] = level
    levels, groups = levels[twins], groups[twins]
    held = np.flatnonzero(levels <= level)

    def ordered(group: int) -> Array:
        free = np.flatnonzero((groups == group) & (levels > level))
        own = np.concatenate((free, held[(levels[held] > 0) & np.isin(groups[held], (0, group))]))
        order = minimum_degree(subgraph(graph, own), np.arange(len(free), len(own)))
        return own[order[order < len(free)]]

    separators = held[np.lexsort((twins[held], -levels[held]))]
    return np.concatenate((*pool.map(ordered, range(groups.max() + 1)), separators), dtype=np.int32)
