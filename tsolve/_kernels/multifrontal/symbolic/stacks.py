"""Where each front's update matrix waits for its parent.

In postorder they come and go as on a stack. With one stack for the fronts of even depth and one for the others, a front
never lies on top of its children, so nothing is ever moved. Fronts that are taken a level at a time use two buffers.
"""

import numpy as np

from ..compiling import NONE, kernel
from ..layout import Array
from .fronts import starts_of


def depths_of(fronts: Array) -> Array:
    depths = np.zeros(len(fronts), np.int64)
    _find_depths(fronts, depths)
    return depths


def subtree_sums(fronts: Array, terms: Array) -> Array:
    sums = terms.astype(np.float64)
    _add_up(fronts, sums)
    return sums


def stacked_places(fronts: Array, groups: Array, sizes: Array) -> tuple[Array, int]:
    """The places and the room for all, if each group of fronts is worked through in postorder by itself."""
    stacks, places = 2 * groups + depths_of(fronts) % 2, np.empty(len(fronts), np.int64)
    tops, peaks = np.zeros((2, 2 * groups.max() + 2), np.int64)
    _push_and_pop(fronts, stacks, sizes, np.zeros_like(places), tops, peaks, places)
    bases = starts_of(peaks)
    return places + bases[stacks], int(bases[-1])


def places_by_level(fronts: Array, sizes: Array) -> tuple[Array, int]:
    """Where each front keeps that many numbers, and the room for all. The levels take turns in two buffers."""
    depths = depths_of(fronts)
    order, totals = depths.argsort(kind="stable"), np.bincount(depths, sizes, 2).astype(np.int64)
    places, even, odd = np.empty_like(sizes), totals[::2].max(), totals[1::2].max()
    places[order] = starts_of(sizes[order])[:-1]
    return places - starts_of(totals)[depths] + depths % 2 * even, int(even + odd)


@kernel
def _find_depths(fronts: Array, depths: Array) -> None:
    for number in range(len(fronts) - 1, -1, -1):
        if fronts[number].parent != NONE:
            depths[number] = depths[fronts[number].parent] + 1


@kernel
def _add_up(fronts: Array, sums: Array) -> None:
    for number in range(len(fronts)):
        if fronts[number].parent != NONE:
            sums[fronts[number].parent] += sums[number]


@kernel
def _push_and_pop(
    fronts: Array, stacks: Array, sizes: Array, of_children: Array, tops: Array, peaks: Array, places: Array
) -> None:
    """What another group's front has left is never taken off its stack."""
    for number in range(len(fronts)):
        own, parent = stacks[number], fronts[number].parent
        places[number] = tops[own]
        tops[own] += sizes[number]
        tops[own ^ 1] -= of_children[number]
        peaks[own] = max(peaks[own], tops[own])
        if parent != NONE and stacks[parent] == own ^ 1:
            of_children[parent] += sizes[number]
