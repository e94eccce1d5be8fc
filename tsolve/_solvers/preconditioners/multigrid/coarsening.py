"""The way from one level to the next: which unknowns go together, and the patterns that follow.

With the tentative prolongator T, which holds the near-nullspace cut into aggregates,

    P = (I − ω D⁻¹ F) T,    A_coarse = Pᴴ A P,

where F is A with its weak entries moved to the diagonal. Everything here is chosen from one set of values and then
kept with the pattern. For later values only P and A_coarse are computed again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...._sparse.indices import symbolic
from ...._sparse.indices.structure import Structure
from ..completion import (
    Completion,
    completed,
    diagonal_of,
    l1_diagonal,
    narrow_structure,
    reciprocal_or_zero,
    times_vector,
)
from .aggregation import aggregate
from .strength import STRONG, STRONG_FOR_BLOCKS, node_graph

# Beyond this share of the unknowns, a coarse level is not worth having.
_MOST_KEPT = 0.8

# Around a hub, smoothing P would fill the coarse matrix. It is left out if A P would take this many products for each
# entry of A and vector of the near-nullspace.
_MOST_PRODUCTS = 32

_POWER_STEPS = 12


class Coarsening(NamedTuple):
    nullspace: Tensor
    """(n, m), on the fine level."""
    filtered: Completion
    damping: float
    tentative: Structure
    tentative_values: Tensor
    prolongator: Structure
    applied: Structure
    """A P."""
    coarse: Completion
    is_stretched: bool
    """Whether the finest level's elements are."""


def first_vector(nullspace: Tensor, units: Tensor | None) -> Tensor:
    """Of the near-nullspace, in the units of the batch's first system."""
    return nullspace[:, 0] if units is None else nullspace[:, 0] * units[0]


def filtered_values(
    fine: Completion, filtered: Completion, nullspace: Tensor, values: Tensor, units: Tensor | None
) -> Tensor:
    """What is dropped from a row goes to its diagonal, so that F acts on the near-nullspace as A does."""
    if filtered.sources is None:
        return values
    kept, vector = filtered.structure.by_rows.take(values, filtered.sources), nullspace[:, 0].expand(len(values), -1)
    vector = vector if units is None else vector * units
    lost = times_vector(fine.structure, values, vector) - times_vector(filtered.structure, kept, vector)
    return kept.index_add_(1, filtered.diagonal, lost * reciprocal_or_zero(vector))


def _tentative(aggregates: Tensor, count: int, nullspace: Tensor) -> tuple[Structure, Tensor, Tensor]:
    """T with orthonormal columns, and the coarse near-nullspace R with T R = the fine one, by Gram-Schmidt in all the
    aggregates at once. A vector that depends on the earlier ones there leaves a column of zeros."""
    (n, m), rows = nullspace.shape, (aggregates >= 0).nonzero().squeeze(1)
    owners, vectors = aggregates[rows], list(widen(nullspace[rows]).mT)
    members = Structure.from_coordinates(owners, torch.arange(len(rows), device=rows.device), (count, len(rows)))
    R, least = vectors[0].new_zeros(count, m, m), torch.finfo(nullspace.dtype).eps ** 0.75
    for j, vector in enumerate(vectors):
        size = members.product(vector.conj(), vector).real.sqrt()
        for k in (*range(j), *range(j)):
            overlap = members.product(vectors[k].conj(), vector)
            vector, R[:, k, j] = vector - overlap[owners] * vectors[k], R[:, k, j] + overlap
        left = members.product(vector.conj(), vector).real.sqrt()
        R[:, j, j] = left = left * (left > least * size)
        vectors[j] = vector * reciprocal_or_zero(left)[owners]
    cols = owners[:, None] * m + torch.arange(m, device=rows.device)
    structure = narrow_structure(rows.repeat_interleave(m), cols.flatten(), (n, count * m))
    return structure, torch.stack(vectors, 1).view(1, -1).to(nullspace.dtype), R.flatten(0, 1).to(nullspace.dtype)


def _damping(filtered: Completion, values: Tensor) -> float:
    """ω = 4 / 3ρ, for the spectral radius ρ of D⁻¹ F. A few powers fall short of it by about a twentieth."""
    weights = reciprocal_or_zero(l1_diagonal(filtered, values))
    roots, x = weights.sqrt(), probe(values.new_empty(0, weights.shape[1]), 0).expand_as(weights)
    for _ in range(_POWER_STEPS):
        last, x = x, roots * times_vector(filtered.structure, values, roots * x)
    radius = float((x.norm(dim=1) / last.norm(dim=1)).nan_to_num(0).max())
    return 4 / 3 / min(1, max(0.25, 1.05 * radius))


def _product(a: Structure, b: Structure) -> Structure:
    return narrow_structure(*symbolic.product(a, b, 1)[:3])


def _subset(fine: Completion, is_kept: Tensor) -> Completion:
    structure = fine.structure
    kept = (is_kept | (structure.rows == structure.cols)).nonzero().squeeze(1).int()
    if len(kept) == structure.entries:
        return fine._replace(sources=None)
    return completed(structure.rows[kept], structure.cols[kept], kept, structure.shape[0], structure.entries)


def coarsen(
    fine: Completion, values: Tensor, units: Tensor | None, nullspace: Tensor, block: int, is_stretched: bool
) -> tuple[Coarsening, Tensor] | None:
    """The way to the next level and the near-nullspace there, or None if there is nothing to gain from one."""
    (n, m), A = nullspace.shape, fine.structure
    graph, weights, is_coupled = node_graph(
        fine, values, block, first_vector(nullspace, units) if is_stretched else None
    )
    bar = (STRONG if block == 1 else STRONG_FOR_BLOCKS) * graph.largest(weights)
    counts = (weights > 0) & (weights >= bar[graph.rows])
    is_edge = counts & is_coupled[graph.rows]
    is_strong = (weights >= bar[graph.cols]) & is_coupled[graph.cols]
    aggregates = aggregate(graph.where(is_edge), weights[is_edge], is_strong[is_edge])
    count = 1 + int(aggregates.max())
    if not 0 < count * m <= _MOST_KEPT * n:
        return None

    tentative, tentative_values, coarse_nullspace = _tentative(aggregates.repeat_interleave(block), count, nullspace)
    # A diagonal can make up for dropped entries on one vector only.
    filtered = _subset(fine, counts) if block == m == 1 else fine._replace(sources=None)
    prolongator = _product(filtered.structure, tentative)
    if prolongator.by_rows.sorting.csr.starts.diff()[A.cols].sum() > _MOST_PRODUCTS * m * A.entries:
        filtered, prolongator, damping = _subset(fine, A.rows == A.cols), tentative, 0.0
    else:
        damping = _damping(filtered, filtered_values(fine, filtered, nullspace, values, units))
    applied = _product(A, prolongator)
    coarse = _product(prolongator.transposed(), applied)
    patterns = prolongator, applied, Completion(coarse, None, diagonal_of(coarse))
    return Coarsening(
        nullspace, filtered, damping, tentative, tentative_values, *patterns, is_stretched
    ), coarse_nullspace
