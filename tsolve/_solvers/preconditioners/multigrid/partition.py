"""The items of a level, such as its nodes, as one rank sees them.

A rank owns a range of the items, and reads some others, its *ghosts*. It numbers both together in their global order,
so a pattern that is sorted in one numbering is sorted in the other. One process by itself owns all, and sends nothing.
"""

import numpy as np
import torch
from torch import Tensor

from ...._kernels.indexing import expand_starts
from ...._kernels.interface import Counts
from ...._operators.ranks import ALONE, Ranks
from ...._operators.sharded.group import Group
from ...._operators.sharded.halo import Halo
from ...._sparse.indices.structure import Structure
from ..completion import sorted_structure


def starts_of(count: int, ranks: Ranks) -> Counts:
    """Where each rank's items begin if this one has that many, and where the last one's end."""
    return np.cumsum([0, *ranks.count(count * (np.arange(ranks.size) == ranks.rank))])


class Partition:
    def __init__(self, ranks: Ranks, starts: Counts, ghosts: Tensor) -> None:
        """Rank k owns items starts[k] to starts[k + 1]. `ghosts` are rising, and int64."""
        self.ranks, self.starts, self.total = ranks if ranks.size > 1 else ALONE, starts, int(starts[-1])
        self.first, self.count = int(starts[ranks.rank]), int(np.diff(starts)[ranks.rank])
        self._ghosts, self.width = ghosts, self.count + len(ghosts)
        # If all ranks see all items, one sum takes the place of a message to each.
        sees_all = not self.ranks.anywhere(self.width < self.total)
        self._halo = Halo(self.ranks, starts, ghosts) if isinstance(self.ranks, Group) and not sees_all else None
        self.below = int((ghosts < self.first).sum()) if len(ghosts) else 0
        """The ghosts that come before the rank's own items."""

    @classmethod
    def whole(cls, count: int, device: torch.device) -> "Partition":
        return cls(ALONE, np.array([0, count]), torch.empty(0, dtype=torch.int64, device=device))

    @property
    def is_whole(self) -> bool:
        return self.ranks is ALONE

    def own(self, x: Tensor, each: int = 1) -> Tensor:
        """The rank's part of (systems, width · each, …) numbers."""
        return x if self.is_whole else x[:, self.below * each : (self.below + self.count) * each].contiguous()

    def extended(self, x: Tensor, each: int = 1) -> Tensor:
        """From (systems, count · each, …) numbers to (systems, width · each, …)."""
        if self.is_whole:
            return x
        result = x.new_empty(len(x), self.width * each, *x.shape[2:])
        result[:, self.below * each : (self.below + self.count) * each] = x
        self.fill_ghosts(result.view(len(x), self.width, each * x.shape[2:].numel()))
        return result

    def fill_ghosts(self, x: Tensor) -> None:
        """In (systems, width, numbers) x."""
        end = self.below + self.count
        if self._halo is None:
            x[:, : self.below] = x[:, end:] = 0
            x.copy_(self.ranks.total(x))
            return
        ghosts = self._halo.fetch(x[:, self.below : end])()
        x[:, : self.below], x[:, end:] = ghosts[:, : self.below], ghosts[:, self.below :]

    @property
    def _visible(self) -> Tensor:
        own = torch.arange(self.first, self.first + self.count, device=self._ghosts.device)
        return torch.cat((self._ghosts[: self.below], own, self._ghosts[self.below :]))

    def with_own_columns(self, pattern: Structure) -> Structure:
        """From a pattern whose columns are numbered globally."""
        if self.is_whole:
            return pattern
        cols = torch.searchsorted(self._visible, pattern.cols.long())
        return sorted_structure(pattern.rows, cols, (pattern.shape[0], self.width))

    def with_global_columns(self, pattern: Structure) -> Structure:
        if self.is_whole:
            return pattern
        return sorted_structure(pattern.rows, self._visible[pattern.cols], (pattern.shape[0], self.total))

    def with_ghost_rows(self, pattern: Structure) -> tuple[Structure, "Partition"]:
        """From the rank's rows of a pattern, in row-major order and with global columns. The partition that comes with
        the result is that of the entries, so its `extended` brings their values."""
        if self.is_whole:
            return pattern, Partition.whole(pattern.entries, pattern.rows.device)
        starts = starts_of(pattern.entries, self.ranks)
        own = pattern.by_rows.sorting.csr.starts.long() + int(starts[self.ranks.rank])
        begins, lengths = self.extended(torch.stack((own[:-1], own.diff()), 1)[None])[0].unbind(1)
        places = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        rows = expand_starts(places, int(places[-1]))
        visible = (begins - places[:-1])[rows] + torch.arange(len(rows), device=rows.device)
        entries = Partition(self.ranks, starts, visible[(rows < self.below) | (rows >= self.below + self.count)])
        return sorted_structure(rows, entries.extended(pattern.cols[None])[0], (self.width, pattern.shape[1])), entries


def ghosts_of(pattern: Structure, further: Tensor, starts: Counts, ranks: Ranks) -> Tensor:
    """The others' nodes that the rank's rows read, those whose rows read the rank's nodes, and any of `further`. The
    second kind lets a rank make its rows of a transpose from the rows that it sees."""
    if not isinstance(ranks, Group) or ranks.size == 1:
        return further[:0].long()
    first, end, total = (int(starts[k]) for k in (ranks.rank, ranks.rank + 1, -1))
    is_outside = (pattern.cols < first) | (pattern.cols >= end)
    rows, cols = pattern.rows[is_outside].long() + first, pattern.cols[is_outside].long()
    owners = torch.searchsorted(torch.from_numpy(starts).to(cols.device), cols, right=True) - 1
    pairs = (owners * total + rows).unique()
    counts = torch.bincount(pairs // total, minlength=ranks.size).tolist()
    readers = {peer: cols.new_empty(count) for peer, count in enumerate(ranks.listed(counts)[:, ranks.rank].tolist())}
    ranks.exchange(dict(enumerate((pairs % total).split(counts))), readers)()
    return torch.cat((cols, further[(further < first) | (further >= end)].long(), *readers.values())).unique()
