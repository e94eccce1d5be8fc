"""Checks on dense operands, and the dtype in which an operation runs."""

from typing import Any

import torch
from torch import Tensor

SOLVABLE_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
HALF_DTYPES = (torch.float16, torch.bfloat16)

_REAL_PART = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def is_dense(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.layout == torch.strided


def check_dense(name: str, operand: Any, *, allow_half: bool = False) -> None:
    if not is_dense(operand):
        kind = f"a {operand.layout} tensor" if isinstance(operand, Tensor) else type(operand).__name__
        raise TypeError(f"{name} must be a dense torch tensor, got {kind}")
    if operand.dtype not in SOLVABLE_DTYPES and not (allow_half and operand.dtype in HALF_DTYPES):
        halves = "float16, bfloat16, " if allow_half else ""
        raise TypeError(f"{name} must be {halves}float32, float64, complex64 or complex128, got {operand.dtype}")
    if operand.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def common_dtype(first_name: str, first: Tensor, second_name: str, second: Tensor) -> torch.dtype:
    """Real meets complex by promotion. Precisions never mix silently, nor do devices."""
    if first.device != second.device:
        raise ValueError(f"{first_name} is on {first.device} but {second_name} is on {second.device}")
    if _REAL_PART.get(first.dtype, first.dtype) != _REAL_PART.get(second.dtype, second.dtype):
        raise TypeError(
            f"{first_name} is {first.dtype} but {second_name} is {second.dtype}: "
            "convert one of them to the other's precision with .to(dtype)"
        )
    return first.dtype if first.dtype.is_complex else second.dtype


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """tensor.to(dtype), without the microseconds that takes to find that there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype
