"""The processes among which a vector's rows are shared out.

Every branch in the solvers rests on what these methods return, which is the same on all ranks. So
all take the same steps, and meet in the same calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._kernels.interface import Mask

Terms = dict[str, object]
"""What the ranks of a call must have in common, each under the name that an error gives it."""


class Ranks:
    """One process by itself, as in every solve that is not distributed. `Group` is several."""

    rank, size = 0, 1

    def total(self, terms: Tensor) -> Tensor:
        """The sum over the ranks. May overwrite the terms."""
        return terms

    def count(self, numbers: ArrayLike) -> NDArray[Any]:
        """The same for numbers on the host."""
        return np.asarray(numbers)

    def first(self, text: str | None) -> str | None:
        """That of the lowest rank that has one."""
        return text

    @contextmanager
    def together(self) -> Iterator[Terms]:
        """For work without communication. If it raises on one rank, or the terms that it fills in differ from one rank
        to another, it raises on all."""
        yield {}

    def anywhere(self, flags: ArrayLike) -> Mask:
        return self.count(flags) > 0

    def gathered(self, own: Tensor) -> Tensor:
        """Each rank's tensor, one after another along a new first dimension."""
        table = own.new_zeros(self.size, *own.shape)
        table[self.rank] = own
        return self.total(table)

    def any_row(self, mask: Tensor) -> Mask:
        """For each vector of a (..., n) mask, whether it holds in some row."""
        return self.anywhere(mask.any(-1).cpu().numpy())

    def largest(self, vectors: Tensor) -> Tensor:
        """The greatest modulus in each of (..., n) vectors."""
        moduli = vectors.abs()
        own = moduli.amax(-1) if moduli.shape[-1] else moduli.sum(-1)
        return own if self.size == 1 else self.gathered(own).amax(0)

    def first_row(self, mask: Tensor) -> int | None:
        """The first row in which an (n,) mask holds, counted through all ranks."""
        found = mask.nonzero()
        own = torch.tensor([len(mask), int(found[0]) if len(found) else -1], device=mask.device)
        before = 0
        for rows, row in self.gathered(own).tolist():
            if row >= 0:
                return before + row
            before += rows
        return None


ALONE = Ranks()
