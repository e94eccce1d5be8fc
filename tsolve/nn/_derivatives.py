"""Present a layer's weight as a matrix to `_sparse/products.py`, whose rules then give all its derivatives."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from .._sparse import products


class Products(Protocol):
    """A Weight, or its stand-in in a graph."""

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor: ...
    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor: ...
    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _WeightAsMatrix:
    """The primitives put features along the rows, so each operand here is a transposed view of a row-major one."""

    weight: Products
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


def linear(weight: Products, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    entries: Any = _WeightAsMatrix(weight)
    y = products.product(entries, values, x.mT).mT
    return y if bias is None else y + bias
