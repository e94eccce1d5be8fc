"""The factors of all copies of a pattern, in a GPU's memory."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ...multifrontal.analysis import Analysis
from ...multifrontal.layout import PIVOT_BLOCK, Array, Kind
from ...multifrontal.portable.invert import FactorsOnDevice
from ..runtime.compiler import Program
from ..runtime.launcher import Kernel, in_use, kernel
from . import levels

# A launch has fewer blocks than this.
_MOST_BLOCKS = 2**31

# The elements of work space for the right-hand sides that go through the tree together.
_MOST_WORK = 2**27


def _places(analysis: Analysis) -> tuple[tuple[Array, int], tuple[Array, int]]:
    """For the updates of the matrix, and of a right-hand side."""
    if _places not in analysis.kept:
        fronts, below = analysis.fronts, analysis.fronts["size"] - analysis.fronts["width"]
        analysis.kept[_places] = levels.places_by_level(fronts, below**2), levels.places_by_level(fronts, below)
    return analysis.kept[_places]


class _Uploaded:
    """An analysis on one device. It is kept with the analysis."""

    def __init__(self, analysis: Analysis, device: torch.device) -> None:
        tree, ((matrices, self.matrix_room), (vectors, self.vector_room)) = analysis.tree, _places(analysis)
        launches = levels.factor_launches(tree.fronts), *levels.solve_launches(tree.fronts)
        arrays = tree.fronts.view(np.int64), *tree[1:], matrices, vectors, *(each.tasks for each in launches)
        with untracked(device):
            self.tensors = [torch.from_numpy(array).to(device) for array in arrays]
        *of_tree, self.matrix_places, self.vector_places = self.tensors[: -len(launches)]
        self.orders, self.tree = of_tree[-1], (*(tensor.data_ptr() for tensor in of_tree), tree.orders.shape[1])
        self.factor, self.forward, self.backward = (
            [(number, tasks.data_ptr() + 12 * first, count, pivot) for number, first, count, pivot in each.phases]
            for each, tasks in zip(launches, self.tensors[-len(launches) :], strict=True)
        )


def _launch_all(
    kernels: Sequence[tuple[Kernel, int, int, int]], phases: Sequence[tuple[int, ...]], *structs: tuple[int, ...]
) -> None:
    """Each kernel comes with its blocks for each task, its threads and its shared memory. All take the same structs,
    and then the phase."""
    words = array("q", [*(field for struct in structs for field in struct), 0, 0, 0])
    starts = np.cumsum([0, *map(len, structs)]).tolist()
    addresses = array("q", [words.buffer_info()[0] + 8 * start for start in starts])
    table, last, is_first = addresses.buffer_info()[0], starts[-1], True
    for number, words[last], words[last + 1], words[last + 2] in phases:
        function, layers, threads, shared = kernels[number]
        if (blocks := layers * words[last + 1]) >= _MOST_BLOCKS:
            raise ValueError("this direct solve is too large for one launch: split its batch")
        if is_first:
            function.start(blocks, threads, table, False, shared)
        else:
            function.start_early(blocks, threads, table, shared)
        is_first = False


class DeviceFactors(FactorsOnDevice):
    """As `HostFactors`. Nothing here waits for the device."""

    def __init__(self, analysis: Analysis, kind: Kind, values: Tensor, scales: Tensor) -> None:
        super().__init__(analysis, kind, scales)
        if (key := (_Uploaded, values.device)) not in analysis.kept:
            analysis.kept.setdefault(key, _Uploaded(analysis, values.device))
        self._plan: _Uploaded = analysis.kept[key]
        self._values, (copies, _, n) = values, scales.shape
        in_use(*self._plan.tensors)
        self.panels = values.new_empty(copies, kind.sides, analysis.entries)
        self.pivots, self.inverse_pivots = values.new_ones(2, copies, n)
        self._scales = scales.gather(2, self._plan.orders.long().expand_as(scales))
        self._every_copy = torch.arange(copies, device=values.device)

    @staticmethod
    def working_entries(analysis: Analysis, kind: Kind, copies: int) -> int:
        return copies * kind.sides * _places(analysis)[0][1]

    def _numbers(self, copies: Array) -> tuple[tuple[int, ...], Tensor]:
        """The struct, and a tensor that must live until the launches are made."""
        every = self._every_copy
        wanted = every if len(copies) == len(every) else torch.from_numpy(copies).to(every.device)
        tensors = self.panels, self.inverse_pivots, self._scales, wanted
        in_use(*tensors, *self._plan.tensors)
        sizes = self.panels.shape[2], self._kind.sides, self._kind.is_hermitian, self._kind is Kind.DEFINITE
        return (*(tensor.data_ptr() for tensor in tensors), *sizes), wanted

    def _kernels(self, source: str, threads: int, names: Sequence[str]) -> list[Kernel]:
        program = Program(source, self._values.dtype, torch.int32, threads=threads)
        return [kernel(program, name, self._values.device) for name in names]

    def factor(self, copies: Array, is_cancelled: Array) -> None:
        plan, values, sides, threads = self._plan, self._values, self._kind.sides, levels.FACTOR_THREADS
        (numbers, _wanted), updates = self._numbers(copies), values.new_empty(len(copies), sides, plan.matrix_room)
        tensors = values, self.pivots, updates, plan.matrix_places
        work = *(tensor.data_ptr() for tensor in tensors), values.shape[1], plan.matrix_room
        functions = self._kernels("frontal_factor", threads, levels.FACTOR_KERNELS)
        kernels = [(function, len(copies) * sides, threads, 0) for function in functions]
        squares = (1 + sides) * PIVOT_BLOCK * (PIVOT_BLOCK + 1) * values.itemsize
        of_pivots = levels.FACTOR_KERNELS.index("diagonalise")
        functions[of_pivots].allow_all_shared_memory()
        kernels[of_pivots] = functions[of_pivots], len(copies), threads, squares
        _launch_all(kernels, plan.factor, plan.tree, numbers, work)

    def solve(self, copies: Array, b: Tensor, *, transposed: bool) -> Tensor:
        plan, threads, (_, columns, n) = self._plan, levels.SOLVE_THREADS, b.shape
        each = len(copies) * (2 * n + plan.vector_room)
        if columns > (most := max(1, _MOST_WORK // each)):
            parts = (part.contiguous() for part in b.split(most, 1))
            return torch.cat([self.solve(copies, part, transposed=transposed) for part in parts], 1)
        (numbers, _wanted), x, work = self._numbers(copies), torch.zeros_like(b), b.new_empty(columns * each)
        tensors = b, x, work, plan.vector_places
        vectors = *(tensor.data_ptr() for tensor in tensors), columns, plan.vector_room, transposed
        for names, phases in ((levels.FORWARD_KERNELS, plan.forward), (levels.BACKWARD_KERNELS, plan.backward)):
            functions = self._kernels("frontal_solve", threads, names)
            kernels = [(function, len(copies) * columns, threads, 0) for function in functions]
            _launch_all(kernels, phases, plan.tree, numbers, vectors)
        return x
