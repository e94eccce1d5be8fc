"""A bandwidth-reducing order for a mesh that comes numbered at random.

In it, a product finds its operand in the cache, columns fit in two bytes, and a run of rows has a small halo. Only the
Krylov loops and multigrid work in this order, and they hand their results back in the user's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.indexing import Csr
from ..._kernels.profile import profile_of
from ..._torch.untracked import untracked
from .positions import distinct_entries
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

    (starts, cols), block = structure.by_rows.sorting.csr, structure.by_rows.profile.block
    top_rows = _some_rows(Csr(starts // block, cols[::block]), torch.arange(0, len(starts) - 1, block).to(starts))[0]
    arrays = np.ones(len(top_rows.cols), bool), (top_rows.cols // block).cpu().numpy(), top_rows.starts.cpu().numpy()
    graph = csr_array(arrays, shape=(structure.shape[0] // block,) * 2)
    graph = graph + graph.T
    if np.diff(graph.indptr).max() > _MOST_NEIGHBOURS:
        return None
    nodes = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int64)
    return torch.from_numpy(block * nodes[:, None] + np.arange(block)).flatten().to(starts)


def _some_rows(csr: Csr, rows: Tensor) -> tuple[Csr, Tensor]:
    """Those rows in that order, and where their entries are from."""
    lengths = csr.starts.diff()[rows]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
    entries = (csr.starts[rows] - starts[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), dtype=entries.dtype, device=entries.device)
    return Csr(starts, csr.cols.index_select(0, entries)), entries


def reordered(structure: Structure, order: Order) -> Reordered:
    if Reordered not in (kept := structure.by_rows.kept):
        with untracked(structure.rows.device):
            twin = structure.by_cols.kept.get(Reordered)
            kept.setdefault(Reordered, twin if twin and structure.is_symmetric else _in_order(structure, order))
    return kept[Reordered]


def _in_order(structure: Structure, order: Order) -> Reordered:
    """The entries are sorted a block's row at a time."""
    (rows, cols), block, n = distinct_entries(structure), structure.by_rows.profile.block, structure.shape[0]
    rows, cols = (order.places.index_select(0, indices[::block]) for indices in (rows, cols))
    runs, within = (rows.long() * n + cols).argsort().to(cols.dtype), torch.arange(block).to(cols)
    lengths = structure.by_rows.sorting.csr.starts.diff()[order.unknowns]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
    csr = Csr(starts, (cols.index_select(0, runs)[:, None] + within).flatten())
    return Reordered(structure.by_rows.kernels.arrange(profile_of(csr)), (block * runs[:, None] + within).flatten())
