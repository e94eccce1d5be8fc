"""When to factor in single precision, and leave the other digits to refinement (Langou and others, 2006)."""

import math
from typing import TYPE_CHECKING

from torch import Tensor

from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable import widen
from ..._torch.shortcuts import is_deterministic
from .. import memory
from .multifrontal import HOST, bytes_to_factor, place_to_factor

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis

# Fewer multiply-adds do not repay the time that the kernels for single precision take to compile.
_LEAST_WORK = 5e9

# Of the time of a factorisation.
_SAVED_SHARE = 0.4

# A solve and its adjoint usually take 8 passes through the factors, of which two are a test.
_WORTH_TRYING = 10

_HAS_LOST = "single precision has lost"


def passes_allowed(analysis: "Analysis", kind: Kind, values: Tensor, columns: int, *, for_speed: bool) -> float:
    """The passes through factors in single precision that take as long as those save. Zero if they should not be made,
    and infinite if no others fit."""
    sizes = analysis, kind, len(values), widen(values[:0]).itemsize
    if place_to_factor(*sizes, values.device) != HOST:
        return 0
    if not (memory.is_negligible(needed := bytes_to_factor(*sizes, HOST)) or memory.fits(needed, HOST)):
        return math.inf
    # Complex numbers take twice the arithmetic for each byte.
    work = analysis.multiply_adds * (1 + values.is_complex())
    if not for_speed or len(values) * work < _LEAST_WORK or (_HAS_LOST in analysis.kept and not is_deterministic()):
        return 0
    # A pass takes as long as 12 multiply-adds to read an entry, and 2 more for each column.
    passes = _SAVED_SHARE * work / ((12 + 2 * columns) * analysis.entries)
    return passes if passes >= _WORTH_TRYING else 0


def remember_loss(analysis: "Analysis") -> None:
    """The pattern's later matrices are factored in double precision if that fits."""
    if not is_deterministic():
        analysis.kept[_HAS_LOST] = True
