"""Iterative refinement for a derivative's solve with a matrix-free Jacobian.

Such a Jacobian cannot be equilibrated, and its solve bounds only the plain residual. In mixed units that can leave the
result without a correct digit. A rough solve for the residual estimates the error, and also corrects it.
"""

import math
from typing import Any

from torch import Tensor

from .newton import InnerSolve, norm

_ROUGH = 1e-3


def refined(J: Any, b: Tensor, y: Tensor, solve: InnerSolve, tolerance: float) -> tuple[Tensor, float]:
    """A better solution of J y = b, and its estimated relative error. It goes on while the corrections halve."""
    error = math.inf
    while error > tolerance:
        residual = b - J @ y
        correction, info = solve(J, residual, _ROUGH)
        if not info.residual < 1:
            break
        before, error = error, norm(correction) / (norm(y) or 1.0)
        if not error < before / 2:
            break
        y = y + correction
    return y, error
