"""The factors of all copies of a pattern, in a GPU's memory."""

import functools

import torch
from torch import Tensor

from ...._torch.shortcuts import current_stream
from ...multifrontal.analysis import Analysis
from ...multifrontal.layout import PIVOT_BLOCK, Array, Kind
from ..runtime.compiler import SMALL_TILE_THREADS, Program
from ..runtime.launcher import in_use, kernel
from ..runtime.transfers import upload
from . import levels
from .plan import Plan, Step, matrix_updates, places_for, squares

THREADS = {"frontal_factor": 256, "frontal_solve": 128, "frontal_invert": 256}

# The elements of work space for the right-hand sides that go through the tree together.
_MOST_WORK = 2**27


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _step(source: str, name: str, layers: int, dtype: torch.dtype, device: torch.device, threads: int = 0) -> Step:
    program = Program(source, dtype, torch.int32, threads=threads or THREADS[source])
    return Step(kernel(program, name, device), layers, program.threads)


@functools.lru_cache(maxsize=64)
def _factor_steps(copies: int, sides: int, dtype: torch.dtype, device: torch.device) -> tuple[Step, ...]:
    """With large tiles, and then with small ones. A block of pivots is no tile, and has both its sides together."""
    pivots = _step("frontal_factor", "diagonalise", copies, dtype, device)
    pivots = pivots._replace(shared=(1 + sides) * PIVOT_BLOCK * (PIVOT_BLOCK + 1) * dtype.itemsize)
    pivots.kernel.allow_all_shared_memory()
    return tuple(
        pivots if name == "diagonalise" else _step("frontal_factor", name, copies * sides, dtype, device, threads)
        for threads in (0, SMALL_TILE_THREADS)
        for name in levels.FACTOR_KERNELS
    )


@functools.lru_cache(maxsize=64)
def _solve_steps(vectors: int, dtype: torch.dtype, device: torch.device) -> tuple[Step, ...]:
    return tuple(_step("frontal_solve", name, vectors, dtype, device) for name in levels.SOLVE_KERNELS)


class DeviceFactors:
    """As `HostFactors`. Nothing here waits for the device."""

    _DTYPES = torch.float64, torch.complex128

    def __init__(self, analysis: Analysis, kind: Kind, values: Tensor, scales: Tensor) -> None:
        if (key := (Plan, values.device)) not in analysis.kept:
            analysis.kept.setdefault(key, Plan(analysis, values.device))
        self._plan: Plan = analysis.kept[key]
        self._kind, self._values, (copies, _, n) = kind, values, scales.shape
        self._stream = current_stream(values.get_device())
        self.orders = self._plan.orders
        self.panels = values.new_empty(copies, kind.sides, analysis.entries, dtype=self._DTYPES[values.is_complex()])
        self.pivots, self.inverse_pivots = self.panels.new_empty(copies, n), self.panels.new_empty(copies, n)
        self._scales = scales.gather(2, self._plan.orders.expand(scales.shape))

    @staticmethod
    def working_entries(analysis: Analysis, kind: Kind, copies: int) -> int:
        return copies * kind.sides * places_for(analysis, matrix_updates)[1]

    def _numbers(self, copies: Array | None) -> tuple[tuple[int, ...], Tensor | None]:
        """The struct, and a tensor that must live until the launches are made."""
        wanted = None if copies is None or len(copies) == len(self.panels) else upload(copies, self.panels.device)
        tensors = self.panels, self.inverse_pivots, self._scales
        in_use(*self._plan.tensors)
        if current_stream(self.panels.get_device()) != self._stream:
            in_use(*tensors)
        sizes = self.panels.shape[2], self._kind.sides, self._kind.is_hermitian, self._kind is Kind.DEFINITE
        return (*_addresses(*tensors, wanted), *sizes), wanted

    def factor(self, copies: Array, is_cancelled: Array) -> None:
        up, values, sides, count = self._plan.factor, self._values, self._kind.sides, len(copies)
        (numbers, _wanted), updates = self._numbers(copies), self.panels.new_empty(count, sides, up.room)
        work = *_addresses(values, self.pivots, updates, up.places), values.shape[1], up.room
        up.launch(_factor_steps(count, sides, updates.dtype, updates.device), self._plan.tree, numbers, work)

    def solve(self, copies: Array, b: Tensor, *, transposed: bool, states: Tensor | None = None) -> Tensor:
        """`states` is a captured graph's table. The vectors that are not RUNNING there may be left as zeros."""
        plan, (_, columns, n) = self._plan, b.shape
        each = len(copies) * (2 * n + plan.solve.room)
        if columns > (most := max(1, _MOST_WORK // each)):
            parts = (part.contiguous() for part in b.split(most, 1))
            return torch.cat([self.solve(copies, part, transposed=transposed) for part in parts], 1)
        (numbers, _wanted), work = self._numbers(copies), self.panels.new_empty(columns * each)
        x = torch.empty_like(b) if len(copies) == len(b) and states is None else torch.zeros_like(b)
        vectors = (
            *_addresses(b, x, work, states, plan.solve.places, *plan.sources),
            columns,
            plan.solve.room,
            transposed,
        )
        plan.solve.launch(_solve_steps(len(copies) * columns, work.dtype, b.device), plan.tree, numbers, vectors)
        return x

    @staticmethod
    def entries_to_invert(analysis: Analysis, copies: int) -> int:
        return copies * (places_for(analysis, squares)[1] + analysis.given_entries)

    def transposed_inverse(self, is_cancelled: Array) -> Tensor:
        down, result, count = self._plan.inverse, torch.empty_like(self._values), len(self._values)
        of_fronts, layers = result.new_empty(count, down.room), (2 * count, count, self._kind.sides * count, count)
        inverse = *_addresses(of_fronts, result, down.places), result.shape[1], down.room
        kernels = zip(levels.INVERSE_KERNELS, layers, strict=True)
        steps = tuple(_step("frontal_invert", name, each, result.dtype, result.device) for name, each in kernels)
        down.launch(steps, self._plan.tree, self._numbers(None)[0], inverse)
        return result


class SingleDeviceFactors(DeviceFactors):
    """As `SingleHostFactors`."""

    _DTYPES = torch.float32, torch.complex64
