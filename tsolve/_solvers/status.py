"""How a task ended."""

from enum import IntEnum

import numpy as np

from .._kernels.interface import Mask


class Status(IntEnum):
    """The codes of `info.status`. Users store and compare them, so they never change."""

    CONVERGED = 0
    BUDGET_SPENT = 1
    ROUNDING_FLOOR = 2
    ITERATION_LIMIT = 3
    STAGNATED = 4
    BREAKDOWN = 5
    NOT_SYMMETRIC = 6
    NOT_POSITIVE_DEFINITE = 7
    SINGULAR = 8
    NON_FINITE = 9
    OUT_OF_RANGE = 10


# Plain integers, which NumPy compares several times faster than members of an enum.
FIRST_FAILURE = int(Status.ITERATION_LIMIT)
PENDING = -1


def everywhere(mask: Mask) -> bool:
    """mask.all(), in a fifth of the time for the few tasks of a typical solve."""
    return bool(np.count_nonzero(mask) == mask.size)
