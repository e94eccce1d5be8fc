"""The CPU's kernels: Numba loops, given torch's memory as NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import portable
from ..indexing import Csr, as_systems, product_shape
from ..interface import (
    ALL_NORMS,
    ASYMMETRY_IN_EPSILONS,
    Balance,
    FindPattern,
    Loops,
    Lsmr,
    Packed,
    PreparePasses,
    Product,
    Reals,
    Residual,
    Scaling,
    Statistics,
    Status,
    Step,
    Sweeps,
    Triangle,
)
from ..profile import Profile
from . import balance, equilibrated, incomplete, products, triangular
from . import matrix as matrix_kernels
from . import sweeps as sweep_kernels
from .blocks import blocks_times, multiply_blocks, relaxation, tile_blocks
from .fused import fused_passes
from .layout import OffsetCsr, as_tasks
from .loops import plan, prepare, steps_per_launch
from .lsmr import lsmr
from .memory import new_result
from .openmp import available_threads
from .product_pattern import product_pattern
from .sweeps import arrange_sweeps

__all__ = ["arrange_sweeps", "blocks_times", "multiply_blocks", "relaxation", "tile_blocks"]

LOOPS: Loops | None = Loops(prepare, steps_per_launch, plan)
FUSED_PASSES: PreparePasses | None = fused_passes
RECORD = None
LSMR: Lsmr | None = Lsmr(lambda *profiles: [profile.csr for profile in profiles], lsmr)
IS_ASYNCHRONOUS = False

_NO_SCALE = np.empty(0)

# torch's gather uses one thread and takes several times as long, but needs no compiling.
_WORTH_A_KERNEL = 2**17

arrange = arrange_for_products = OffsetCsr
invert, keep_for_replay = portable.invert, portable.keep_for_replay


def storage_name(profile: Profile) -> str:
    return f"BSR {profile.block}×{profile.block}" if profile.block > 1 else "load-balanced CSR"


def in_use(*tensors: Tensor) -> None:
    """Does nothing, since CPU kernels have finished when they return."""


def is_capturing(device: torch.device) -> bool:
    return False


def read(*tables: Tensor) -> list[Reals]:
    return [table.numpy() for table in tables]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array)


def take(values: Tensor, indices: Tensor) -> Tensor:
    if values.shape[:-1].numel() * len(indices) < _WORTH_A_KERNEL or values.itemsize == 2:
        return portable.take(values, indices)
    given, result = (
        values.numpy(force=True).reshape(-1, values.shape[-1]),
        new_result(values, (*values.shape[:-1], len(indices))),
    )
    products.gather(len(given), len(indices), given, indices.numpy(), result.numpy().reshape(len(given), -1))
    return result


def sum_runs(values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
    sums = values.new_empty(len(values), len(runs) - 1)
    products.sum_runs(len(values), len(order), values.numpy(), order.numpy(), runs.numpy(), sums.numpy())
    return sums


def product(layout: OffsetCsr, dtype: torch.dtype, shape: torch.Size) -> Product:
    if dtype.itemsize == 2:  # Numba has no half precision.
        in_single = product(layout, torch.float32, shape)
        return lambda values, order, x: in_single(values.float(), order, x.float()).to(dtype)
    (systems, width, columns), result = as_systems(shape), product_shape(shape, layout.height)

    def multiply(values: Tensor, order: Tensor | None, x: Tensor) -> Tensor:
        entries = values.numpy(force=True).reshape(systems, layout.entries)
        dense, y = x.numpy(force=True), new_result(x, result)
        if order is not None:
            given, entries = entries, np.empty_like(entries)
            products.gather(systems, layout.entries, given, order.numpy(), entries)
        arrays = dense.reshape(systems, width * columns), y.numpy().reshape(systems, layout.height, columns)
        carries = np.empty((available_threads(), columns), dense.dtype)
        products.product(systems, (layout.entries + layout.height) * columns, layout.rows, entries, *arrays, carries)
        return y

    return multiply


def _sampled(kernel: Callable[..., None], pattern: tuple[Any, ...], entries: int, u: Tensor, v: Tensor) -> Tensor:
    if u.element_size() == 2:
        return _sampled(kernel, pattern, entries, u.float(), v.float()).to(u.dtype)
    result = new_result(u, (*u.shape[:-2], entries))
    left, right = (t.numpy(force=True).reshape(as_systems(t.shape)) for t in (u, v))
    kernel(len(left), entries * left.shape[2], *pattern, left, right, result.numpy().reshape(len(left), entries))
    return result


def sampled_product(rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
    return _sampled(products.sampled_product, (rows.numpy(), cols.numpy()), len(rows), u, v)


def biased_product(layout: OffsetCsr, dtype: torch.dtype, shape: torch.Size) -> None:
    """There is no kernel that adds a bias."""


def both_gradients(layout: OffsetCsr, dtype: torch.dtype, shape: torch.Size) -> None:
    """There is no kernel that finds both in one pass."""


def sampled_rows(layout: OffsetCsr, u: Tensor, v: Tensor) -> Tensor:
    return _sampled(products.sampled_rows, (layout.rows,), layout.entries, u, v)


def sampled_sparse_product(rows: Tensor, cols: Tensor, u: Csr, u_values: Tensor, v: Csr, v_values: Tensor) -> Tensor:
    result = u_values.new_empty(len(u_values), len(rows))
    work = len(rows) * (1 + len(u.cols) // len(u.starts) + len(v.cols) // len(v.starts))
    arrays = (t.numpy() for t in (rows, cols, *u, u_values, *v, v_values, result))
    products.sampled_sparse_product(len(result), work, *arrays)
    return result


def pack(layout: OffsetCsr, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
    array, systems = values.numpy(), values.shape[0] * layout.members
    allowed = ASYMMETRY_IN_EPSILONS * torch.finfo(values.dtype).eps if test_symmetry else -1.0
    diagonal, found = np.empty((systems, layout.n), array.dtype), np.empty((len(Statistics._fields), systems))
    matrix_kernels.statistics(systems, layout.work, layout.rows, layout.mirrors, array, allowed, diagonal, found)
    return Packed(layout, values, torch.from_numpy(diagonal)), torch.from_numpy(found)


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y, source, layout = torch.empty_like(x), as_tasks(x), matrix.layout
    matrix_kernels.apply(len(source), layout.work, layout.rows, matrix.values.numpy(), x.shape[1], source, as_tasks(y))
    return y


def magnitudes(matrix: Packed, x: Tensor) -> Tensor:
    y, source, layout = torch.empty_like(x, dtype=x.real.dtype), as_tasks(x), matrix.layout
    arrays = layout.rows, matrix.values.numpy(), x.shape[1], source, as_tasks(y)
    matrix_kernels.magnitudes(len(source), layout.work, *arrays)
    return y


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    rhs, shape = as_tasks(b), b.shape
    moved, r, norms = np.empty_like(rhs), np.empty_like(rhs), np.empty((4, len(rhs)))
    scale = _NO_SCALE if matrix.scale is None else matrix.scale.numpy()
    given = rhs, rhs[:0] if x is None else as_tasks(x), rhs[:0] if correction is None else as_tasks(correction)
    arrays = matrix.layout.rows, matrix.values.numpy(), shape[1], scale, *given, moved, r, norms
    matrix_kernels.residual(len(rhs), matrix.layout.work, *arrays)
    vectors = torch.from_numpy(moved.reshape(shape)), torch.from_numpy(r.reshape(shape))
    return Residual(*vectors, torch.from_numpy(norms.reshape(4, shape[0], shape[1])))


def equilibrated_residual(matrix: Packed, scaling: Scaling, b: Tensor, step: Step) -> Residual:
    rhs, shape = as_tasks(b), b.shape
    moved, r, norms = np.empty_like(rhs), np.empty_like(rhs), np.empty((ALL_NORMS, len(rhs)))
    given = [rhs[:0] if vectors is None else as_tasks(vectors) for vectors in step[:2]]
    given.append(_NO_SCALE if step.unit is None else step.unit.numpy().ravel())
    arrays = (
        tuple(factors.numpy() for factors in scaling),
        tuple(given),
        rhs,
        moved,
        r,
        norms,
        *equilibrated.scratch_for(r),
    )
    layout, entries = matrix.layout, (matrix.values.numpy(), matrix.diagonal.numpy())
    equilibrated.equilibrated_residual(len(rhs), layout.work, layout.rows, *entries, shape[1], *arrays)
    vectors = torch.from_numpy(moved.reshape(shape)), torch.from_numpy(r.reshape(shape))
    return Residual(*vectors, torch.from_numpy(norms.reshape(ALL_NORMS, shape[0], shape[1])))


def _balance(layouts: Sequence[OffsetCsr], moduli: Sequence[Tensor], logs: Tensor, is_active: Tensor) -> Tensor:
    best = logs.numpy().transpose(1, 0, 2).copy()
    arrays = *(layout.rows for layout in layouts), *(side.numpy() for side in moduli), is_active.numpy()
    balance.balance(len(best), len(logs) * layouts[0].work, *arrays, best, np.zeros((4, *best.shape)))
    return torch.from_numpy(best).transpose(0, 1)


BALANCE: Balance | None = _balance
PRODUCT_PATTERN: FindPattern | None = product_pattern
EQUILIBRATE = SCALE_ROWS = None
FINDS_OVERFLOW = False


def schedule(triangle: Triangle) -> tuple[Any, ...]:
    """Substitution on one thread is fastest in the natural order of the rows, so no levels are computed."""
    return *(indices.numpy() for indices in triangle[:-1]), triangle.upper


def substitute(schedule: tuple[Any, ...], values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (systems, n, columns), x, failed = (shape := as_systems(b.shape)), new_result(b, b.shape), np.zeros(1, bool)
    work, arrays = (values.shape[-1] + n) * columns, (b.numpy().reshape(shape), x.numpy().reshape(shape))
    triangular.substitute(systems, work, *schedule, np.atleast_2d(values.numpy()), *arrays, failed)
    return x, torch.from_numpy(failed * float(Status.NON_FINITE)).view(1, 1, 1)


def run_sweeps(sweeps: Sweeps, r: Tensor, z: Tensor, scratch: Tensor) -> None:
    arrays = (vectors.flatten(0, 1).numpy().view(np.uint8) for vectors in (r, z, scratch))
    sweep_kernels.run_sweeps(r.shape[0] * r.shape[1], sweeps.work, sweeps.table.numpy(), r.shape[1], *arrays)


def factor_incompletely(csr: Csr, diagonal: Tensor, lower: object, values: Tensor) -> Tensor:
    factors = values.clone()
    incomplete.factor_incompletely(len(values), len(csr.cols), *(t.numpy() for t in (*csr, diagonal, factors)))
    return factors
