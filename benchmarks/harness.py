"""Timing, and the facts about the machine that go with a figure."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata

import torch

PACKAGES = ("torch", "numba", "scipy", "cupy-cuda13x", "jax", "torchsparsegradutils", "torch-sla")


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def median_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on them all. In each turn a quick one
    runs several times, after one run that refills the caches."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            first = seconds(work)
            samples[name] += [seconds(work) for _ in range(min(10, int(0.3 / first)))] or [first]
    return {name: statistics.median(times) for name, times in samples.items()}


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, by a copy far larger than the caches."""
    source = torch.empty(2**29 if device == "cuda" else 2**26, device=device).normal_()
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds({"copy": lambda: target.copy_(source)})["copy"]


def describe_machine(device: str) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return f"{hardware}, {torch.get_num_threads()} threads, {versions}"
