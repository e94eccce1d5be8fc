"""The facts about a pattern's rows from which each device chooses its storage."""

from typing import NamedTuple

import torch
from torch import Tensor

from .indexing import Csr, expand_starts

SLICE = 32
"""The rows that sliced ELL pads to one length."""

_BLOCK_SIZES = (4, 5, 3, 2)

# Each block size is a kernel of its own to compile, which a matrix with fewer entries than this does not repay.
_FEWEST_ENTRIES_FOR_BLOCKS = 2048


class Profile(NamedTuple):
    csr: Csr
    members: int
    """The number of equal diagonal blocks that are matrices of their own."""
    longest_row: int
    sliced_entries: int
    """The entries, with the padding that sliced ELL would add."""
    block: int
    """The size of the dense, aligned, square blocks that the entries make up, or 1."""

    @property
    def height(self) -> int:
        return self.csr.starts.shape[0] - 1

    @property
    def entries(self) -> int:
        return self.csr.cols.shape[0]

    @property
    def mean_row(self) -> float:
        return self.entries / max(1, self.height)


def slice_widths(lengths: Tensor) -> Tensor:
    whole = len(lengths) // SLICE * SLICE
    widths = lengths[:whole].view(-1, SLICE).amax(1)
    return widths if whole == len(lengths) else torch.cat((widths, lengths[whole:].amax(0, keepdim=True)))


def _is_made_of_blocks(csr: Csr, lengths: Tensor, size: int) -> bool:
    by_block_row = lengths.view(-1, size)
    if not ((by_block_row == by_block_row[:, :1]).all() & (by_block_row[:, 0] % size == 0).all()):
        return False
    runs = csr.cols.view(-1, size)  # A row's columns rise, so a run whose ends are right is right throughout.
    if not ((runs[:, 0] % size == 0).all() & (runs[:, -1] - runs[:, 0] == size - 1).all()):
        return False
    rows = expand_starts(csr.starts // size, len(runs))
    in_top_row = torch.arange(len(runs), device=rows.device) - rows % size * (lengths[rows] // size)
    return torch.equal(runs[:, 0], runs[in_top_row, 0])


def profile_of(csr: Csr, members: int = 1, block: int | None = None) -> Profile:
    """`block` spares the search, if it is known."""
    lengths, entries = csr.starts.diff(), len(csr.cols)
    if entries == 0:
        return Profile(csr, members, 0, 0, 1)
    widths = slice_widths(lengths)
    longest, total = torch.stack((widths.max().long(), widths.sum())).tolist()
    sizes = _BLOCK_SIZES if entries >= _FEWEST_ENTRIES_FOR_BLOCKS else ()
    possible = (b for b in sizes if not (len(lengths) // members % b or longest % b or entries % (b * b)))
    block = block or next((size for size in possible if _is_made_of_blocks(csr, lengths, size)), 1)
    return Profile(csr, members, longest, total * SLICE, block)
