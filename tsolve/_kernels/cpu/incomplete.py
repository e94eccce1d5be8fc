"""ILU(0), on a pattern that is known."""

import numpy as np

from .products import first_not_below
from .rows import ONE
from .scalars import quotient
from .team import Array, LaunchDescriptor, join, kernel_in_order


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
