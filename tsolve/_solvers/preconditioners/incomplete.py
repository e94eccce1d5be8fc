"""Incomplete factors with no fill (Meijerink and van der Vorst, 1977): L U = A at every entry of the pattern.

Elimination can meet a pivot that is zero, or negative for IC(0), even where the exact one cannot. Then the diagonal
is enlarged by a share α of itself and it starts again (Manteuffel, 1980). A large enough α makes any matrix
diagonally dominant, and on those it cannot fail.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._kernels.interface import GIVEN, RESULT
from ..._kernels.readback import Reader
from ..._kernels.sweeps import Substitution, Sweep
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure
from ..protocol import Preconditioner, Workload
from .completion import Completion, completed, whole_diagonal
from .sweeps import SweepPreconditioner, SweepState

_FIRST_SHIFT, _SHIFT_GROWTH = 1e-3, 4


def _times_vector(structure: Structure, values: Tensor, x: Tensor) -> Tensor:
    return structure.product(values, x[..., None]).squeeze(-1)


def _l1_diagonal(pattern: Completion, values: Tensor) -> Tensor:
    """The D with dᵢ = Σⱼ |aᵢⱼ| √|aᵢᵢ / aⱼⱼ|, which dominates its row however the unknowns are scaled."""
    scales = pattern.structure.by_rows.take(values, pattern.diagonal).abs().rsqrt_().nan_to_num_(posinf=1)
    return _times_vector(pattern.structure, values.abs(), scales) / scales


def _factor(pattern: Completion, values: Tensor, size_of: Callable[[Tensor], Tensor], reader: Reader) -> Tensor:
    """The factors of each system, with the least shift that leaves every pivot's size above rounding level."""
    structure, diagonal, orientation = pattern.structure, pattern.diagonal, pattern.structure.by_rows
    given = orientation.take(values, diagonal)
    row_norms = _times_vector(structure, values.abs(), torch.ones_like(given.real))
    row_norms = row_norms.where(row_norms > 0, 1).clamp(max=torch.finfo(values.dtype).max / 8)  # So the shifts end.
    # A diagonal entry that is lost in its row's rounding errors is no measure of a shift, unless it is small only
    # because of its unknown's scale.
    least = torch.finfo(values.dtype).eps ** 0.5
    sizes = given.abs()
    scale = sizes.where((sizes > least * row_norms) | (sizes > least**0.5 * _l1_diagonal(pattern, values)), row_norms)
    direction = given.sgn().where(size_of(given) > 0, 1) * scale

    schedule, shift, shifted = orientation.schedule(upper=False, unit=True), row_norms.new_zeros(len(values), 1), values
    for attempt in itertools.count():
        factors = orientation.kernels.factor_incompletely(orientation.sorting.csr, diagonal, schedule, shifted)
        is_sound = (size_of(orientation.take(factors, diagonal)) > least * scale).all(1) & factors.isfinite().all(1)
        failed = ~is_sound[:, None] & (shift * scale <= 4 * row_norms).any(1, keepdim=True)
        if not reader.holds((size_of, attempt), failed.any()):
            break
        shift = (_SHIFT_GROWTH * shift).clamp(min=_FIRST_SHIFT).where(failed, shift)
        shifted = values.index_copy(1, diagonal.long(), given + shift * direction)
    if reader.is_capturing:
        # A replay cannot try a larger shift. It takes the limit of all shifts, which is the diagonal.
        return factors.where(is_sound[:, None], torch.zeros_like(values).index_copy_(1, diagonal.long(), direction))
    return factors


class _Factors(SweepState):
    def __init__(self, A: StoredOperator, structure: Structure, values: Tensor, *, is_cholesky: bool) -> None:
        super().__init__(A)
        self._structure, self._values, self._is_cholesky = structure, values, is_cholesky

    def sweeps(self, A: StoredOperator, *, adjoint: bool) -> tuple[list[Sweep], int]:
        """M solves with L and then U, and Mᴴ with Uᴴ and then Lᴴ. For IC(0), both solve with G and then Gᴴ."""
        structure, n = self._structure, self._structure.shape[0]
        sweeps: list[Sweep] = []
        for upper, side, target in ((False, GIVEN, 0), (True, 0, RESULT)):
            transposed = upper if self._is_cholesky else adjoint
            unit = not self._is_cholesky and upper == adjoint  # L and Lᴴ have ones on their diagonal.
            schedule = (structure.by_cols if transposed else structure.by_rows).schedule(upper=upper, unit=unit)
            values = self._values.conj_physical() if transposed else self._values
            sweeps.append(Substitution(n, target, side, schedule, values))
        return sweeps, n


class IncompleteLU(SweepPreconditioner):
    name, slowdown = "ilu0", 4

    def analyse(self, structure: Structure) -> Completion:
        return whole_diagonal(structure)

    def setup(self, symbolic: Completion, A: StoredOperator) -> _Factors:
        factors = _factor(symbolic, symbolic.values_from(A.sign_normalised()), torch.abs, A.reader)
        return _Factors(A, symbolic.structure, factors, is_cholesky=False)

    def second_advice(self, A: StoredOperator, workload: Workload, method: Any) -> Preconditioner | None:
        """A GPU takes longer for its triangular solves than for the steps that they save."""
        return self if workload.on_cpu and method.requires == Symmetry.GENERAL else None


class IncompleteCholesky(SweepPreconditioner):
    """G Gᴴ from the lower triangle of A. For a Hermitian matrix U = D Lᴴ, so G = L √D."""

    name = "ic0"

    def analyse(self, structure: Structure) -> Completion:
        """The lower triangle, and its mirror image in place of the upper."""
        rows, cols = distinct_entries(structure)
        lower, strict = ((rows >= cols + gap).nonzero().squeeze(1).to(cols.dtype) for gap in (0, 1))
        positions = torch.cat((rows[lower], cols[strict])), torch.cat((cols[lower], rows[strict]))
        return completed(*positions, torch.cat((lower, strict)), structure.shape[0], len(cols))

    def setup(self, symbolic: Completion, A: StoredOperator) -> _Factors:
        structure, values = symbolic.structure, symbolic.values_from(A.sign_normalised())
        if values.is_complex():
            values = values.where(structure.rows > structure.cols, values.conj())
            values = values.where(structure.rows != structure.cols, values.real)
        factors, take = _factor(symbolic, values, torch.real, A.reader), structure.by_rows.take
        roots = take(factors, symbolic.diagonal).real.sqrt()
        factor = factors.index_fill_(1, symbolic.diagonal.long(), 1).mul_(take(roots, structure.cols))
        return _Factors(A, structure, factor, is_cholesky=True)
