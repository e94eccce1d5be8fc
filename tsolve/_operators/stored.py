"""A batch of sparse matrices as a form and as an operator."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import (
    EVEN_SPREAD,
    MAX_EXPONENT,
    MODERATE_EXPONENT,
    R_NORM,
    Mask,
    Packed,
    Reals,
    Residual,
    Scaling,
    Statistics,
    Step,
)
from .._kernels.portable import widen
from .._kernels.readback import Reader
from .._sparse.indices import members
from .._sparse.indices.positions import distinct_entries
from .._sparse.indices.structure import Structure
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import is_single
from .._sparse.pattern import Pattern
from .._sparse.products import adjoint_product, product, sampled_product
from .._torch.autograd import is_final_backward
from .equilibration import can_equilibrate, equilibration
from .precise import precise_residual
from .protocol import Form, SquareOperator, Symmetry
from .ranks import ALONE

# What set-up must know of the values, as the bits of one decision.
UNSOUND_ROWS, EXTREME_SCALE, ZERO_DIAGONAL, NEGATIVE_DIAGONAL = 1, 2, 4, 8
UNEVEN, NEEDS_SCALING, DEMANDS_SCALING = 16, 32, 64
ANY_UNEVENNESS = UNEVEN | NEEDS_SCALING | DEMANDS_SCALING

# Up to this spread, solvers do as well on a matrix as on a scaled copy, unless they have no diagonal to divide by.
_HARMLESS_SPREAD = 2**20

# In single precision, a larger one puts whole rows below the default tolerance.
_HARMLESS_SPREAD_IN_SINGLE = 2**16

# Up to this spread, an iteration in double precision has a chance with no scaling at all.
_BEARABLE_SPREAD = 2**32

FIND_EQUILIBRATION = "find equilibration"
"""The key in `shared_states` of a function that may take the equilibration from an earlier call."""


class StoredForm(Form):
    """Its one param is the (copies, entries) values."""

    has_entries = True

    def __init__(self, structure: Any, index_dtype: torch.dtype = torch.int64) -> None:
        """`structure` is a Structure, or anything else that the products take."""
        self.structure, self.index_dtype = structure, index_dtype

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
        """y xᴴ at the pattern's entries."""
        if is_final_backward(y, x):
            return [self.structure.sampled_product(y, x)]
        return [sampled_product(self.structure, y, x)]

    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
        assert dots[0] is not None
        return (adjoint_product if adjoint else product)(self.structure, dots[0], x)

    def bind(self, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool) -> "StoredOperator":
        return StoredOperator(self.structure, params[0], reader, adjoint=adjoint, index_dtype=self.index_dtype)

    @property
    def memory(self) -> dict[Any, Any]:
        return self.structure.by_rows.kept

    @property
    def members(self) -> int:
        return self.structure.members

    @property
    def device(self) -> torch.device:
        return self.structure.rows.device

    def to_tasks(self, b: Tensor, role: str) -> Tensor:
        if b.ndim < 3:
            return b[None, None] if b.ndim == 1 else b.mT[None]
        count = self.structure.members
        return (b if count == 1 else members.unstacked(b, len(b) * count, self.structure.n)).mT

    def from_tasks(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return (x if len(shape) == 1 else x.mT).reshape(shape).contiguous()

    def is_empty(self, tasks: Tensor) -> bool:
        return tasks.numel() == 0


def traits_of(n: int, dtype: torch.dtype, table: Reals) -> int:
    # For one system, NumPy's reductions would take as long as a launch.
    least, most = (
        [table.ravel().tolist()] * 2 if table.shape[1] == 1 else (table.min(1).tolist(), table.max(1).tolist())
    )
    (filled, lowest, *_), (_, highest, *_, negative, zero, spread) = least, most
    traits = UNSOUND_ROWS * (filled < n) | EXTREME_SCALE * (max(-lowest, highest) > MODERATE_EXPONENT * n)
    if spread > EVEN_SPREAD:
        harmless = _HARMLESS_SPREAD_IN_SINGLE if is_single(dtype) else _HARMLESS_SPREAD
        traits |= UNEVEN | NEEDS_SCALING * (spread > harmless or zero > 0)
        traits |= DEMANDS_SCALING * (spread > _BEARABLE_SPREAD or zero > 0)
    return int(traits | ZERO_DIAGONAL * (zero > 0) | NEGATIVE_DIAGONAL * (negative > 0 and (table[5] > table[4]).any()))


def symmetry_of(n: int, table: Reals) -> int:
    """Of the finite systems."""
    if table.shape[1] == 1:
        _, _, broken, asymmetric, *signs, _, _ = table.ravel().tolist()
        is_general, is_definite = asymmetric and not broken, broken or n in signs
    else:
        is_finite = table[2] == 0
        is_general, is_definite = table[3] @ is_finite, (np.maximum(table[4], table[5]) >= n * is_finite).all()
    return Symmetry.GENERAL if is_general else Symmetry.DEFINITE if is_definite else Symmetry.HERMITIAN


def _times(values: Tensor, scale: Tensor) -> Tensor:
    return (widen(values) * scale).to(values.dtype)


def _own_equilibration(A: "StoredOperator") -> tuple[Tensor, Scaling]:
    if equilibration not in A.shared_states:
        A.shared_states.setdefault(equilibration, equilibration(A))
    return A.shared_states[equilibration]


def _mirrored(scaling: Scaling) -> Scaling:
    return scaling._replace(rows=scaling.columns, columns=scaling.rows)


def non_finite_entry(rows: Tensor, cols: Tensor, values: Tensor) -> str | None:
    if (entry := ALONE.first_row(~values.isfinite())) is None:
        return None
    return f"A has a non-finite value (NaN or Inf) in row {int(rows[entry])}, column {int(cols[entry])}"


class StoredOperator(SquareOperator):
    """`given` and `given_values` are A as the user gave it. `structure` and `values` are A or Aᴴ, whichever this is.
    `prepare` packs those into the device's storage, and scales each system to a moderate size."""

    packed: Packed
    unscaled: Packed

    def __init__(
        self, given: Structure, values: Tensor, reader: Reader, *, adjoint: bool, index_dtype: torch.dtype = torch.int64
    ) -> None:
        self.reader, self.is_adjoint = reader, adjoint
        self.given, self.given_values, self._index_dtype = given, values, index_dtype
        self.structure, self.values = (given.transposed(), values.conj()) if adjoint else (given, values)
        self.n, self.kernels, self._is_prepared = given.n, given.by_rows.kernels, False
        self.whole: Any = given
        """What `given_values` belong to. It has the products of a Structure."""
        self._equilibrated: Self | None = None
        if reader.is_capturing:
            self.kernels.keep_for_replay(given)

    def on_copy(self, values: Tensor) -> "StoredOperator":
        """The same operator, reading this copy of `given_values` in place of the user's memory."""
        twin = copy.copy(self)
        twin.given_values, twin.values = values, values.conj() if self.is_adjoint else values
        return twin

    @property
    def entries(self) -> "StoredOperator":
        return self

    @property
    def like(self) -> Tensor:
        return self.packed.diagonal

    def prepare(self, *, test_symmetry: bool = False) -> None:
        if self._is_prepared:
            return
        packed, table = self._pack(test_symmetry=test_symmetry)
        verdict = partial(traits_of, self.n, self.values.dtype)
        traits = self.reader.decide(("traits", self.scaling is None), table, verdict)
        self.has_sound_rows, self.has_zero_diagonal = not traits & UNSOUND_ROWS, bool(traits & ZERO_DIAGONAL)
        self.packed = self.unscaled = packed
        if self.scaling is None:
            self.is_uneven = bool(traits & UNEVEN)
            if traits & (UNSOUND_ROWS | EXTREME_SCALE):
                self.packed = self._scaled(packed, table)
        self.scale, self._traits, self.statistics_table = self.packed.scale, traits, table
        self._tested_symmetry, self._is_prepared = test_symmetry, True

    def _relative(self, values: Tensor, scaling: Scaling | None, *, adjoint: bool) -> Self:
        """Another operator on the same pattern. `scaling` is that of A, even for an adjoint."""
        other = type(self)(self.whole, values, self.reader, adjoint=adjoint)
        other.states, other.shared_states = {}, self.shared_states
        other.scaling = scaling and (_mirrored(scaling) if adjoint else scaling)
        other.prepare(test_symmetry=self._tested_symmetry and adjoint == self.is_adjoint)
        return other

    def adjoint(self) -> Self:
        scaling = self.scaling and (_mirrored(self.scaling) if self.is_adjoint else self.scaling)
        return self._relative(self.given_values, scaling, adjoint=not self.is_adjoint)

    def equilibrated(self, *, sparingly: bool = False) -> Self:
        if Scaling not in self.shared_states:  # A and Aᴴ share their factors, so they must be scaled alike.
            trait = DEMANDS_SCALING if sparingly and not is_single(self.values.dtype) else NEEDS_SCALING
            self.shared_states.setdefault(Scaling, bool(self._traits & trait) and can_equilibrate(self.reader))
        if not self.shared_states[Scaling]:
            return self
        if self._equilibrated is None:
            values, scaling = self.shared_states.get(FIND_EQUILIBRATION, _own_equilibration)(self)
            self._equilibrated = self._relative(values, scaling, adjoint=self.is_adjoint)
        return self._equilibrated

    @cached_property
    def own_scaling(self) -> Scaling:
        """For solvers that work on this operator as it is."""
        ones = torch.ones_like(self.like, dtype=torch.float64)
        return Scaling(ones, ones if self.scale is None else ones * self.scale[:, None], self.statistics_table[-1])

    def product_with(self, values: Tensor, x: Tensor, *, adjoint: bool) -> Tensor:
        """The product of another matrix, or of its adjoint, whose values are in the order of `given_values`."""
        whole, values = (self.whole.transposed(), values.conj()) if adjoint else (self.whole, values)
        stacked = members.stacked(x.mT, len(values), self.given.members)
        return members.unstacked(whole.product(values, stacked), len(x), x.shape[2]).mT

    def _unscaled(self) -> Tensor:
        return self.structure.by_rows.gather(self.values)

    def _pack(self, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
        return self.kernels.pack(self.structure.by_rows.layout, self._unscaled(), test_symmetry=test_symmetry)

    def _scaled(self, matrix: Packed, table: Tensor) -> Packed:
        # The typical row decides, not the largest: a few penalty entries of 1e30 must not sink the rest.
        exponent = table[1] / table[0].clamp(min=1)
        exponent = (exponent.round() * (exponent.abs() > MODERATE_EXPONENT)).clamp(-MAX_EXPONENT, MAX_EXPONENT)
        scale = exponent.neg().exp2()
        # An empty row has 1 in place of its diagonal entry, which scaling could carry out of range.
        diagonal = _times(matrix.diagonal, scale[:, None])
        diagonal = torch.where(diagonal.isfinite() & diagonal.reciprocal().isfinite(), diagonal, 1)
        return Packed(matrix.layout, _times(matrix.values, members.at_entries(self.structure, scale)), diagonal, scale)

    @cached_property
    def statistics(self) -> Statistics:
        """On the host, so a successful solve does without them."""
        return Statistics(*self.reader.read(self.statistics_table)[0])

    @property
    def is_finite(self) -> Mask:
        return self.statistics.broken_rows == 0

    @property
    def has_tested_as_given(self) -> bool:
        """Whether `statistics` are those of `given_values`, with the test for symmetry."""
        return self._is_prepared and self._tested_symmetry and not self.is_adjoint

    def row_norms(self) -> Tensor:
        """The (systems, n) 1-norms of the rows without `scale`, in double precision."""
        ones = torch.ones_like(self.like, dtype=torch.float64)[:, None]
        return self.kernels.magnitudes(self.unscaled, ones).squeeze(1)

    def _symmetry_table(self) -> Tensor:
        return self.statistics_table if self._tested_symmetry else self._pack(test_symmetry=True)[1]

    def symmetry(self) -> Symmetry:
        return Symmetry(self.reader.decide("symmetry", self._symmetry_table(), partial(symmetry_of, self.n)))

    @cached_property
    def is_hermitian(self) -> Mask:
        return Statistics(*self.reader.read(self._symmetry_table())[0]).asymmetric_rows == 0

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.apply(self.packed, x.contiguous())

    def adjoint_product(self, x: Tensor) -> Tensor:
        """With the user's values, which are not scaled."""
        return self.product_with(self.given_values, x, adjoint=not self.is_adjoint)

    def magnitudes(self, x: Tensor) -> Tensor:
        return self.kernels.magnitudes(self.packed, x.contiguous())

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        return self._minding_overflow(self.kernels.residual(self.packed, b, x, correction))

    def equilibrated_residual(self, scaling: Scaling, b: Tensor, step: Step) -> Residual:
        return self._minding_overflow(self.kernels.equilibrated_residual(self.unscaled, scaling, b, step))

    def precise_residual(self, b: Tensor, x: Tensor) -> Tensor:
        return precise_residual(self, b, x)

    def _minding_overflow(self, result: Residual) -> Residual:
        """An empty column would hide an overflow in x from the product."""
        if self.has_zero_diagonal and not (self.kernels.FINDS_OVERFLOW and self.ranks is ALONE):
            result.norms[R_NORM].masked_fill_(self.ranks.total((~result.x.isfinite()).sum(-1)) > 0, torch.nan)
        return result

    def empty_rows(self) -> Tensor:
        """A (systems, n) mask of the rows that hold nothing but zeros."""
        in_order = self._unscaled().abs()
        ones = in_order.new_ones(len(in_order), self.structure.shape[1], 1)
        multiply = self.kernels.product(self.structure.by_rows.product_layout, ones.dtype, ones.shape)
        return multiply(in_order, None, ones).view(-1, self.n) == 0

    def row_major(self) -> Tensor:
        """The scaled values, in the order of the structure's CSR."""
        values = self._unscaled()
        return values if self.scale is None else _times(values, members.at_entries(self.structure, self.scale))

    def sign_normalised(self) -> Tensor:
        """`row_major`, with each system negated whose diagonal is mostly negative, so that a preconditioner is positive
        definite wherever A is definite. A system that is not finite becomes zero, and so disturbs no other."""
        return self._with_normal_signs(self.row_major())

    def _with_normal_signs(self, values: Tensor) -> Tensor:
        _, _, broken, _, positive, negative, *_ = self.statistics_table
        if self._traits & NEGATIVE_DIAGONAL:
            values = values * members.at_entries(self.structure, (1 - 2 * (negative > positive)).to(values.dtype))
        return values if self.has_sound_rows else values.where(members.at_entries(self.structure, broken == 0), 0)

    def whole_rows(self) -> Tensor:
        """`sign_normalised`, followed by any entries of the rank's rows that are in other ranks' columns."""
        return self.sign_normalised()

    def whole_row_indices(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and columns of those entries. Given a label for each row, this also has one for each column."""
        return *distinct_entries(self.structure), labels

    def as_given(self, system: int) -> SparseMatrix:
        structure, values = members.one_system(self.given, self.given_values, system)
        A = SparseMatrix(Pattern._around(structure, self._index_dtype), values.clone())
        return A.mH if self.is_adjoint else A

    def non_finite_entry(self, system: int) -> str | None:
        structure, values = members.one_system(self.given, self.given_values, system)
        return non_finite_entry(structure.rows, structure.cols, values)

    def non_finite(self, system: int) -> str:
        entry = self.ranks.first(self.non_finite_entry(system))
        return entry or "A is non-finite: the sum of a row's entries overflows"
