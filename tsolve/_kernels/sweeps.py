"""A preconditioner as a list of sweeps over vectors, which one kernel runs from inside any Krylov loop.

A multigrid cycle, a pair of incomplete factors and a block-diagonal inverse are all such lists. A vector is GIVEN,
RESULT, ABSENT (which counts as zero), or its offset into a task's scratch space. Indices are int32, and values and
weights have a row for each system.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from . import kernels_for
from .indexing import Csr
from .interface import ABSENT, Sweeps

_SCHEDULE_WIDTH = 10


class Update(NamedTuple):
    """target = base + factor · weights · (side − A source). The source is never the target."""

    rows: int
    target: int
    base: int = ABSENT
    side: int = ABSENT
    source: int = ABSENT
    csr: Csr | None = None
    values: Tensor | None = None
    weights: Tensor | None = None
    factor: float = 1.0


class Substitution(NamedTuple):
    """target = T⁻¹ side, with a schedule from the device's `schedule`."""

    rows: int
    target: int
    side: int
    schedule: Any
    values: Tensor


Sweep = Update | Substitution


def _address(tensor: Tensor | None) -> int:
    assert tensor is None or (tensor.is_contiguous() and not tensor.is_conj())
    return 0 if tensor is None else tensor.data_ptr()


def tabulate(sweeps: Sequence[Sweep], scratch: int, describe: Callable[[Any], Sequence[int]]) -> Sweeps:
    """A row of eight-byte fields for each sweep. `describe` gives those of a schedule."""
    table, work = [], 0
    for sweep in sweeps:
        entries = 0 if sweep.values is None else sweep.values.shape[1]
        if isinstance(sweep, Update):
            (factor,) = struct.unpack("q", struct.pack("d", sweep.factor))
            own = [sweep.base, sweep.source, factor, *map(_address, (sweep.weights, *(sweep.csr or (None, None))))]
        else:
            own = list(describe(sweep.schedule))
        shared = [
            isinstance(sweep, Substitution),
            sweep.rows,
            sweep.target,
            sweep.side,
            _address(sweep.values),
            entries,
        ]
        table.append([*shared, *own, *[0] * (_SCHEDULE_WIDTH - len(own))])
        work += entries + sweep.rows
    device = next(sweep.values.device for sweep in sweeps if sweep.values is not None)
    return Sweeps(kernels_for(device).upload(np.array(table, np.int64), device), scratch, work, tuple(sweeps))
