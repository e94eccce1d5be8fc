"""A preconditioner as a list of sweeps over vectors, which one kernel runs from inside any Krylov loop.

A multigrid cycle, a pair of incomplete factors and a block-diagonal inverse are all such lists. A vector is GIVEN,
RESULT, ABSENT (which counts as zero), or its offset into a task's scratch space. Indices are int32, and values have a
row for each system.

The scratch space may be in single precision where GIVEN and RESULT are in double. Only `Gather` and `Scatter` may then
touch those two.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import kernels_for
from .indexing import Csr
from .interface import ABSENT, Sweeps


class Update(NamedTuple):
    """target = base + side_factor · side + factor · A source. The source is never the target."""

    rows: int
    target: int
    source: int
    csr: Csr
    values: Tensor
    tile: int = 1
    """If over 1, `csr` is the pattern of square tiles of this size, and the values come from `Kernels.tile_blocks`."""
    factor: float = 1.0
    base: int = ABSENT
    side: int = ABSENT
    side_factor: float = 1.0


class Substitution(NamedTuple):
    """target = T⁻¹ source, with a schedule from the device's `schedule`."""

    rows: int
    target: int
    source: int
    schedule: Any
    values: Tensor


class DenseProduct(NamedTuple):
    """target = A source, for a square A. Its values are in row-major order, and they and the sums are doubles."""

    rows: int
    target: int
    source: int
    values: Tensor


class Gather(NamedTuple):
    """target = unit · values · source[indices], for real values in double precision. An index of −1 gives zero, and
    None stands for 0, 1, 2, …

    The unit is a power of two that brings the target's mean modulus well within the range of single precision.
    """

    rows: int
    target: int
    source: int
    indices: Tensor | None
    values: Tensor
    finds_unit: bool = True
    """If not, the unit is 1."""


class Scatter(NamedTuple):
    """target[indices] = values · source / unit, with the unit of the list's `Gather`, or else 1."""

    rows: int
    target: int
    source: int
    indices: Tensor | None
    values: Tensor


Sweep = Update | Substitution | DenseProduct | Gather | Scatter


# After its code, every sweep's row has its rows, target, source, and the address and the count of its values.
_ROW, _UPDATE = struct.Struct("16q"), struct.Struct("6q 2q2d3q 24x")


def _row(sweep: Sweep, code: int, describe: Callable[[Any], Sequence[int]]) -> bytes:
    assert sweep.values.is_contiguous() and not sweep.values.is_conj()
    shared = code, sweep.rows, sweep.target, sweep.source, sweep.values.data_ptr(), sweep.values.shape[1]
    if isinstance(sweep, Update):
        (starts, cols), terms = sweep.csr, (sweep.base, sweep.side, sweep.factor, sweep.side_factor)
        return _UPDATE.pack(*shared, *terms, starts.data_ptr(), cols.data_ptr(), cols.shape[0])
    own: Sequence[int] = ()
    if isinstance(sweep, Substitution):
        own = describe(sweep.schedule)
    elif not isinstance(sweep, DenseProduct):
        own = 0 if sweep.indices is None else sweep.indices.data_ptr(), isinstance(sweep, Gather) and sweep.finds_unit
    return _ROW.pack(*shared, *own, *[0] * (10 - len(own)))


def tabulate(
    sweeps: Sequence[Sweep],
    scratch: int,
    dtype: torch.dtype,
    code: Callable[[Sweep], int],
    describe: Callable[[Any], Sequence[int]],
) -> Sweeps:
    """A row of eight-byte fields for each sweep. It starts with the `code` by which the device knows what to run, and
    `describe` gives the fields of a schedule."""
    rows = bytearray().join([_row(sweep, code(sweep), describe) for sweep in sweeps])
    table, device = np.frombuffer(rows, np.int64).reshape(len(sweeps), -1), sweeps[0].values.device
    work = int(table[:, 1].sum() + table[:, 5].sum())
    return Sweeps(kernels_for(device).upload(table, device), scratch, dtype, work, tuple(sweeps))
