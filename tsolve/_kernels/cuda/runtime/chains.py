"""Launch a long chain of kernels, each of which depends on the one before.

The host takes longer to launch a short kernel than the device takes to run it. In a loop, torch's allocator soon hands
out the same addresses in every step. So a chain whose arguments have come up before is launched as one CUDA graph.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from ctypes import Structure, byref, c_size_t, c_uint, c_uint64, c_void_p

import torch

from .driver import check, context_of, library
from .graphs import Executable, is_capturing, relaxed_capture_mode
from .launcher import Kernel

_MOST_KEPT, _LAUNCHES_BEFORE_A_GRAPH = 8, 2

# A CUgraphEdgeData by which a kernel may begin early, as in `Kernel.start_early`. Its first port and its type are 1.
_PROGRAMMATIC_EDGE = 1 | 1 << 16

Launches = Iterator[tuple[Kernel, int, int, int, int]]
"""Each kernel with its blocks, threads, shared memory and its arguments' addresses, which hold until the next."""


class _KernelNode(Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("extra", c_void_p))


def _graph_of(device: int, launches: Launches) -> Executable:
    graph, nodes = c_void_p(), list[c_void_p]()
    with context_of(device) as driver, relaxed_capture_mode():
        check(driver.cuGraphCreate(byref(graph), 0))
        try:
            for kernel, blocks, threads, shared, addresses in launches:
                settings = _KernelNode(kernel.function, (blocks, 1, 1, threads, 1, 1, shared), addresses)
                nodes.append(c_void_p())
                check(driver.cuGraphAddKernelNode(byref(nodes[-1]), graph, None, c_size_t(0), byref(settings)))
            count, handles = len(nodes) - 1, (c_void_p * len(nodes))(*nodes)
            edges = (c_uint64 * count)(*[_PROGRAMMATIC_EDGE * kernel.can_overlap] * count)
            check(driver.cuGraphAddDependencies_v2(graph, handles, byref(handles, 8), edges, c_size_t(count)))
            return Executable(device, graph)
        finally:
            driver.cuGraphDestroy(graph)


class Chain:
    """At least two kernels, on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._recent: dict[Hashable, int | Executable] = {}
        """Oldest first. Each has its graph, or else the count of its launches."""

    def launch(self, key: Hashable, launches: Callable[[], Launches]) -> None:
        """Equal keys must mean equal launches."""
        with self._lock:
            if not is_capturing(self._device) and (graph := self._graph_for(key, launches)) is not None:
                graph.launch()
                return
        for number, (kernel, blocks, threads, shared, addresses) in enumerate(launches()):
            if number:
                kernel.start_early(blocks, threads, addresses, shared)
            else:
                kernel.start(blocks, threads, addresses, False, shared)

    def _graph_for(self, key: Hashable, launches: Callable[[], Launches]) -> Executable | None:
        if not hasattr(library(), "cuGraphAddDependencies_v2"):  # It came with the driver for CUDA 12.3.
            return None
        if isinstance(known := self._recent.pop(key, 0), int):
            known = known + 1 if known < _LAUNCHES_BEFORE_A_GRAPH else _graph_of(self._device.index, launches())
        if len(self._recent) == _MOST_KEPT:
            del self._recent[next(iter(self._recent))]
        self._recent[key] = known
        return None if isinstance(known, int) else known
