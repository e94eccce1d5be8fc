"""The most memory that a call takes above what was in use before it, whichever library allocates it."""

import ctypes
import gc
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

Peak = Callable[[], float]


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def return_free_memory() -> None:
    """To the system, and start its high-water mark afresh."""
    gc.collect(1)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def refuse_more_than_the_host_has(device: str) -> None:
    """Linux would grant a dense copy of the matrix, and then end the process when it was filled."""
    if device == "cpu" and sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
            limit = int(0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


@contextmanager
def _of_the_host() -> Iterator[Peak]:
    if sys.platform != "linux":
        yield lambda: math.nan
        return
    return_free_memory()
    before = resident()
    yield lambda: resident("VmHWM") - before


@contextmanager
def _of_torch() -> Iterator[Peak]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield lambda: torch.cuda.max_memory_allocated() - before


@contextmanager
def _of_cupy() -> Iterator[Peak]:
    """Its pool keeps all that it has ever handed out, on any thread."""
    import cupy

    (pool := cupy.get_default_memory_pool()).free_all_blocks()
    before = pool.total_bytes()
    yield lambda: pool.total_bytes() - before


@contextmanager
def _of_jax() -> Iterator[Peak]:
    """JAX's own peak cannot be reset. Where a call stays under it, samples of the level have to do."""
    import jax

    device, done = jax.devices()[0], threading.Event()
    before = device.memory_stats()
    levels = [before["bytes_in_use"]]

    def sample() -> None:
        while not done.wait(1e-4):
            levels.append(device.memory_stats()["bytes_in_use"])

    def peak() -> float:
        record = device.memory_stats()["peak_bytes_in_use"]
        return (record if record > before["peak_bytes_in_use"] else max(levels)) - levels[0]

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def peak_bytes(work: Callable[[], object], device: str, library: str) -> float:
    """On a GPU it is the sum of the peaks of torch's allocator and, if the library's name has it, CuPy's or JAX's."""
    pools = [pool for name, pool in (("cupy", _of_cupy), ("jax", _of_jax)) if name in library.lower()]
    with ExitStack() as stack:
        peaks = [stack.enter_context(pool()) for pool in ([_of_torch, *pools] if device == "cuda" else [_of_the_host])]
        work()
        return sum(peak() for peak in peaks)
