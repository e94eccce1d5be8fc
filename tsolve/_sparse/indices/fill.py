"""Where the product of two sparse matrices has entries."""

import itertools

import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from .members import Coordinates
from .positions import distinct_entries, flattened, scipy_graph, unflattened
from .structure import Structure

# Each multiplication of a chunk takes about 50 bytes while the chunk is sorted.
_CHUNK = 2**23


def by_scipy(a: Structure, b: Structure, members: int) -> Coordinates:
    """Gustavson's algorithm on the host. Booleans cannot cancel, so SciPy drops nothing."""
    product = scipy_graph(a) @ scipy_graph(b)
    product.sort_indices()
    starts, cols = torch.from_numpy(product.indptr), torch.from_numpy(product.indices)
    return Coordinates(expand_starts(starts, len(cols)), cols, (a.shape[0], b.shape[1]), members)


def by_sorting(a: Structure, b: Structure, members: int, chunk: int = _CHUNK) -> Coordinates:
    """On any device: list the position of each multiplication, a few rows at a time, and drop the repeats.

    A row is never split, so a chunk may exceed its size by as many multiplications as b has entries.
    """
    shape, (rows, inner), (b_starts, b_cols) = (a.shape[0], b.shape[1]), distinct_entries(a), b.by_rows.sorting.csr
    lengths = b_starts.diff()[inner].long()
    before = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    a_starts = a.by_rows.sorting.csr.starts
    marks = torch.arange(0, int(before[-1]) + 1, chunk, device=rows.device)
    cuts = [*a_starts[torch.searchsorted(before[a_starts], marks)].tolist(), len(rows)]

    def positions(first: int, last: int) -> Tensor:
        entry = first + torch.repeat_interleave(lengths[first:last])
        step = torch.arange(len(entry), device=rows.device) + before[first] - before[entry]
        return flattened(rows[entry], b_cols[b_starts[inner[entry]] + step], shape).unique()

    return unflattened(torch.cat(list(itertools.starmap(positions, itertools.pairwise(cuts)))), shape, members)
