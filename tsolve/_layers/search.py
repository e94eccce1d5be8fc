"""Find the fastest of several ways to one product by trying them."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

T = TypeVar("T")

# Those within this factor of the fastest at a first look are timed again, for longer.
_CLOSE = 1.5
_FINALISTS, _SECONDS_FOR_EACH, _MOST_CALLS = 4, 0.004, 50


def _seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """For each of a train of calls, so that on a GPU it is the host's time or the device's, whichever is longer."""
    stream = torch.accelerator.current_stream(device) if device.type != "cpu" else None
    if stream is not None:
        stream.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if stream is not None:
        stream.synchronize()
    return (time.perf_counter() - start) / calls


def fastest(candidates: Mapping[T, Callable[[], object]], device: torch.device) -> T:
    """Each has been called once already, so nothing is left to compile or allocate."""
    if len(candidates) == 1:
        return next(iter(candidates))
    glance = {name: min(_seconds(work, device, 1) for _ in range(2)) for name, work in candidates.items()}
    best = min(glance.values())
    finalists = [name for name in sorted(glance, key=glance.__getitem__) if glance[name] <= _CLOSE * best + 5e-5][
        :_FINALISTS
    ]
    if len(finalists) == 1:
        return finalists[0]
    calls = max(1, min(_MOST_CALLS, int(_SECONDS_FOR_EACH / best)))
    rounds = [{name: _seconds(candidates[name], device, calls) for name in finalists} for _ in range(3)]
    return min(finalists, key=lambda name: min(times[name] for times in rounds))
