"""Clocks that wait for the device, and the statistics of their readings."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def summary(samples: Sequence[float]) -> tuple[float, float, float]:
    """The median, then the mean and standard deviation of the samples within 1.5 ranges of the middle half."""
    low, high = np.percentile(samples, [25, 75])
    kept = [sample for sample in samples if low - 1.5 * (high - low) <= sample <= high + 1.5 * (high - low)]
    return statistics.median(samples), statistics.fmean(kept), statistics.stdev(kept) if len(kept) > 1 else float("nan")


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, by a copy far larger than the caches."""
    source = torch.ones(2**29 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / statistics.median(seconds(lambda: target.copy_(source)) for _ in range(15))
