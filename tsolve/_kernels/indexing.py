"""Index arithmetic that the layouts share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# An offset may count from a row this far above the entry's own, such as the first of its tile.
_FURTHEST_ORIGIN = 32


class Csr(NamedTuple):
    """Distinct entries in row-major order. Row i holds positions starts[i] to starts[i + 1]."""

    starts: Tensor
    cols: Tensor


def expand_starts(starts: Tensor, entries: int) -> Tensor:
    """The row of each entry, from row pointers."""
    return torch.repeat_interleave(starts.diff(), output_size=entries)


def some_rows(csr: Csr, rows: Tensor) -> tuple[Csr, Tensor]:
    """Those rows in that order, and where their entries are from."""
    lengths = csr.starts.diff()[rows]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
    entries = (csr.starts[rows] - starts[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), dtype=entries.dtype, device=entries.device)
    return Csr(starts, csr.cols.index_select(0, entries)), entries


def offset_dtype(csr: Csr) -> torch.dtype:
    """The narrowest type that holds column − row for every entry.

    Two bytes do for a band of up to about 32,700, which saves a sixth of a float64 matrix's traffic
    and a quarter of a float32 one's.
    """
    rows = (csr.starts[1:] > csr.starts[:-1]).nonzero().squeeze(1)
    if rows.numel() == 0:
        return torch.int16
    below = (rows - csr.cols[csr.starts[rows]]).max()
    above = (csr.cols[csr.starts[rows + 1] - 1] - rows).max() + _FURTHEST_ORIGIN
    return torch.int16 if torch.maximum(below, above) <= torch.iinfo(torch.int16).max else csr.cols.dtype


def cut_ranges(begins: Tensor, ends: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cut each range into that many pieces of like length. Returns the range that each piece is from, and its ends."""
    owner, firsts = torch.repeat_interleave(counts.long()), counts.cumsum(0) - counts
    number, lengths = torch.arange(len(owner), device=owner.device) - firsts[owner], (ends - begins)[owner]
    low, high = (begins[owner] + (lengths * k // counts[owner]).to(begins.dtype) for k in (number, number + 1))
    return owner, low, high


def as_systems(shape: Sequence[int]) -> tuple[int, ...]:
    """The (systems, n, columns) that a dense operand of this shape stands for."""
    return tuple(shape) if len(shape) == 3 else (1, *shape, 1)[:3]


def product_shape(shape: Sequence[int], height: int) -> tuple[int, ...]:
    return (shape[0], height, shape[2]) if len(shape) == 3 else (height, *shape[1:])
