"""A Krylov method whose products the host calls for, with one kernel for all that lies between two of them.

It serves operators and preconditioners that no compiled loop can apply: the user's functions, a `Solver`, and matrices
that span several ranks. The scalars stay in the table that a compiled loop would have.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._kernels import kernels_for, plain, resolved
from ..._kernels.interface import MOST_PASSES, SUMS_WIDTH, Pass
from ..._operators.functions import LinearMap, OnEachTask, identity
from ..._operators.ranks import ALONE, Ranks

Step = Callable[[int], None]
"""step(parity) takes one step, given the number of earlier ones modulo 2. It keeps nothing on the host, so that two
steps can be replayed."""


class Passes:
    """Queues the passes of one solve until a product needs them, and keeps the sums that each hands to the next."""

    def __init__(self, state: Tensor, x: Tensor, r: Tensor, ranks: Ranks) -> None:
        self.state, self._sums, self._ranks = state, state.new_zeros(*state.shape[:2], SUMS_WIDTH), ranks
        self.r, self._one_vector = r, r[0, 0] if r.shape[:2] == (1, 1) else None
        self.written = [x, r, state, self._sums]
        """All that a step leaves to the next."""
        prepare = kernels_for(state.device).FUSED_PASSES
        assert prepare is not None
        self._run = prepare(state, self._sums, r)
        self._queue: list[tuple[Pass, tuple[Tensor, ...]]] = []

    def new_vector(self) -> Tensor:
        """Zeros, for the method's own use."""
        self.written.append(torch.zeros_like(self.r))
        return self.written[-1]

    def queue(self, code: Pass, *vectors: Tensor) -> None:
        if len(self._queue) == MOST_PASSES:
            self.flush()
        self._queue.append((code, vectors))

    def flush(self) -> None:
        calls, self._queue = self._queue, []
        if calls:
            self._run(calls)

    def discard(self) -> None:
        """Forget the passes of a step that was interrupted."""
        self._queue = []

    def apply(self, linear_map: LinearMap, vectors: Tensor, *, keep: bool = False) -> Tensor:
        """The product. A function of the user's may return the same buffer each time, so unless the result is to be
        kept, it is valid only until the next product."""
        if linear_map is identity:
            return vectors
        if type(linear_map) is not OnEachTask or self._one_vector is None:
            self.flush()
            return resolved(linear_map(vectors))
        # The function's own copy is made with the other passes, which saves a launch.
        self.queue(Pass.COPY, vectors, argument := torch.empty_like(self._one_vector))
        self.flush()
        image = plain(linear_map.on_own_vector(argument))
        if type(image) is not Tensor:  # A subclass may only wrap its memory.
            image = torch.empty_like(self._one_vector).copy_(image)
        if keep:
            self.queue(Pass.COPY, image, image := torch.empty_like(self.r))
        return image

    def reduce(self) -> None:
        """Complete the sums over the ranks."""
        if self._ranks is not ALONE:
            self.flush()
            self._ranks.total(self._sums)

    def inner_products(self, a: Tensor, b: Tensor, *, have_squares: bool = False) -> None:
        """aᴴb and aᴴa, over all ranks. `have_squares` says that the last pass left them for the case that b is a."""
        if not (have_squares and b is a):
            self.queue(Pass.INNER_PRODUCTS, a, b)
        self.reduce()
