"""Bring results from a device to the host with a single wait.

Set-up makes some decisions from the values, such as whether A is symmetric. To wait for each would leave a GPU idle. In
a training loop they seldom change, so a pattern remembers them, and the next solve assumes the same. The numbers
behind each assumption are read together with the solve's result. If one was wrong, the solve is repeated without
assumptions, so no result depends on earlier calls.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._torch.capture import NOT_WARMED_UP, refuse_capture
from . import kernels_for
from .interface import Reals

# A pattern remembers this many outcomes of a decision, and the last few must agree before one is assumed.
_REMEMBERED, _TO_AGREE = 6, 3


def _is_set(flag: Reals) -> int:
    return int(flag.item())


class WrongAssumption(Exception):
    """All that was computed through this Reader must be discarded."""


class Reader:
    """All reads of one set-up and its solves. It lives as long as that set-up."""

    def __init__(self, device: torch.device, memory: dict[Any, Any], *, may_assume: bool) -> None:
        """`memory` lives as long as the pattern."""
        self._device, self._kernels, self._memory = device, kernels_for(device), memory
        self._may_assume, self.is_capturing = may_assume, self._kernels.is_capturing(device)
        self._assumed: list[tuple[Hashable, Tensor, Callable[[Reals], int], int]] = []
        self._postponed: list[tuple[Hashable, Callable[[], Tensor], int]] = []

    def read(self, *tables: Tensor) -> list[Reals]:
        """Contiguous float64 tensors, as arrays that the caller must not change."""
        if self.is_capturing:
            refuse_capture(self._device, "the host would have to read a result of the device")
        while self._postponed:
            key, condition, assumed = self._postponed.pop(0)
            self._assumed.append((key, condition().double(), _is_set, assumed))
        if not self._assumed:
            return self._kernels.read(*tables)
        distinct = {id(table): table for _, table, _, _ in self._assumed}
        arrays = self._kernels.read(*tables, *distinct.values())
        found = dict(zip(distinct, arrays[len(tables) :], strict=True))
        for key, table, rule, assumed in self._assumed:
            self._note(key, outcome := rule(found[id(table)]))
            if outcome != assumed:
                raise WrongAssumption
        self._assumed = []
        return arrays[: len(tables)]

    @property
    def is_confirmed(self) -> bool:
        """Whether every assumption so far has been found true."""
        return not (self._assumed or self._postponed)

    def on_next_read(self, table: Tensor, use: Callable[[Reals], None]) -> None:
        """Have use(table) called without a wait of its own. It is an assumption that cannot be wrong."""

        def rule(array: Reals) -> int:
            use(array)
            return 0

        self._assumed.append((None, table, rule, 0))

    def confirm(self, obstacle: str) -> None:
        """Call this before work that cannot be discarded or captured. `obstacle` tells the user why not."""
        if self.is_capturing:
            refuse_capture(self._device, obstacle)
        if not self.is_confirmed:
            self.read()

    def decide(self, key: Hashable, table: Tensor, rule: Callable[[Reals], int]) -> int:
        """rule(table), or else what that has been lately.

        A captured graph cannot check an assumption. So each bit of an outcome should ask for work that is valid on any
        values, and the graph gets every bit that was ever set on this pattern.
        """
        if not self._kernels.IS_ASYNCHRONOUS:
            return rule(table.numpy())
        recent = self.recall(key)
        if self.is_capturing:
            if not recent:
                refuse_capture(self._device, NOT_WARMED_UP)
            return self._memory[Reader, key, "bits"]
        if self._is_settled(recent):
            self._assumed.append((key, table, rule, recent[-1]))
            return recent[-1]
        self._note(key, outcome := rule(self.read(table)[0]))
        return outcome

    def holds(self, key: Hashable, condition: Tensor) -> bool:
        """The same for a condition of one element."""
        return bool(self.decide(key, condition.double(), _is_set))

    def will_hold(self, key: Hashable, condition: Callable[[], Tensor]) -> bool:
        """As `holds`. If the outcome is assumed, the condition's operations are queued only before the next read, when
        the device is busy and the host has time."""
        if not self._kernels.IS_ASYNCHRONOUS or self.is_capturing or not self._is_settled(recent := self.recall(key)):
            return self.holds(key, condition())
        self._postponed.append((key, condition, recent[-1]))
        return bool(recent[-1])

    def _is_settled(self, recent: tuple[int, ...]) -> bool:
        return self._may_assume and len(set(recent[-_TO_AGREE:])) == 1

    def _note(self, key: Hashable, outcome: int) -> None:
        self._memory[Reader, key, "bits"] = self._memory.get((Reader, key, "bits"), 0) | outcome
        self.remember(key, outcome)

    def remember(self, key: Hashable, outcome: Any) -> None:
        self._memory[Reader, key] = *self.recall(key)[1 - _REMEMBERED :], outcome

    def recall(self, key: Hashable) -> tuple[Any, ...]:
        """The latest outcomes, oldest first."""
        return self._memory.get((Reader, key), ())
