"""(A − σM)⁻¹, and by Sylvester's law of inertia the number of eigenvalues below σ."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.multifrontal.layout import Kind
from ..._sparse.matrix import SparseMatrix
from ..direct.analysis import Matching, analysis_for, first_matching
from ..direct.multifrontal import Multifrontal
from .pencil import Pencil, new_block

_THE_SYSTEM = np.ones(1, bool)

# Backward errors: one that needs no refinement, and the most that refinement or a count can bear.
_EXACT, _STABLE = 1e-13, 1e-8


class Inverse(NamedTuple):
    shift: float
    apply: Callable[[Tensor], Tensor]
    is_exact: bool = True
    """Whether its factors need no refinement."""


class _Factors:
    """Of D K D, whose pivots can be compared whatever the units of the unknowns."""

    def __init__(self, K: SparseMatrix, D: Tensor, kind: Kind, matching: Matching, *, renew: bool = False) -> None:
        structure, self._D = K.pattern._structure, D
        values = (K.values * D[structure.rows] * D[structure.cols])[None]
        self.scaled = Multifrontal(analysis_for(structure, values, matching, renew=renew), kind, structure, values)

    @property
    def pivots(self) -> Tensor:
        return self.scaled.numbers.pivots.real

    def solve(self, B: Tensor) -> Tensor:
        side = torch.mul(B.mT, self._D, out=new_block(B, *B.mT.shape))
        return self.scaled.solve(side[None], _THE_SYSTEM, adjoint=False)[0].mul_(self._D).mT


def cholesky_factors(K: SparseMatrix) -> _Factors | None:
    """None unless K is positive definite."""
    if not ((diagonal := K.diagonal().real) > 0).all():
        return None
    factors = _Factors(K, diagonal.rsqrt(), Kind.DEFINITE, Matching.NONE)
    return factors if (factors.pivots >= Kind.DEFINITE.zero_pivot).all() else None


def _stable_factors(K: SparseMatrix, D: Tensor) -> tuple[_Factors, float] | None:
    """With their backward error. Static pivots may fail even with a new matching, and do if K is singular."""
    diagonal = K.diagonal().real
    first = first_matching(K.pattern._structure, is_general=False, has_zero_diagonal=bool((diagonal == 0).any()))
    # A nearly definite K can do without pivoting, and then keeps the tiny pivots of an ill-conditioned one.
    unpivoted = [(Kind.DEFINITE, Matching.NONE, False)] * bool((diagonal > 0).all())
    for kind, matching, renew in (Kind.HERMITIAN, first, False), *unpivoted, (Kind.HERMITIAN, Matching.PAIRS, True):
        factors = _Factors(K, D, kind, matching, renew=renew)
        error = float(factors.scaled.backward_errors(_THE_SYSTEM)[0])
        if error <= _STABLE and not factors.scaled.has_replaced_pivots(_THE_SYSTEM)[0]:
            return factors, error
    return None


def _stored(pencil: Pencil, shift: float) -> SparseMatrix:
    K = pencil.shifted(shift)
    assert isinstance(K, SparseMatrix)
    return K


def inverse_below(pencil: Pencil, shift: float) -> Inverse | None:
    """None unless the shift is below every eigenvalue."""
    factors = cholesky_factors(_stored(pencil, shift))
    return None if factors is None else Inverse(shift, factors.solve)


def inverse_at(pencil: Pencil, shift: float) -> Inverse | None:
    if (found := _stable_factors(K := _stored(pencil, shift), pencil.weights_at(shift)[:, 0])) is None:
        return None
    factors, error = found

    def apply(B: Tensor) -> Tensor:
        X = factors.solve(B)
        return X if error <= _EXACT else X + factors.solve(B - K @ X)

    return Inverse(shift, apply, error <= _EXACT)


def count_below(pencil: Pencil, shift: float, margin: float = math.inf) -> int | None:
    """None if the factors' errors could move an eigenvalue by more than the margin."""
    found = _stable_factors(_stored(pencil, shift), pencil.weights_at(shift)[:, 0])
    if found is None or found[1] > max(_EXACT, margin / (pencil.scale + abs(shift))):
        return None
    return int(torch.count_nonzero(found[0].pivots < 0))
