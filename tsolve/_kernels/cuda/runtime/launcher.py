"""Load kernels and launch them on torch's current stream.

A small solve is three launches, and their cost on the host is most of its time. So the few driver calls are made
through ctypes, and a kernel leaves its scalar results directly in pinned host memory, with no copy to wait for.
"""

import ctypes
import functools
import math
import sys
import threading
from array import array
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import TypeVar

import torch
from torch import Tensor

from ...._torch.internals import outside_transforms
from ...._torch.shortcuts import current_device, current_stream
from ...interface import Reals
from .compiler import FLAT_THREADS, Program, machine_code

WARP = 32

_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8

_MAX_PLANS = 64

T = TypeVar("T")

Word = Tensor | int | None
Argument = Word | tuple[Word, ...]
"""A tensor passes its address and None a null pointer. A tuple is a struct of eight-byte fields."""


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuMemsetD32Async.argtypes = [c_void_p, ctypes.c_uint, ctypes.c_size_t, c_void_p]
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

    def adopt(self) -> None:
        """Make it current in a thread that has no context, and leave it so, as torch's first kernel there would."""
        _check(_driver().cuCtxGetCurrent(byref(current := c_void_p())))
        if not current:
            _check(_driver().cuCtxSetCurrent(self._handle))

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
        with outside_transforms():
            memory = torch.empty(max(512, size), dtype=torch.float64, device="cpu", pin_memory=True)
            return memory.numpy(), memory.data_ptr()


_pinned = _Pinned()


@functools.cache
def _module(program: Program, device: int) -> c_void_p:
    code, module = machine_code(program, torch.cuda.get_device_capability(device)), c_void_p()
    with _context_of(device) as driver:
        _check(driver.cuModuleLoadData(byref(module), code))
    return module


def _marshal(arguments: tuple[Argument, ...]) -> tuple["array[int]", list[int]]:
    """The arguments' bytes, which the caller must keep alive, and the address of each."""
    fields: list[Word] = []
    firsts = []
    for argument in arguments:
        firsts.append(8 * len(fields))
        fields += argument if type(argument) is tuple else (argument,)  # type: ignore[arg-type]
    words = array("q", [f if type(f) is int else 0 if f is None else f.data_ptr() for f in fields])  # type: ignore[union-attr]
    base = words.buffer_info()[0]
    return words, [base + first for first in firsts]


class Kernel:
    """A compiled function that is loaded on one device. `kernel` caches it for the life of the process."""

    def __init__(self, program: Program, name: str, device: int) -> None:
        self._device, self._context, self._function = device, _context_of(device), c_void_p()
        self._launch, self._launch_cooperatively = _driver().cuLaunchKernel, _driver().cuLaunchCooperativeKernel
        module, per_unit = _module(program, device), c_int()
        with self._context as driver:
            _check(driver.cuModuleGetFunction(byref(self._function), module, name.encode()))
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            _check(occupancy(byref(per_unit), self._function, program.threads, 0))
        self.resident_blocks = per_unit.value * multiprocessors(torch.device("cuda", device))
        """How many blocks of the largest size run at once, and so may wait for each other."""

    def allow_all_shared_memory(self) -> None:
        """A launch gets no more than 48 KB without asking."""
        with self._context as driver:
            _check(driver.cuFuncGetAttribute(byref(own := c_int()), _STATIC_SHARED_BYTES, self._function))
            rest = shared_bytes(torch.device("cuda", self._device)) - own.value
            _check(driver.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_BYTES, rest))

    def start(self, blocks: int, threads: int, addresses: int, cooperative: bool = False, shared: int = 0) -> int:
        """Launch on an array of the arguments' addresses, and return the stream. ctypes converts fastest when it is
        told no types."""
        stream = current_stream(self._device)
        launch = self._launch_cooperatively if cooperative else self._launch
        settings = self._function, blocks, 1, 1, threads, 1, 1, shared, c_void_p(stream), c_void_p(addresses), None
        # The right context is nearly always current. If it is not, the driver refuses before it does anything.
        if current_device() == self._device:
            if not launch(*settings):
                return stream
            self._context.adopt()
        with self._context:
            _check(launch(*settings))
        return stream

    def launch(
        self, blocks: int, threads: int, *arguments: Argument, cooperative: bool = False, shared: int = 0
    ) -> int:
        _words, addresses = _marshal(arguments)
        table = array("q", addresses)
        return self.start(blocks, threads, table.buffer_info()[0], cooperative, shared)

    def fill(self, tensor: Tensor, word: int) -> None:
        """Set every four bytes to `word`, on the stream. This takes the host less time than a torch operation."""
        stream = current_stream(self._device)
        with self._context as driver:
            _check(driver.cuMemsetD32Async(tensor.data_ptr(), word, tensor.nbytes // 4, stream))

    def wait(self) -> None:
        with self._context as driver:
            _check(driver.cuStreamSynchronize(current_stream(self._device)))

    @contextmanager
    def sharing(self, table: Reals) -> Iterator[int]:
        """An address at which kernels may read and write the table. Leaving waits for them."""
        block = doubles, address = _pinned.take(table.size)
        pinned = doubles[: table.size].reshape(table.shape)
        pinned[...] = table
        try:
            yield address
        finally:  # Even after Ctrl-C, the kernels must be done with the pinned memory.
            self.wait()
        table[...] = pinned
        _pinned.spare.append(block)


class Plans(dict[Hashable, T]):
    """A bounded cache of launch configurations, keyed by dtypes and shapes. It is emptied when it is full."""

    def keep(self, key: Hashable, plan: T) -> T:
        if len(self) >= _MAX_PLANS:
            self.clear()
        self[key] = plan
        return plan


class FlatLaunch:
    """A launch as flat.cuh describes, with all its arguments in place but the last, which is a struct."""

    def __init__(self, kernel: Kernel, systems: int, threads: int, *arguments: Argument) -> None:
        """With at least that many threads for each system."""
        blocks = -(-threads // FLAT_THREADS)
        self._kernel, self._blocks = kernel, systems * blocks
        if self._blocks >= 2**31:
            raise ValueError("this product is too large for one launch: split its batch or its columns")
        self._words, addresses = _marshal((blocks, *arguments))
        self._head, self._last = (*addresses, 0), len(addresses)

    def __call__(self, *fields: int) -> int | None:
        """Returns the stream, unless there was nothing to launch."""
        if not self._blocks:
            return None
        table = array("q", self._head + fields)
        base = table.buffer_info()[0]
        table[self._last] = base + 8 * self._last + 8
        return self._kernel.start(self._blocks, FLAT_THREADS, base)


@functools.cache
def kernel(program: Program, name: str, device: torch.device) -> Kernel:
    return Kernel(program, name, device.index)


@functools.cache
def cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """The most that one block can have."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def lane_bits(items: float, most: int = WARP) -> int:
    """The logarithm of the power of two, up to `most`, that covers this many items."""
    return (max(1, min(most, math.ceil(items))) - 1).bit_length()


def in_use(*tensors: Tensor) -> None:
    """Call `record_stream` for a pattern's tensors, which users cannot do because the tensors are private.

    The allocator remembers a stream until the memory is freed, so each tensor is recorded once for each stream.
    """
    stream = current_stream(tensors[0].get_device())
    for tensor in tensors:
        if stream not in (known := vars(tensor).setdefault("_tsolve_streams", set())):
            with outside_transforms():
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            known.add(stream)
