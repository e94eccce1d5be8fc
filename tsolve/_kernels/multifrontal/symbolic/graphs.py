"""The graph of a pattern, and the smaller graphs that stand for it."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..compiling import NONE, inline, kernel
from ..layout import Array


class Graph(NamedTuple):
    """Undirected and without loops. Node i has the neighbours[starts[i]:starts[i + 1]]."""

    starts: Array
    neighbours: Array

    @property
    def n(self) -> int:
        return len(self.starts) - 1


def graph_of(starts: Array, cols: Array) -> Graph:
    """That of A + Aᵀ, from A's CSR indices."""
    n, starts = len(starts) - 1, starts.astype(np.int64)
    own = Graph(np.zeros_like(starts), np.empty(len(cols), np.int32))
    is_symmetric = _drop_diagonal(Graph(starts, cols.astype(np.int32, copy=False)), starts.copy(), own)
    if is_symmetric:
        return own._replace(neighbours=own.neighbours[: own.starts[-1]])
    one_way = csr_array((np.ones(own.starts[-1], bool), own.neighbours[: own.starts[-1]], own.starts), (n, n))
    both_ways = one_way + one_way.T
    return Graph(both_ways.indptr.astype(np.int64), both_ways.indices.astype(np.int32, copy=False))


def quotient(graph: Graph, members: Array, bounds: Array, merged_into: Array) -> Graph:
    """Node k has the edges of members[bounds[k]:bounds[k + 1]]. They end at `merged_into`, unless that is NONE."""
    count = len(bounds) - 1
    result = Graph(np.zeros(count + 1, np.int64), np.empty(len(graph.neighbours) + 1, np.int32))
    contract(graph, members, bounds, merged_into, np.empty(count + 1, np.int32), result)
    return result._replace(neighbours=result.neighbours[: result.starts[-1]])


def subgraph(graph: Graph, nodes: Array) -> Graph:
    """They are numbered in the order given."""
    places, bounds = np.full(graph.n, NONE, np.int32), np.arange(len(nodes) + 1, dtype=np.int32)
    places[nodes] = bounds[:-1]
    return quotient(graph, nodes.astype(np.int32, copy=False), bounds, places)


def first_twins(graph: Graph) -> Array:
    """For each node, the first that has the same neighbours once each counts as its own (Ashcraft, 1995). So are the
    unknowns at one point of a mesh. Only checksums are compared, since a false twin would cost no more than fill."""
    keys, firsts = np.random.default_rng(0).integers(2**63, size=graph.n), np.empty(graph.n, np.int32)
    _find_twins(graph, keys, np.empty_like(keys), firsts)
    return firsts


@inline
def edges_of(graph: Graph, node: int) -> range:
    """Indices without a sign spare Numba its test for one that counts from the end."""
    return range(np.uint64(graph.starts[np.uint32(node)]), np.uint64(graph.starts[np.uint32(node + 1)]))


@kernel
def _drop_diagonal(given: Graph, cursors: Array, result: Graph) -> bool:
    """Returns whether the pattern is symmetric, in which case the rows meet each column's entries in their order."""
    end, is_symmetric = 0, True
    for row in range(len(given.starts) - 1):
        for at in range(given.starts[row], given.starts[row + 1]):
            column = given.neighbours[at]
            if is_symmetric:
                is_symmetric = cursors[column] < given.starts[column + 1] and given.neighbours[cursors[column]] == row
                cursors[column] += 1
            result.neighbours[end] = column
            end += column != row
        result.starts[row + 1] = end
    return is_symmetric


@kernel
def contract(graph: Graph, members: Array, bounds: Array, merged_into: Array, seen_by: Array, result: Graph) -> None:
    """`quotient`, from the result's first start on. The inner loop has no branch, since none could be predicted.
    `seen_by` has a first element for NONE."""
    end = np.uint64(result.starts[0])
    for merged in range(len(bounds)):
        seen_by[merged] = NONE
    for merged in range(len(bounds) - 1):
        seen_by[0] = seen_by[merged + 1] = merged
        for member in range(bounds[merged], bounds[merged + 1]):
            for at in edges_of(graph, members[member]):
                other = result.neighbours[end] = merged_into[np.uint32(graph.neighbours[at])]
                end += np.uint64(seen_by[np.uint32(other + 1)] != merged)
                seen_by[np.uint32(other + 1)] = merged
        result.starts[merged + 1] = end


@kernel
def _find_twins(graph: Graph, keys: Array, checksums: Array, firsts: Array) -> None:
    for node in range(len(keys)):
        checksum = keys[node]
        for at in edges_of(graph, node):
            checksum += keys[np.uint32(graph.neighbours[at])]
        checksums[node], firsts[node] = checksum, node
        for at in edges_of(graph, node):
            other = np.uint32(graph.neighbours[at])
            if other < node and checksums[other] == checksum:
                firsts[node] = firsts[other]
                break
