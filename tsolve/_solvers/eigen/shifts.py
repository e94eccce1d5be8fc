"""Where to put the shift: near enough to the wanted eigenvalues for speed, and not so near to one that its θ drowns
the others in rounding errors."""

import math

from ..._sparse.errors import SolveError
from ..._sparse.matrix import SparseMatrix
from .inverse import Inverse, inverse_at, inverse_below
from .lanczos import RitzPairs
from .pencil import Pencil

# Relative to the pencil's scale: just enough to make a semidefinite A definite.
_FIRST_DEPTH = 1e-12

# Relative to the distance of the farthest wanted eigenvalue. No eigenvalue of a model problem is at the second.
_TOO_NEAR, _RETREAT = 1e-6, math.e / 1000

# Relative to the width of the wanted eigenvalues.
_TOO_FAR = 3


def below_the_spectrum(pencil: Pencil) -> Inverse:
    A, M = pencil.A, pencil.M
    assert isinstance(A, SparseMatrix) and (M is None or isinstance(M, SparseMatrix))
    # Each of these ratios is a Rayleigh quotient, and so not below the smallest eigenvalue.
    top = min(0.0, float((A.diagonal().real / (1 if M is None else M.diagonal().real)).min()))
    depth = max(-top, _FIRST_DEPTH * pencil.scale)
    while math.isfinite(depth):
        if (inverse := inverse_below(pencil, top - depth)) is not None:
            return inverse
        depth *= 100 if 100 * depth < pencil.scale else 4
    raise SolveError("the smallest eigenvalue is outside the range of double precision. Rescale A or M")


def near(pencil: Pencil, shift: float) -> Inverse:
    """At the shift, or beside it if it is an eigenvalue."""
    for share in (0, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2):
        if (inverse := inverse_at(pencil, shift + math.e * share * (pencil.scale + abs(shift)))) is not None:
            return inverse
    raise SolveError(f"A − σM has no stable factors near σ = {shift:g}. Try another sigma")


def is_too_near(ritz: RitzPairs, count: int) -> bool:
    return bool(ritz.offsets[0].abs() < _TOO_NEAR * ritz.offsets[count - 1].abs())


def better(pencil: Pencil, shift: float, ritz: RitzPairs, count: int, *, is_interior: bool) -> Inverse | None:
    """None if this shift will do for the first `count` Ritz pairs."""
    distances = ritz.offsets.abs().tolist()
    nearest, farthest = distances[0], min(distances[count - 1], distances[0] / pencil.eps)
    if is_too_near(ritz, count):
        moved = shift - _RETREAT * farthest
        return near(pencil, moved) if is_interior else inverse_below(pencil, moved)
    if is_interior or count == len(distances):
        return None
    # The smallest eigenvalue is probably within its residual of the first Ritz value.
    depth = max(
        distances[count] - nearest, 2 * nearest * float(ritz.errors[0]), _FIRST_DEPTH * (pencil.scale + abs(shift))
    )
    while _TOO_FAR * depth < nearest:
        if (inverse := inverse_below(pencil, shift + nearest - depth)) is not None:
            return inverse
        depth *= 4
    return None
