"""The direct method: multifrontal factors with static pivots, and SuperLU's where those fail."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import ITERATIONS, STATE_WIDTH, Mask, Status
from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Structure
from ..info import Record
from ..protocol import Factorisation, Problem, Result, Workload, table_of
from . import captured, cost
from .factors import Factors
from .pinning import pinned

# Factors may beat multigrid on a flat mesh or with this many columns. Up to this size it is cheap to find out.
_MANY_COLUMNS, _CHEAP_TO_ANALYSE = 8, 2**23

_BYTES_TO_ANALYSE_AN_ENTRY = 100


def _for_scaled(A: StoredOperator, x: Tensor, b: Tensor) -> Tensor:
    """The factors are those of A as it was given."""
    return (x if A.scale is None else x / A.scale[:, None, None]).to(b.dtype)


def _one_step(b: Tensor) -> Tensor:
    """The status of a pass that has solved every task."""
    table = np.zeros((*b.shape[:2], STATE_WIDTH))
    table[..., ITERATIONS] = 1
    return torch.from_numpy(table)


class Direct(Factorisation):
    """Its state is the `Factors` of A as it was given. The analysis is made with the first of them, and then kept."""

    name = "direct"
    has_orientation, tests_symmetry = False, True
    on_cpu, on_gpu, to_analyse = cost.ON_CPU, cost.ON_GPU, cost.TO_ANALYSE

    @property
    def capture_obstacle(self) -> str | None:  # type: ignore[override]
        return "SuperLU works on the host. Name a Krylov method" if self.is_last_resort else None

    def state_for(self, A: StoredOperator) -> Any:
        return super().state_for(A if A.nullspace is None else pinned(A))

    def setup(self, symbolic: Any, A: StoredOperator) -> Any:
        return captured.CapturedFactors(A) if A.reader.is_capturing else Factors(self, A)

    def solve(self, state: Any, problem: Problem) -> Result:
        A, b = problem.A, problem.b
        if problem.loop_state is not None:
            x, table = state.solve(widen(b), problem.loop_state, adjoint=A.is_adjoint), _one_step(b)
            return Result(_for_scaled(A, x, b), A.kernels.upload(table.numpy(), b.device))
        x, solved = state.solve(widen(b), problem.budgets > 0, adjoint=A.is_adjoint)
        self._remember(state, A)
        return Result(_for_scaled(A, x, b), table_of(np.where(solved, Status.CONVERGED, Status.BREAKDOWN), solved))

    def start(self, state: Any, columns: int) -> Callable[[Problem], Result] | None:
        if (factors := state.in_double_precision(columns)) is None or factors.most_passes != 1:
            return None
        factors.start()

        def first_pass(problem: Problem) -> Result:
            A, b = problem.A, problem.b
            x = _for_scaled(A, factors.solve(widen(b), np.ones(len(b), bool), adjoint=A.is_adjoint), b)
            is_exact = factors.check_later(A.reader)
            self._remember(state, A)
            return Result(x, _one_step(b), lambda _: None if is_exact() else self.solve(state, problem))

        return first_pass

    def _remember(self, state: Any, A: StoredOperator) -> None:
        if A.kernels.IS_ASYNCHRONOUS and self.capture_obstacle is None:
            captured.remember(A.reader, state.choice())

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
