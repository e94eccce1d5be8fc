"""CUDA graphs, and what a launch needs while one is captured.

A graph holds the addresses of a pattern's arrays, which the user never sees and so cannot keep alive. They are kept
here until the driver reports that the graph is gone.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p

import torch

from ...._torch.capture import owners_for_steps
from ...._torch.shortcuts import current_device, current_stream
from .driver import check, context_of, library

RELAXED_MODE, _NO_DESTRUCTOR_SYNC, _MOVE_OWNERSHIP = 2, 1, 1

# The driver calls a destructor on a thread of its own, where running Python could deadlock. So the destructor is the
# function of Python's C interface that releases a lock, and a lock that is free marks a graph that is gone.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, c_void_p)

_graphs: dict[int, tuple[int, list[object]]] = {}
"""By the number of its capture, each graph's lock and the objects that it uses."""
_graphs_lock = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    return current_stream(device.index) != 0 and torch.cuda.is_current_stream_capturing()


def keep_for_replay(owner: object) -> None:
    """What earlier graphs used is released at the next capture after their end."""
    if not torch.cuda.is_current_stream_capturing():
        return
    if (owners := owners_for_steps()) is not None:
        return owners.append(owner)
    device, number, graph = current_device(), c_uint64(), c_void_p()
    with _graphs_lock, context_of(device) as driver:
        stream = c_void_p(current_stream(device))
        check(driver.cuStreamGetCaptureInfo_v2(stream, byref(c_int()), byref(number), byref(graph), None, None))
        if number.value not in _graphs:
            for gone in [known for known, (lock, _) in _graphs.items() if _acquire(lock, 0)]:
                del _graphs[gone]
            _acquire(lock := _new_lock(), 0)
            user = c_void_p()
            check(driver.cuUserObjectCreate(byref(user), c_void_p(lock), _release, 1, _NO_DESTRUCTOR_SYNC))
            check(driver.cuGraphRetainUserObject(graph, user, 1, _MOVE_OWNERSHIP))
            _graphs[number.value] = lock, []
        _graphs[number.value][1].append(owner)


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """In this block, the thread may make the calls that would otherwise spoil any capture in the process."""
    library().cuThreadExchangeStreamCaptureMode(byref(mode := c_int(RELAXED_MODE)))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(byref(mode))


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Work in this block runs at once, even during a capture. So it must not depend on any that is being recorded."""
    if not is_capturing(device):
        yield
        return
    # torch hands out its streams in rotation. A user's capture is unlikely to be on one of high priority.
    with context_of(device.index), relaxed_capture_mode(), torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
        yield
        torch.cuda.current_stream(device).synchronize()


def _destroy(executable: c_void_p, owner: object) -> None:
    with relaxed_capture_mode():
        library().cuGraphExecDestroy(executable)


class Executable:
    """A graph that is ready to be launched. It keeps alive the `owner` of the memory that its kernels use."""

    def __init__(self, device: int, graph: c_void_p, owner: object = None) -> None:
        self._context, self._device, self._handle = context_of(device), device, c_void_p()
        with self._context as driver, relaxed_capture_mode():
            check(driver.cuGraphInstantiateWithFlags(byref(self._handle), graph, c_uint64(0)))
        weakref.finalize(self, _destroy, self._handle, owner).atexit = False

    def launch(self) -> None:
        with self._context as driver:
            check(driver.cuGraphLaunch(self._handle, c_void_p(current_stream(self._device))))
