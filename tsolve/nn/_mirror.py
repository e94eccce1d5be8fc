"""A copy of a layer's values in the layout that a library needs, brought up to date before each use.

A tensor's version counter misses edits through `.data`, as in weight averaging. So every use compares the values.
"""

from collections.abc import Callable

import torch
from torch import Tensor


class Mirror:
    def __init__(self, target: Tensor, places: Tensor | None) -> None:
        """Value i belongs at target[places[i]], or at target[i]. The target is flat, and starts as zeros."""
        self._target, self._places = target, places
        self._last = target.new_zeros(0 if places is None else len(places))
        self._scatter: Callable[[Tensor], None] | None = None
        if places is not None and target.is_cuda and torch.version.hip is None:
            from .._kernels.cuda.formats.mirror import scatter_of_changes

            self._scatter = scatter_of_changes(self._last, places, target)

    def refresh(self, values: Tensor) -> None:
        if self._places is None:
            self._target.copy_(values)
        elif self._scatter is not None:
            self._scatter(values)
        elif not torch.equal(values, self._last):
            self._target[self._places] = values
            self._last.copy_(values)
