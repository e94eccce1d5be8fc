"""A multigrid hierarchy for one set of values."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...._kernels.sweeps import Sweep
from ...._operators.stored import StoredOperator
from ..sweeps import SweepState
from .aggregates import Aggregates, Numbers, choose
from .cycle import Cycle, Exchange
from .exchanges import on_ranks
from .fields import Numbering
from .options import AMG
from .precision import has_extreme_units, in_single_precision

# Of the smoother. Stretched elements have error that oscillates every way and yet has little energy, since a mass
# matrix weighs it.
_DEGREE, _DEGREE_IF_STRETCHED = 2, 4

T = TypeVar("T")

Latest = dict[torch.dtype, Aggregates]


class Settings(NamedTuple):
    options: AMG
    numbering: Numbering
    with_adjoint: bool
    may_round: bool


def _if_on_all_ranks(A: StoredOperator, kept: T, is_usable: bool) -> T | None:
    """To make it anew is a collective call, so either all ranks keep theirs or none does."""
    return None if A.ranks.anywhere(not is_usable) else kept


class Hierarchy(SweepState):
    """It takes vectors in the pattern's internal order."""

    def __init__(self, latest: Latest, A: StoredOperator, settings: Settings) -> None:
        super().__init__(A)
        self._latest, self._settings = latest, settings
        self._cycle: Cycle | None = None
        kept = latest.get(self.dtype)
        # Kept aggregates make the last bits of a result depend on earlier calls.
        may_reuse = A.reader.is_capturing or not torch.are_deterministic_algorithms_enabled()
        is_usable = may_reuse and kept is not None and kept.fit(settings.options, settings.numbering)
        if (kept := _if_on_all_ranks(A, kept, is_usable)) is None:
            self.rebuild(A)
            return
        if kept.has_other_nullspace(settings.options, A):
            kept, numbers = kept.with_nullspace_of(settings.options, A)
            latest[self.dtype] = kept
        else:
            numbers = kept.numbers(A)
        self.kernels.keep_for_replay(kept)
        self._adopt(A, kept, numbers)
        self.is_reused = True

    def _adopt(self, A: StoredOperator, aggregates: Aggregates, numbers: Numbers) -> None:
        degree = _DEGREE_IF_STRETCHED if aggregates.plan.is_stretched else _DEGREE
        is_single = aggregates.suits_single and self._settings.may_round and not has_extreme_units(A)
        self.rates, self.scratch_dtype = aggregates.rates, in_single_precision(self.dtype) if is_single else self.dtype
        places, with_adjoint = aggregates.nodes.places, self._settings.with_adjoint
        self._cycle = Cycle(*numbers, places, degree, self.scratch_dtype, with_adjoint=with_adjoint)

    def rebuild(self, A: StoredOperator) -> None:
        """Choose the aggregates for A, which has the values that this was made from. The old levels go first, to make
        room."""
        A.reader.confirm("multigrid chooses its aggregates on the host. Run the same step once before capture")
        (options, numbering, *_), old = self._settings, self._latest.pop(self.dtype, None)
        nodes = _if_on_all_ranks(A, old and old.nodes, old is not None and old.numbering == numbering)
        self._arranged, self._cycle, old = {}, None, None
        A = A if A.is_adjoint == self.is_of_adjoint else A.adjoint()
        aggregates, numbers = choose(A, options, numbering, nodes)
        self._adopt(A, aggregates, numbers)
        self._latest[self.dtype], self.is_reused = aggregates, False

    def cycle_for(self, A: StoredOperator) -> Cycle:
        while (cycle := self._cycle) is None:  # A rebuild was interrupted, or is under way in another thread.
            self.rebuild(A)
        return cycle

    def sweeps(self, A: StoredOperator, *, adjoint: bool) -> tuple[list[Sweep], int]:
        """For one process, which exchanges nothing."""
        steps, scratch = self.cycle_for(A).steps(adjoint=adjoint)
        return [step for step in steps if not isinstance(step, Exchange)], scratch

    def as_map(self, A: StoredOperator, *, adjoint: bool) -> Callable[[Tensor], Tensor]:
        if A.ranks.size == 1:
            return super().as_map(A, adjoint=adjoint)
        return on_ranks(*self.cycle_for(A).steps(adjoint=adjoint), self.scratch_dtype, A)
