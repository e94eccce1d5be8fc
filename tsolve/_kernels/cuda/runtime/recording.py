"""Record work that calls a function of the user's, to replay it as a CUDA graph.

The driver captures it, and not `torch.cuda.graph`. That waits for the whole device and empties the allocator's cache,
and a capture that fails leaves torch's random generator unusable. Here any function may be tried.
"""

import threading
from collections.abc import Callable
from ctypes import byref, c_void_p

import torch

from ...._torch.capture import recording_steps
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
        self.handle, self.stream = handle, torch.cuda.ExternalStream(handle.value or 0, device)
        self.pool: torch.cuda.MemPool | None = None
        self.pool_bytes = 0


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.recorders: dict[torch.device, _Recorder] = {}


_of_thread = _OfThread()


def _reserved_bytes(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]


def _is_alone() -> bool:
    """Another thread's wait for the whole device would fail during a capture. And if the function communicates, ranks
    that did not all record and check it would call it different numbers of times."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not has_ranks and sum(not thread.daemon for thread in threading.enumerate()) == 1


def record(work: Callable[[], None], device: torch.device) -> Callable[[], None] | None:
    if not _is_alone():
        return None
    if (recorder := _of_thread.recorders.get(device)) is None:
        recorder = _of_thread.recorders[device] = _Recorder(device)
    graph, before = c_void_p(), _reserved_bytes(device)
    with context_of(device.index) as driver, torch.cuda.stream(recorder.stream), recording_steps():
        try:
            pool = recorder.pool = recorder.pool or torch.cuda.MemPool()
            # The pool serves this thread alone, so a backward pass inside the function must not move to another.
            with torch.cuda.use_mem_pool(pool, device), torch.autograd.set_multithreading_enabled(False):
                check(driver.cuStreamBeginCapture_v2(recorder.handle, RELAXED_MODE))
                try:
                    work()
                finally:
                    result = driver.cuStreamEndCapture(recorder.handle, byref(graph))
            check(result)
            return Executable(device.index, graph, owner=pool).launch
        except Exception:  # The function needs the host. If it has a fault instead, its next call raises again.
            return None
        finally:
            if graph:
                driver.cuGraphDestroy(graph)
            recorder.pool_bytes += _reserved_bytes(device) - before
            if recorder.pool_bytes > _MOST_KEPT:
                recorder.pool, recorder.pool_bytes = None, 0
