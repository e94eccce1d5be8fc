"""The factors of all copies of a pattern, in the host's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...cpu.memory import new_result
from ...cpu.openmp import available_threads
from ..analysis import Analysis
from ..layout import PIVOT_BLOCK, Array, Kind
from . import factor, invert, solve
from .blas import gemm_for
from .blas_threads import one_blas_thread
from .factor import Numbers
from .schedule import Schedule, schedule_for

# Multiply-adds below which a further thread costs more than it saves, and those that an entry of a panel counts as.
_WORK_PER_THREAD, _WORK_PER_ENTRY = 1e6, 20


class _Plan(NamedTuple):
    threads: int
    teams: int
    schedule: Schedule


def _plan(analysis: Analysis, tasks: int, work: float, limit: int) -> _Plan:
    """For that many tasks with that much work each: one team for all, or a thread for each, whichever ends sooner."""
    sharing = max(1, min(limit, int(work / _WORK_PER_THREAD)))
    apart = max(1, min(limit, tasks, int(tasks * work / _WORK_PER_THREAD)))
    size = sharing if 1.2 * tasks / sharing < -(-tasks // apart) else 1
    if (key := (Schedule, size)) not in analysis.kept:
        analysis.kept.setdefault(key, schedule_for(analysis.fronts, size))
    return _Plan(size, 1, analysis.kept[key]) if size > 1 else _Plan(apart, apart, analysis.kept[key])


@contextmanager
def _running(analysis: Analysis, tasks: int, work: float) -> Iterator[_Plan]:
    with one_blas_thread() as is_limited:
        yield _plan(analysis, tasks, work, available_threads() if is_limited else 1)


def _work_to_factor(analysis: Analysis) -> float:
    return analysis.multiply_adds + _WORK_PER_ENTRY * analysis.entries


class HostFactors:
    """Their memory is set aside at once, and each copy is factored when asked for. All tensors are on the CPU."""

    _DTYPES: tuple[np.dtype[Any], ...] = np.dtype(np.float64), np.dtype(np.complex128)
    _REPLACES_PIVOTS = True

    def __init__(self, analysis: Analysis, kind: Kind, values: Tensor, scales: Tensor) -> None:
        """From (copies, entries) values in row-major order, and the (copies, 2, n) scales of A's rows and columns."""
        self._analysis, self._sides, self._values = analysis, kind.sides, values.numpy()
        self._zero_pivot = kind.zero_pivot * self._REPLACES_PIVOTS
        (copies, _, n), dtype = scales.shape, self._DTYPES[values.is_complex()]
        self._pivots, inverses = np.ones((2, copies, n), dtype)
        panels = np.empty((copies, kind.sides, analysis.entries), dtype)
        in_order = np.stack(
            [scales.numpy()[:, side].take(order, 1) for side, order in enumerate(analysis.tree.orders)], 1
        )
        self._numbers = Numbers(panels, inverses, in_order, kind.is_hermitian, gemm_for(dtype))

    @staticmethod
    def working_entries(analysis: Analysis, kind: Kind, copies: int) -> int:
        """What a factorisation takes beside the factors."""
        threads, teams, schedule = _plan(analysis, copies, _work_to_factor(analysis), available_threads())
        return teams * kind.sides * schedule.matrix_room + threads * factor.scratch_size(analysis.fronts)

    @property
    def pivots(self) -> Tensor:
        """(copies, n), of the scaled matrix, and before any was replaced."""
        return torch.from_numpy(self._pivots)

    @property
    def orders(self) -> Tensor:
        """The tree's, as indices for torch."""
        return torch.from_numpy(self._analysis.tree.orders.astype(np.int64))

    @property
    def panels(self) -> Tensor:
        """(copies, sides, values)."""
        return torch.from_numpy(self._numbers.panels)

    def _empty(self, *shape: int) -> Array:
        return np.empty(shape, self._numbers.panels.dtype)

    def factor(self, copies: Array, is_cancelled: Array) -> None:
        analysis, numbers = self._analysis, (self._values, self._numbers, self._pivots, self._zero_pivot)
        with _running(analysis, len(copies), _work_to_factor(analysis)) as (threads, teams, schedule):
            stacks = self._empty(teams, self._sides, schedule.matrix_room)
            scratch = self._empty(threads, factor.scratch_size(analysis.fronts))
            factor.factor(threads, analysis.tree, schedule, copies, *numbers, stacks, scratch, is_cancelled)

    def solve(self, copies: Array, b: Tensor, *, transposed: bool) -> Tensor:
        """For (copies, columns, n) vectors. Those of the other copies become zero."""
        analysis, x, count = self._analysis, new_result(b, b.shape).zero_(), min(b.shape[1], solve.MOST_COLUMNS)
        tasks, work = len(copies) * -(-b.shape[1] // count), (_WORK_PER_ENTRY + count) * analysis.entries
        with _running(analysis, tasks, work) as (threads, teams, schedule):
            vectors = self._empty(teams, count * (b.shape[2] + schedule.vector_room))
            scratch = self._empty(threads, count * (analysis.fronts["size"].max() + PIVOT_BLOCK))
            arrays = b.numpy(), x.numpy(), vectors, scratch
            solve.solve(threads, analysis.tree, schedule, copies, self._numbers, int(transposed), *arrays)
        return x

    @staticmethod
    def entries_to_invert(analysis: Analysis, copies: int) -> int:
        """What `transposed_inverse` takes."""
        threads, teams, schedule = _plan(analysis, copies, _work_to_factor(analysis), available_threads())
        return (
            copies * analysis.given_entries
            + teams * schedule.matrix_room
            + threads * invert.scratch_size(analysis.fronts)
        )

    def transposed_inverse(self, is_cancelled: Array) -> Tensor:
        """A⁻ᵀ at A's entries."""
        analysis, result = self._analysis, np.empty_like(self._values)
        with _running(analysis, len(result), _work_to_factor(analysis)) as (threads, teams, schedule):
            work = self._empty(teams, schedule.matrix_room), self._empty(threads, invert.scratch_size(analysis.fronts))
            invert.invert(threads, analysis.tree, schedule, self._numbers, result, *work, is_cancelled)
        return torch.from_numpy(result)


class SingleHostFactors(HostFactors):
    """In single precision, which takes half the memory and little over half the time. Values and vectors stay in double
    precision, and are scaled before they are rounded."""

    _DTYPES = np.dtype(np.float32), np.dtype(np.complex64)


class UnperturbedHostFactors(HostFactors):
    """For an order that partial pivoting has chosen, in which a tiny pivot does no harm. None is replaced."""

    _REPLACES_PIVOTS = False
