"""Incomplete factors with no fill (Meijerink and van der Vorst, 1977): L U = A at every entry of the pattern.

Elimination can meet a pivot that is zero, or negative for IC(0), even where the exact one cannot. Then the diagonal
is enlarged by a share α of itself and it starts again (Manteuffel, 1980). A large enough α makes any matrix
diagonally dominant, and on those it cannot fail.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._kernels.interface import GIVEN, RESULT
from ..._kernels.sweeps import Substitution, Sweep
from ..._sparse.indices import derived
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure
from .swept import Completion, Entries, SetUp, completed, l1_diagonal, times_vector, whole_diagonal

_FIRST_SHIFT, _SHIFT_GROWTH = 1e-3, 4


def _factor(pattern: Completion, values: Tensor, size_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The factors of each system, with the least shift that leaves every pivot's size above rounding level."""
    structure, diagonal, canonical = pattern.structure, pattern.diagonal, pattern.structure.by_rows
    given = canonical.take(values, diagonal)
    row_norms = times_vector(structure, values.abs(), torch.ones_like(given.real))
    row_norms = row_norms.where(row_norms > 0, 1).clamp(max=torch.finfo(values.dtype).max / 8)  # So the shifts end.
    # A diagonal entry that is lost in its row's rounding errors is no measure of a shift, unless it is small only
    # because of its unknown's scale.
    least = torch.finfo(values.dtype).eps ** 0.5
    sizes = given.abs()
    scale = sizes.where((sizes > least * row_norms) | (sizes > least**0.5 * l1_diagonal(pattern, values)), row_norms)
    direction = given.sgn().where(size_of(given) > 0, 1) * scale

    schedule, shift, shifted = canonical.schedule(upper=False, unit=True), row_norms.new_zeros(len(values), 1), values
    while True:
        factors = canonical.kernels.factor_incompletely(canonical.sorting.csr, diagonal, schedule, shifted)
        is_sound = (size_of(canonical.take(factors, diagonal)) > least * scale).all(1) & factors.isfinite().all(1)
        failed = ~is_sound[:, None] & (shift * scale <= 4 * row_norms).any(1, keepdim=True)
        if not failed.any():
            return factors
        shift = (_SHIFT_GROWTH * shift).clamp(min=_FIRST_SHIFT).where(failed, shift)
        shifted = values.index_copy(1, diagonal.long(), given + shift * direction)


def _two_triangles(structure: Structure, *triangles: tuple[Tensor, bool, bool, bool]) -> tuple[list[Sweep], int]:
    """Each is (values, adjoint, upper, unit), where `upper` is said of the triangle as it is solved with."""
    n, sweeps = structure.shape[0], []
    for (side, target), (values, adjoint, upper, unit) in zip(((GIVEN, 0), (0, RESULT)), triangles, strict=True):
        schedule = (structure.by_cols if adjoint else structure.by_rows).schedule(upper=upper, unit=unit)
        sweeps.append(Substitution(n, target, side, schedule, values.conj_physical() if adjoint else values))
    return [*sweeps], n


class IncompleteLU(SetUp):
    name = "ilu0"

    def __init__(self, A: Entries) -> None:
        super().__init__(A)
        pattern = derived.once(whole_diagonal, A.structure)
        self._structure, self._factors = pattern.structure, _factor(pattern, pattern.values_from(A.values), torch.abs)

    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        """L then U, or Uᴴ then Lᴴ."""
        first, second = (self._factors, adjoint, False, not adjoint), (self._factors, adjoint, True, adjoint)
        return _two_triangles(self._structure, first, second)


def _mirrored(structure: Structure) -> Completion:
    """The lower triangle, and its mirror image in place of the upper."""
    rows, cols = distinct_entries(structure)
    lower, strict = ((rows >= cols + gap).nonzero().squeeze(1).to(cols.dtype) for gap in (0, 1))
    positions = torch.cat((rows[lower], cols[strict])), torch.cat((cols[lower], rows[strict]))
    return completed(*positions, torch.cat((lower, strict)), structure.shape[0], len(cols))


class IncompleteCholesky(SetUp):
    """G Gᴴ from the lower triangle of A. For a Hermitian matrix U = D Lᴴ, so G = L √D."""

    name = "ic0"

    def __init__(self, A: Entries) -> None:
        super().__init__(A)
        pattern = derived.once(_mirrored, A.structure)
        structure, values = pattern.structure, pattern.values_from(A.values)
        if values.is_complex():
            values = values.where(structure.rows > structure.cols, values.conj())
            values = values.where(structure.rows != structure.cols, values.real)
        factors, take = _factor(pattern, values, torch.real), structure.by_rows.take
        roots = take(factors, pattern.diagonal).real.sqrt()
        self._structure, self._factor = structure, factors.index_fill_(1, pattern.diagonal.long(), 1)
        self._factor *= take(roots, structure.cols)

    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        return _two_triangles(self._structure, (self._factor, False, False, False), (self._factor, True, True, False))
