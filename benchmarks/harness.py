"""Timing, and the facts about the machine that go with a figure."""

import argparse
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata

import torch
from torch import Tensor

PACKAGES = ("torch", "numba", "scipy", "cupy-cuda13x", "jax", "torchsparsegradutils", "torch-sla")

_WARM_UP_SECONDS, _TURN_SECONDS = 0.05, 0.15


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(work: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def _turn(work: Callable[[], object]) -> list[float]:
    """Quick work is timed as a loop would meet it. For some tens of milliseconds after a contender that left the host
    idle, caches are cold and threads are slow to wake, which would count against whichever comes next."""
    warming = [seconds(work)]
    if warming[0] > _TURN_SECONDS:
        return warming
    while sum(warming) < _WARM_UP_SECONDS:
        warming.append(seconds(work))
    return [seconds(work) for _ in range(min(50, 1 + int(_TURN_SECONDS / warming[-1])))]


def median_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            samples[name] += _turn(work)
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


def start(description: str | None, parts: list[str]) -> argparse.Namespace:
    """Read the command line, and print the machine."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--matrices", help="a folder of Matrix Market files to measure as well")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # The peers warn that they did not converge, and torch that CSR is in beta.
    print(describe_machine(args.device))
    return args


def peak_megabytes(work: Callable[[], object]) -> float:
    """On the GPU, above what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


Work = Callable[[], Tensor]


def race(title: str, entrants: Mapping[str, Callable[[], Work]], rounds: int = 5) -> dict[str, float]:
    """Time each entrant against the first, and show how far its result is from the first's.

    An entrant is a function that does its untimed preparation and returns the work.
    """
    print(f"\n{title}")
    contenders, remarks, reference = {}, {}, None
    for name, prepare in entrants.items():
        try:
            result = (work := prepare())().detach()
        except Exception as error:  # A peer that is missing or fails is a result too.
            if reference is None:
                raise
            print(f"  {name:34}{type(error).__name__}: {str(error).splitlines()[0][:80]}")
            continue
        reference = result if reference is None else reference
        difference = (result.reshape(reference.shape) - reference).float().norm() / reference.float().norm()
        memory = f"{peak_megabytes(work):7,.0f} MB" if result.is_cuda else ""
        contenders[name], remarks[name] = work, f"{memory}   differs by {difference:.0e}"
    times = median_seconds(contenders, rounds)
    for name, taken in times.items():
        print(
            f"  {name:34}{taken * 1e3:10.3f} ms{taken / next(iter(times.values())):8.2f} ×{remarks[name]}", flush=True
        )
    return times
