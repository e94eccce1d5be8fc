"""Multigrid as a solver."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...._operators.functions import LinearMap
from ...._operators.protocol import Symmetry
from ...._operators.ranks import ALONE
from ...._operators.stored import StoredOperator
from ...._sparse.indices.structure import Structure
from ...protocol import Advice, Preconditioner, Problem, Result, Workload
from ..sweeps import SweepPreconditioner
from . import advice
from .fields import Numbering
from .hierarchy import Hierarchy, Latest, Settings
from .options import AMG, check_fit
from .resetup import run_watching_the_rate

# The time of a step with it over a plain one's, for one field and for the cheaper blocks of several.
_SLOWDOWN, _SLOWDOWN_FOR_FIELDS = 7, 4

# In its steps with CG: a set-up on a known pattern, and a usual solve.
_SET_UP, _SOLVE = 12, 13

# The steps after which it has failed, on a definite matrix and on any other.
_TRIAL_IF_DEFINITE, _TRIAL = 100, 30

# Without their rotations, several fields take from 30 steps in a compact body to hundreds in a slender one. Up to this
# many, factors are no match.
_TRIAL_FOR_FIELDS = 60

# With less work, several fields are first tried with Jacobi. Several ranks have no second advice.
_LEAST_WORK_FOR_FIELDS = 1_500_000


class Multigrid(SweepPreconditioner):
    name, option_type, options, usage = "amg", AMG, AMG(), "AMG(...)"
    slowdown, advises_from, takes_internal_order, is_collective = _SLOWDOWN, advice.LEAST_ROWS, True, True

    numbering: Numbering | None = None
    """What "auto" has recognised, in place of the options' block size."""

    @property
    def state_key(self) -> Hashable:
        return Multigrid, self.for_hermitian, self.may_round

    def check_fit(self, options: AMG, A: Any, rows: int) -> None:
        check_fit(options, A, rows)

    def analyse(self, structure: Structure) -> Latest:
        """All else depends on the values too."""
        return {}

    def setup(self, symbolic: Latest, A: StoredOperator) -> Hierarchy:
        numbering = self.numbering or Numbering(int(self.options.block_size))
        A = A.adjoint() if A.is_adjoint and A.ranks is not ALONE else A  # A rank has whole rows of A alone.
        return Hierarchy(symbolic, A, Settings(self.options, numbering, not self.for_hermitian, self.may_round))

    def as_map(self, state: Any, A: StoredOperator) -> LinearMap:
        apply, take = super().as_map(state, A), A.structure.by_rows.take
        if (order := A.structure.internal_order) is None:
            return apply

        def in_users_order(r: Tensor) -> Tensor:
            return take(apply(take(r.contiguous(), order.unknowns)), order.places)

        return in_users_order

    def supervise(self, state: Hierarchy, method: str, problem: Problem, run: Callable[[Problem], Result]) -> Result:
        if problem.A.reader.is_capturing:  # A graph keeps the aggregates of its warm-up.
            return run(problem)
        return run_watching_the_rate(state, method, problem, run)

    def _for_fields(self, numbering: Numbering | None) -> "Multigrid":
        return self if numbering is None else self.configured(numbering=numbering, slowdown=_SLOWDOWN_FOR_FIELDS)

    def first_advice(self, A: StoredOperator, workload: Workload, method: Any) -> Advice | None:
        if not advice.diffuses(A, workload, method):
            return None
        is_definite = method.requires == Symmetry.DEFINITE
        if (numbering := advice.several_fields(A)) is None:
            time = (_SET_UP / workload.columns + 2 * _SOLVE) * self.slowdown * workload.product_time()
            trial = _TRIAL_IF_DEFINITE if is_definite else _TRIAL
            return Advice(self, trial, time) if advice.is_like_an_m_matrix(A) else None
        # Two fields mean a flat mesh, whose factors are cheap.
        has_rivals = A.ranks is ALONE and (numbering.block == 2 or workload.work < _LEAST_WORK_FOR_FIELDS)
        return Advice(self._for_fields(numbering), _TRIAL_FOR_FIELDS, None) if is_definite and not has_rivals else None

    def second_advice(self, A: StoredOperator, workload: Workload, method: Any) -> Preconditioner | None:
        """Where Jacobi has proved slow, it is worth a try on any definite matrix that diffuses."""
        if method.requires != Symmetry.DEFINITE:
            return None
        if isinstance(method.preconditioner, Multigrid):
            return method.preconditioner
        return self._for_fields(advice.several_fields(A)) if advice.diffuses(A, workload, method) else None
