"""A Krylov method whose products the host calls for, with one kernel for all that lies between two of them.

It serves operators and preconditioners that no compiled loop can apply: the user's functions, a `Solver`, and matrices
that span several ranks. The scalars stay in the table that a compiled loop would have.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._kernels import kernels_for, resolved
from ..._kernels.interface import RUNNING, STATUS, SUMS_WIDTH, Mask
from ..._operators.functions import rounding_allowance
from ..._operators.ranks import Ranks
from .monitor import POLL_INTERVAL

Step = Callable[[int], None]
"""step(parity) takes one step, given the number of earlier ones modulo 2. It keeps nothing on the host, so that two
steps can be replayed."""

# To record and check a graph takes about as long as this many steps, so a run gets one only if it is longer.
_STEPS_FOR_A_GRAPH = 8

# Replayed steps are cheap beside a look at the state. So the looks get rarer, down to one in this many steps.
_MOST_REPLAYED = 64

# On a longer vector a kernel outlasts its launch, so a graph would save nothing.
_MOST_BYTES_FOR_A_GRAPH = 2**24


class Passes:
    """Runs the passes of one solve, and keeps the sums that each hands to the next."""

    def __init__(self, state: Tensor, x: Tensor, r: Tensor, ranks: Ranks) -> None:
        self.state, self._sums, self._ranks = state, state.new_zeros(*state.shape[:2], SUMS_WIDTH), ranks
        self.written = [r, x, state, self._sums]
        """All that a step leaves to the next."""
        prepare = kernels_for(state.device).FUSED_PASSES
        assert prepare is not None
        self._run = prepare(state, self._sums, r)

    def new_vector(self) -> Tensor:
        """Zeros, for the method's own use."""
        self.written.append(torch.zeros_like(self.written[0]))
        return self.written[-1]

    def __call__(self, name: str, *vectors: Tensor) -> None:
        """Only the method's own vectors are written to, and those are resolved already."""
        self._run(name, *map(resolved, vectors))

    def reduce(self) -> None:
        """Complete the sums over the ranks."""
        self._ranks.total(self._sums)

    def inner_products(self, a: Tensor, b: Tensor, *, have_squares: bool = False) -> None:
        """aᴴb and aᴴa, over all ranks. `have_squares` says that the last pass left them for the case that b is a."""
        if not (have_squares and b is a):
            self("inner_products", a, b)
        self.reduce()


class Stepper:
    """Takes the steps of one solve. On a GPU the host cannot keep up with short kernels, so a long run is replayed as
    a graph if its functions can be captured."""

    def __init__(self, passes: Passes, step: Step, budget: int) -> None:
        self._passes, self._step, self._budget, self._taken = passes, step, budget, 0
        self._kernels, r = kernels_for(passes.state.device), passes.written[0]
        self._may_record = self._kernels.RECORD is not None and r[0, 0].nbytes <= _MOST_BYTES_FOR_A_GRAPH
        self._replay: Callable[[], None] | None = None

    def advance(self, count: int, finished: Mask | None) -> None:
        """As `Loop.advance`. Steps beyond a task's last leave it as it is."""
        last, interval = min(self._taken + count, self._budget), POLL_INTERVAL if self._kernels.IS_ASYNCHRONOUS else 1
        while self._taken < last:
            if self._may_record and min(self._taken, last - self._taken) >= _STEPS_FOR_A_GRAPH:
                self._may_record, self._replay = False, self._recorded()
            if self._replay is None:
                self._take(min(interval, last - self._taken))
            else:
                for _ in range(0, min(max(interval, self._taken // 2), _MOST_REPLAYED, last - self._taken), 2):
                    self._replay()
                    self._taken += 2
            if RUNNING not in self._kernels.read(self._passes.state)[0][..., STATUS]:
                return

    def _take(self, count: int) -> None:
        for _ in range(count):
            self._step(self._taken % 2)
            self._taken += 1

    def _recorded(self) -> Callable[[], None] | None:
        """A graph that takes two steps, if there is one.

        A capture can succeed and yet miss work, such as another library's on a stream of its own. So the host and the
        graph both take the next two steps, from the same vectors, and must arrive at the same scalars.
        """
        written, state, parity = self._passes.written, self._passes.state, self._taken % 2

        def two_steps() -> None:
            self._step(parity)
            self._step(1 - parity)

        assert self._kernels.RECORD is not None
        if (replay := self._kernels.RECORD(two_steps, state.device)) is None:
            return None
        before = [tensor.clone() for tensor in written]
        two_steps()
        expected = state.clone()
        _copy(written, before)
        replay()
        replayed, by_host = self._kernels.read(state, expected)
        if np.allclose(replayed, by_host, rtol=rounding_allowance(written[0].dtype), atol=0, equal_nan=True):
            self._taken += 2
            return replay
        _copy(written, before)
        return None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
