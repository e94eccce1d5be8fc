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

_ROW_WIDTH = 16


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

    The unit is the power of two that brings the target's mean modulus near 1, so that it suits single precision.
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


def _address(tensor: Tensor | None) -> int:
    assert tensor is None or (tensor.is_contiguous() and not tensor.is_conj())
    return 0 if tensor is None else tensor.data_ptr()


def _own_fields(sweep: Sweep, describe: Callable[[Any], Sequence[int]]) -> Sequence[int]:
    if isinstance(sweep, Update):
        factors = struct.unpack("2q", struct.pack("2d", sweep.factor, sweep.side_factor))
        return sweep.base, sweep.side, *factors, *map(_address, sweep.csr), len(sweep.csr.cols), sweep.tile
    if isinstance(sweep, Substitution):
        return describe(sweep.schedule)
    if isinstance(sweep, DenseProduct):
        return ()
    return _address(sweep.indices), isinstance(sweep, Gather) and sweep.finds_unit


def tabulate(
    sweeps: Sequence[Sweep],
    scratch: int,
    dtype: torch.dtype,
    code: Callable[[Sweep], int],
    describe: Callable[[Any], Sequence[int]],
) -> Sweeps:
    """A row of eight-byte fields for each sweep. It starts with the `code` by which the device knows what to run, and
    `describe` gives the fields of a schedule."""
    table, work = [], 0
    for sweep in sweeps:
        numbers = sweep.values.shape[1]
        row = [code(sweep), sweep.rows, sweep.target, sweep.source, _address(sweep.values), numbers]
        row += _own_fields(sweep, describe)
        table.append(row + [0] * (_ROW_WIDTH - len(row)))
        work += numbers + sweep.rows
    device = sweeps[0].values.device
    return Sweeps(kernels_for(device).upload(np.array(table, np.int64), device), scratch, dtype, work, tuple(sweeps))
