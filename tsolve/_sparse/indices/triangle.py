"""One triangle of a square pattern, as the dependencies of a substitution."""

import torch

from ..._kernels.indexing import Csr, expand_starts
from ..._kernels.interface import MISSING_PIVOT, UNIT_PIVOT, Triangle


def triangle_of(csr: Csr, order: torch.Tensor | None, *, upper: bool, unit: bool) -> Triangle:
    """`order` says where each entry's value is, or is None if the values are in the entries' order."""
    starts, cols = csr
    rows, dtype = expand_starts(starts, len(cols)), cols.dtype
    sources = torch.arange(len(cols), dtype=dtype, device=cols.device) if order is None else order
    pivots = starts.new_full((len(starts) - 1,), UNIT_PIVOT if unit else MISSING_PIVOT)
    if not unit:
        on_diagonal = (rows == cols).nonzero().squeeze(1)
        pivots[rows[on_diagonal]] = sources[on_diagonal]

    kept = (cols > rows if upper else cols < rows).nonzero().squeeze(1)
    bounds = torch.searchsorted(kept, starts.long()).to(dtype)
    if upper:  # Backwards, so that the unknowns which are solved last come last.
        kept, bounds = kept.flip(0), len(kept) - bounds
    begins, ends = (bounds[1:], bounds[:-1]) if upper else (bounds[:-1], bounds[1:])
    return Triangle(begins, ends, cols[kept], sources[kept], pivots, upper)
