"""What the analysis hands to the numeric kernels of every device."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PIVOT_BLOCK = 32

# A pivot is small below this share of the largest entry under it.
PIVOT_THRESHOLD = 0.5

# In a matrix whose rows have norms near 1, a smaller pivot counts as zero. It does no harm in a definite matrix unless
# it is mere rounding noise, but in any other it makes the factors grow.
ZERO_PIVOT, ZERO_PIVOT_IF_DEFINITE = 2.0**-33, 2.0**-48

# What it becomes: the root of an epsilon, which balances the change of the matrix against that growth.
PERTURBED_PIVOT = 2.0**-26


class Kind(IntEnum):
    """Each is a special case of the first, and the last of the one before it too."""

    GENERAL = 0
    SYMMETRIC = 1
    """Complex, and equal to its plain transpose."""
    HERMITIAN = 2
    DEFINITE = 3
    """As far as one can tell beforehand, which is that the diagonal has one sign."""

    @property
    def sides(self) -> int:
        return 1 + (self is Kind.GENERAL)

    @property
    def is_hermitian(self) -> bool:
        return self >= Kind.HERMITIAN

    @property
    def zero_pivot(self) -> float:
        return ZERO_PIVOT_IF_DEFINITE if self is Kind.DEFINITE else ZERO_PIVOT


FRONT = np.dtype(
    [
        ("first", np.int64),  # Its pivots are this column of the factor and the following ones.
        ("width", np.int64),  # The number of its pivots.
        ("size", np.int64),  # The number of its rows, of which the pivots come first.
        ("row_start", np.int64),  # In `rows` and `positions`.
        ("value_start", np.int64),  # Of its panel, within a side.
        ("child_start", np.int64),  # In `children`.
        ("child_end", np.int64),
        ("parent", np.int64),
    ],
    align=True,
)


class Tree(NamedTuple):
    """The fronts in postorder. Rows and columns are numbered in the order of their elimination."""

    fronts: Array
    children: Array
    rows: Array
    """Those of each front, ascending."""
    positions: Array
    """For each of those that is not a pivot, where it is among the parent's."""
    entry_starts: Array
    """For each side and column, in `entries`."""
    entries: Array
    """For each entry of A: its number in row-major order, and which row of its front it goes to."""
    orders: Array
    """(2, n): the row of A, and the column of A, that each pivot belongs to."""
