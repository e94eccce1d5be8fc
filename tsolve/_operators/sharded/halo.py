"""Which elements of a vector each rank needs of the others, and their exchange in both directions."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..._kernels import resolved
from ..._kernels.interface import Counts
from .group import Group


class Halo:
    """A *ghost* is an element that this rank reads and another owns. Vectors are (systems, n, columns), with any
    strides. In a message the rows come first, so that each neighbour's part is contiguous."""

    def __init__(self, group: Group, starts: Counts, ghosts: Tensor) -> None:
        """Rank k owns rows starts[k] to starts[k + 1]. `ghosts` are rising int64 rows of other ranks."""
        self.group, self.ghosts = group, ghosts
        wanted = np.diff(np.searchsorted(ghosts.cpu().numpy(), starts))
        self._owners = {peer: count for peer, count in enumerate(wanted.tolist()) if count}
        asked = enumerate(group.listed(wanted)[:, group.rank].tolist())
        requests = {peer: ghosts.new_empty(count) for peer, count in asked if count}
        group.exchange(self._by_owner(ghosts), requests)()
        self._readers = {peer: rows - int(starts[group.rank]) for peer, rows in requests.items()}

    def _by_owner(self, message: Tensor) -> dict[int, Tensor]:
        return dict(zip(self._owners, message.split(list(self._owners.values())), strict=True))

    def fetch(self, x: Tensor) -> Callable[[], Tensor]:
        """Start to bring in the ghosts of x. Returns the call that waits for them."""
        by_row = x.transpose(0, 1)
        ghosts = x.new_empty(len(self.ghosts), *by_row.shape[1:])
        outgoing = {peer: resolved(by_row[rows]) for peer, rows in self._readers.items()}
        wait = self.group.exchange(outgoing, self._by_owner(ghosts))

        def arrived() -> Tensor:
            wait()
            return ghosts.transpose(0, 1)

        return arrived

    def give_back(self, terms: Tensor) -> Callable[[Tensor], None]:
        """The adjoint: start to send a term for each ghost to its owner. Returns the call that waits for the terms of
        this rank's rows and adds them to a vector, in the order of the ranks."""
        by_row = resolved(terms.transpose(0, 1))
        incoming = {peer: terms.new_empty(len(rows), *by_row.shape[1:]) for peer, rows in self._readers.items()}
        wait = self.group.exchange(self._by_owner(by_row), incoming)

        def add_to(y: Tensor) -> None:
            wait()
            for peer, rows in self._readers.items():
                y.transpose(0, 1)[rows] += incoming[peer]

        return add_to
