"""Find a back end by its name, and see what it offers."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch.capture import refuse_capture
from ..backend import Backend

NATIVE = "torch"
_BUNDLED = ("cupy", "scipy", "jax")

_OPTIONAL = {"multiply_sparse": "sparse × sparse product", "substitute": "triangular solve"}


@dataclass(frozen=True, eq=False)
class Library:
    """Another library's back end under its name. It is loaded once, and lives as long as the process."""

    name: str
    backend: Backend

    def __str__(self) -> str:
        return f"backend={self.name!r}"

    def workplace(self, device: torch.device) -> torch.device:
        """Where the library works on tensors from this device."""
        if device.type in self.backend.devices:
            return device
        if "cpu" in self.backend.devices:
            return torch.device("cpu")
        kinds = " or ".join(self.backend.devices)
        raise ValueError(f"{self} works on {kinds} tensors, but these are on {device}: move them with .to(device)")

    def refuse_capture(self, device: torch.device) -> None:
        refuse_capture(device, f"{self} waits for the device by itself. Use the native back end")

    def require(self, operation: str) -> None:
        if not self._has(operation):
            others = ["products with dense operands", *(f"the {_OPTIONAL[o]}" for o in _OPTIONAL if self._has(o))]
            methods = ", ".join(map(repr, self.backend.methods))
            raise ValueError(f"{self} has no {_OPTIONAL[operation]}. It has {', '.join(others)} and methods {methods}")

    def checked(self, result: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """A result in like's dtype and on its device. A library may have worked in a higher precision."""
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise TypeError(f"{self} must return a tensor of shape {tuple(shape)}, got {found}")
        if torch.promote_types(result.dtype, like.dtype) != result.dtype:
            raise TypeError(f"{self} returned {result.dtype} for {like.dtype} input, which loses precision")
        return result.to(like.device, like.dtype)

    def _has(self, operation: str) -> bool:
        return getattr(type(self.backend), operation) is not getattr(Backend, operation)


def check_name(name: Any) -> None:
    """As much of the check as a graph can make while it is traced."""
    if not isinstance(name, str):
        raise TypeError(_unknown(name))


def _unknown(name: Any) -> str:
    return f"unknown backend {name!r}: choose from {', '.join(map(repr, (NATIVE, *_BUNDLED)))}"


@functools.cache
def library_named(name: str) -> Library:
    if not name.isidentifier():
        raise ValueError(_unknown(name))
    module = f"tsolve_{name}"
    try:
        backend = getattr(importlib.import_module(module), "backend", None)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        if name in _BUNDLED:
            raise ModuleNotFoundError(f"{module} is part of tsolve, but is not installed: reinstall tsolve") from None
        raise ValueError(f"{_unknown(name)}, or install a module {module} that provides it") from None
    if not isinstance(backend, Backend):
        raise TypeError(f"{module}.backend must be an instance of tsolve.backend.Backend, got {backend!r}")
    return Library(name, backend)
