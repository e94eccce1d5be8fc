"""Load kernels and launch them on torch's current stream."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .compiler import Program, bindings, machine_code

WARP = 32
MAX_THREADS = 1024

Word = Tensor | int | None
Argument = Word | tuple[Word, ...]
"""A tensor passes its address and None a null pointer. A tuple is a struct of eight-byte fields."""


def _call(function: Any, *arguments: Any) -> Any:
    result, *outputs = function(*arguments)
    if result != 0:
        raise RuntimeError(f"{function.__name__} failed with {result.name}")
    return outputs[0] if outputs else None


@functools.cache
def _driver() -> Any:
    return bindings("driver")


@functools.cache
def _primary_context(device: int) -> Any:
    return _call(_driver().cuDevicePrimaryCtxRetain, _call(_driver().cuDeviceGet, device))


@contextmanager
def _context_of(device: int) -> Iterator[None]:
    """A new thread has no current context, and any thread may be on another device."""
    _call(_driver().cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        _call(_driver().cuCtxPopCurrent)


@functools.cache
def _module(program: Program, device: int) -> Any:
    code = machine_code(program, torch.cuda.get_device_capability(device))
    with _context_of(device):
        return _call(_driver().cuModuleLoadData, code)


class Kernel:
    def __init__(self, program: Program, name: str, device: int) -> None:
        driver, module, self._device = _driver(), _module(program, device), device
        with _context_of(device):
            self._function = _call(driver.cuModuleGetFunction, module, name.encode())
            occupancy = _call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._function, MAX_THREADS, 0)
        self.resident_blocks: int = occupancy * torch.cuda.get_device_properties(device).multi_processor_count
        """How many blocks of the largest size run at once, and so may wait for each other."""

    def launch(self, blocks: int, threads: int, *arguments: Argument, cooperative: bool = False) -> None:
        fields: list[Word] = []
        firsts = []
        for argument in arguments:
            firsts.append(len(fields))
            fields.extend(argument if isinstance(argument, tuple) else (argument,))
        words = (ctypes.c_int64 * len(fields))(*(f.data_ptr() if isinstance(f, Tensor) else f or 0 for f in fields))
        base = ctypes.addressof(words)
        table = (ctypes.c_void_p * len(firsts))(*(base + 8 * first for first in firsts))
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        settings = (self._function, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(table))
        with _context_of(self._device):
            if cooperative:
                _call(_driver().cuLaunchCooperativeKernel, *settings)
            else:
                _call(_driver().cuLaunchKernel, *settings, 0)

    def launch_flat(self, threads: int, *arguments: Argument) -> None:
        """At least that many threads, none of which waits for another warp."""
        if threads:
            self.launch(-(-threads // 256), 256, *arguments)


@functools.cache
def kernel(program: Program, name: str, device: torch.device) -> Kernel:
    return Kernel(program, name, device.index)
