"""The direct method: Cholesky's factors where a system is definite, and otherwise SuperLU's."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Counts, Statistics
from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Orientation, Structure
from ..._sparse.systems import CsrMatrices, CsrPatterns
from ...backend import Matrix
from .. import memory
from ..protocol import Factorisation, Problem, Result, Workload
from . import superlu
from .cholesky_batch import CholeskyFactors
from .cost import HOST, WORTH_COMPILING, cost_of_factoring, is_flat, is_symmetric
from .device_factors import Solve
from .factors import Factor, Factors, shifted_factor
from .pinning import pinned

# The host solves with a smaller system's factors in less time than it takes to launch two substitutions and wait.
_ROWS_WORTH_A_DEVICE = 4096

# On the CPU, factors may beat multigrid on a flat mesh or with this many columns. Up to this size it is cheap to find
# out.
_MANY_COLUMNS, _CHEAP_TO_ANALYSE = 8, 2**23

_BYTES_TO_ANALYSE_AN_ENTRY = 100


def statistics_of(structure: Structure, values: Tensor) -> Statistics:
    """Here an entry that has no stored mirror image must be negligible in its column, as well as in its row."""

    def of(orientation: Orientation) -> Statistics:
        _, table = orientation.kernels.pack(orientation.layout, orientation.gather(values), test_symmetry=True)
        return Statistics(*orientation.kernels.read(table)[0])

    found = of(structure.by_rows)
    if bool(found.asymmetric_rows.all()) or derived.once(is_symmetric, structure):
        return found
    return found._replace(asymmetric_rows=found.asymmetric_rows + of(structure.by_cols).asymmetric_rows)


def _definite_signs(statistics: Statistics, n: int) -> Counts:
    signs = (statistics.positive_diagonal == n).astype(np.int64) - (statistics.negative_diagonal == n)
    return signs * ((statistics.asymmetric_rows == 0) & (statistics.broken_rows == 0))


def _lower_upper(structure: Structure | None, device: torch.device, A: Matrix) -> Solve | None:
    """Given the structure, it first makes sure that the factors fit."""
    if structure is not None and len(A.cols) >= WORTH_COMPILING:
        needed = cost_of_factoring(structure, cholesky=False, is_complex=A.values.is_complex()).bytes
        remedy = "Solve with method='minres' or 'gmres', which need no factors"
        memory.require_memory(needed, "the LU factors of A", remedy)
    return superlu.factor(A) if device == HOST else superlu.factor_for(device, A)


class Direct(Factorisation):
    """Its state is the `Factors` of A as it was given. The ordering is found with the first of them, and then kept."""

    name, least_time = "direct", (5e5, 300, 30)
    capture_obstacle = "a factorisation runs on the host. Name a Krylov method, with a preconditioner if it is slow"
    has_orientation = False

    def state_for(self, A: StoredOperator) -> Factors:
        return super().state_for(A if A.nullspace is None else pinned(A))

    def _analysed(self, A: StoredOperator) -> Structure:
        return A.given

    def analyse(self, structure: Structure) -> CsrPatterns:
        return CsrPatterns.of(structure.by_rows, structure.shape[1], HOST, split=True)

    def setup(self, symbolic: CsrPatterns, A: StoredOperator) -> Factors:
        structure, values = A.given, A.given_values
        matrices = symbolic.with_values(widen(distinct := structure.by_rows.gather(values)))
        signs, eps = _definite_signs(statistics_of(structure, values), A.n), torch.finfo(values.dtype).eps
        cholesky = CholeskyFactors(matrices, signs, eps, is_worth_compiling=distinct.numel() >= WORTH_COMPILING)
        device = values.device if values.is_cuda and torch.version.hip is None and A.n >= _ROWS_WORTH_A_DEVICE else HOST
        # "auto" may have counted on Cholesky's factors, which are smaller.
        general = functools.partial(_lower_upper, structure if self.admits_singular else None, device)
        return self._factors(matrices, general, device, values.dtype, cholesky)

    def _factors(
        self,
        matrices: CsrMatrices,
        factor: Factor,
        device: torch.device,
        dtype: torch.dtype,
        cholesky: CholeskyFactors | None = None,
    ) -> Factors:
        if self.is_shifted:
            return Factors(matrices, functools.partial(shifted_factor, factor, dtype), device, admit_singular=False)
        return Factors(matrices, factor, device, admit_singular=self.admits_singular, cholesky=cholesky)

    def solve(self, state: Factors, problem: Problem) -> Result:
        return state.solve(problem)

    def bytes_of(self, state: Factors, structure: Structure) -> int:
        return state.nbytes(structure)

    def is_factored(self, state: Factors) -> bool:
        cholesky = state.cholesky
        return cholesky is not None and all(map(cholesky.factors.get, range(len(cholesky.signs))))

    def time(self, A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
        room = memory.SHARE * memory.available_memory()
        if _BYTES_TO_ANALYSE_AN_ENTRY * A.structure.entries > room:
            return math.inf
        cost = cost_of_factoring(A.structure, cholesky=symmetry == Symmetry.DEFINITE, is_complex=workload.is_complex)
        further_columns = (workload.columns - 1) * cost.bytes / 16
        return workload.systems * (cost.work + further_columns) if workload.systems * cost.bytes <= room else math.inf

    def may_be_fastest(self, A: StoredOperator, workload: Workload) -> bool:
        if not workload.on_cpu or workload.entries > _CHEAP_TO_ANALYSE:
            return False
        return workload.columns >= _MANY_COLUMNS or derived.once(is_flat, A.structure)
