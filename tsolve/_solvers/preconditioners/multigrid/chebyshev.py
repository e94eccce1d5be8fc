"""The roots of the smoother's polynomial."""

import math

# The polynomial is smallest from this share of the spectrum's top up.
_LOW_END = 0.15


def step_lengths(degree: int, top: float) -> list[float]:
    middle, radius = top * (1 + _LOW_END) / 2, top * (1 - _LOW_END) / 2
    return [1 / (middle + radius * math.cos(math.pi * (k + 0.5) / degree)) for k in range(degree)]
