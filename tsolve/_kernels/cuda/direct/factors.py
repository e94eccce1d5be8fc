"""The factors of all copies of a pattern, in a GPU's memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...multifrontal.analysis import Analysis
from ...multifrontal.layout import PIVOT_BLOCK, Array, Kind
from ..runtime.compiler import Program
from ..runtime.launcher import in_use, kernel
from ..runtime.transfers import upload
from . import levels
from .plan import Plan, Step, matrix_updates, places_for, squares

# The elements of work space for the right-hand sides that go through the tree together.
_MOST_WORK = 2**27


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


class DeviceFactors:
    """As `HostFactors`. Nothing here waits for the device."""

    _DTYPES = torch.float64, torch.complex128

    def __init__(self, analysis: Analysis, kind: Kind, values: Tensor, scales: Tensor) -> None:
        if (key := (Plan, values.device)) not in analysis.kept:
            analysis.kept.setdefault(key, Plan(analysis, values.device))
        self._plan: Plan = analysis.kept[key]
        self._kind, self._values, (copies, _, n) = kind, values, scales.shape
        in_use(self._plan.orders)
        self.panels = values.new_empty(copies, kind.sides, analysis.entries, dtype=self._DTYPES[values.is_complex()])
        self.pivots, self.inverse_pivots = self.panels.new_ones(2, copies, n)
        self._scales = scales.gather(2, self._plan.orders.expand_as(scales))

    @staticmethod
    def working_entries(analysis: Analysis, kind: Kind, copies: int) -> int:
        return copies * kind.sides * places_for(analysis, matrix_updates)[1]

    def _numbers(self, copies: Array | None) -> tuple[tuple[int, ...], Tensor | None]:
        """The struct, and a tensor that must live until the launches are made."""
        wanted = None if copies is None or len(copies) == len(self.panels) else upload(copies, self.panels.device)
        tensors = self.panels, self.inverse_pivots, self._scales
        in_use(*tensors, *self._plan.tensors)
        sizes = self.panels.shape[2], self._kind.sides, self._kind.is_hermitian, self._kind is Kind.DEFINITE
        return (*_addresses(*tensors, wanted), *sizes), wanted

    def _steps(self, source: str, threads: int, names: Sequence[str], layers: Sequence[int]) -> list[Step]:
        program, device = Program(source, self.panels.dtype, torch.int32, threads=threads), self.panels.device
        return [Step(kernel(program, name, device), count, threads) for name, count in zip(names, layers, strict=True)]

    def factor(self, copies: Array, is_cancelled: Array) -> None:
        up, values, sides, count = self._plan.factor, self._values, self._kind.sides, len(copies)
        (numbers, _wanted), updates = self._numbers(copies), self.panels.new_empty(count, sides, up.room)
        work = *_addresses(values, self.pivots, updates, up.places), values.shape[1], up.room
        layers = [count * each for each in (sides, 1, sides, sides, sides)]
        assemble, diagonalise, *rest = self._steps(
            "frontal_factor", levels.FACTOR_THREADS, levels.FACTOR_KERNELS, layers
        )
        diagonalise.kernel.allow_all_shared_memory()
        diagonalise = diagonalise._replace(shared=(1 + sides) * PIVOT_BLOCK * (PIVOT_BLOCK + 1) * updates.itemsize)
        up.launch((assemble, diagonalise, *rest), self._plan.tree, numbers, work)

    def solve(self, copies: Array, b: Tensor, *, transposed: bool, states: Tensor | None = None) -> Tensor:
        """`states` is a captured graph's table. The vectors that are not RUNNING there may be left as zeros."""
        plan, (_, columns, n) = self._plan, b.shape
        each = len(copies) * (2 * n + plan.forward.room)
        if columns > (most := max(1, _MOST_WORK // each)):
            parts = (part.contiguous() for part in b.split(most, 1))
            return torch.cat([self.solve(copies, part, transposed=transposed) for part in parts], 1)
        (numbers, _wanted), work = self._numbers(copies), self.panels.new_empty(columns * each)
        x = torch.empty_like(b) if len(copies) == len(b) and states is None else torch.zeros_like(b)
        for way, names in ((plan.forward, levels.FORWARD_KERNELS), (plan.backward, levels.BACKWARD_KERNELS)):
            vectors = *_addresses(b, x, work, states, way.places), columns, way.room, transposed
            steps = self._steps("frontal_solve", levels.SOLVE_THREADS, names, [len(copies) * columns] * 2)
            way.launch(steps, plan.tree, numbers, vectors)
        return x

    @staticmethod
    def entries_to_invert(analysis: Analysis, copies: int) -> int:
        return copies * (places_for(analysis, squares)[1] + analysis.given_entries)

    def transposed_inverse(self, is_cancelled: Array) -> Tensor:
        down, result, count = self._plan.inverse, torch.empty_like(self._values), len(self._values)
        of_fronts, layers = result.new_empty(count, down.room), (2 * count, count, self._kind.sides * count, count)
        inverse = *_addresses(of_fronts, result, down.places), result.shape[1], down.room
        steps = self._steps("frontal_invert", levels.FACTOR_THREADS, levels.INVERSE_KERNELS, layers)
        down.launch(steps, self._plan.tree, self._numbers(None)[0], inverse)
        return result


class SingleDeviceFactors(DeviceFactors):
    """As `SingleHostFactors`."""

    _DTYPES = torch.float32, torch.complex64
