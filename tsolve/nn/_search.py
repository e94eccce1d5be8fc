"""Find the fastest of several ways to one product by trying them."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

T = TypeVar("T")

# Those within this factor of the fastest at a first look are timed again, for longer.
_CLOSE = 1.5
_FINALISTS, _SECONDS_FOR_EACH, _MOST_CALLS = 12, 0.004, 50

Trials = Mapping[T, Callable[[], object]]


def _seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """The mean time of back-to-back calls, which on a GPU is the host's time or the device's, whichever is longer."""
    stream = torch.accelerator.current_stream(device) if device.type != "cpu" else None
    if stream is not None:
        stream.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if stream is not None:
        stream.synchronize()
    return (time.perf_counter() - start) / calls


def fastest(samples: Trials[T], in_full: Callable[[list[T]], Trials[T]], device: torch.device) -> T:
    """Time every way briefly on a sample, and then the best few on the whole problem. Each trial has been called once
    already, so nothing is left to compile or allocate."""
    times = {name: min(_seconds(work, device, 1) for _ in range(2)) for name, work in samples.items()}
    limit = _CLOSE * min(times.values()) + 5e-5
    left = [name for name in sorted(times, key=times.__getitem__)[:_FINALISTS] if times[name] <= limit]
    if len(left) == 1:
        return left[0]
    trials = in_full(left)
    calls = max(1, min(_MOST_CALLS, int(_SECONDS_FOR_EACH / _seconds(trials[left[0]], device, 1))))
    # Each round drops the slower half. A GPU slows down under load, so a round runs in both orders.
    while len(left) > 1:
        totals = dict.fromkeys(left, 0.0)
        for name in left + left[::-1]:
            totals[name] += _seconds(trials[name], device, calls)
        left = sorted(left, key=totals.__getitem__)[: len(left) // 2]
    return left[0]
