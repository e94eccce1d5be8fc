"""The way from one level to the next: which unknowns go together, and the patterns that follow.

With the tentative prolongator T,

    P = (I − ω D⁻¹ F) T,    A_coarse = Pᴴ A P,

where F is A with its weak entries moved to the diagonal. Everything here is chosen from one set of values and then
kept with the pattern. For later values only P and A_coarse are computed again.

An aggregate lies within one rank, and that rank makes its row of A_coarse. For that it needs its ghosts' rows of T, P
and A P. Until the next grid is made, the coarse nodes have their global numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.blocks import Lumping, ProductPattern
from ...._kernels.probes import probe
from ...._sparse.indices import symbolic
from ...._sparse.indices.structure import Structure
from ..completion import sorted_structure
from .aggregation import aggregate
from .grid import Adjoint, Grid, Matrix, Tiling, grid_of
from .partition import Partition, starts_of
from .strength import STRONG, STRONG_FOR_BLOCKS, is_influential, node_graph

# Beyond this share of the unknowns, a coarse level is not worth having.
_MOST_KEPT = 0.8

# Around a hub, smoothing P would fill the coarse matrix. It is left out if A P would take this many products for each
# block of A.
_MOST_PRODUCTS = 32

_POWER_STEPS = 12


class Filter(NamedTuple):
    pattern: Structure
    places: Tensor
    """Of each entry of A among F's, or −1."""


class Rows(NamedTuple):
    """A pattern's rows on this rank, and the same with those of its ghosts."""

    own: ProductPattern
    extended: Structure
    entries: Partition
    """Its `extended` takes the values of the first to those of the second."""

    @classmethod
    def of(cls, own: Structure, nodes: Partition) -> "Rows":
        return cls(_as_product(own), *nodes.with_ghost_rows(own))


class Coarsening(NamedTuple):
    members: Tensor
    """The aggregate of each of the rank's unknowns, or −1."""
    filter: Filter | None
    damping: float
    """ω, which is zero if P is T."""
    aggregated: Structure
    """The rank's rows of T, which have one block or none."""
    tentative: Rows
    prolongator: Rows
    applied: Rows
    """A P."""
    restriction: Adjoint
    galerkin: ProductPattern
    tiling: Tiling
    """Of P, with the columns of the coarse grid."""
    coarse: Grid


def lumping(A: Matrix, by: Filter | None, vector: Tensor) -> Lumping | None:
    if by is None:
        return None
    return Lumping(by.places, by.pattern.entries, A.extended(vector.expand(len(A.values), -1).contiguous()))


def _damping(A: Matrix, by: Filter | None, vector: Tensor) -> float:
    """ω = 4 / 3ρ, for the spectral radius ρ of D⁻¹ F. A few powers fall short of it by about a twentieth."""
    (roots, scales, step), ranks = A.relaxation(1.0, lumping(A, by, vector)), A.grid.nodes.ranks
    assert step is not None
    csr = (A.grid.pattern if by is None else by.pattern).by_rows.sorting.csr
    x = (scales * probe(scales, ranks.rank)).to(step.dtype)
    for _ in range(_POWER_STEPS):
        last, x = x, x - A.grid.kernels.blocks_times(csr, step, A.extended(x))
    squares, last_squares = ranks.total(torch.stack([(roots * each).abs().square().sum(1) for each in (x, last)]))
    radius = float((squares / last_squares).sqrt().nan_to_num(0).max())
    return 4 / 3 / min(1, max(0.25, 1.05 * radius))


def _as_product(pattern: Structure) -> ProductPattern:
    csr = pattern.by_rows.sorting.csr
    return ProductPattern(csr, pattern.rows, pattern.shape[1], int(csr.starts.diff().max()) if pattern.entries else 0)


def _product(a: Structure, b: Structure) -> Structure:
    if (product_pattern := a.by_rows.kernels.PRODUCT_PATTERN) is None:
        return sorted_structure(*symbolic.product(a, b, 1)[:3])
    rows, cols = product_pattern(a.by_rows.sorting.csr, b.by_rows.sorting.csr, b.shape[1])
    return sorted_structure(rows, cols, (a.shape[0], b.shape[1]))


def _filter(grid: Grid, is_kept: Tensor) -> Filter | None:
    pattern, is_kept = grid.pattern, is_kept | grid.is_diagonal
    kept = is_kept.nonzero().squeeze(1)
    if not grid.nodes.ranks.anywhere(len(kept) < pattern.entries):
        return None
    places = is_kept.cumsum(0, dtype=torch.int32).mul_(is_kept).sub_(1)
    rows, cols = pattern.rows.index_select(0, kept), pattern.cols.index_select(0, kept)
    return Filter(sorted_structure(rows, cols, pattern.shape), places)


def _aggregates(A: Matrix, vector: Tensor, m: int, *, is_stretched: bool) -> tuple[Tensor, Tensor, Filter | None]:
    """Each node's aggregate, and whether each unknown needs one."""
    graph, weights, is_coupled = node_graph(A, vector[0] if is_stretched else None)
    bar = (STRONG if A.grid.block == 1 else STRONG_FOR_BLOCKS) * graph.largest(weights)
    counts = (weights > 0) & (weights >= bar.index_select(0, graph.rows))
    takes_part, is_own = is_coupled.view(-1, A.grid.block).any(1), (graph.cols >= 0) & (graph.cols < graph.nodes)
    is_edge = counts & takes_part.index_select(0, graph.rows)
    own, weights = graph.with_weights(is_edge & is_own, weights)
    is_strong = weights >= bar.where(takes_part, torch.inf).index_select(0, own.cols)
    aggregates = aggregate(own, weights, is_strong)
    # A node whose strong neighbours are all on other ranks is an aggregate by itself.
    is_alone = (aggregates < 0) & (graph.where(is_edge & ~is_own).degrees() > 0)
    count = int(aggregates.max()) + 1 if graph.nodes else 0
    aggregates = aggregates.where(~is_alone, count + is_alone.cumsum(0) - 1)
    if A.grid.block > 1 or m > 1:  # A diagonal can make up for dropped entries on one vector only.
        return aggregates, is_coupled, None
    is_kept = counts if is_stretched else counts | is_influential(A, graph, vector)
    return aggregates, is_coupled, _filter(A.grid, is_kept)


def coarsen(A: Matrix, vector: Tensor, m: int, *, is_stretched: bool) -> Coarsening | None:
    """For a near-nullspace of m vectors, of which this is the first. None if there is nothing to gain."""
    grid, nodes, ranks, pattern = A.grid, A.grid.nodes, A.grid.nodes.ranks, A.grid.pattern
    aggregates, is_coupled, by = _aggregates(A, vector, m, is_stretched=is_stretched)
    starts = starts_of(count := int(aggregates.max()) + 1 if nodes.count else 0, ranks)
    first, total = int(starts[ranks.rank]), int(starts[-1])
    if not 0 < total * m <= _MOST_KEPT * grid.unknowns:
        return None

    rows = (aggregates >= 0).nonzero().squeeze(1)
    aggregated = sorted_structure(rows, first + aggregates[rows], (nodes.count, total))
    T = Rows.of(aggregated, nodes)
    P = Rows.of(own := _product(pattern if by is None else by.pattern, T.extended), nodes)
    products = int(P.extended.by_rows.sorting.csr.starts.diff().index_select(0, pattern.cols).sum())
    if ranks.count(products - _MOST_PRODUCTS * pattern.entries) > 0:
        by, P, own, damping = None, T, aggregated, 0.0
    else:
        damping = _damping(A, by, vector)

    applied = Rows.of(_product(pattern, P.extended), nodes)
    R = Adjoint.of(P.extended, first, count, grid.block, m)
    galerkin = _product(R.tiling.pattern, applied.extended)
    coarse = grid_of(galerkin, m, starts, ranks, own.cols)
    tiling = Tiling.of(coarse.arrival.with_own_columns(own), grid.block, m)
    members = aggregates.repeat_interleave(grid.block).where(is_coupled, -1)
    return Coarsening(members, by, damping, aggregated, T, P, applied, R, _as_product(galerkin), tiling, coarse)
