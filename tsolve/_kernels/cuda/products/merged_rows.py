"""The host's side of merged_rows.cu: merge the columns of neighbouring rows, if that saves enough gathers."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ...profile import Profile
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, kernel

MERGED_ROWS = 4

# An entry's position in its row has one byte, of which the last value means that there is none.
_LONGEST_ROW = 255

# A smaller product is limited by the host's launch time, so merging gains nothing.
_FEWEST_ENTRIES = 2**17

# As a share of the gathers that the rows need without merging.
_MOST_GATHERS = 0.6


class Unions(NamedTuple):
    struct: tuple[int, ...]
    arrays: tuple[Tensor, ...]


def merge_rows(profile: Profile) -> Unions | None:
    if profile.longest_row > _LONGEST_ROW or profile.entries < _FEWEST_ENTRIES:
        return None
    (row_starts, cols), groups = profile.csr, -(-profile.height // MERGED_ROWS)
    function = kernel(Program("merged_rows", torch.float32, cols.dtype, block=MERGED_ROWS), "merge_rows", cols.device)
    with untracked(cols.device):
        counts = cols.new_zeros(groups + 1)
        FlatLaunch(function, 1, groups, (profile.height, row_starts, None, None), cols)(counts[1:].data_ptr())
        starts = counts.cumsum(0, dtype=cols.dtype)
        if (gathers := int(starts[-1])) > _MOST_GATHERS * profile.entries:
            return None
        arrays = row_starts, starts, cols.new_empty(gathers, 2)
        unions = Unions((profile.height, *(array.data_ptr() for array in arrays)), arrays)
        FlatLaunch(function, 1, groups, unions.struct, cols)(0)
    return unions
