"""A layer's Weight, made again whenever its mask is another."""

import torch
from torch import Tensor

from .masks import check_two_of_four
from .weight import Weight


def _stamp(mask: Tensor) -> tuple[int, int]:
    return mask.data_ptr(), 0 if mask.is_inference() else mask._version


class Keeper:
    def __init__(self, inputs: int, *, is_two_of_four: bool, save_memory: bool) -> None:
        self._inputs, self._settings = inputs, {"is_two_of_four": is_two_of_four, "save_memory": save_memory}
        self._kept: tuple[tuple[int, int], Tensor, Weight] | None = None
        """The mask is held so that no other can take its address."""

    @property
    def last_path(self) -> str | None:
        return None if self._kept is None else self._kept[2].last_path

    def forget(self) -> None:
        self._kept = None

    def weight_for(self, mask: Tensor) -> Weight:
        kept, stamp = self._kept, _stamp(mask)
        if kept is not None and kept[0] == stamp:
            return kept[2]
        with torch._C._DisableFuncTorch():
            # DistributedDataParallel writes the same mask into the buffer before every step.
            if kept is not None and kept[1].device == mask.device and torch.equal(kept[2].bits, mask):
                weight = kept[2]
            else:
                weight = Weight(mask, self._inputs, **self._settings)
                if self._settings["is_two_of_four"]:
                    check_two_of_four(weight.entries.mask())
        self._kept = stamp, mask, weight
        return weight

    def checked(self, mask: Tensor, values: Tensor) -> Weight:
        weight = self.weight_for(mask)
        if values.shape != (weight.count,):
            raise ValueError(f"the layer's values have shape {tuple(values.shape)}, but its mask keeps {weight.count}")
        return weight
