"""The rules of `torch.autocast`: products run in its low precision, and solves in single precision at least."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def upcast(operand: Any, *, always: bool = False) -> Any:
    """Under autocast, or always, a half-precision tensor in float32. Anything else is returned as it is."""
    is_half = isinstance(operand, Tensor) and operand.dtype in HALF_DTYPES
    return operand.float() if is_half and (always or is_autocast(operand.device)) else operand


def factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a product. As in torch, double precision and complex numbers are never narrowed."""
    if not is_autocast(a.device):
        return a, b
    narrowed = torch.float32, *HALF_DTYPES
    if a.dtype not in narrowed or b.dtype not in narrowed:
        return a, b
    dtype = torch.get_autocast_dtype(a.device.type)
    return a.to(dtype), b.to(dtype)
