"""The direct method: multifrontal factors with static pivots, and SuperLU's where those fail."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import ASYMMETRY_IN_EPSILONS, Counts, Mask, Statistics, Status
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Orientation, Structure
from ..._sparse.systems import CsrPatterns
from ...backend import Matrix
from .. import memory
from ..info import Record
from ..protocol import Factorisation, Problem, Result, Workload, table_of
from . import cost, superlu
from .analysis import Matching, analysis_for, first_matching, has_symmetric_pattern
from .factors import SeparateFactors, Solve
from .multifrontal import HOST, Multifrontal
from .pinning import pinned

# Factors may beat multigrid on a flat mesh or with this many columns. Up to this size it is cheap to find out.
_MANY_COLUMNS, _CHEAP_TO_ANALYSE = 8, 2**23

_BYTES_TO_ANALYSE_AN_ENTRY = 100


def statistics_of(structure: Structure, values: Tensor) -> Statistics:
    """Here an entry that has no stored mirror image must be negligible in its column, as well as in its row."""

    def of(orientation: Orientation) -> Statistics:
        _, table = orientation.kernels.pack(orientation.layout, orientation.gather(values), test_symmetry=True)
        return Statistics(*orientation.kernels.read(table)[0])

    found = of(structure.by_rows)
    if bool(found.asymmetric_rows.all()) or has_symmetric_pattern(structure):
        return found
    return found._replace(asymmetric_rows=found.asymmetric_rows + of(structure.by_cols).asymmetric_rows)


def _kind_of(structure: Structure, values: Tensor, statistics: Statistics) -> Kind:
    """That which all finite systems of the batch are."""
    if not statistics.asymmetric_rows[statistics.broken_rows == 0].any():
        return Kind.HERMITIAN
    if not (values.is_complex() and has_symmetric_pattern(structure)):
        return Kind.GENERAL
    own, mirrored = structure.by_rows.gather(values), structure.by_cols.gather(values)
    tolerance = ASYMMETRY_IN_EPSILONS * torch.finfo(values.dtype).eps
    is_symmetric = torch.equal(own, mirrored) or torch.allclose(own, mirrored, tolerance, 0)
    return Kind.SYMMETRIC if is_symmetric else Kind.GENERAL


def _by_superlu(structure: Structure, values: Tensor, A: Matrix) -> Solve | None:
    remedy = "Solve with method='minres' or 'gmres', which need no factors"
    memory.require_memory(cost.bytes_for_superlu(structure, values), "SuperLU's LU factors of A", remedy)
    return superlu.factor(A)


def separate_factors(solver: Factorisation, structure: Structure, values: Tensor) -> SeparateFactors:
    """SuperLU's, on the host."""
    patterns = CsrPatterns.of(structure.by_rows, structure.shape[1], HOST, split=True)
    matrices = patterns.with_values(widen(structure.by_rows.gather(values)))
    return SeparateFactors(solver, matrices, functools.partial(_by_superlu, structure, values), HOST, values.dtype)


class Factors:
    """Those of one set of values. They serve A and Aᴴ alike, and live as long as the set-up of their values."""

    def __init__(self, solver: Factorisation, structure: Structure, values: Tensor) -> None:
        self._solver, self._structure, self._values = solver, structure, values
        statistics, n = statistics_of(structure, values), structure.n
        self._kind = _kind_of(structure, values, statistics)
        signs = (statistics.positive_diagonal == n).astype(np.int64) - (statistics.negative_diagonal == n)
        self.signs: Counts = signs * ((statistics.asymmetric_rows == 0) & (statistics.broken_rows == 0))
        """That of the diagonal, for each Hermitian system on which it has one sign. Zero for the others."""
        self._matching, self._has_renewed = Matching.NONE, False
        if self.signs.all():
            self._kind = Kind.DEFINITE
        else:
            is_general, has_zeros = self._kind is Kind.GENERAL, bool(statistics.zero_diagonal.any())
            self._matching = first_matching(structure, is_general=is_general, has_zero_diagonal=has_zeros)
        self._made: dict[tuple[Kind, Matching], Multifrontal] = {}
        self.uses_superlu = np.full(len(signs), solver.is_last_resort)
        self.is_definite = False
        """Whether a log-determinant has found every system to be so."""

    def _multifrontal(self, kind: Kind, matching: Matching) -> Multifrontal:
        if (kind, matching) not in self._made:
            analysis = analysis_for(self._structure, self._values, matching)
            self._made.setdefault((kind, matching), Multifrontal(analysis, kind, self._structure, self._values))
        return self._made[kind, matching]

    def cholesky(self) -> Multifrontal:
        """As L D Lᴴ. They mean something only for the systems that have a sign."""
        return self._multifrontal(Kind.DEFINITE, Matching.NONE)

    @functools.cached_property
    def _last_resort(self) -> SeparateFactors:
        return separate_factors(self._solver, self._structure, self._values)

    def nbytes(self) -> int:
        own = sum(factors.nbytes for factors in list(self._made.values()))
        return own + (self._last_resort.nbytes(self._structure) if self.uses_superlu.any() else 0)

    def solve(self, b: Tensor, wanted: Mask, *, adjoint: bool) -> tuple[Tensor, Mask]:
        """As `SeparateFactors.solve`."""
        by_superlu = wanted & self.uses_superlu[:, None]
        if not (own := wanted & ~by_superlu).any():
            return self._last_resort.solve(b, wanted, adjoint=adjoint)
        x, are_useful = self._multifrontal(self._kind, self._matching).refined_solve(b, own.any(1), adjoint=adjoint)
        own &= are_useful[:, None]
        if not by_superlu.any():
            return x, own
        others, solved = self._last_resort.solve(b, by_superlu, adjoint=adjoint)
        return others.where(torch.from_numpy(by_superlu[..., None]).to(x.device), x), own | solved

    def strengthen(self, failed: Mask) -> bool:
        """First a matching for these very values, and then SuperLU for the systems that still fail."""
        if not (failed & ~self.uses_superlu).any():
            return False
        if not self._has_renewed and not self._are_semidefinite(failed):
            self._has_renewed, old = True, self._multifrontal(self._kind, self._matching).analysis
            matching = Matching.COLUMNS if self._kind is Kind.GENERAL else Matching.PAIRS
            if analysis_for(self._structure, self._values, matching, renew=True) is not old:
                self._made.pop((self._kind, self._matching))
                self._kind, self._matching = min(self._kind, Kind.HERMITIAN), matching
                return True
        self.uses_superlu = self.uses_superlu | failed
        if self.uses_superlu.all():
            self._made.pop((self._kind, self._matching), None)
        return True

    def _are_semidefinite(self, systems: Mask) -> bool:
        """If so, their pivots were as good as any. Rounding leaves a zero one with either sign."""
        if self._kind is not Kind.DEFINITE:
            return False
        pivots = self.cholesky().pivots().real.cpu().numpy()[systems] * self.signs[systems, None]
        return bool((pivots > -(torch.finfo(self._values.dtype).eps ** (1 / 3))).all())


class Direct(Factorisation):
    """Its state is the `Factors` of A as it was given. The analysis is made with the first of them, and then kept."""

    name = "direct"
    capture_obstacle = "a factorisation is checked on the host. Name a Krylov method, with a preconditioner if need be"
    has_orientation = False
    on_cpu, on_gpu, to_analyse = cost.ON_CPU, cost.ON_GPU, cost.TO_ANALYSE

    def state_for(self, A: StoredOperator) -> Any:
        return super().state_for(A if A.nullspace is None else pinned(A))

    def setup(self, symbolic: Any, A: StoredOperator) -> Any:
        return Factors(self, A.given, A.given_values)

    def solve(self, state: Factors | SeparateFactors, problem: Problem) -> Result:
        A, b = problem.A, problem.b
        x, solved = state.solve(widen(b), problem.budgets > 0, adjoint=A.is_adjoint)
        x = x if A.scale is None else x / A.scale[:, None, None]
        return Result(x.to(b.dtype), table_of(np.where(solved, Status.CONVERGED, Status.BREAKDOWN), solved))

    def strengthen(self, state: Any, failed: Mask) -> bool:
        return state.strengthen(failed)

    def record_for(self, A: StoredOperator) -> Record:
        has_failed = self.state_key in A.shared_states and self.state_for(A).uses_superlu.any()
        return Record(self.name, fallbacks=("static pivots: SuperLU factored A instead",) if has_failed else ())

    def bytes_of(self, state: Any, structure: Structure) -> int:
        return state.nbytes()

    def is_factored(self, state: Any) -> bool:
        return state.is_definite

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
