"""A bandwidth-reducing order for a mesh that comes numbered at random.

In it, a product finds its operand in the cache, columns fit in two bytes, and a run of rows has a small halo. Only the
Krylov loops and multigrid work in this order, and they hand their results back in the user's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels import kernels_for
from ..._kernels.blocks import pattern_of_blocks
from ..._kernels.indexing import Csr, expand_starts, some_rows
from ..._kernels.profile import Profile, profile_of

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


def better_order(rows: Tensor, cols: Tensor, profile: Profile) -> Order | None:
    """For a square pattern with these entries. None if the user's order serves."""
    device, n = rows.device, profile.height
    sample = torch.from_numpy(np.random.default_rng(0).integers(len(rows), size=_SAMPLES)).to(device)
    rows, cols = rows[sample], cols[sample]
    if (distance := (rows - cols).abs().median()) < _FAR * n or (unknowns := _cuthill_mckee(profile)) is None:
        return None
    places = torch.empty_like(unknowns).index_put_((unknowns,), torch.arange(n, dtype=unknowns.dtype, device=device))
    return Order(unknowns, places) if _LEAST_GAIN * (places[rows] - places[cols]).abs().median() < distance else None


def _cuthill_mckee(profile: Profile) -> Tensor | None:
    """Reversed, and on the graph of the pattern's blocks, which thus stay whole."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    block = profile.block
    starts, cols = (indices.cpu().numpy() for indices in pattern_of_blocks(profile.csr, block))
    graph = csr_array((np.ones(len(cols), bool), cols, starts), shape=(profile.height // block,) * 2)
    graph = graph + graph.T
    if np.diff(graph.indptr).max() > _MOST_NEIGHBOURS:
        return None
    nodes = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int64)
    return torch.from_numpy(block * nodes[:, None] + np.arange(block)).flatten().to(profile.csr.cols)


def in_order(profile: Profile, order: Order) -> Reordered:
    """The entries move in runs, each of which is one row of a block."""
    (starts, cols), block = profile.csr, profile.block
    (starts, cols), runs = some_rows(Csr(starts // block, cols[::block]), order.unknowns)
    cols, places = _sorted_in_rows(Csr(starts, order.places.index_select(0, cols)))
    within = torch.arange(block).to(cols)
    csr, entries = Csr(block * starts, (cols[:, None] + within).flatten()), block * runs.index_select(0, places)
    layout = kernels_for(cols.device).arrange(profile_of(csr, block=block))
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
