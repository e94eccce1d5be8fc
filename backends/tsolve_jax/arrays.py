"""JAX's arrays and torch's, on the same memory."""

import functools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import torch
from torch import Tensor

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_starting = threading.Lock()

# XLA's kernels assume this alignment, which only a slice of a torch tensor can lack.
_ALIGNMENT = 64


@functools.cache
def start() -> None:
    """JAX reserves three quarters of every GPU when it starts, even for work on the CPU, and torch needs that memory.
    This has no effect if JAX is running already, or if the user has set the variable."""
    with _starting:
        is_set = _PREALLOCATE in os.environ
        os.environ.setdefault(_PREALLOCATE, "false")
        try:
            jax.devices()
        finally:
            if not is_set:
                del os.environ[_PREALLOCATE]


@functools.cache
def _check_cuda() -> None:
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        raise ModuleNotFoundError("this JAX cannot use CUDA tensors: run pip install 'jax[cuda13]'") from error


@contextmanager
def own_settings() -> Iterator[None]:
    """For this thread and this block alone. Without the first, JAX would narrow 64-bit types in silence."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.debug_nans(False), jax.debug_infs(False):
        yield


def from_torch(tensor: Tensor) -> Any:
    """JAX's stream waits for torch's current one."""
    start()
    tensor = tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
    with jax.enable_x64(True):
        if not tensor.is_cuda:
            return jax.dlpack.from_dlpack(tensor)
        _check_cuda()
        with torch.cuda.device(tensor.device):
            return jax.dlpack.from_dlpack(tensor)


def to_torch(array: Any) -> Tensor:
    """Once this returns, JAX has finished with the inputs, so torch may reuse their memory."""
    tensor = torch.from_dlpack(array.block_until_ready())
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device)
        weakref.finalize(tensor.untyped_storage(), _release, array, stream).atexit = False
    return tensor


def _release(array: Any, stream: torch.cuda.Stream) -> None:
    """JAX would reuse the memory on a stream of its own, while torch's may have work queued that reads it."""
    stream.synchronize()
