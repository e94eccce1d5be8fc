"""Array kernels, one package for each kind of device. `interface` says what they do."""

import functools
import importlib
from typing import cast

import torch
from torch import Tensor

from .interface import Kernels


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """Imported on first use, so that a CUDA process never loads Numba, nor a CPU process NVRTC."""
    compiled = device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)
    return cast(Kernels, importlib.import_module(f"{__name__}.{device.type if compiled else 'portable'}"))


def resolved(tensor: Tensor) -> Tensor:
    """Contiguous, with what its memory says as its value."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def moduli_of(values: Tensor) -> Tensor:
    """|values|, for those of a whole matrix."""
    return torch.abs(values, out=kernels_for(values.device).new_result(values.real, values.shape))


def plain(tensor: Tensor) -> Tensor:
    """Resolved, and detached too, for a tensor that is kept or worked on in torch operations."""
    return resolved(tensor.detach() if tensor.requires_grad else tensor)
