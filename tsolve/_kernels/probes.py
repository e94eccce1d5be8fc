"""Vectors with no special relation to any matrix, the same on every call."""

import functools

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from . import kernels_for

# Prime, so that the repetition lines up with no grid or block size.
_PERIOD = 65_521


@functools.lru_cache(8)
def _period(seed: int) -> NDArray[np.float64]:
    """To draw it takes longer than several steps of a solve."""
    draws = np.random.default_rng(seed).uniform(-1, 1, _PERIOD)
    return draws + np.copysign(1, draws)


def probe(like: Tensor, seed: int) -> Tensor:
    """A vector of like's last size, dtype and device, with entries of either sign and modulus in [1, 2).

    It draws on a generator of its own, so the user's random streams are not disturbed.
    """
    n = like.shape[-1]
    period = kernels_for(like.device).upload(_period(seed)[:n], like.device)
    repeated = period.new_empty(-(-n // _PERIOD), len(period), dtype=like.dtype).copy_(period)
    return repeated.view(-1)[:n]
