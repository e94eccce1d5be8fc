"""The roots of the smoother's polynomial."""

import math

# The polynomial is smallest from here to 1, which bounds the spectrum.
_LOW_END = 0.15


def step_lengths(degree: int) -> list[float]:
    middle, radius = (1 + _LOW_END) / 2, (1 - _LOW_END) / 2
    return [1 / (middle + radius * math.cos(math.pi * (k + 0.5) / degree)) for k in range(degree)]
