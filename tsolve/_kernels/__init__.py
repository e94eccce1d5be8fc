"""Array kernels, one package for each kind of device. `interface` says what they do."""

import functools
import importlib
import warnings
from typing import cast

import torch
from torch import Tensor

from .interface import Kernels


@functools.cache
def has_own_kernels(device: torch.device) -> bool:
    """Otherwise the portable ones run, which are torch operations."""
    if device.type == "cuda" and torch.version.hip is None:
        return _is_supported(torch.cuda.get_device_capability(device))
    return device.type == "cpu"


@functools.cache
def _is_supported(capability: tuple[int, int]) -> bool:
    """The answer is cached, so that each kind of card warns once."""
    from .cuda.runtime.architectures import is_too_old

    if is_too_old(capability):
        warnings.warn(
            f"tsolve's CUDA kernels need compute capability 7.5, or 7.0 with CUDA 12, and this GPU has {capability[0]}."
            f"{capability[1]}. It will use torch operations instead, which is slower, and may be slower than the CPU.",
            stacklevel=1,
        )
        return False
    return True


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """Imported on first use, so that a CUDA process never loads Numba, nor a CPU process NVRTC."""
    package = device.type if has_own_kernels(device) else "portable"
    return cast(Kernels, importlib.import_module(f"{__name__}.{package}"))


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
