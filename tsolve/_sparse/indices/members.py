"""A batch whose members have different patterns, as one block-diagonal matrix."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .structure import Structure


class Coordinates(NamedTuple):
    """The arguments of `Structure.from_coordinates`."""

    rows: Tensor
    cols: Tensor
    shape: tuple[int, int]
    members: int = 1

    def describes(self, structure: Structure) -> bool:
        if (self.shape, self.members, len(self.rows)) != (structure.shape, structure.members, structure.entries):
            return False
        return torch.equal(self.cols, structure.cols) and torch.equal(self.rows, structure.rows)


def join(member: Tensor, rows: Tensor, cols: Tensor, count: int, height: int, width: int) -> Coordinates:
    """From indices within `count` members. The whole may need 64 bits where no member does."""
    member = member.long()
    return Coordinates(member * height + rows, member * width + cols, (count * height, count * width), count)


def split(rows: Tensor, cols: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's member, and its row and column there."""
    height, width = max(height, 1), max(width, 1)
    return rows // height, rows % height, cols % width


def unravel(member: Tensor, batch: Sequence[int]) -> list[Tensor]:
    """Each member's index along each of the batch's dimensions."""
    return [member // max(math.prod(batch[axis + 1 :]), 1) % max(size, 1) for axis, size in enumerate(batch)]


def split_compressed(starts: Tensor, cols: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From the whole's CSR indices to torch's batched ones."""
    *batch, height, width = shape
    count = math.prod(batch)
    first_rows = torch.arange(count, device=starts.device).unsqueeze(1) * height
    starts = starts[first_rows + torch.arange(height + 1, device=starts.device)]
    starts = starts - starts[:, :1]
    entries = len(cols) // max(count, 1)
    if bool((starts[:, -1] != entries).any()):
        fewest, most = torch.aminmax(starts[:, -1])
        raise ValueError(
            f"torch's compressed layouts need as many entries in each member of a batch, but these have from "
            f"{int(fewest)} to {int(most)}: use torch.sparse_coo"
        )
    return starts.view(*batch, height + 1), (cols % max(width, 1)).view(*batch, entries)
