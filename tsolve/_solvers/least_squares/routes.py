"""Choose between LSMR and the factors of the normal equations.

LSMR's steps cannot be foreseen, and on a well-conditioned matrix they cost less than even an analysis. So it gets a
short trial. If that is not enough the factors take over, and the pattern remembers to begin with them.
"""

import dataclasses

import numpy as np
from torch import Tensor

from ..._kernels.interface import FIRST_FAILURE, Reals
from ..._operators.damped import DampedOperator
from ..._torch.shortcuts import is_deterministic
from ..options import Options
from .normal_equations import NormalEquations
from .pseudoinverse import Fit, Pseudoinverse

_TRIAL = 100

# Up to this many columns, dense elimination backs LSMR up.
_FEW_COLUMNS = 512


class Routes:
    """It has the methods of `Pseudoinverse`, and like that keeps no reference to M."""

    def __init__(self, M: DampedOperator, options: Options) -> None:
        self._options, self._memory = options, M.memory
        self._may_factor = M.has_entries and options.max_iterations is None and M.shape[1] > _FEW_COLUMNS
        self._trial: Pseudoinverse | None = None
        self._factors: NormalEquations | None = None
        self._patient: Pseudoinverse | None = None
        if self._may_factor and (is_deterministic() or not self._memory.get(Routes)):
            self._trial = Pseudoinverse(M, dataclasses.replace(options, max_iterations=_TRIAL), may_eliminate=False)

    def apply(self, M: DampedOperator, b: Tensor, *, adjoint: bool, exact_residual: bool = False) -> Fit:
        if self._trial is not None:
            fit = self._trial.apply(M, b, adjoint=adjoint, exact_residual=exact_residual)
            if not fit.status.any():
                return fit
            self._trial = None
        if (factors := self._factors_of(M)) is not None and (direct := factors.apply(M, b, adjoint=adjoint)):
            return direct
        return self._lsmr(M).apply(M, b, adjoint=adjoint, exact_residual=exact_residual)

    def test_rank(self, M: DampedOperator) -> Reals:
        if self._trial is not None and ((table := self._trial.test_rank(M))[0] < FIRST_FAILURE).all():
            return table
        return self._lsmr(M).test_rank(M) if self._factors_of(M) is None else np.zeros((3, len(M.scale), 1))

    def _factors_of(self, M: DampedOperator) -> NormalEquations | None:
        if self._may_factor:
            rtol, self._may_factor = self._options.tolerances(M.dtype, derivative=False)[0], False
            self._factors = NormalEquations.of(M, rtol)
            self._memory[Routes] = self._factors is not None
        return self._factors

    def _lsmr(self, M: DampedOperator) -> Pseudoinverse:
        if self._patient is None:
            self._patient = Pseudoinverse(M, self._options)
        return self._patient
