"""Triangular factors from the host, solved with on a device by its own substitution kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._kernels import kernels_for, resolved
from ..._sparse.indices.structure import Orientation
from ..._torch.untracked import untracked
from ..memory import fits

Array = NDArray[Any]

Solve = Callable[[Tensor, bool], Tensor]
"""solve(b, adjoint), for (n, columns)."""

# Kernels step a little past the end of an array, and a schedule adds entries for the pieces of long rows.
_LARGEST_FOR_INT32 = 2**30


# Each link in a chain of dependencies takes a device as long as the host takes for several hundred entries. With fewer
# than this to a link, as in a narrow band, the host is many times faster.
_ENTRIES_PER_LINK = 128

# On the device, for each entry of a factor: its value, its two schedules, and the sort that makes them.
_PEAK_BYTES_PER_ENTRY = 96


def _longest_chain(rows: Array, cols: Array, n: int) -> int:
    """Among those that lead from each column of a lower triangle to its first row below the diagonal."""
    ancestors, is_below = np.full(n + 1, n, rows.dtype), rows > cols
    np.minimum.at(ancestors, cols[is_below], rows[is_below])
    distances = np.append(np.ones(n, np.int64), 0)
    while ancestors.min() < n:  # Each round doubles the reach.
        distances, ancestors = distances + distances[ancestors], ancestors[ancestors]
    return int(distances.max())


def suits_device(rows: Array, cols: Array, n: int, entries: int, device: torch.device) -> bool:
    """For factors with that many entries in all, of which these are the lower one's."""
    has_room = fits(_PEAK_BYTES_PER_ENTRY * entries, device)
    return has_room and len(rows) >= _ENTRIES_PER_LINK * _longest_chain(rows, cols, n)


def by_way_of_host(solve: Solve) -> Solve:
    return lambda b, adjoint: solve(b.cpu(), adjoint).to(b.device)


def _uploaded(array: Array, device: torch.device) -> Tensor:
    """Ready for use on any stream."""
    with untracked(device):
        return torch.from_numpy(array).to(device)


class Triangular:
    """The pattern of a factor T. Entries outside its triangle are ignored."""

    def __init__(self, rows: Array, cols: Array, n: int, device: torch.device, *, upper: bool) -> None:
        self.device, self._n, self._upper = device, n, upper
        self._indices: tuple[Array, ...] = rows, cols
        self._schedules: dict[bool, Any] = {}

    def scheduled_both_ways(self) -> "Triangular":
        """After which the indices can go."""
        self._schedule(False), self._schedule(True)
        self._indices = ()
        return self

    def solve(self, values: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
        """Tᴴ x = b is Tᵀ x̄ = b̄, which conjugates two vectors and not the factor."""
        side = resolved(b.conj() if adjoint else b)
        x, _ = kernels_for(self.device).substitute(self._schedule(adjoint), values[None], side[None])
        return resolved(x[0].conj()) if adjoint else x[0]

    def _schedule(self, transposed: bool) -> Any:
        if transposed not in self._schedules:
            dtype = np.int32 if len(self._indices[0]) <= _LARGEST_FOR_INT32 else np.int64
            rows, cols = (_uploaded(indices.astype(dtype, copy=False), self.device) for indices in self._indices)
            orientation = Orientation(cols, rows, self._n, 1) if transposed else Orientation(rows, cols, self._n, 1)
            self._schedules.setdefault(transposed, orientation.schedule(upper=self._upper != transposed, unit=False))
        return self._schedules[transposed]


Step = tuple[Triangular, Tensor, bool]
"""A factor's pattern and values, and whether it enters as its adjoint."""


class DeviceFactors:
    """Solves with A, where sign · A[row_order][:, column_order] is the product of two triangular factors."""

    def __init__(self, steps: tuple[Step, Step], row_order: Tensor, column_order: Tensor, sign: int) -> None:
        self._steps, self._orders, self._sign = steps, (row_order, column_order), sign

    @classmethod
    def of_cholesky(cls, lower: Triangular, values: Array, order: Array, sign: int) -> "DeviceFactors":
        factor, permutation = _uploaded(values, lower.device), _uploaded(order.astype(np.int64), lower.device)
        return cls(((lower, factor, False), (lower, factor, True)), permutation, permutation, sign)

    @classmethod
    def of_superlu(cls, lu: Any, device: torch.device) -> "DeviceFactors":
        """Pivoting makes the factors' patterns depend on the values, so they are scheduled anew."""

        def step(factor: Any, upper: bool) -> Step:
            rows, cols = factor.tocoo(copy=False).coords
            return Triangular(rows, cols, lu.shape[0], device, upper=upper), _uploaded(factor.data, device), False

        row_order, column_order = (_uploaded(moves.argsort(), device) for moves in (lu.perm_r, lu.perm_c))
        return cls((step(lu.L, False), step(lu.U, True)), row_order, column_order, 1)

    @property
    def nbytes(self) -> int:
        """The schedules take about as much as the values."""
        return 2 * sum(values.nbytes for _, values, _ in self._steps)

    def __call__(self, b: Tensor, adjoint: bool) -> Tensor:
        way = -1 if adjoint else 1
        first_order, last_order = self._orders[::way]
        # The kernels may still read them after the factors are dropped.
        kernels_for(b.device).in_use(first_order, last_order)
        x = b.index_select(0, first_order)
        for pattern, values, is_adjoint in self._steps[::way]:
            x = pattern.solve(values, x, adjoint=is_adjoint != adjoint)
        return torch.empty_like(x).index_copy_(0, last_order, x if self._sign > 0 else -x)
