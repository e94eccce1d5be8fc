"""A layer's weight while a graph is traced. `_torch/compile.py` explains the mechanism."""

import torch
from torch import Tensor

from .._torch.autograd import is_recorded
from .._torch.compile import Output, StandIn, behind, later, like, record
from .._torch.internals import bare, is_transforming
from . import _derivatives as derivatives
from ._cache import WeightCache


def _product(cache: WeightCache, mask: Tensor, name: str, values: Tensor, *operands: Tensor | None) -> Tensor:
    return getattr(cache.checked(mask, values), name)(values, *operands)


def _weight_gradient(cache: WeightCache, mask: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return cache.weight_for(mask).weight_gradient(y, x)


class _TracedWeight(StandIn):
    def __init__(self, cache: Tensor, mask: Tensor, inputs: int, entries: int) -> None:
        super().__init__(behind(cache))
        self._mask, self._inputs, self._entries = bare(mask), inputs, entries

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        y = Output((x.shape[0], self._mask.shape[0]), torch.int32 if x.dtype == torch.int8 else x.dtype, x.device)
        return record(later(_product, self, self._mask, "forward", values, x, bias), y)[0]

    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor:
        x = like(y, y.shape[0], self._inputs)
        return record(later(_product, self, self._mask, "input_gradient", values, y), x)[0]

    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor:
        return record(later(_weight_gradient, self, self._mask, y, x), like(y, self._entries))[0]


def linear(cache: Tensor, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _TracedWeight(cache, mask, x.shape[1], values.shape[0])
    if is_transforming() or is_recorded(values, x, bias):
        return derivatives.linear(weight, values, x, bias)
    return weight.forward(values, x, bias)
