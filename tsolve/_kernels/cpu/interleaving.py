"""Choose which systems or columns share a SIMD pack, and copy their vectors to and from the interleaved layout."""

import math
from typing import NamedTuple

import numpy as np

from .layout import OffsetCsr
from .memory import Arena
from .openmp import available_threads
from .simd import record_of
from .team import Array, LaunchDescriptor, join, kernel, share

# Columns of a large matrix share a pack, so that they read it once. A small one stays in the cache and is limited by
# instructions, so its systems share a pack, provided that there are enough to repay seconds of compilation.
_SMALL_WORK, _MANY_SYSTEMS = 32_768, 16


class Interleaving(NamedTuple):
    width: int
    of_systems: bool = False
    """Whether a SIMD pack is one column of neighbouring systems, and not neighbouring columns of one."""

    def counts(self, systems: int, columns: int) -> tuple[int, int]:
        """How many SIMD packs there are along each."""
        return (-(-systems // self.width), columns) if self.of_systems else (systems, -(-columns // self.width))

    def join(self, array: Array, arena: Arena, spare: Array | int = 0) -> Array:
        """Interleave (systems, columns, n) into (packs, n) in the arena. Unused lanes are filled with `spare`."""
        counts, n = self.counts(*array.shape[:2]), array.shape[2]
        packs = arena.take((*counts, n), record_of(array.dtype, self.width))
        packs["columns"][-1 if self.of_systems else np.s_[:, -1]] = np.asarray(spare)[..., None]
        self._move(packs, array, inwards=True)
        return packs.reshape(math.prod(counts), n)

    def separate(self, packs: Array, array: Array) -> None:
        """Undo `join`, writing into the original array."""
        self._move(packs.reshape(*self.counts(*array.shape[:2]), -1), array, inwards=False)

    def _move(self, packs: Array, array: Array, *, inwards: bool) -> None:
        numbers = packs.view(array.dtype).reshape(*packs.shape, self.width)
        _interleave(math.prod(packs.shape[:2]), numbers[0, 0].size, array, numbers, self.of_systems, inwards)


@kernel
def _interleave(launch: LaunchDescriptor, array: Array, packs: Array, of_systems: bool, inwards: bool) -> None:
    team, tasks = join(launch)
    _, across, n, width = packs.shape
    for task in tasks:
        first_system, first_column = divmod(task, across)
        pack = packs[first_system, first_column]
        for j in range(width):
            system, column = first_system, first_column * width + j
            if of_systems:
                system, column = first_system * width + j, first_column
            for i in share(team, n if system < array.shape[0] and column < array.shape[1] else 0):
                if inwards:
                    pack[i, j] = array[system, column, i]
                else:
                    array[system, column, i] = pack[i, j]


def interleaving_for(layout: OffsetCsr, systems: int, columns: int, *, is_complex: bool) -> Interleaving:
    if layout.work <= _SMALL_WORK:
        are_many = systems >= _MANY_SYSTEMS and layout.members == 1 and not is_complex
        return Interleaving(8 if systems >= 8 * available_threads() else 4, True) if are_many else Interleaving(1)
    # Minimise memory traffic: each pack reads the matrix once, and the vectors of all its lanes, used or not.
    entries, vectors = layout.work - 4 * layout.n, 8 * layout.n
    widths = (1, 2, 4) if is_complex else (1, 2, 4, 8)
    return Interleaving(min(widths, key=lambda width: -(-columns // width) * (entries + width * vectors)))
