"""An analysis in a GPU's memory, and the launches that follow from it."""

import itertools
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ...multifrontal.analysis import Analysis
from ...multifrontal.layout import Array
from ...multifrontal.symbolic.fronts import sources_of_rows
from ...multifrontal.symbolic.stacks import places_by_level
from ..runtime.chains import Chain, Launches
from ..runtime.launcher import Kernel, in_use
from . import levels

# A launch has fewer blocks than this.
_MOST_BLOCKS = 2**31

Sizes = Callable[[Array], Array]
"""From the fronts to the numbers that each keeps for the next level."""


def matrix_updates(fronts: Array) -> Array:
    return vector_updates(fronts) ** 2


def vector_updates(fronts: Array) -> Array:
    return fronts["size"] - fronts["width"]


def squares(fronts: Array) -> Array:
    return fronts["size"] ** 2


def places_for(analysis: Analysis, sizes: Sizes) -> tuple[Array, int]:
    if sizes not in analysis.kept:
        analysis.kept[sizes] = places_by_level(analysis.fronts, sizes(analysis.fronts))
    return analysis.kept[sizes]


def _uploaded(device: torch.device, *arrays: Array) -> list[Tensor]:
    with untracked(device):
        return [torch.from_numpy(each).to(device) for each in arrays]


class Step(NamedTuple):
    """A kernel of a pass, with its blocks for each task, its threads and its shared memory."""

    kernel: Kernel
    layers: int
    threads: int
    shared: int = 0


class Pass:
    """One way through the tree."""

    def __init__(self, launches: levels.Launches, places: tuple[Array, int], device: torch.device) -> None:
        self._tasks, self.places, self.room = *_uploaded(device, launches.tasks, places[0]), places[1]
        self._phases, self._chain = launches.phases, Chain(device)

    def launch(self, steps: tuple[Step, ...], *structs: tuple[int, ...]) -> None:
        """All kernels take the same structs, and then the phase."""
        in_use(self._tasks, self.places)
        self._chain.launch((steps, structs), lambda: self._launches(steps, structs))

    def _launches(self, steps: Sequence[Step], structs: Sequence[tuple[int, ...]]) -> Launches:
        words = array("q", [*(field for struct in structs for field in struct), 0, 0, 0])
        starts = [0, *itertools.accumulate(map(len, structs))]
        addresses = array("q", [words.buffer_info()[0] + 8 * start for start in starts])
        table, tasks, last = addresses.buffer_info()[0], self._tasks.data_ptr(), starts[-1]
        for number, first, count, pivot in self._phases:
            function, layers, threads, shared = steps[number]
            if layers * count >= _MOST_BLOCKS:
                raise ValueError("this direct solve is too large for one launch: split its batch")
            words[last], words[last + 1], words[last + 2] = tasks + 12 * first, count, pivot
            yield function, layers * count, threads, shared, table


class Plan:
    """It is kept with the analysis, to which it must not refer."""

    def __init__(self, analysis: Analysis, device: torch.device) -> None:
        tree, self._fronts, self._device = analysis.tree, analysis.fronts, device
        *self.tensors, self.orders = _uploaded(
            device, tree.fronts.view(np.int64), *tree[1:], tree.orders.astype(np.int64)
        )
        self.tree = *(tensor.data_ptr() for tensor in self.tensors), tree.orders.shape[1]
        self.factor = Pass(levels.factor_launches(tree.fronts), places_for(analysis, matrix_updates), device)
        self.solve = Pass(levels.solve_launches(tree.fronts), places := places_for(analysis, vector_updates), device)
        self.sources = _uploaded(device, *sources_of_rows(tree, places[0]))
        self.tensors += self.orders, *self.sources

    @cached_property
    def inverse(self) -> Pass:
        places = places_by_level(self._fronts, squares(self._fronts))
        return Pass(levels.inverse_launches(self._fronts), places, self._device)
