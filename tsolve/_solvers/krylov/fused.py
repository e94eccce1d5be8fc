"""A Krylov method whose products the host calls for, with one kernel for all that lies between two of them.

It serves operators and preconditioners that no compiled loop can apply: the user's functions, a `Solver`, and matrices
that span several ranks. The scalars stay in the table that a compiled loop would have.
"""

from collections.abc import Iterator

from torch import Tensor

from ..._kernels import kernels_for, resolved
from ..._kernels.interface import RUNNING, STATUS, SUMS_WIDTH, Mask
from ..._operators.ranks import Ranks


class Passes:
    """Runs the passes of one solve, and keeps the sums that each hands to the next."""

    def __init__(self, state: Tensor, ranks: Ranks) -> None:
        self._kernels, self._state, self._ranks = kernels_for(state.device), state, ranks
        self._sums = state.new_zeros(*state.shape[:2], SUMS_WIDTH)

    def __call__(self, name: str, *vectors: Tensor) -> None:
        """Only the method's own vectors are written to, and those are resolved already."""
        assert self._kernels.FUSED_PASS is not None
        self._kernels.FUSED_PASS(name, self._state, self._sums, *map(resolved, vectors))

    def reduce(self) -> None:
        """Complete the sums over the ranks."""
        self._ranks.total(self._sums)

    def inner_products(self, a: Tensor, b: Tensor, *, have_squares: bool = False) -> None:
        """aᴴb and aᴴa, over all ranks. `have_squares` says that the last pass left them for the case that b is a."""
        if not (have_squares and b is a):
            self("inner_products", a, b)
        self.reduce()

    def advance(self, steps: Iterator[None], count: int, finished: Mask | None) -> None:
        """As `Loop.advance`."""
        for _ in zip(range(count), steps, strict=False):
            if RUNNING not in self._kernels.read(self._state)[0][..., STATUS]:
                return
