"""The direct method: multifrontal factors with static pivots, and SuperLU's where those fail."""

import math
from typing import Any

import numpy as np

from ..._kernels.interface import Mask, Status
from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Structure
from ..info import Record
from ..protocol import Factorisation, Problem, Result, Workload, table_of
from . import cost
from .factors import Factors
from .pinning import pinned
from .separate import SeparateFactors

# Factors may beat multigrid on a flat mesh or with this many columns. Up to this size it is cheap to find out.
_MANY_COLUMNS, _CHEAP_TO_ANALYSE = 8, 2**23

_BYTES_TO_ANALYSE_AN_ENTRY = 100


class Direct(Factorisation):
    """Its state is the `Factors` of A as it was given. The analysis is made with the first of them, and then kept."""

    name = "direct"
    capture_obstacle = "a factorisation is checked on the host. Name a Krylov method, with a preconditioner if need be"
    has_orientation, tests_symmetry = False, True
    on_cpu, on_gpu, to_analyse = cost.ON_CPU, cost.ON_GPU, cost.TO_ANALYSE

    def state_for(self, A: StoredOperator) -> Any:
        return super().state_for(A if A.nullspace is None else pinned(A))

    def setup(self, symbolic: Any, A: StoredOperator) -> Any:
        return Factors(self, A)

    def solve(self, state: Factors | SeparateFactors, problem: Problem) -> Result:
        A, b = problem.A, problem.b
        x, solved = state.solve(widen(b), problem.budgets > 0, adjoint=A.is_adjoint)
        x = x if A.scale is None else x / A.scale[:, None, None]
        return Result(x.to(b.dtype), table_of(np.where(solved, Status.CONVERGED, Status.BREAKDOWN), solved))

    def strengthen(self, state: Any, failed: Mask) -> bool:
        return state.strengthen(failed)

    def record_for(self, A: StoredOperator) -> Record:
        return Record(self.name, fallbacks=self.state_for(A).fallbacks if self.state_key in A.shared_states else ())

    def bytes_of(self, state: Any, structure: Structure) -> int:
        return state.nbytes()

    def is_factored(self, state: Any) -> bool:
        return state.is_factored

    def time(self, A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
        if not cost.fits_on_host(_BYTES_TO_ANALYSE_AN_ENTRY * A.structure.entries):
            return math.inf
        return self._time(A, workload, symmetry)

    def _time(self, A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
        return cost.multifrontal_time(A, workload, symmetry)

    def may_be_fastest(self, A: StoredOperator, workload: Workload) -> bool:
        if not workload.on_cpu or workload.entries > _CHEAP_TO_ANALYSE:
            return False
        return workload.columns >= _MANY_COLUMNS or derived.once(cost.is_flat, A.structure)
