"""Index arithmetic that the layouts share."""

import torch
from torch import Tensor

from .interface import Csr


def expand_starts(starts: Tensor, entries: int) -> Tensor:
    """The row of each entry, from row pointers."""
    return torch.repeat_interleave(starts.diff(), output_size=entries)


def offset_dtype(csr: Csr) -> torch.dtype:
    """The narrowest type that holds column − row for every entry.

    Two bytes do for any band up to 32,767 wide, which saves a sixth of a float64 matrix's traffic
    and a quarter of a float32 one's.
    """
    rows = csr.starts.diff().nonzero().squeeze(1)
    if rows.numel() == 0:
        return torch.int16
    below = (rows - csr.cols[csr.starts[rows]]).max()
    above = (csr.cols[csr.starts[rows + 1] - 1] - rows).max()
    return torch.int16 if torch.maximum(below, above) <= torch.iinfo(torch.int16).max else csr.cols.dtype
