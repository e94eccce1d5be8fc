"""Read a matrix at the entries of another pattern."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import derived
from .positions import can_be_numbered, distinct_entries, flattened
from .structure import Structure


class _Picks(NamedTuple):
    indices: Tensor | None
    """For each entry of the target, which distinct entry of the source it is. None if they are the same."""
    padded: bool
    """Whether some are missing from the source, and point one past its end."""


def _picks(target: Structure, source: Structure) -> _Picks:
    (rows, cols), target_cols, shape = distinct_entries(source), target.cols, target.shape
    if not can_be_numbered(shape):  # Only the columns that are in use need a number.
        in_use, ranks = torch.cat((cols, target_cols)).unique(return_inverse=True)
        cols, target_cols, shape = ranks[: len(cols)], ranks[len(cols) :], (shape[0], len(in_use))
    wanted, present = flattened(target.rows, target_cols, shape), flattened(rows, cols, shape)
    if torch.equal(wanted, present):
        return _Picks(None, False)
    indices = torch.searchsorted(present, wanted)
    found = torch.nn.functional.pad(present, (0, 1), value=-1)[indices] == wanted
    return _Picks(indices.where(found, len(present)).to(source.rows.dtype), not bool(found.all()))


@dataclass(frozen=True)
class Resampling:
    """Each entry of the target gets the sum of the source's entries at its position, or zero if there is none.

    The adjoint is the same map with the two exchanged. Both only gather, so neither needs atomics.
    """

    target: Structure
    source: Structure

    def adjoint(self) -> "Resampling":
        return Resampling(self.source, self.target)

    def apply(self, values: Tensor) -> Tensor:
        """From (systems, source entries) to a new tensor. On one structure it is the identity, duplicates or not."""
        if self.target.by_rows is self.source.by_rows:
            return values.clone(memory_format=torch.contiguous_format)
        indices, padded = derived.once(_picks, self.target, self.source)
        sums = self.source.by_rows.gather(values.float() if values.element_size() == 2 else values).to(values.dtype)
        if indices is None:
            return sums.clone() if self.source.by_rows.sorting.order is None else sums
        return self.source.by_rows.take(torch.nn.functional.pad(sums, (0, 1)) if padded else sums, indices)
