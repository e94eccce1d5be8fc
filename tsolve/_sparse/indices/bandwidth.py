"""A bandwidth-reducing order for a mesh that comes numbered at random.

In it, a product finds its operand in the cache, columns fit in two bytes, and a run of rows has a small halo. Only the
Krylov loops and multigrid work in this order, and they hand their results back in the user's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.blocks import pattern_of_blocks
from ..._kernels.indexing import Csr, expand_starts, some_rows
from ..._kernels.profile import profile_of
from ..._torch.untracked import untracked
from .structure import Structure

# A shorter vector stays in the nearest cache whatever the order.
_FEWEST_ROWS = 2**14

# In a random order, the median entry is 0.29 n from the diagonal. A new order must bring it this much nearer.
_FAR, _LEAST_GAIN, _SAMPLES = 1 / 16, 4, 4096

# A graph with more neighbours at a node is no mesh, and SciPy's order would take their square in time.
_MOST_NEIGHBOURS = 1000


class Order(NamedTuple):
    unknowns: Tensor
    """The user's unknown at each place."""
    places: Tensor
    """The inverse of that."""


class Reordered(NamedTuple):
    """A pattern in its new order."""

    csr: Csr
    layout: Any
    entries: Tensor
    """Where each of its entries is in the user's row-major order."""


def internal_order(structure: Structure) -> Order | None:
    """None if the user's serves. A pattern and its transpose have the same."""
    if structure.shape[0] < _FEWEST_ROWS or structure.members > 1 or not structure.entries:
        return None
    if Order not in (kept := structure.by_rows.kept):
        with untracked(structure.rows.device):
            structure.by_cols.kept.setdefault(Order, kept.setdefault(Order, _better_order(structure)))
    return kept[Order]


def _better_order(structure: Structure) -> Order | None:
    device, n = structure.rows.device, structure.shape[0]
    sample = torch.from_numpy(np.random.default_rng(0).integers(structure.entries, size=_SAMPLES)).to(device)
    rows, cols = structure.rows[sample], structure.cols[sample]
    if (distance := (rows - cols).abs().median()) < _FAR * n or (unknowns := _cuthill_mckee(structure)) is None:
        return None
    places = torch.empty_like(unknowns).index_put_((unknowns,), torch.arange(n, dtype=unknowns.dtype, device=device))
    return Order(unknowns, places) if _LEAST_GAIN * (places[rows] - places[cols]).abs().median() < distance else None


def _cuthill_mckee(structure: Structure) -> Tensor | None:
    """Reversed, and on the graph of the pattern's blocks, which thus stay whole."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    block = structure.by_rows.profile.block
    starts, cols = (indices.cpu().numpy() for indices in pattern_of_blocks(structure.by_rows.sorting.csr, block))
    graph = csr_array((np.ones(len(cols), bool), cols, starts), shape=(structure.shape[0] // block,) * 2)
    graph = graph + graph.T
    if np.diff(graph.indptr).max() > _MOST_NEIGHBOURS:
        return None
    nodes = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int64)
    return torch.from_numpy(block * nodes[:, None] + np.arange(block)).flatten().to(structure.rows)


def reordered(structure: Structure, order: Order) -> Reordered:
    if Reordered not in (kept := structure.by_rows.kept):
        with untracked(structure.rows.device):
            twin = structure.by_cols.kept.get(Reordered)
            kept.setdefault(Reordered, twin if twin and structure.is_symmetric else _in_order(structure, order))
    return kept[Reordered]


def _in_order(structure: Structure, order: Order) -> Reordered:
    """The entries move in runs, each of which is one row of a block."""
    (starts, cols), block = structure.by_rows.sorting.csr, structure.by_rows.profile.block
    (starts, cols), runs = some_rows(Csr(starts // block, cols[::block]), order.unknowns)
    cols, places = _sorted_in_rows(Csr(starts, order.places.index_select(0, cols)))
    within = torch.arange(block).to(cols)
    csr, entries = Csr(block * starts, (cols[:, None] + within).flatten()), block * runs.index_select(0, places)
    layout = structure.by_rows.kernels.arrange(profile_of(csr, block=block))
    return Reordered(csr, layout, (entries[:, None] + within).flatten())


def _sorted_in_rows(csr: Csr) -> tuple[Tensor, Tensor]:
    """The columns of a square pattern, and where each was. On the host, sorting each row by itself is much faster."""
    (starts, cols), n = csr, len(csr.starts) - 1
    if not cols.is_cpu:
        places = (expand_starts(starts, len(cols)).long() * n + cols).argsort()
        return cols[places], places
    from scipy.sparse import csr_array

    matrix = csr_array((np.arange(len(cols), dtype=cols.numpy().dtype), cols.numpy(), starts.numpy()), shape=(n, n))
    matrix.sort_indices()
    return torch.from_numpy(matrix.indices).to(cols.dtype), torch.from_numpy(matrix.data)
