"""Repeat a product without checking its operands again.

A small product takes a GPU less time than Python needs to look at two tensors. So a product that needed no
conversion leaves behind the kernel that it ran, and torch's own guard on its operands. That compares their types,
dtypes, devices, shapes, strides, dispatch keys and whether they require grad, all in one call.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from .._torch.autograd import is_batched_gradient, is_recorded
from .._torch.internals import is_transforming, is_wrapped
from .._torch.shortcuts import TensorGuards, is_zero_tensor
from .indices.structure import Structure
from .products import product

_MAX_SHORTCUTS = 4

T = TypeVar("T")


def repeat_product(structure: Structure, values: Tensor, x: Any) -> Tensor | None:
    """None unless the operands are like those of a recent product."""
    for guards, multiply, order in structure.by_rows.shortcuts:
        if guards.check(values, x) and not torch.jit.is_tracing():
            return product(structure, values, x) if is_recorded(values, x) else multiply(values, order, x)
    return None


def _is_ordinary(tensor: Tensor) -> bool:
    is_transformed = is_wrapped(tensor) or is_batched_gradient(tensor)
    is_lazy = tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_contiguous() and not (is_transformed or is_lazy)


def guards_for(*operands: Tensor) -> Any:
    """None unless a kernel can take them as they are."""
    if TensorGuards is None or is_transforming() or not all(map(_is_ordinary, operands)):
        return None
    return TensorGuards(*operands, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def with_shortcut(latest: T, earlier: tuple[T, ...]) -> tuple[T, ...]:
    return latest, *earlier[: _MAX_SHORTCUTS - 1]


def remember_product(structure: Structure, values: Tensor, x: Tensor) -> None:
    """For one matrix, and a vector or one dense matrix, that have passed all checks."""
    orientation = structure.by_rows
    if (guards := guards_for(values, x)) is None:
        return
    _, order, runs = orientation.sorting
    if runs is None and values.dtype == x.dtype:
        multiply = orientation.kernels.product(orientation.product_layout, x.dtype, x.shape)
        orientation.shortcuts = with_shortcut((guards, multiply, order), orientation.shortcuts)
