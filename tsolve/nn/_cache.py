"""What a layer caches between calls.

A small layer takes a GPU less time than Python needs to check its operands. So inference saves torch's tensor guards
for operands that passed, and skips the checks while they hold, as `_sparse/shortcuts.py` does for a product.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sparse.shortcuts import guards_for, with_shortcut
from .._torch.autograd import is_recorded
from .._torch.internals import outside_transforms, version
from .._torch.shortcuts import is_deterministic
from ._masks import check_two_of_four
from ._weight import Weight

Stamp = tuple[int, int, int]


def _stamp(mask: Tensor) -> Stamp:
    """What can change without the tensor guards noticing."""
    return mask.data_ptr(), version(mask), is_deterministic()


class _Shortcut(NamedTuple):
    guards: Any
    stamp: Stamp
    forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]


class WeightCache:
    """A layer's Weight, rebuilt when the mask changes, and its shortcuts. Each layer has one, which is not pickled."""

    def __init__(self, inputs: int, *, is_two_of_four: bool, save_memory: bool) -> None:
        self._inputs, self._settings = inputs, {"is_two_of_four": is_two_of_four, "save_memory": save_memory}
        self._kept: tuple[Stamp, Tensor, Weight] | None = None
        """The mask's memory is held so that no other can take its address."""
        self._shortcuts: tuple[_Shortcut, ...] = ()

    @property
    def last_path(self) -> str | None:
        return None if self._kept is None else self._kept[2].last_path

    def forget(self) -> None:
        self._kept, self._shortcuts = None, ()

    def repeat(self, mask: Tensor, values: Tensor, x: Any, bias: Tensor | None) -> Tensor | None:
        """The result by a shortcut. None if autograd is recording, or no recent call had operands like these."""
        for guards, stamp, forward in self._shortcuts:
            if guards.check(x, values, mask, mask if bias is None else bias) and stamp == _stamp(mask):
                return None if is_recorded(values, x, bias) else forward(values, x, bias)
        return None

    def remember(self, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> None:
        """Save a shortcut for operands that have passed all checks without being converted."""
        if not (x.numel() and values.numel()) or is_recorded(values, x, bias):
            return
        if (guards := guards_for(x, values, mask, mask if bias is None else bias)) is not None:
            forward = self.checked(mask, values).bound_forward(values, x, bias)
            self._shortcuts = with_shortcut(_Shortcut(guards, _stamp(mask), forward), self._shortcuts)

    def weight_for(self, mask: Tensor) -> Weight:
        kept, stamp = self._kept, _stamp(mask)
        if kept is not None and kept[0] == stamp:
            return kept[2]
        with outside_transforms():
            # DistributedDataParallel writes the same mask into the buffer before every step.
            if kept is not None and kept[2].bits.device == mask.device and torch.equal(kept[2].bits, mask):
                weight = kept[2]
            else:
                weight = Weight(mask, self._inputs, **self._settings)
                if self._settings["is_two_of_four"]:
                    check_two_of_four(weight.entries.mask())
            self._kept, self._shortcuts = (stamp, mask.detach(), weight), ()
        return weight

    def checked(self, mask: Tensor, values: Tensor) -> Weight:
        weight = self.weight_for(mask)
        if values.shape != (weight.count,):
            raise ValueError(f"the layer's values have shape {tuple(values.shape)}, but its mask keeps {weight.count}")
        return weight
