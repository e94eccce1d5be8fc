"""Which tasks go together in a bundle, and their vectors on the way in and out."""

import math
from typing import NamedTuple

import numpy as np

from .bundle import record_of
from .layout import OffsetCsr
from .memory import Arena
from .openmp import available_threads
from .team import Array, Crew, join, kernel, share

# A larger matrix is worth sharing among columns. A smaller one stays in the cache, where the time goes on instructions,
# so it is its systems that go together. Fewer of those do not repay the seconds that a bundle takes to compile.
_SMALL_WORK, _MANY_SYSTEMS = 32_768, 16


class Bundling(NamedTuple):
    width: int
    of_systems: bool = False
    """Whether a bundle is one column of neighbouring systems, and not neighbouring columns of one."""

    def counts(self, systems: int, columns: int) -> tuple[int, int]:
        """How many bundles there are along each."""
        return (-(-systems // self.width), columns) if self.of_systems else (systems, -(-columns // self.width))

    def join(self, array: Array, arena: Arena, spare: Array | int = 0) -> Array:
        """(systems, columns, n) as (bundles, n) in the arena, with the last bundles filled up."""
        counts, n = self.counts(*array.shape[:2]), array.shape[2]
        bundles = arena.take((*counts, n), record_of(array.dtype, self.width))
        bundles["columns"][-1 if self.of_systems else np.s_[:, -1]] = np.asarray(spare)[..., None]
        self._move(bundles, array, inwards=True)
        return bundles.reshape(math.prod(counts), n)

    def separate(self, bundles: Array, array: Array) -> None:
        """The way back, into the array that they came from."""
        self._move(bundles.reshape(*self.counts(*array.shape[:2]), -1), array, inwards=False)

    def _move(self, bundles: Array, array: Array, *, inwards: bool) -> None:
        numbers = bundles.view(array.dtype).reshape(*bundles.shape, self.width)
        _interleave(math.prod(bundles.shape[:2]), numbers[0, 0].size, array, numbers, self.of_systems, inwards)


@kernel
def _interleave(crew: Crew, array: Array, bundles: Array, of_systems: bool, inwards: bool) -> None:
    team, tasks = join(crew)
    _, across, n, width = bundles.shape
    for task in tasks:
        first_system, first_column = divmod(task, across)
        bundle = bundles[first_system, first_column]
        for j in range(width):
            system, column = first_system, first_column * width + j
            if of_systems:
                system, column = first_system * width + j, first_column
            for i in share(team, n if system < array.shape[0] and column < array.shape[1] else 0):
                if inwards:
                    bundle[i, j] = array[system, column, i]
                else:
                    array[system, column, i] = bundle[i, j]


def bundling_for(layout: OffsetCsr, systems: int, columns: int, *, is_complex: bool) -> Bundling:
    if layout.work <= _SMALL_WORK:
        is_crowd = systems >= _MANY_SYSTEMS and layout.members == 1 and not is_complex
        return Bundling(8 if systems >= 8 * available_threads() else 4, True) if is_crowd else Bundling(1)
    # The width that moves the least. A bundle moves the matrix, and vectors for each column, spare or not.
    entries, vectors = layout.work - 4 * layout.n, 8 * layout.n
    widths = (1, 2, 4) if is_complex else (1, 2, 4, 8)
    return Bundling(min(widths, key=lambda width: -(-columns // width) * (entries + width * vectors)))
