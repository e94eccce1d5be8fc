"""The CPU's kernels: Numba loops, given torch's memory as NumPy arrays."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..indexing import expand_starts, offset_dtype
from ..interface import Csr, Loops, Packed, Residual, Survey
from . import matrix as matrix_kernels
from . import products
from .bicgstab import bicgstab
from .cg import cg
from .minres import minres
from .team import Array

_METHODS = {"cg": cg, "bicgstab": bicgstab, "minres": minres}

# Multiply-adds in one call of a loop. Python sees Ctrl-C between calls.
_WORK_PER_LAUNCH = 200_000_000


class OffsetCsr(NamedTuple):
    starts: Array
    offsets: Array

    @property
    def work(self) -> int:
        """The cost of one sweep, with a row's vector updates counted as four entries."""
        return self.offsets.size + 4 * self.starts.size


def _tasks(vectors: Tensor) -> Array:
    """(systems, columns, ...) as (tasks, ...)."""
    return vectors.numpy().reshape(-1, *vectors.shape[2:])


def sum_runs(values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
    sums = values.new_empty(len(values), len(runs) - 1)
    products.sum_runs(len(values), len(order), values.numpy(), order.numpy(), runs.numpy(), sums.numpy())
    return sums


def product(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape[0], len(csr.starts) - 1, x.shape[2])
    products.product(len(x), len(csr.cols) * x.shape[2], *(t.numpy() for t in (*csr, values, x, y)))
    return y


def sampled_product(rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
    result = u.new_empty(len(u), len(rows))
    products.sampled_product(len(u), len(rows) * u.shape[2], *(t.numpy() for t in (rows, cols, u, v, result)))
    return result


def arrange(csr: Csr) -> OffsetCsr:
    offsets = csr.cols - expand_starts(csr.starts, len(csr.cols))
    return OffsetCsr(csr.starts.numpy(), offsets.to(offset_dtype(csr)).numpy())


def pack(layout: OffsetCsr, values: Tensor) -> tuple[Packed, Survey]:
    systems = values.shape[0]
    pivots, found = values.new_empty(systems, layout.starts.size - 1), np.empty((len(Survey._fields), systems))
    matrix_kernels.survey(systems, layout.work, *layout, values.numpy(), pivots.numpy(), found)
    return Packed(layout, values, pivots), Survey(*found)


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y, source, layout = torch.empty_like(x), _tasks(x), matrix.layout
    matrix_kernels.apply(len(source), layout.work, *layout, matrix.values.numpy(), source, _tasks(y))
    return y


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    moved, r, rhs = torch.empty_like(b), torch.empty_like(b), _tasks(b)
    norms = np.empty((4, len(rhs)))
    matrix_kernels.residual(
        len(rhs),
        matrix.layout.work,
        *matrix.layout,
        matrix.values.numpy(),
        np.empty(0) if matrix.scale is None else matrix.scale.numpy(),
        rhs,
        rhs[:0] if x is None else _tasks(x),
        rhs[:0] if correction is None else _tasks(correction),
        _tasks(moved),
        _tasks(r),
        norms,
    )
    return Residual(moved, r, *norms.reshape(4, *b.shape[:2]))


def _advance(
    method: str,
    matrix: Packed,
    inverse_pivots: Tensor | None,
    r: Tensor,
    shadow: Tensor,
    x: Tensor,
    work: Tensor,
    state: Tensor,
    steps: int,
) -> None:
    if inverse_pivots is None:  # Empty, but of the type that Jacobi's would have: one compilation serves both.
        dtype = r.dtype if method == "bicgstab" else r.dtype.to_real()
        inverse_pivots = r.new_empty(r.shape[0], 0, dtype=dtype)
    layout, per_task = matrix.layout, [_tasks(t) for t in (r, shadow, x, work, state)]
    arrays = (*layout, matrix.values.numpy(), inverse_pivots.numpy(), *per_task)
    _METHODS[method](len(per_task[0]), layout.work, *arrays, steps)


def _steps_per_launch(matrix: Packed, tasks: int) -> int:
    entry_cost = 4 if matrix.values.is_complex() else 1
    return max(1, _WORK_PER_LAUNCH // (tasks * matrix.layout.work * entry_cost))


LOOPS: Loops | None = Loops(_advance, _steps_per_launch)
