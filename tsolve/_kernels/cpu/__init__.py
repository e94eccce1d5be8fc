"""The CPU's kernels: Numba loops, given torch's memory as NumPy arrays."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..indexing import expand_starts, offset_dtype
from ..interface import (
    ASYMMETRY_IN_EPSILONS,
    WORK_VECTORS,
    Csr,
    Loop,
    Loops,
    Meanwhile,
    Packed,
    Reals,
    Residual,
    Survey,
)
from . import matrix as matrix_kernels
from . import products
from .bicgstab import bicgstab
from .cg import cg
from .minres import minres
from .team import Array

_METHODS = {"cg": cg, "bicgstab": bicgstab, "minres": minres}

# Multiply-adds in one call of a loop. Python sees Ctrl-C between calls.
_WORK_PER_LAUNCH = 200_000_000


_NO_SCALE = np.empty(0)


class OffsetCsr(NamedTuple):
    starts: Array
    offsets: Array

    @property
    def work(self) -> int:
        """The cost of one sweep, with a row's vector updates counted as four entries."""
        return self.offsets.size + 4 * self.starts.size


def _tasks(vectors: Tensor) -> Array:
    """(systems, columns, n) as (tasks, n)."""
    array = vectors.numpy()
    return array.reshape(-1, array.shape[2])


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


def sampled_sparse_product(rows: Tensor, cols: Tensor, u: Csr, u_values: Tensor, v: Csr, v_values: Tensor) -> Tensor:
    result = u_values.new_empty(len(u_values), len(rows))
    work = len(rows) * (1 + len(u.cols) // len(u.starts) + len(v.cols) // len(v.starts))
    arrays = (t.numpy() for t in (rows, cols, *u, u_values, *v, v_values, result))
    products.sampled_sparse_product(len(result), work, *arrays)
    return result


def arrange(csr: Csr) -> OffsetCsr:
    offsets = csr.cols - expand_starts(csr.starts, len(csr.cols))
    return OffsetCsr(csr.starts.numpy(), offsets.to(offset_dtype(csr)).numpy())


def pack(layout: OffsetCsr, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Survey]:
    array, systems = values.numpy(), values.shape[0]
    allowed = ASYMMETRY_IN_EPSILONS * torch.finfo(values.dtype).eps if test_symmetry else -1.0
    pivots, found = np.empty((systems, layout.starts.size - 1), array.dtype), np.empty((len(Survey._fields), systems))
    matrix_kernels.survey(systems, layout.work, *layout, array, allowed, pivots, found)
    return Packed(layout, values, torch.from_numpy(pivots)), Survey(*found)


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y, source, layout = torch.empty_like(x), _tasks(x), matrix.layout
    matrix_kernels.apply(len(source), layout.work, *layout, matrix.values.numpy(), source, _tasks(y))
    return y


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    rhs, shape = _tasks(b), b.shape
    moved, r, norms = np.empty_like(rhs), np.empty_like(rhs), np.empty((4, len(rhs)))
    matrix_kernels.residual(
        len(rhs),
        matrix.layout.work,
        *matrix.layout,
        matrix.values.numpy(),
        _NO_SCALE if matrix.scale is None else matrix.scale.numpy(),
        rhs,
        rhs[:0] if x is None else _tasks(x),
        rhs[:0] if correction is None else _tasks(correction),
        moved,
        r,
        norms,
    )
    vectors = torch.from_numpy(moved.reshape(shape)), torch.from_numpy(r.reshape(shape))
    return Residual(*vectors, *norms.reshape(4, shape[0], shape[1]))


def _prepare(method: str, matrix: Packed, inverse_pivots: Tensor | None, r: Tensor, shadow: Tensor) -> Loop:
    layout, values, rhs = matrix.layout, matrix.values.numpy(), _tasks(r)
    tasks, n = rhs.shape
    x, work = np.zeros((tasks, n), rhs.dtype), np.empty((tasks, WORK_VECTORS[method], n), rhs.dtype)
    if inverse_pivots is None:  # Empty, but of the type that Jacobi's would have: one compilation serves both.
        pivots = np.empty((len(values), 0), rhs.dtype if method == "bicgstab" else rhs.real.dtype)
    else:
        pivots = inverse_pivots.numpy()
    arrays = *layout, values, pivots, rhs, rhs if shadow is r else _tasks(shadow), x, work

    def advance(state: Reals, steps: int, meanwhile: Meanwhile) -> None:
        _METHODS[method](tasks, layout.work, *arrays, state.reshape(tasks, -1), steps)

    return Loop(torch.from_numpy(x.reshape(r.shape)), advance)


def _steps_per_launch(matrix: Packed, tasks: int) -> int:
    entry_cost = 4 if matrix.values.is_complex() else 1
    return max(1, _WORK_PER_LAUNCH // (tasks * matrix.layout.work * entry_cost))


LOOPS: Loops | None = Loops(_prepare, _steps_per_launch)
