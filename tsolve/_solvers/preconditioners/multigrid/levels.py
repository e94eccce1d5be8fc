"""The numbers of a hierarchy, on the patterns of its coarsenings.

They are computed in double precision. A coarse matrix is what is left when the large entries of the fine one cancel, so
rounding those to single precision could make it indefinite.

An equilibrated matrix is scaled anew for each set of values, so the near-nullspace is kept in the user's units. `units`
then holds the (systems, n) factors that bring a vector from those to the finest level's.
"""

from typing import NamedTuple

from torch import Tensor

from ...._sparse.indices.structure import Structure
from ..completion import reciprocal_or_zero
from . import strength
from .coarsening import Basis, Coarsening, basis_of, coarsen, filtered
from .coarsest import is_small_enough
from .grid import Matrix, take_blocks


class Level(NamedTuple):
    A: Matrix
    diagonal: Tensor
    """The smoother's D."""
    way: Coarsening | None = None
    P: Tensor | None = None
    R: Tensor | None = None
    """Pᴴ."""


class Plan(NamedTuple):
    """What is chosen from one set of values, and kept."""

    ways: list[Coarsening]
    bases: list[Basis]
    is_stretched: bool
    has_inverse: bool = False
    """Whether the last level is small enough for one. If not, it is only smoothed."""

    def with_nullspace(self, nullspace: Tensor, eps: float) -> "Plan":
        """On the same aggregates."""
        bases = []
        for way in self.ways:
            basis, nullspace = basis_of(way, nullspace, eps)
            bases.append(basis)
        return self._replace(bases=bases)


def _multiply(c: Structure, a: Structure, a_values: Tensor, b: Structure, b_values: Tensor) -> Tensor:
    at_c, at_a, at_b = c.by_rows.sorting.csr, a.by_rows.sorting.csr, b.by_rows.sorting.csr
    return c.by_rows.kernels.multiply_blocks(c.rows, at_c, c.shape[1], at_a, a_values, at_b, b_values)


def _times_rows(pattern: Structure, values: Tensor, factors: Tensor) -> Tensor:
    """The factors of each block's rows, in a shape that broadcasts to its own."""
    return take_blocks(factors.view(len(factors), pattern.shape[0], values.shape[2], 1), pattern.rows)


def _prolongator(A: Matrix, diagonal: Tensor, way: Coarsening, basis: Basis, units: Tensor | None) -> Tensor:
    vector, T = basis
    if units is not None:
        vector, T = vector * units, T * _times_rows(way.tentative.own, T, units)
    T = T.expand(len(diagonal), -1, -1, -1).contiguous()
    if not way.damping:
        return T
    F, pattern = filtered(A, way.filter, vector), way.prolongator.own
    weights = reciprocal_or_zero(diagonal if F is A else F.l1_diagonal()).mul_(-way.damping)
    P = _multiply(pattern, F.grid.pattern, F.values, way.tentative.extended, way.tentative.blocks.extended(T))
    P.mul_(_times_rows(pattern, P, weights))
    P.squeeze((2, 3)).index_add_(1, way.places, T.squeeze((2, 3)))
    return P


def _descend(A: Matrix, way: Coarsening, basis: Basis, units: Tensor | None) -> tuple[Level, Matrix]:
    """The level, and the matrix of the next."""
    diagonal, prolongator, applied = A.l1_diagonal(), way.prolongator, way.applied
    P = _prolongator(A, diagonal, way, basis, units)
    with_ghosts = prolongator.blocks.extended(P)
    AP = _multiply(applied.own, A.grid.pattern, A.values, prolongator.extended, with_ghosts)
    R = way.restriction.values(with_ghosts)
    coarse = _multiply(way.galerkin, way.restriction.tiling.blocks, R, applied.extended, applied.blocks.extended(AP))
    return Level(A, diagonal, way, P, R), Matrix(way.coarse, way.coarse.arriving_blocks.extended(coarse))


def refresh(A: Matrix, units: Tensor | None, plan: Plan) -> list[Level]:
    levels = []
    for way, basis in zip(plan.ways, plan.bases, strict=True):
        (level, A), units = _descend(A, way, basis, units), None
        levels.append(level)
    return [*levels, Level(A, A.l1_diagonal())]


def build(A: Matrix, units: Tensor | None, nullspace: Tensor, eps: float) -> tuple[list[Level], Plan]:
    """`nullspace` is (n, m), and `eps` is that of the user's dtype."""
    m, entries = nullspace.shape[1], int(A.grid.nodes.ranks.count(A.values[0].numel()))

    def first_vector() -> Tensor:
        return nullspace[None, :, 0] if units is None else nullspace[:, 0] * units

    levels, plan = [], Plan([], [], A.grid.block == m == 1 and strength.is_stretched(A, first_vector()[0]))
    while not is_small_enough(A.grid, entries):
        if (way := coarsen(A, first_vector(), m, is_stretched=plan.is_stretched)) is None:
            return [*levels, Level(A, A.l1_diagonal())], plan
        basis, nullspace = basis_of(way, nullspace, eps)
        (level, A), units = _descend(A, way, basis, units), None
        levels.append(level)
        plan.ways.append(way)
        plan.bases.append(basis)
    return [*levels, Level(A, A.l1_diagonal())], plan._replace(has_inverse=True)
