"""Load kernels and launch them on torch's current stream.

A small solve is a few launches, and their cost on the host is most of its time. So the driver is called through ctypes.
"""

import functools
import itertools
import math
from array import array
from collections.abc import Hashable, Sequence
from ctypes import Structure, byref, c_int, c_uint, c_void_p
from typing import TypeVar

import torch
from torch import Tensor

from ...._torch.capture import owners_for_steps
from ...._torch.internals import outside_transforms
from ...._torch.shortcuts import current_device, current_stream
from .compiler import FLAT_THREADS, Program, machine_code
from .driver import check, context_of, library
from .graphs import keep_for_replay, outside_capture

WARP = 32

_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8

_MAX_PLANS = 64

_STREAMS = "_tsolve_streams"

T = TypeVar("T")

Word = Tensor | int | None
Argument = Word | tuple[Word, ...]
"""A tensor passes its address and None a null pointer. A tuple is a struct of eight-byte fields."""


class _LaunchConfig(Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


# A CUlaunchAttribute that turns on programmatic stream serialisation. Its value is a union of 64 bytes.
_MAY_OVERLAP = array("q", [6, 1, *[0] * 7])


@functools.cache
def _module(program: Program, device: int) -> c_void_p:
    code, module = machine_code(program, torch.cuda.get_device_capability(device)), c_void_p()
    with context_of(device) as driver, outside_capture(torch.device("cuda", device)):
        check(driver.cuModuleLoadData(byref(module), code))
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
        self._device, self._context, self.function = device, context_of(device), c_void_p()
        self._launch, self._launch_cooperatively = library().cuLaunchKernel, library().cuLaunchCooperativeKernel
        self._launch_with_attributes = library().cuLaunchKernelEx
        self.can_overlap = torch.cuda.get_device_capability(device) >= (9, 0)
        module, per_unit = _module(program, device), c_int()
        with self._context as driver:
            check(driver.cuModuleGetFunction(byref(self.function), module, name.encode()))
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            check(occupancy(byref(per_unit), self.function, program.threads, 0))
        self.resident_blocks = per_unit.value * multiprocessors(torch.device("cuda", device))
        """How many blocks of the largest size run at once, and so may wait for each other."""

    def allow_all_shared_memory(self) -> None:
        """A launch gets no more than 48 KB without asking."""
        with self._context as driver:
            check(driver.cuFuncGetAttribute(byref(own := c_int()), _STATIC_SHARED_BYTES, self.function))
            rest = shared_bytes(torch.device("cuda", self._device)) - own.value
            check(driver.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_BYTES, rest))

    def start(self, blocks: int, threads: int, addresses: int, cooperative: bool = False, shared: int = 0) -> int:
        """Launch on an array of the arguments' addresses, and return the stream. ctypes converts fastest when it is
        told no types."""
        stream = current_stream(self._device)
        launch = self._launch_cooperatively if cooperative else self._launch
        settings = self.function, blocks, 1, 1, threads, 1, 1, shared, c_void_p(stream), c_void_p(addresses), None
        # The right context is nearly always current. If it is not, the driver refuses before it does anything.
        if current_device() == self._device:
            if not launch(*settings):
                return stream
            self._context.adopt()
        with self._context:
            check(launch(*settings))
        return stream

    def start_early(self, blocks: int, threads: int, addresses: int, shared: int) -> None:
        """As `start`, right after another launch. The kernel may begin before that one has ended, so it must call
        `wait_for_earlier_launch` before it touches any results."""
        sizes, stream = (blocks, 1, 1, threads, 1, 1, shared), current_stream(self._device)
        config = _LaunchConfig(sizes, stream, _MAY_OVERLAP.buffer_info()[0], 1)
        may_try = self.can_overlap and current_device() == self._device
        # As in `start`, the driver refuses if another context is current.
        if not may_try or self._launch_with_attributes(byref(config), self.function, c_void_p(addresses), None):
            self.start(blocks, threads, addresses, False, shared)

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
            check(driver.cuMemsetD32Async(tensor.data_ptr(), word, tensor.nbytes // 4, stream))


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


class RepeatedLaunch:
    """A launch with all its arguments in place. The last is a struct, whose fields may be changed between calls."""

    def __init__(self, kernel: Kernel, blocks: int, threads: int, *arguments: Argument, cooperative: bool) -> None:
        words, addresses = _marshal(arguments)
        self._kernel, self._arguments, self._table = kernel, arguments, array("q", addresses)
        self._settings = blocks, threads, self._table.buffer_info()[0], cooperative
        self.last_fields = memoryview(words)[(addresses[-1] - addresses[0]) // 8 :]

    def __call__(self) -> None:
        self._kernel.start(*self._settings)


class LaunchSequence:
    """Launches whose arguments keep their layout, so that one flat tuple of integers can give them all."""

    def __init__(self, *launches: tuple[Kernel, int, int, Sequence[int]]) -> None:
        """Each is a kernel, its blocks and threads, and the number of fields in each of its arguments."""
        sizes = [8 * fields for *_, widths in launches for fields in widths]
        self._offsets = [*itertools.accumulate(sizes[:-1], initial=0)]
        firsts = itertools.accumulate((8 * len(widths) for *_, widths in launches), initial=0)
        self._launches = [(*launch[:3], first) for launch, first in zip(launches, firsts, strict=False)]

    def __call__(self, *fields: int) -> None:
        base = (_words := array("q", fields)).buffer_info()[0]
        addresses = (_table := array("q", [base + offset for offset in self._offsets])).buffer_info()[0]
        for function, blocks, threads, first in self._launches:
            function.start(blocks, threads, addresses + first)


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
    if stream:  # The default stream cannot be captured.
        keep_for_replay(tensors)
        if owners_for_steps() is not None:  # Such a graph runs on the stream of the solve's earlier steps.
            return
    for tensor in tensors:
        if stream not in (known := getattr(tensor, _STREAMS, ())):
            with outside_transforms():
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            setattr(tensor, _STREAMS, (*known, stream))
