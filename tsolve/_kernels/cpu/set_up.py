"""The numeric phases of the preconditioners, on patterns that are known."""

import numpy as np

from .openmp import thread_number
from .products import first_not_below
from .rows import ONE, runs_of
from .scalars import narrow, quotient
from .team import Array, LaunchDescriptor, join, kernel_in_order, share_rows

Sparse = tuple[Array, Array, Array]
"""Starts, columns, and values with a row for each system."""


@kernel_in_order
def multiply_sparse(launch: LaunchDescriptor, result: Sparse, left: Sparse, right: Sparse, accumulators: Array) -> None:
    """Gustavson's algorithm. Each thread accumulates in a dense row, which is zero before and after."""
    team, systems = join(launch)
    sums = accumulators[thread_number() if launch.threads > 1 else 0]
    for system in systems:
        c, a, b = result[2][system], left[2][system], right[2][system]
        for row in share_rows(team, left[0]):
            for at in runs_of(left[0], row):
                factor = a[at]
                for theirs in runs_of(right[0], np.uint64(left[1][at])):
                    sums[np.uint32(right[1][theirs])] += factor * b[theirs]
            for at in runs_of(result[0], row):
                col = np.uint32(result[1][at])
                c[at], sums[col] = sums[col], narrow(sums, 0)


@kernel_in_order
def factor_incompletely(launch: LaunchDescriptor, starts: Array, cols: Array, diagonal: Array, values: Array) -> None:
    """Gaussian elimination row by row, in place, dropping whatever falls outside the pattern."""
    team, systems = join(launch)
    for system in systems:
        a = values[system]
        for row in range(np.uint64(len(diagonal) if team.rank == 0 else 0)):
            end = np.uint64(starts[row + ONE])
            for at in range(np.uint64(starts[row]), np.uint64(diagonal[row])):
                above = np.uint64(cols[at])
                multiplier = a[at] = quotient(a[at], a[np.uint64(diagonal[above])])
                ours, theirs, their_end = at + ONE, np.uint64(diagonal[above]) + ONE, np.uint64(starts[above + ONE])
                while ours < end and theirs < their_end:
                    if cols[ours] < cols[theirs]:
                        ours = first_not_below(cols, ours, end, cols[theirs])
                    elif cols[theirs] < cols[ours]:
                        theirs = first_not_below(cols, theirs, their_end, cols[ours])
                    else:
                        a[ours] -= multiplier * a[theirs]
                        ours, theirs = ours + ONE, theirs + ONE
