"""When to factor in single precision, and leave the other digits to refinement (Langou and others, 2006)."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._kernels import has_own_kernels
from ..._kernels.multifrontal.layout import Kind
from ..._torch.shortcuts import is_deterministic
from .. import memory
from ..protocol import Workload
from . import cost
from .placing import HOST, bytes_to_factor, itemsize_for, place_to_factor

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis

# Fewer multiply-adds do not repay the time that the kernels for single precision take to compile.
_LEAST_WORK = 5e9

# Of the time of a factorisation.
_SAVED_SHARE = 0.4

# A solve and its adjoint usually take 8 passes through the factors, of which two are a test.
_WORTH_TRYING = 10

_HAS_LOST = "single precision has lost"


def passes_allowed(
    analysis: "Analysis", kind: Kind, values: Tensor, place: torch.device, columns: int, *, for_speed: bool
) -> float:
    """The passes through factors in single precision that take as long as those save. Zero if they should not be made,
    and infinite if no others fit. `place` is where those in double precision would go."""
    sizes, itemsize, device = (analysis, kind, len(values)), itemsize_for(values), values.device
    if not has_own_kernels(device):
        return 0
    may_try = _HAS_LOST not in analysis.kept or is_deterministic()
    if place != device and may_try and place_to_factor(*sizes, itemsize // 2, device) == device:
        return math.inf
    needed = bytes_to_factor(*sizes, itemsize, HOST) if place == HOST else 0
    if not (memory.is_negligible(needed) or memory.fits(needed, HOST)):
        return math.inf
    # Complex numbers take twice the arithmetic for each byte.
    work = analysis.multiply_adds * (1 + values.is_complex())
    if not (for_speed and may_try) or len(values) * work < _LEAST_WORK:
        return 0
    if place == HOST:  # A pass takes as long as 12 multiply-adds to read an entry, and 2 more for each column.
        passes = _SAVED_SHARE * work / ((12 + 2 * columns) * analysis.entries)
    else:
        workload = Workload(analysis.n, analysis.given_entries, len(values), columns, values.is_complex(), on_cpu=False)
        passes = _passes_saved_on(device, analysis, kind, workload)
    return passes if passes >= _WORTH_TRYING else 0


def _passes_saved_on(gpu: torch.device, analysis: "Analysis", kind: Kind, workload: Workload) -> float:
    """There are none on a card that is made for double precision."""
    sizes = kind.sides * analysis.entries, kind.sides * analysis.multiply_adds, analysis.steps
    double, single = cost.rates_on(gpu), cost.rates_on(gpu, is_single=True)
    once, twice = (single.time(workload._replace(solves=solves), *sizes) for solves in (1, 2))
    return (double.time(workload, *sizes) - once) / (twice - once)


def remember_loss(analysis: "Analysis") -> None:
    """The pattern's later matrices are factored in double precision if that fits."""
    if not is_deterministic():
        analysis.kept[_HAS_LOST] = True
