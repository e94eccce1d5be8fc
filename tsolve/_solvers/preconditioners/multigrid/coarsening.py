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

from ...._kernels.probes import probe
from ...._sparse.indices import symbolic
from ...._sparse.indices.positions import flattened
from ...._sparse.indices.structure import Structure
from ..completion import narrow_structure, reciprocal_or_zero
from .aggregation import aggregate
from .grid import Adjoint, Grid, Matrix, Tiling, grid_of, take_blocks
from .partition import Partition, starts_of
from .strength import STRONG, STRONG_FOR_BLOCKS, node_graph
from .tentative import tentative_prolongator

# Beyond this share of the unknowns, a coarse level is not worth having.
_MOST_KEPT = 0.8

# Around a hub, smoothing P would fill the coarse matrix. It is left out if A P would take this many products for each
# block of A.
_MOST_PRODUCTS = 32

_POWER_STEPS = 12


class Filter(NamedTuple):
    grid: Grid
    sources: Tensor
    """The entries of A that F keeps."""


class Rows(NamedTuple):
    """A pattern's rows on this rank, and the same with those of its ghosts."""

    own: Structure
    extended: Structure
    blocks: Partition

    @classmethod
    def of(cls, own: Structure, nodes: Partition) -> "Rows":
        return cls(own, *nodes.with_ghost_rows(own))


class Coarsening(NamedTuple):
    members: Tensor
    """The aggregate of each of the rank's unknowns, or −1."""
    filter: Filter | None
    damping: float
    tentative: Rows
    places: Tensor
    """Of T's blocks among P's."""
    prolongator: Rows
    applied: Rows
    """A P."""
    restriction: Adjoint
    galerkin: Structure
    tiling: Tiling
    """Of P, with the columns of the coarse grid."""
    coarse: Grid


class Basis(NamedTuple):
    """What follows from a level's near-nullspace."""

    first_vector: Tensor
    tentative: Tensor
    """T's (1, blocks, fine size, coarse size) values."""


def basis_of(way: Coarsening, nullspace: Tensor, eps: float) -> tuple[Basis, Tensor]:
    """With the near-nullspace of the next level."""
    coarse, own = way.coarse, way.tentative.own
    T, R = tentative_prolongator(way.members, coarse.arrival.count, nullspace, eps)
    blocks = T.view(1, own.shape[0], len(T) // max(1, own.shape[0]), coarse.block)
    R = R if coarse.arrival is coarse.nodes else coarse.arrival.extended(R[None], coarse.block)[0]
    return Basis(nullspace[:, 0].contiguous(), take_blocks(blocks, own.rows)), R


def filtered(A: Matrix, by: Filter | None, vector: Tensor) -> Matrix:
    """What is dropped from a row goes to its diagonal, so that F acts on this near-null vector as A does."""
    if by is None:
        return A
    F, vector = Matrix(by.grid, take_blocks(A.values, by.sources)), vector.expand(len(A.values), -1)
    lost = A.times(vector).sub_(F.times(vector)).div_(vector).nan_to_num_(0, 0, 0)
    F.values.flatten(1).index_add_(1, by.grid.diagonal, lost)
    return F


def _damping(F: Matrix) -> float:
    """ω = 4 / 3ρ, for the spectral radius ρ of D⁻¹ F. A few powers fall short of it by about a twentieth."""
    roots, ranks = reciprocal_or_zero(F.l1_diagonal()).sqrt(), F.grid.nodes.ranks
    x = probe(roots, ranks.rank).expand_as(roots)
    for _ in range(_POWER_STEPS):
        last, x = x, roots * F.times(roots * x)
    squares, last_squares = ranks.total(torch.stack([each.abs().square().sum(1) for each in (x, last)]))
    radius = float((squares / last_squares).sqrt().nan_to_num(0).max())
    return 4 / 3 / min(1, max(0.25, 1.05 * radius))


def _product(a: Structure, b: Structure) -> Structure:
    return narrow_structure(*symbolic.product(a, b, 1)[:3])


def _filter(grid: Grid, is_kept: Tensor) -> Filter | None:
    pattern, kept = grid.pattern, (is_kept | grid.is_diagonal).nonzero().squeeze(1).int()
    if not grid.nodes.ranks.anywhere(len(kept) < pattern.entries):
        return None
    return Filter(Grid(narrow_structure(pattern.rows[kept], pattern.cols[kept], pattern.shape), grid.nodes, 1), kept)


def _aggregates(A: Matrix, vector: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each node's aggregate, whether each unknown needs one, and whether each block of A counts."""
    graph, weights, is_coupled = node_graph(A, vector)
    bar = (STRONG if A.grid.block == 1 else STRONG_FOR_BLOCKS) * graph.largest(weights)
    counts, takes_part = (weights > 0) & (weights >= bar[graph.rows]), is_coupled.view(-1, A.grid.block).any(1)
    is_edge, is_own = counts & takes_part[graph.rows], (graph.cols >= 0) & (graph.cols < graph.nodes)
    own, weights = graph.where(is_edge & is_own), weights[is_edge & is_own]
    aggregates = aggregate(own, weights, (weights >= bar[own.cols]) & takes_part[own.cols])
    # A node whose strong neighbours are all on other ranks is an aggregate by itself.
    is_alone = (aggregates < 0) & (graph.where(is_edge & ~is_own).degrees() > 0)
    count = int(aggregates.max()) + 1 if graph.nodes else 0
    return aggregates.where(~is_alone, count + is_alone.cumsum(0) - 1), is_coupled, counts


def coarsen(A: Matrix, vector: Tensor, m: int, *, is_stretched: bool) -> Coarsening | None:
    """For a near-nullspace of m vectors, of which this is the first. None if there is nothing to gain."""
    grid, nodes, ranks, pattern = A.grid, A.grid.nodes, A.grid.nodes.ranks, A.grid.pattern
    aggregates, is_coupled, counts = _aggregates(A, vector[0] if is_stretched else None)
    starts = starts_of(count := int(aggregates.max()) + 1 if nodes.count else 0, ranks)
    first, total = int(starts[ranks.rank]), int(starts[-1])
    if not 0 < total * m <= _MOST_KEPT * grid.unknowns:
        return None

    rows = (aggregates >= 0).nonzero().squeeze(1)
    T = Rows.of(narrow_structure(rows, first + aggregates[rows], (nodes.count, total)), nodes)
    # A diagonal can make up for dropped entries on one vector only.
    by = _filter(grid, counts) if grid.block == m == 1 else None
    P = Rows.of(_product(pattern if by is None else by.grid.pattern, T.extended), nodes)
    products = int(P.extended.by_rows.sorting.csr.starts.diff().index_select(0, pattern.cols).sum())
    if ranks.count(products - _MOST_PRODUCTS * pattern.entries) > 0:
        by, P, damping = None, T, 0.0
    else:
        damping = _damping(filtered(A, by, vector))
    places = torch.searchsorted(*(flattened(each.rows, each.cols, each.shape) for each in (P.own, T.own)))

    applied = Rows.of(_product(pattern, P.extended), nodes)
    R = Adjoint.of(P.extended, first, count, grid.block, m)
    galerkin = _product(R.tiling.blocks, applied.extended)
    coarse = grid_of(galerkin, m, starts, ranks, P.own.cols)
    tiling = Tiling.of(coarse.arrival.with_own_columns(P.own), grid.block, m)
    members = aggregates.repeat_interleave(grid.block).where(is_coupled, -1)
    return Coarsening(members, by, damping, T, places, P, applied, R, galerkin, tiling, coarse)
