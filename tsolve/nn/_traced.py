"""A layer under torch.compile, in the way that `_autograd/traced.py` describes. Imported only while tracing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._torch.autograd import is_recorded
from .._torch.handles import resolve
from .._torch.internals import as_if_eager, bare, is_transforming
from . import _derivatives as derivatives


@torch.library.custom_op("tsolve::layer_forward", mutates_args=())
def _forward(keeper: Tensor, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    with as_if_eager():
        return resolve(keeper).checked(mask, values).forward(values, x, bias)


@torch.library.custom_op("tsolve::layer_input_gradient", mutates_args=())
def _input_gradient(keeper: Tensor, mask: Tensor, inputs: int, values: Tensor, y: Tensor) -> Tensor:
    with as_if_eager():
        return resolve(keeper).checked(mask, values).input_gradient(values, y)


@torch.library.custom_op("tsolve::layer_weight_gradient", mutates_args=())
def _weight_gradient(keeper: Tensor, mask: Tensor, entries: int, y: Tensor, x: Tensor) -> Tensor:
    with as_if_eager():
        return resolve(keeper).weight_for(mask).weight_gradient(y, x)


@_forward.register_fake
def _(keeper: Tensor, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], mask.shape[0], dtype=torch.int32 if x.dtype == torch.int8 else x.dtype)


_input_gradient.register_fake(lambda keeper, mask, inputs, values, y: y.new_empty(y.shape[0], inputs))
_weight_gradient.register_fake(lambda keeper, mask, entries, y, x: y.new_empty(entries))


@dataclass(frozen=True)
class _TracedWeight:
    keeper: Tensor
    mask: Tensor
    inputs: int
    entries: int

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        return _forward(self.keeper, self.mask, values, x, bias)

    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor:
        return _input_gradient(self.keeper, self.mask, self.inputs, values, y)

    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor:
        return _weight_gradient(self.keeper, self.mask, self.entries, y, x)


@torch.compiler.allow_in_graph
def linear(keeper: Tensor, mask: Tensor, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = _TracedWeight(bare(keeper), bare(mask), x.shape[1], values.shape[0])
    if is_transforming() or is_recorded(values, x, bias):
        return derivatives.linear(weight, values, x, bias)
    return weight.forward(values, x, bias)
