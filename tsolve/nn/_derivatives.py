"""Present a layer's weight as a matrix to `_sparse/products.py`, whose rules then give all its derivatives."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._sparse import products
from .._torch.autograd import is_recorded
from .._torch.compile import Output, StandIn, behind, later, like, record
from .._torch.internals import bare, is_transforming
from ._cache import WeightCache
from ._weight import Weight


def _product(cache: WeightCache, mask: Tensor, name: str, values: Tensor, *operands: Tensor | None) -> Tensor:
    return getattr(cache.checked(mask, values), name)(values, *operands)


def _weight_gradient(cache: WeightCache, mask: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return cache.weight_for(mask).weight_gradient(y, x)


class _TracedWeight(StandIn):
    """A Weight while a graph is traced. `_torch/compile.py` explains the mechanism."""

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


@dataclass(frozen=True)
class _WeightAsMatrix:
    """The primitives put features along the rows, so each operand here is a transposed view of a row-major one."""

    weight: Weight | _TracedWeight
    is_transposed: bool = False

    def transposed(self) -> "_WeightAsMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        if x.ndim == 3 and not len(x):  # No system, so the shape comes from a product with no columns.
            none = self.product(values.new_zeros(values.shape[1]), x.new_zeros(x.shape[1], 0))
            return x.new_zeros(0, len(none), x.shape[2], dtype=none.dtype)
        if x.ndim == 3:
            return torch.stack([self.product(*system).mT for system in zip(values, x, strict=True)]).mT.detach()
        y = self.weight.input_gradient(values, x.mT) if self.is_transposed else self.weight.forward(values, x.mT, None)
        return y.mT.detach()

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> None:
        """There is no fused kernel, since each gradient chooses its own path."""

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        if u.ndim == 3 and not len(u):
            return u.new_zeros(0, len(self.sampled_product(u.new_zeros(u.shape[1], 0), v.new_zeros(v.shape[1], 0))))
        if u.ndim == 3:
            return torch.stack([self.sampled_product(*system) for system in zip(u, v, strict=True)])
        y, x = (v.conj_physical(), u.conj_physical()) if self.is_transposed else (u, v)
        return self.weight.weight_gradient(y.mT, x.mT)


def linear(weight: Weight | _TracedWeight, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    entries: Any = _WeightAsMatrix(weight)
    y = products.product(entries, values, x.mT).mT
    return y if bias is None else y + bias


def traced_linear(cache: Tensor, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _TracedWeight(cache, mask, x.shape[1], values.shape[0])
    if is_transforming() or is_recorded(values, x, bias):
        return linear(weight, values, x, bias)
    return weight.forward(values, x, bias)
