"""Number the unknowns so that blocks of consecutive ones read little of one another."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._kernels.interface import Counts


def chunk_starts(n: int, ranks: int) -> Counts:
    """Where the blocks of `torch.chunk` begin, and where the last ends."""
    return np.minimum(np.arange(ranks + 1) * -(-n // ranks), n)


def ghosts_in_all(rows: NDArray[Any], cols: NDArray[Any], starts: Counts) -> int:
    reader, owner = (np.searchsorted(starts, indices, side="right") for indices in (rows, cols))
    return len(np.unique((cols * np.int64(len(starts) + 1) + reader)[reader != owner]))


def order_for_halos(rows: NDArray[Any], cols: NDArray[Any], starts: Counts) -> Counts:
    """The unknowns in their new order, by recursive bisection. The given order stands unless that beats it."""
    from scipy.sparse import csr_array

    n = int(starts[-1])
    graph = csr_array((np.ones(len(rows), bool), (rows, cols)), shape=(n, n))
    order, given = _bisected(graph + graph.T, starts), np.arange(n)
    renumbered = np.argsort(order)
    is_better = ghosts_in_all(renumbered[rows], renumbered[cols], starts) < ghosts_in_all(rows, cols, starts)
    return order if is_better else given


def _bisected(graph: Any, starts: Counts) -> Counts:
    """Cuthill and McKee's order sweeps the graph from one end, so any cut of it runs along one front. Each side is then
    swept anew, in what is now its longest direction, and a block keeps the order of its own sweep."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    if graph.shape[0] == 0:
        return np.empty(0, np.int64)
    order, middle = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int64), len(starts) // 2
    if len(starts) == 2:
        return order
    cut = starts[middle]
    sides = (order[:cut], starts[: middle + 1]), (order[cut:], starts[middle:] - cut)
    return np.concatenate([side[_bisected(graph[side][:, side], own)] for side, own in sides])
