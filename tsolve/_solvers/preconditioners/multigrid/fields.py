"""Which unknowns belong to one node, and which field each stands for, such as the displacement along x.

A node has a *slot* for each field. Slot s belongs to node s // block, and is empty if an unknown was deleted.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._kernels.indexing import Csr
from ...._operators.stored import StoredOperator
from ...._torch.untracked import untracked
from .partition import starts_of

# Shorter rows, on average, are those of one field's stencil.
_SHORTEST_ROWS = 8

# The shares of the rows that must fit a numbering for it to count, and for no other to be tried.
_LIKELY, _CERTAIN = 0.5, 0.97

_MOST_FIELDS = 6


class Arrangement(Enum):
    BY_NODE = "x₀, y₀, x₁, y₁, …"
    BY_FIELD = "x₀, x₁, …, y₀, y₁, …"
    RAGGED = "by node, with some unknowns deleted"


class Numbering(NamedTuple):
    block: int
    arrangement: Arrangement = Arrangement.BY_NODE

    def slots(self, A: StoredOperator) -> Tensor:
        """Of each of the rank's unknowns. A node that two ranks share counts as one with empty slots on each."""
        n, block = A.given.shape[0], self.block
        index = torch.arange(n, device=A.given.rows.device)
        if self.arrangement is Arrangement.BY_NODE:
            return index + int(starts_of(n, A.ranks)[A.ranks.rank]) % block
        if self.arrangement is Arrangement.BY_FIELD:
            return index % (n // block) * block + index // (n // block)
        place = _places_in_runs(A.given.by_rows.sorting.csr) % block
        return ((place == 0).cumsum(0) - 1) * block + place

    def fields(self, A: StoredOperator) -> Tensor:
        """Of each unknown. The pattern cannot tell which ones a ragged node lacks. But if all neighbours move along one
        axis, they pull a node mostly along that axis. A second round serves nodes with no whole neighbour."""
        slots, block = self.slots(A), self.block
        fields = slots % block
        if self.arrangement is not Arrangement.RAGGED:
            return fields
        is_known = torch.bincount(slots // block)[slots // block] == block
        for _ in range(2):
            shifts = (fields == torch.arange(block, device=slots.device)[:, None]) & is_known
            pulls = A(shifts.to(A.like.dtype).expand(len(A.like), -1, -1)) / A.packed.diagonal[:, None]
            strongest, along = pulls.real.nan_to_num(0, 0, 0).sum(0).min(0)
            fields, is_known = fields.where(is_known | (strongest >= 0), along), is_known | (strongest < 0)
        return fields


def _places_in_runs(csr: Csr) -> Tensor:
    """For each row, how many just before it begin and end at the same columns. Zeros that were dropped in between do
    not matter then."""
    starts, cols = csr
    index, padded = torch.arange(len(starts) - 1, device=cols.device), torch.nn.functional.pad(cols, (0, 1))
    ends = torch.stack((padded[starts[:-1]], padded[starts[1:] - 1]))
    return index - index.masked_fill((ends == ends.roll(1, 1)).all(0), 0).cummax(0).values


def _rows_that_fit(A: StoredOperator, numbering: Numbering) -> int:
    """Those in whole nodes whose rows all begin at one node and end at one node. A unit row says nothing against it."""
    (starts, cols), block = A.given.by_rows.sorting.csr, numbering.block
    nodes, rows = numbering.slots(A) // block, (starts.diff() > 1).nonzero().squeeze(1)
    first, last = cols[starts[rows]].long(), cols[starts[rows + 1] - 1].long()
    # By field, the two halves of one field's grid would also pass that test. So there the very columns must agree.
    if numbering.arrangement is not Arrangement.BY_FIELD:
        first, last = nodes[first], nodes[last]
    ends = first * (len(nodes) + 1) + last
    zeros = torch.zeros_like(sizes := torch.bincount(nodes))
    low, high = (zeros.scatter_reduce(0, nodes[rows], ends, way, include_self=False) for way in ("amin", "amax"))
    return block * int(((low == high) & (sizes == block)).sum())


def likely_numbering(A: StoredOperator) -> Numbering | None:
    """That of several fields, if the pattern looks like theirs. It need not hold the zeros within a block."""
    if Numbering not in (kept := A.given.by_rows.kept):
        with untracked(A.given.rows.device):
            kept[Numbering] = _best_numbering(A)
    return kept[Numbering]


def _best_numbering(A: StoredOperator) -> Numbering | None:
    csr, ranks, n = A.given.by_rows.sorting.csr, A.ranks, A.n
    if ranks.size == 1 and (block := A.given.by_rows.profile.block) > 1:
        return Numbering(block)
    if ranks.count(len(csr.cols)) < _SHORTEST_ROWS * n:
        return None

    def share(numbering: Numbering) -> float:
        return float(ranks.count(_rows_that_fit(A, numbering))) / n

    shares = {Numbering(block): share(Numbering(block)) for block in (3, 2) if n % block == 0}
    if max(shares.values(), default=0) < _CERTAIN:
        places = _places_in_runs(csr).clamp(max=_MOST_FIELDS)
        at_least = ranks.count(torch.bincount(places, minlength=_MOST_FIELDS + 1).cpu().numpy())
        # The length of run that holds the most rows.
        usual_run = 1 + int(np.argmax(-np.diff(at_least) * np.arange(1, _MOST_FIELDS + 1)))
        others = [Numbering(usual_run, Arrangement.RAGGED)] if usual_run > 1 else []
        others += [Numbering(block, Arrangement.BY_FIELD) for block in (3, 2) if n % block == 0 and ranks.size == 1]
        shares |= {numbering: share(numbering) for numbering in others}
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best is not None and shares[best] >= _LIKELY else None
