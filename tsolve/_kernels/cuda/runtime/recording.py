"""Record work that calls a function of the user's, to replay it as a CUDA graph.

The driver captures it, and not `torch.cuda.graph`. That waits for the whole device and empties the allocator's cache,
and a capture that fails leaves torch's random generator unusable. Here any function may be tried.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from typing import Any

import torch

from ...._torch.capture import owners_for_steps, recording_steps
from .driver import check, context_of
from .graphs import RELAXED_MODE, Executable

_NON_BLOCKING = 1

# The memory for a graph's temporaries is kept for the next one, unless it has grown beyond this many bytes.
_MOST_KEPT = 2**28


class _Recorder:
    """A stream to capture on, and a pool of torch's allocator whose memory no work outside the graphs can be given."""

    def __init__(self, device: torch.device) -> None:
        with context_of(device.index) as driver:
            check(driver.cuStreamCreate(byref(handle := c_void_p()), _NON_BLOCKING))
        self._handle, self._stream = handle, torch.cuda.ExternalStream(handle.value or 0, device)
        self._device, self._pool = device, torch.cuda.MemPool()

    def _segments(self) -> list[dict[str, Any]]:
        return torch.cuda.memory_snapshot(self._pool.id, include_traces=False)

    def _live_addresses(self) -> set[int]:
        blocks = (block for segment in self._segments() for block in segment["blocks"])
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}

    @contextmanager
    def _in_pool(self) -> Iterator[None]:
        """It serves this thread alone, so a backward pass inside the function must not move to another."""
        with torch.cuda.use_mem_pool(self._pool, self._device), torch.autograd.set_multithreading_enabled(False):
            yield

    def runs_cleanly(self, work: Callable[[], None]) -> bool:
        """Whether it keeps no tensor, which a capture would leave unwritten, and pins no memory, which a replay would
        read after it was freed."""
        live, pinned = self._live_addresses(), torch.cuda.host_memory_stats_as_nested_dict()
        try:
            with self._in_pool():
                work()
        except torch.OutOfMemoryError:  # The pool cannot draw on the allocator's cache.
            return False
        return self._live_addresses() <= live and torch.cuda.host_memory_stats_as_nested_dict() == pinned

    def captured(self, work: Callable[[], None], owners: list[object]) -> Executable | None:
        graph = c_void_p()
        with context_of(self._device.index) as driver, torch.cuda.stream(self._stream):
            try:
                with self._in_pool():
                    try:
                        check(driver.cuStreamBeginCapture_v2(self._handle, RELAXED_MODE))
                        work()
                    finally:
                        result = driver.cuStreamEndCapture(self._handle, byref(graph))
                check(result)
                return Executable(self._device.index, graph, owner=(self._pool, owners))
            except Exception:  # The function needs the host. If it has a fault instead, its next call raises again.
                return None
            finally:
                if graph:
                    driver.cuGraphDestroy(graph)

    def trim(self) -> None:
        if sum(segment["total_size"] for segment in self._segments()) > _MOST_KEPT:
            self._pool = torch.cuda.MemPool()


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.recorders: dict[torch.device, _Recorder] = {}


_of_thread = _OfThread()


@functools.cache
def _has_pools() -> bool:
    """Only torch's own caching allocator keeps a graph's temporaries in place."""
    is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    return is_caching and torch.cuda.get_allocator_backend() == "native" and torch.__version__ >= "2.11.dev0"


def _is_alone() -> bool:
    """Another thread's wait for the whole device would fail during a capture. And if the function communicates, ranks
    that did not all record and check it would call it different numbers of times."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    # Python knows autograd's thread as a dummy. The main thread waits while that works.
    is_main = (own := threading.current_thread()) is threading.main_thread() or isinstance(own, threading._DummyThread)
    return is_main and not has_ranks and sum(not thread.daemon for thread in threading.enumerate()) == 1


def record(work: Callable[[], None], device: torch.device) -> Callable[[], None] | None:
    if not (owners_for_steps() is None and _has_pools() and _is_alone()):
        return None
    if (recorder := _of_thread.recorders.get(device)) is None:
        recorder = _of_thread.recorders[device] = _Recorder(device)
    try:
        with recording_steps() as owners:
            graph = recorder.captured(work, owners) if recorder.runs_cleanly(work) else None
    finally:
        recorder.trim()
    return None if graph is None else graph.launch
