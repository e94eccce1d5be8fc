"""Load kernels and launch them on torch's current stream.

A small solve is three launches, and their cost on the host is most of its time. So the few driver calls are made
through ctypes, and a kernel leaves its scalar results directly in pinned host memory, with no copy to wait for.
"""

import ctypes
import functools
import sys
import threading
from array import array
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p

import torch
from torch import Tensor

from ..interface import Meanwhile, Reals
from .compiler import Program, machine_code

WARP = 32
MAX_THREADS = 1024

Word = Tensor | int | None
Argument = Word | tuple[Word, ...]
"""A tensor passes its address and None a null pointer. A tuple is a struct of eight-byte fields."""


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuLaunchCooperativeKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p]
    driver.cuLaunchKernel.argtypes = [*driver.cuLaunchCooperativeKernel.argtypes, c_void_p]
    driver.cuStreamSynchronize.argtypes = [c_void_p]
    driver.cuOccupancyMaxActiveBlocksPerMultiprocessor.argtypes = [c_void_p, c_void_p, c_int, ctypes.c_size_t]
    return driver


def _check(result: int) -> None:
    if result:
        _driver().cuGetErrorName(result, byref(name := c_char_p()))
        raise RuntimeError(f"the CUDA driver reported {name.value.decode() if name.value else result}")


class _Context:
    """A device's primary context, which is torch's. A new thread has no current one, and any may have another."""

    def __init__(self, device: int) -> None:
        self._handle, ordinal = c_void_p(), c_int()
        _check(_driver().cuDeviceGet(byref(ordinal), device))
        _check(_driver().cuDevicePrimaryCtxRetain(byref(self._handle), ordinal))

    def __enter__(self) -> ctypes.CDLL:
        driver = _driver()
        _check(driver.cuCtxPushCurrent_v2(self._handle))
        return driver

    def __exit__(self, *_: object) -> None:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


_context_of = functools.cache(_Context)


class _Pinned(threading.local):
    """Blocks of host memory that kernels can address. One is in use only while its own thread waits for a kernel."""

    def __init__(self) -> None:
        self.spare: list[tuple[Reals, int]] = []

    def take(self, size: int) -> tuple[Reals, int]:
        """At least that many doubles, and their address."""
        if self.spare and (block := self.spare.pop())[0].size >= size:
            return block
        with torch._C._DisableFuncTorch():
            memory = torch.empty(max(512, size), dtype=torch.float64, device="cpu", pin_memory=True)
            return memory.numpy(), memory.data_ptr()


_pinned = _Pinned()


@functools.cache
def _module(program: Program, device: int) -> c_void_p:
    code, module = machine_code(program, torch.cuda.get_device_capability(device)), c_void_p()
    with _context_of(device) as driver:
        _check(driver.cuModuleLoadData(byref(module), code))
    return module


class Kernel:
    def __init__(self, program: Program, name: str, device: int) -> None:
        self._device, self._context, self._function = device, _context_of(device), c_void_p()
        module, per_unit = _module(program, device), c_int()
        with self._context as driver:
            _check(driver.cuModuleGetFunction(byref(self._function), module, name.encode()))
            _check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(byref(per_unit), self._function, MAX_THREADS, 0))
        self.resident_blocks: int = per_unit.value * torch.cuda.get_device_properties(device).multi_processor_count
        """How many blocks of the largest size run at once, and so may wait for each other."""

    def launch(self, blocks: int, threads: int, *arguments: Argument, cooperative: bool = False) -> None:
        fields: list[Word] = []
        firsts = []
        for argument in arguments:
            firsts.append(8 * len(fields))
            fields += argument if type(argument) is tuple else (argument,)  # type: ignore[arg-type]
        words = array("q", [f if type(f) is int else 0 if f is None else f.data_ptr() for f in fields])  # type: ignore[union-attr]
        base = words.buffer_info()[0]
        addresses = array("q", [base + first for first in firsts])
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        settings = (self._function, blocks, 1, 1, threads, 1, 1, 0, stream, addresses.buffer_info()[0])
        with self._context as driver:
            _check(
                driver.cuLaunchCooperativeKernel(*settings) if cooperative else driver.cuLaunchKernel(*settings, None)
            )

    def exchange(
        self, blocks: int, threads: int, *arguments: Argument, cooperative: bool, table: Reals, meanwhile: Meanwhile
    ) -> None:
        """Launch with `table` as a last argument that the kernel may read and write, and wait for the kernel."""
        block = doubles, address = _pinned.take(table.size)
        shared = doubles[: table.size].reshape(table.shape)
        shared[...] = table
        try:
            self.launch(blocks, threads, *arguments, address, cooperative=cooperative)
            if meanwhile is not None:
                meanwhile()
        finally:  # Even after Ctrl-C, the kernel must be done with the pinned memory.
            with self._context as driver:
                _check(driver.cuStreamSynchronize(torch._C._cuda_getCurrentRawStream(self._device)))
        table[...] = shared
        _pinned.spare.append(block)

    def launch_flat(self, threads: int, *arguments: Argument) -> None:
        """At least that many threads, none of which waits for another warp."""
        if threads:
            self.launch(-(-threads // 256), 256, *arguments)


@functools.cache
def kernel(program: Program, name: str, device: torch.device) -> Kernel:
    return Kernel(program, name, device.index)


@functools.cache
def cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size
