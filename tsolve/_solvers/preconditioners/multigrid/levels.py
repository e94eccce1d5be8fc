"""The numbers of a hierarchy, on the patterns of its coarsenings.

They are computed in double precision. A coarse matrix is what is left when the large entries of the fine one cancel, so
rounding those to single precision could make it indefinite.

An equilibrated matrix is scaled anew for each set of values, so the near-nullspace is kept in the user's units. `units`
then holds the (systems, n) factors that bring a vector from those to the finest level's.
"""

from typing import NamedTuple

from torch import Tensor

from ...._kernels.blocks import ProductPattern
from ...._sparse.indices.structure import Structure
from . import strength
from .coarsening import Coarsening, coarsen, lumping
from .coarsest import is_small_enough
from .grid import Matrix, take_blocks
from .tentative import Basis, basis_of, decoupled


class Level(NamedTuple):
    A: Matrix
    roots: Tensor
    scales: Tensor
    """D^½ and D^-½, for the smoother's D."""
    way: Coarsening | None = None
    P: Tensor | None = None
    R: Tensor | None = None
    """Pᴴ."""


class Plan(NamedTuple):
    """What is chosen from one set of values, and kept."""

    ways: list[Coarsening]
    bases: list[Basis]
    is_stretched: bool
    has_inverse: bool
    """Whether the last level is small enough for one. If not, it is only smoothed."""


def _multiply(c: ProductPattern, a: Structure, a_values: Tensor, b: Structure, b_values: Tensor) -> Tensor:
    return a.by_rows.kernels.multiply_blocks(c, a.by_rows.sorting.csr, a_values, b.by_rows.sorting.csr, b_values)


def _level(A: Matrix, way: Coarsening, basis: Basis, units: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """D^½, D^-½ and P."""
    vector, T = basis
    if units is not None:
        of_nodes = units.view(len(units), A.grid.nodes.count, A.grid.block, 1)
        vector, T = vector * units, T * take_blocks(of_nodes, way.aggregated.rows)
    T = T.expand(len(A.values), -1, -1, -1).contiguous()
    roots, scales, step = A.relaxation(way.damping, lumping(A, way.filter, vector))
    if step is None:
        return roots, scales, T
    F, (_, tentative, entries) = A.grid.pattern if way.filter is None else way.filter.pattern, way.tentative
    return roots, scales, _multiply(way.prolongator.own, F, step, tentative, entries.extended(T))


def _descend(A: Matrix, way: Coarsening, basis: Basis, units: Tensor | None) -> tuple[Level, Matrix]:
    """The level, and the matrix of the next."""
    (roots, scales, P), prolongator, applied = _level(A, way, basis, units), way.prolongator, way.applied
    with_ghosts = prolongator.entries.extended(P)
    AP = _multiply(applied.own, A.grid.pattern, A.values, prolongator.extended, with_ghosts)
    R = way.restriction.values(with_ghosts)
    coarse = _multiply(way.galerkin, way.restriction.tiling.pattern, R, applied.extended, applied.entries.extended(AP))
    return Level(A, roots, scales, way, P, R), way.coarse.matrix(coarse)


def _last(A: Matrix) -> Level:
    return Level(A, *A.relaxation()[:2])


def refresh(A: Matrix, units: Tensor | None, plan: Plan) -> list[Level]:
    levels = []
    for way, basis in zip(plan.ways, plan.bases, strict=True):
        (level, A), units = _descend(A, way, basis, units), None
        levels.append(level)
    return [*levels, _last(A)]


def build(A: Matrix, units: Tensor | None, nullspace: Tensor, eps: float, old: Plan | None) -> tuple[list[Level], Plan]:
    """`nullspace` is (n, m), and `eps` is that of the user's dtype. An old plan gives the aggregates."""
    m, entries = nullspace.shape[1], int(A.grid.nodes.ranks.count(A.values[0].numel()))

    def first_vector() -> Tensor:
        return nullspace[None, :, 0] if units is None else nullspace[:, 0] * units

    def next_way() -> Coarsening | None:
        if old is not None:
            return next(iter(old.ways[len(ways) :]), None)
        return None if is_small_enough(A.grid, entries) else coarsen(A, first_vector(), m, is_stretched=is_stretched)

    is_stretched = old.is_stretched if old else A.grid.block == m == 1 and strength.is_stretched(A, first_vector()[0])
    levels, ways, bases = list[Level](), list[Coarsening](), list[Basis]()
    while (way := next_way()) is not None:
        basis, nullspace = basis_of(way, nullspace, eps)
        if m > 1:
            basis, nullspace = decoupled(way, basis, nullspace, _descend(A, way, basis, units)[1])
        (level, A), units = _descend(A, way, basis, units), None
        levels.append(level)
        ways.append(way)
        bases.append(basis)
    return [*levels, _last(A)], Plan(ways, bases, is_stretched, is_small_enough(A.grid, entries))
