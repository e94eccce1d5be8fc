"""Take the steps of a method in fused passes. On a GPU the host cannot keep up with short kernels, so a long run is
replayed as a graph if its functions can be captured."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..._kernels import kernels_for
from ..._kernels.interface import ESTIMATE, RUNNING, STATUS, TOLERANCE, Mask, Reals
from ..._operators.functions import rounding_allowance
from .fused import Passes, Step
from .monitor import POLL_INTERVAL

# To record and check a graph takes about as long as this many steps, so a run gets one only if more seem to be left.
_STEPS_FOR_A_GRAPH = 10

# The first look at the state comes after this many steps.
_FIRST_STEPS = 4

# Replayed steps are cheap beside a look at the state. So the looks get rarer, down to one in this many steps.
_MOST_REPLAYED = 64

# On a longer vector a kernel outlasts its launch, so a graph would save nothing.
_MOST_BYTES_FOR_A_GRAPH = 2**24


def _is_far_from_done(state: Reals, taken: int) -> bool:
    """Whether a task would outlast the recording of a graph, if its residual went on falling at its mean rate.

    For the identity plus a matrix of low rank, the residual stalls for a few steps and then drops at once. So at the
    first look, one that has not yet halved shows no rate. The estimate is its square, relative to the start.
    """
    estimate = state[..., ESTIMATE]
    has_rate = (state[..., STATUS] == RUNNING) & ((estimate < 0.25) | (taken > _FIRST_STEPS))
    return bool((has_rate & (estimate ** (1 + _STEPS_FOR_A_GRAPH / taken) > state[..., TOLERANCE])).any())


class Stepper:
    def __init__(self, passes: Passes, step: Step, budget: int) -> None:
        self._passes, self._step, self._budget, self._taken = passes, step, budget, 0
        self._kernels, r = kernels_for(passes.state.device), passes.r
        self._may_record = self._kernels.RECORD is not None and r[0, 0].nbytes <= _MOST_BYTES_FOR_A_GRAPH
        self._replay: Callable[[], None] | None = None

    def advance(self, count: int, finished: Mask | None) -> None:
        """As `Loop.advance`. Steps beyond a task's last leave it as it is, so `finished` is not needed."""
        last, interval = min(self._taken + count, self._budget), POLL_INTERVAL if self._kernels.IS_ASYNCHRONOUS else 1
        while self._taken < last:
            if self._replay is None:
                self._take(min(interval, max(_FIRST_STEPS, self._taken), last - self._taken))
            else:
                steps = min(max(interval, self._taken // 2), _MOST_REPLAYED, last - self._taken)
                for _ in range(0, steps, 2):
                    self._replay()
                    self._taken += 2
            (state,) = self._kernels.read(self._passes.state)
            if RUNNING not in state[..., STATUS]:
                return
            if self._may_record and last - self._taken >= _STEPS_FOR_A_GRAPH and _is_far_from_done(state, self._taken):
                self._may_record, self._replay = False, self._recorded()

    def _take(self, count: int) -> None:
        for _ in range(count):
            self._step(self._taken % 2)
            self._taken += 1
        self._passes.flush()

    def _recorded(self) -> Callable[[], None] | None:
        """A graph that takes two steps, if there is one.

        A capture can succeed and yet miss work, such as another library's on a stream of its own. So the host and the
        graph both take the next two steps, from the same vectors, and must arrive at the same scalars.
        """
        written, state, parity = self._passes.written, self._passes.state, self._taken % 2

        def two_steps() -> None:
            self._step(parity)
            self._step(1 - parity)
            self._passes.flush()

        assert self._kernels.RECORD is not None
        before = [tensor.clone() for tensor in written]
        if (replay := self._kernels.RECORD(two_steps, state.device)) is not None:
            expected = state.clone()
            _copy(written, before)
            replay()
            replayed, by_host = self._kernels.read(state, expected)
            if np.allclose(replayed, by_host, rtol=rounding_allowance(written[0].dtype), atol=0, equal_nan=True):
                self._taken += 2
                return replay
        self._passes.discard()
        _copy(written, before)
        return None


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
