"""A batch whose members have different patterns.

It is stored as one block-diagonal matrix of equal blocks, and values of shape (copies, entries) give several copies of
that whole. Products and substitution work on the whole, with the members' vectors one below the other. A solver sees
copies × members separate systems. Every conversion between the two views is in this file.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .sorting import row_major_order, strictly_ordered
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


def in_row_major_order(entries: Coordinates) -> Coordinates:
    if strictly_ordered(entries.rows, entries.cols):
        return entries
    order = row_major_order(entries.rows, entries.cols)
    return entries._replace(rows=entries.rows[order], cols=entries.cols[order])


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


def stacked(vectors: Tensor, copies: int, members: int) -> Tensor:
    """From (systems, n, columns) to the whole's (copies, members · n, columns)."""
    return vectors.reshape(copies, members * vectors.shape[1], vectors.shape[2])


def unstacked(vectors: Tensor, systems: int, n: int) -> Tensor:
    return vectors.reshape(systems, n, vectors.shape[2])


def on_each_system(apply: Callable[[Tensor], Tensor], members: int, vectors: Tensor) -> Tensor:
    """Apply a block-diagonal map of (copies, columns, members · n) vectors to (systems, columns, n) ones."""
    vectors = vectors.where(vectors.isfinite(), 0)  # A failed member must not spread its NaN to the others.
    whole = vectors.unflatten(0, (-1, members)).transpose(1, 2).flatten(2).contiguous()
    return apply(whole).unflatten(2, (members, -1)).transpose(1, 2).reshape(vectors.shape)


def entry_bounds(structure: Structure) -> Tensor:
    """Where each member's distinct entries start in row-major order, and where the last one's end."""
    return structure.by_rows.sorting.csr.starts[:: structure.n]


def at_entries(structure: Structure, of_systems: Tensor) -> Tensor:
    """From a number for each system to a tensor that broadcasts to the distinct values in row-major order."""
    if structure.members == 1:
        return of_systems[:, None]
    counts, total = entry_bounds(structure).diff(), len(structure.by_rows.sorting.csr.cols)
    return of_systems.view(-1, structure.members).repeat_interleave(counts, 1, output_size=total)


def any_entry(structure: Structure, mask: Tensor) -> Tensor:
    """From a mask of the distinct values in row-major order to one of the systems."""
    if structure.members == 1:
        return mask.any(1)
    return (torch.nn.functional.pad(mask.cumsum(1), (1, 0))[:, entry_bounds(structure)].diff() > 0).flatten()


def one_system(structure: Structure, values: Tensor, system: int) -> tuple[Structure, Tensor]:
    """Its own pattern and values, in the order given."""
    if structure.members == 1:
        return structure, values[system]
    (copy, member), n = divmod(system, structure.members), structure.n
    own = (structure.rows // n == member).nonzero().squeeze(1)
    return Structure.from_coordinates(structure.rows[own] % n, structure.cols[own] % n, (n, n)), values[copy, own]


def split_csr(starts: Tensor, cols: Tensor, members: int) -> list[tuple[Tensor, Tensor, slice]]:
    """Each square member's own CSR indices, and its part of the whole's values."""
    if members == 1:
        return [(starts, cols, slice(None))]
    n = (len(starts) - 1) // members
    parts = itertools.starmap(slice, itertools.pairwise(starts[::n].tolist()))
    return [(starts[k * n : (k + 1) * n + 1] - part.start, cols[part] - k * n, part) for k, part in enumerate(parts)]
