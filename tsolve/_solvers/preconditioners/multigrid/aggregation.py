"""Group a graph's nodes into aggregates, in operations on whole arrays that any device can run.

Roots are a maximal set of nodes at least three edges apart (Bell, Dalton and Olson, 2012), and each takes its
neighbours. That leaves wide gaps, so in a sparse graph the larger gaps get roots of their own. The rest join a
neighbour.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ROOT = torch.iinfo(torch.int32).max

# A node in a gap may be a root if at least two of its neighbours, and this share of them, are in the gap too.
_GAP_SHARE = 0.3

# With more strong neighbours, as in 3D, further aggregates fill the coarse matrix by more than they save in steps.
_FEW_NEIGHBOURS = 8


class Graph(NamedTuple):
    nodes: int
    rows: Tensor
    cols: Tensor

    def where(self, mask: Tensor) -> "Graph":
        return self.with_weights(mask, mask)[0]

    def with_weights(self, mask: Tensor, weights: Tensor) -> tuple["Graph", Tensor]:
        """Those edges, and their part of the weights."""
        kept = mask.nonzero().squeeze(1)
        rows, cols, weights = (each.index_select(0, kept) for each in (self.rows, self.cols, weights))
        return Graph(self.nodes, rows, cols), weights

    def from_and_to(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Whether each edge goes from a node in the first mask to one in the second."""
        return sources.index_select(0, self.rows) & targets.index_select(0, self.cols)

    def largest(self, of_edges: Tensor) -> Tensor:
        """For each node, over its edges. Zero if it has none."""
        return of_edges.new_zeros(self.nodes).scatter_reduce_(0, self.rows, of_edges, "amax")

    def spread(self, of_nodes: Tensor) -> Tensor:
        """The largest number among each node and its neighbours."""
        return of_nodes.scatter_reduce(0, self.rows, of_nodes.index_select(0, self.cols), "amax")

    def degrees(self) -> Tensor:
        return torch.bincount(self.rows, minlength=self.nodes)


def _priorities(nodes: int, device: torch.device) -> Tensor:
    """Distinct, positive, and in no relation to the numbering. Each step is a bijection on 31 bits."""
    key = torch.arange(1, nodes + 1, device=device)
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        key = key * multiplier & _ROOT
        key ^= key >> 15
    return key.clamp(max=_ROOT - 1).int()


def _around_roots(graph: Graph, priorities: Tensor) -> Tensor:
    """Labels from 1 for the roots and their neighbours, and 0 for the rest. A priority of 0 is never a root."""
    key = priorities
    while (is_open := (key > 0) & (key < _ROOT)).any():
        best = graph.spread(graph.spread(key))
        key = key.masked_fill(is_open & (best == key), _ROOT).masked_fill_(is_open & (best == _ROOT), 0)
    is_root = key == _ROOT
    own = torch.arange(1, graph.nodes + 1, dtype=key.dtype, device=key.device) * is_root
    return own.where(is_root, graph.spread(own))


def _attached(labels: Tensor, graph: Graph, weights: Tensor) -> Tensor:
    """Each node without a label takes that of its strongest neighbour with one."""
    graph, weights = graph.with_weights(graph.from_and_to(labels == 0, labels > 0), weights)
    return graph.where(weights == graph.largest(weights)[graph.rows]).spread(labels)


def aggregate(graph: Graph, weights: Tensor, is_strong: Tensor) -> Tensor:
    """Each node's aggregate, numbered in the order of their roots, or −1 for a node that is in none."""
    strong, priorities = graph.where(is_strong), _priorities(graph.nodes, weights.device)
    degrees = strong.degrees()
    labels = _around_roots(strong, priorities * (degrees > 0))

    gaps = strong.where(strong.from_and_to(labels == 0, labels == 0))
    may_be_root = (gaps.degrees() >= (_GAP_SHARE * degrees).clamp(min=2)) & (degrees <= _FEW_NEIGHBOURS)
    labels += _around_roots(gaps, priorities * may_be_root)
    labels = _attached(labels, graph, weights)

    is_root = labels == torch.arange(1, graph.nodes + 1, device=labels.device)
    return torch.nn.functional.pad(is_root.cumsum(0), (1, 0))[labels] - 1
