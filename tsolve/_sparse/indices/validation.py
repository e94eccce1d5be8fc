"""Checks on indices. Kernels trust what has passed them."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGERS = (int, np.integer, torch.SymInt)


def check_size(name: str, size: Any) -> int:
    if not isinstance(size, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {type(size).__name__}")
    if size < 0:
        raise ValueError(f"{name} must not be negative, got {size}")
    return int(size)


def check_shape(shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, (tuple, list)) or not all(isinstance(size, _INTEGERS) for size in shape):
        raise TypeError(f"shape must be two integers, got {shape!r}")
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 0:
        raise ValueError(f"shape must be (rows, columns), neither negative, got {tuple(shape)}")
    return int(shape[0]), int(shape[1])


def check_batch_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, (tuple, list)) or not all(isinstance(size, _INTEGERS) for size in shape):
        raise TypeError(f"shape must be a tuple of integers, got {shape!r}")
    if len(shape) < 3 or any(size < 0 for size in shape):
        raise ValueError(f"with members, shape must be (*batch, rows, columns), none negative, got {tuple(shape)}")
    return tuple(int(size) for size in shape)


def _from_jax(name: str, indices: Any) -> Any:
    """A copy if it is a JAX array, of which there are none unless JAX is loaded."""
    if (jax := sys.modules.get("jax")) is None or not isinstance(indices, jax.Array):
        return indices
    if isinstance(indices, jax.core.Tracer):
        raise TypeError(f"{name} is being traced, so it has no values yet: make the Pattern outside jit, grad and vmap")
    whole = jax.device_put(indices, min(indices.devices(), key=lambda device: device.id))
    return torch.from_dlpack(whole).clone()


def as_indices(name: str, indices: Any, *, ndim: int = 1) -> Tensor:
    """An int32 or int64 tensor, from a tensor, a NumPy or JAX array, or a list."""
    if isinstance(indices, (list, tuple, range)):
        indices = torch.tensor(indices, dtype=None if len(indices) else torch.int64)
    elif isinstance(indices, np.ndarray):
        indices = torch.from_numpy(indices.copy())
    elif not isinstance(indices, Tensor):
        indices = _from_jax(name, indices)
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name} must be a tensor of indices, got {type(indices).__name__}")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {indices.dtype}")
    if indices.ndim != ndim:
        dimensions = "one dimension" if ndim == 1 else f"{ndim} dimensions"
        raise ValueError(f"{name} must have {dimensions}, got shape {tuple(indices.shape)}")
    return indices


def _first(name: str, flags: Tensor) -> tuple[str, tuple[int, ...]]:
    """The first place that is flagged, as the user would write it and as an index."""
    at = tuple(flags.nonzero()[0].tolist())
    return f"{name}{list(at)}" if at else name, at


def check_range(name: str, indices: Tensor, size: int) -> None:
    if indices.numel() == 0:
        return
    lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
    if lowest < 0 or highest >= size:
        offender = lowest if lowest < 0 else highest
        problem = "negative" if offender < 0 else f"out of range for a dimension of size {size}"
        raise ValueError(f"{_first(name, indices == offender)[0]} is {offender}, which is {problem}")


def check_starts(name: str, starts: Tensor, rows: int, entries: int, *, padded: bool = False) -> None:
    """Row pointers, with any batch dimensions in front. If the entries are padded, the pointers may end early."""
    if starts.shape[-1] != rows + 1:
        raise ValueError(f"{name} must hold {rows + 1} pointers for this shape, got {starts.shape[-1]}")
    falls = starts[..., 1:] < starts[..., :-1]
    ends = starts[..., -1].long()
    broken = (starts[..., 0] != 0) | falls.any(-1) | (ends > entries if padded else ends != entries)
    if not broken.any():
        return
    name, member = _first(name, broken)
    starts, falls = starts[member], falls[member]
    if starts[0] != 0:
        raise ValueError(f"{name} must start at 0, got {int(starts[0])}")
    if falls.any():
        at = int(falls.nonzero()[0])
        raise ValueError(f"{name} falls from {int(starts[at])} to {int(starts[at + 1])} at {name}[{at + 1}]")
    where = "within" if padded else "at"
    raise ValueError(f"{name} must end {where} the number of entries, {entries}, got {int(starts[-1])}")
