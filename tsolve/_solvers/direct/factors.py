"""The factors of one set of values: which kind they are, and what takes their place if they fail."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels import has_own_kernels
from ..._kernels.interface import ASYMMETRY_IN_EPSILONS, Counts, Mask, Reals, Statistics
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable import widen
from ..._kernels.readback import Reader
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator, symmetry_of
from ..._sparse.indices.structure import Orientation, Structure
from ..._sparse.operands import is_single
from ..._sparse.systems import CsrPatterns
from ...backend import Matrix
from .. import memory
from ..protocol import Factorisation
from ..sharing import SHARING
from . import cost, superlu
from .analysis import Matching, analysis_for, first_matching
from .captured import Choice
from .multifrontal import Multifrontal
from .placing import HOST, Variant, itemsize_for, place_to_factor
from .precision import passes_allowed, remember_loss
from .separate import SeparateFactors, Solve

# What is known of the values, as the bits of one decision.
_ASYMMETRIC, _MIXED_SIGNS, _ZERO_DIAGONAL = 1, 2, 4


def _statistics_table(orientation: Orientation, values: Tensor) -> Tensor:
    return orientation.kernels.pack(orientation.layout, orientation.gather(values), test_symmetry=True)[1]


def statistics_of(structure: Structure, values: Tensor, of_rows: Tensor | None = None) -> Statistics:
    """Here an entry that has no stored mirror image must be negligible in its column, as well as in its row."""
    read = structure.by_rows.kernels.read
    found = Statistics(*read(_statistics_table(structure.by_rows, values) if of_rows is None else of_rows)[0])
    if bool(found.asymmetric_rows.all()) or structure.is_symmetric:
        return found
    of_columns = Statistics(*read(_statistics_table(structure.by_cols, values))[0])
    return found._replace(asymmetric_rows=found.asymmetric_rows + of_columns.asymmetric_rows)


def _traits_of(n: int, table: Reals) -> int:
    if (symmetry := symmetry_of(n, table)) == Symmetry.DEFINITE:
        return 0
    has_zeros = Statistics(*table).zero_diagonal.any()
    return int(_MIXED_SIGNS | _ASYMMETRIC * (symmetry == Symmetry.GENERAL) | _ZERO_DIAGONAL * has_zeros)


def _is_complex_symmetric(structure: Structure, values: Tensor, reader: Reader) -> bool:
    if not (values.is_complex() and has_own_kernels(values.device) and structure.is_symmetric):
        return False
    own, mirrored = structure.by_rows.gather(values), structure.by_cols.gather(values)
    if not reader.holds("A differs from its transpose", (own != mirrored).any()):
        return True
    tolerance = ASYMMETRY_IN_EPSILONS * torch.finfo(values.dtype).eps
    for step in (61, 1):  # A sample shows the asymmetry of most matrices that have any.
        is_close = (own[:, ::step] - mirrored[:, ::step]).abs() <= tolerance * mirrored[:, ::step].abs()
        if reader.holds(("by more than rounding", step), ~is_close.all()):
            return False
    return True


def _first_choice(A: StoredOperator, table: Tensor) -> tuple[Kind, Matching]:
    """The most special kind that all finite systems of the batch are, and the matching to start with."""
    structure, values, rule = A.given, A.given_values, functools.partial(_traits_of, A.n)
    traits = A.reader.decide((Kind, "rows"), table, rule)
    if not (traits & _ASYMMETRIC or structure.is_symmetric):
        traits |= A.reader.decide((Kind, "columns"), _statistics_table(structure.by_cols, values), rule)
    if not traits:
        return Kind.DEFINITE, Matching.NONE
    kind = Kind.HERMITIAN
    if traits & _ASYMMETRIC:
        kind = Kind.SYMMETRIC if _is_complex_symmetric(structure, values, A.reader) else Kind.GENERAL
    is_general, has_zeros = kind is Kind.GENERAL, bool(traits & _ZERO_DIAGONAL)
    return kind, first_matching(structure, is_general=is_general, has_zero_diagonal=has_zeros)


def require_memory_for_superlu(structure: Structure, values: Tensor, remedy: str) -> None:
    memory.require_memory(cost.bytes_for_superlu(structure, values), "SuperLU's LU factors of A", remedy)


def _by_superlu(structure: Structure, values: Tensor, A: Matrix) -> Solve | None:
    require_memory_for_superlu(structure, values, "Solve with method='minres' or 'gmres', which need no factors")
    return superlu.factor(A)


def separate_factors(solver: Factorisation, structure: Structure, values: Tensor) -> SeparateFactors:
    """SuperLU's, on the host."""
    patterns = CsrPatterns.of(structure.by_rows, structure.shape[1], HOST, split=True)
    matrices = patterns.with_values(widen(structure.by_rows.gather(values)))
    return SeparateFactors(solver, matrices, functools.partial(_by_superlu, structure, values), HOST, values.dtype)


class Factors:
    """Those of one set of values. They serve A and Aᴴ alike, and live as long as the set-up of their values."""

    def __init__(self, solver: Factorisation, A: StoredOperator) -> None:
        structure, values, self._n = A.given, A.given_values, A.n
        self._solver, self._structure, self._values = solver, structure, values
        self._table = A.statistics_table if A.has_tested_as_given else _statistics_table(structure.by_rows, values)
        (self._kind, self._matching), self._has_renewed = _first_choice(A, self._table), False
        self._made: dict[tuple[Kind, Matching], Multifrontal] = {}
        is_quicker = self._kind is not Kind.GENERAL and A.kernels.SCALE_ROWS is None
        self._row_norms = A.row_norms() if is_quicker and A.has_tested_as_given else None
        # A Solver's factors serve many solves, and a user who names the method expects all the digits.
        self._may_trade_digits = solver.admits_singular and SHARING in A.shared_states
        self._single: Multifrontal | None = None
        self._passes_allowed: float | None = None
        self._has_failed_in_single = False
        self.uses_superlu = np.full(len(values) * structure.members, solver.is_last_resort)
        self.checked: list[Any] | None = None
        """The parts from which a determinant was taken."""

    @functools.cached_property
    def signs(self) -> Counts:
        """That of the diagonal, for each Hermitian system on which it has one sign. Zero for the others."""
        found, n = statistics_of(self._structure, self._values, self._table), self._n
        signs = (found.positive_diagonal == n).astype(np.int64) - (found.negative_diagonal == n)
        return signs * ((found.asymmetric_rows == 0) & (found.broken_rows == 0))

    def _multifrontal(self, kind: Kind, matching: Matching) -> Multifrontal:
        if (kind, matching) not in self._made:
            analysis = analysis_for(self._structure, self._values, matching)
            self._made.setdefault(
                (kind, matching), Multifrontal(analysis, kind, self._structure, self._values, row_norms=self._row_norms)
            )
        return self._made[kind, matching]

    def _in_single_precision(self, columns: int) -> Multifrontal | None:
        """The first solve decides, unless there are other factors by then."""
        if self._passes_allowed is None and not self._made:
            kind, values = self._kind, self._values
            analysis = analysis_for(self._structure, values, self._matching)
            place = place_to_factor(analysis, kind, len(values), itemsize_for(values), values.device)
            make = functools.partial(Multifrontal, analysis, kind, self._structure, values, row_norms=self._row_norms)
            if allowed := passes_allowed(analysis, kind, values, place, columns, for_speed=self._may_trade_digits):
                self._single = make(variant=Variant.SINGLE)
            else:
                self._made.setdefault((kind, self._matching), make(place=place))
            self._passes_allowed = allowed
        return self._single

    def in_double_precision(self, columns: int) -> Multifrontal | None:
        """The factors that a solve would use, if they are such and serve every system."""
        if self.uses_superlu.any() or self._in_single_precision(columns) is not None:
            return None
        return self._multifrontal(self._kind, self._matching)

    def choice(self) -> Choice | None:
        """What has served so far, unless that needs the host."""
        own = self._single or self._made.get((self._kind, self._matching))
        if own is None or own.device == HOST or self.uses_superlu.any():
            return None
        return Choice(self._kind, self._matching, own.variant, own.most_passes + own.are_inexact)

    def _refined_solve(self, b: Tensor, wanted: Mask, *, adjoint: bool) -> tuple[Tensor, Mask]:
        if (single := self._in_single_precision(b.shape[1])) is not None:
            x, are_useful = single.refined_solve(b, wanted, adjoint=adjoint)
            if are_useful[wanted].all():
                # Many solves may share these factors. Once they have lost as much as they saved, others take over.
                if (share := single.passes_made / (self._passes_allowed or 1)) > 1:
                    remember_loss(single.analysis)
                self._single = single if share <= 2 else None
                return x, are_useful
            del x, single
            self._give_up_single_precision()
        return self._multifrontal(self._kind, self._matching).refined_solve(b, wanted, adjoint=adjoint)

    def _give_up_single_precision(self) -> None:
        if (single := self._single) is not None:
            remember_loss(single.analysis)
        self._single, self._has_failed_in_single = None, True

    @property
    def fallbacks(self) -> tuple[str, ...]:
        single = ("single precision: A was factored in double precision instead",) * self._has_failed_in_single
        return single + ("static pivots: SuperLU factored A instead",) * bool(self.uses_superlu.any())

    def cholesky(self) -> Multifrontal:
        """As L D Lᴴ. They mean something only for the systems that have a sign."""
        return self._multifrontal(Kind.DEFINITE, Matching.NONE)

    def in_turn(self, *, may_be_symmetric: bool) -> Iterator[Multifrontal]:
        """The factors that a solve would use, and then those with a matching for these very values."""
        kind = self._kind if may_be_symmetric else Kind.GENERAL
        yield (first := self._multifrontal(kind, self._matching))
        if kind is not Kind.GENERAL and is_single(self._values.dtype):  # It may have been only nearly symmetric.
            yield self._multifrontal(kind := Kind.GENERAL, self._matching)
        matching = Matching.COLUMNS if kind is Kind.GENERAL else Matching.PAIRS
        if (analysis := analysis_for(self._structure, self._values, matching, renew=True)) is not first.analysis:
            yield Multifrontal(analysis, min(kind, Kind.HERMITIAN), self._structure, self._values)

    @property
    def is_factored(self) -> bool:
        """Whether the factors that a solve would use are known to be nonsingular."""
        own = self._made.get((self._kind, self._matching))
        return any(part.factors is own and part.systems.all() for part in self.checked or ())

    @functools.cached_property
    def _last_resort(self) -> SeparateFactors:
        return separate_factors(self._solver, self._structure, self._values)

    def nbytes(self) -> int:
        checked = [part.factors for part in self.checked or ()]
        own = sum(factors.nbytes for factors in {*self._made.values(), self._single, *checked} if factors is not None)
        return own + (self._last_resort.nbytes(self._structure) if self.uses_superlu.any() else 0)

    def solve(self, b: Tensor, wanted: Mask, *, adjoint: bool) -> tuple[Tensor, Mask]:
        """As `SeparateFactors.solve`."""
        by_superlu = wanted & self.uses_superlu[:, None]
        if not (own := wanted & ~by_superlu).any():
            return self._last_resort.solve(b, wanted, adjoint=adjoint)
        x, are_useful = self._refined_solve(b, own.any(1), adjoint=adjoint)
        own &= are_useful[:, None]
        if not by_superlu.any():
            return x, own
        others, solved = self._last_resort.solve(b, by_superlu, adjoint=adjoint)
        return others.where(torch.from_numpy(by_superlu[..., None]).to(x.device), x), own | solved

    def strengthen(self, failed: Mask) -> bool:
        """First double precision, then a matching for these very values, and then SuperLU for those that still fail."""
        if self._single is not None:
            self._give_up_single_precision()
            return True
        if not (failed & ~self.uses_superlu).any():
            return False
        # The pivots of a semidefinite matrix were as good as any.
        if not self._has_renewed and not (self._kind is Kind.DEFINITE and self.may_be_semidefinite()[failed].all()):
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

    def may_be_semidefinite(self) -> Mask:
        """Rounding leaves a zero pivot with either sign, but none that is far from it has the wrong one."""
        pivots = self.cholesky().pivots().real.cpu().numpy() * self.signs[:, None]
        return (self.signs != 0) & (pivots > -(torch.finfo(self._values.dtype).eps ** (1 / 3))).all(1)
