"""What a pattern keeps of multigrid, and the levels that it gives for a set of values."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.portable import widen
from ...._operators.stored import StoredOperator
from ...._torch.untracked import untracked
from . import coarsest, levels
from .fields import Numbering
from .levels import Level, Plan
from .nodes import Nodes, nodes_of
from .options import AMG, near_nullspace_of, source_of
from .precision import suits_single_precision

Numbers = tuple[list[Level], Tensor | None]
"""The levels, and the inverse of the last if it is small enough for one."""


class Aggregates(NamedTuple):
    """The coarsenings of all levels, and what they were chosen for."""

    numbering: Numbering
    nodes: Nodes
    source: Tensor | None
    """A copy of the user's coordinates or near-nullspace."""
    plan: Plan
    suits_single: bool
    rates: dict[str, float]
    """For each method, its steps for a tenfold reduction on the values that these were chosen for."""

    def fit(self, options: AMG, numbering: Numbering) -> bool:
        kinds = [None if each is None else (each.shape, each.dtype) for each in (source_of(options), self.source)]
        return self.numbering == numbering and kinds[0] == kinds[1]

    def has_other_nullspace(self, options: AMG, A: StoredOperator) -> bool:
        """A captured graph keeps that of its warm-up."""
        given, old = source_of(options), self.source
        if given is None or old is None or A.reader.is_capturing:
            return False
        ranks = A.ranks  # The reader may keep the condition, which so must not refer to A.
        return A.reader.will_hold(AMG, lambda: ranks.total((given != old).count_nonzero()) > 0)

    def with_nullspace_of(self, options: AMG, A: StoredOperator) -> tuple["Aggregates", Numbers]:
        """Nodes that have moved keep their aggregates."""
        A.reader.confirm("multigrid checks a new near-nullspace on the host")
        changed, numbers = choose(A, options, self.numbering, self.nodes, self.plan)
        return changed._replace(rates=self.rates), numbers

    def numbers(self, A: StoredOperator) -> Numbers:
        found = levels.refresh(self.nodes.matrix(A.whole_rows()), _units(A, self.nodes), self.plan)
        return found, _inverse(A, found, self.plan)


def choose(
    A: StoredOperator, options: AMG, numbering: Numbering, nodes: Nodes | None, plan: Plan | None = None
) -> tuple[Aggregates, Numbers]:
    """From these values. `nodes` and `plan` are what is kept of earlier aggregates with this numbering."""
    with untracked(A.values.device):
        nodes, source = nodes or nodes_of(A, numbering), source_of(options)
        nullspace, units = _nullspace(A, options, numbering, nodes), _units(A, nodes)
        found, plan = levels.build(nodes.matrix(A.whole_rows()), units, nullspace, _eps(A), plan)
        inverse = _inverse(A, found, plan)
        suits_single = not A.ranks.anywhere(not suits_single_precision(found, plan, units, inverse))
        source = None if source is None else source.clone()
    return Aggregates(numbering, nodes, source, plan, suits_single, {}), (found, inverse)


def _eps(A: StoredOperator) -> float:
    return torch.finfo(A.values.dtype).eps


def _nullspace(A: StoredOperator, options: AMG, numbering: Numbering, nodes: Nodes) -> Tensor:
    """By default it has a constant in each field."""
    with A.ranks.together() as terms:
        source = source_of(options)
        kind = None if source is None else (options.coordinates is None, source.shape[1:].numel())
        terms["the kind of AMG's options"] = numbering.block, kind
    vectors = near_nullspace_of(options, A.ranks)
    if vectors is None:
        vectors = numbering.fields(A)[:, None] == torch.arange(numbering.block, device=A.values.device)
    else:
        vectors = vectors.resolve_conj().repeat(A.structure.members, 1)
    return nodes.in_slots(vectors.to(widen(A.like[:0]).dtype)[None])[0]


def _units(A: StoredOperator, nodes: Nodes) -> Tensor | None:
    """Centred on 1, so that the coarse levels stay within the range of a double."""
    if A.scaling is None:
        return None
    logs = A.scaling.columns.log2()
    middle = (A.ranks.total(logs.sum(1, keepdim=True)) / A.n).round()
    return nodes.in_slots((middle - logs).exp2().view(len(A.values), A.structure.shape[0]))


def _inverse(A: StoredOperator, found: list[Level], plan: Plan) -> Tensor | None:
    if not plan.has_inverse:
        return None
    return coarsest.scaled_inverse(found[-1].A, found[-1].scales, found[0].A.grid.unknowns, _eps(A), A.reader)
