"""The host's side of rows.py."""

import numpy as np
from torch import Tensor

from ..indexing import expand_starts, offset_dtype
from ..profile import Profile
from .team import Array


class OffsetCsr:
    """A pattern in the format of rows.py. It holds no values, and is cached for the life of the pattern."""

    def __init__(self, profile: Profile) -> None:
        (starts, cols), block = profile.csr, profile.block
        starts, cols = (starts // block, cols[::block]) if block > 1 else (starts, cols)
        offsets = (cols - expand_starts(starts, len(cols))).to(offset_dtype(profile.csr))
        self.rows = starts.numpy(), offsets.numpy(), (0,) * block
        self.height, self.members, self.n = profile.height, profile.members, profile.height // profile.members
        self.entries = profile.entries
        self.mirrors = np.zeros(self.entries, self.rows[0].dtype)
        """For `mirror_of`. It takes no memory until that fills it."""
        self.work = profile.entries // self.members + 4 * self.n
        """The cost of one pass over a system's rows, with a row's vector updates counted as four entries."""


def as_tasks(vectors: Tensor) -> Array:
    """(systems, columns, n) as (tasks, n)."""
    array = vectors.numpy()
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])
