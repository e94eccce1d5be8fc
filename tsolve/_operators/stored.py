"""A or Aᴴ with its numbers in place, scaled to a moderate size and ready to iterate on."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._kernels import kernels_for, portable
from .._kernels.interface import MAX_EXPONENT, Mask, Packed, Residual, Survey
from .._kernels.probes import probe
from .._solvers.krylov.monitor import norm
from .._solvers.protocol import LinearMap
from .._sparse.indices.structure import Structure
from .matrix_free import MODERATE_EXPONENT, MatrixFree, normalised, rounding_allowance
from .ranks import ALONE


class StoredOperator:
    """A batch of matrices, on one pattern or each on its own."""

    ranks = ALONE

    def __init__(self, structure: Structure, values: Tensor, *, adjoint: bool, test_symmetry: bool = False) -> None:
        self.structure, self.adjoint = structure.transposed() if adjoint else structure, adjoint
        self.values = values.conj() if adjoint else values
        self._kernels = kernels_for(values.device)
        self.packed, survey = self._pack(test_symmetry=test_symmetry)
        self.survey, self._tested_symmetry, n = survey, test_symmetry, self.n
        self.has_sound_rows: bool = min(survey.filled_rows.tolist()) == n
        """Whether every row of every system is finite and not all zeros."""

        # The typical row decides, not the largest: a few penalty entries of 1e30 must not sink the rest.
        if not self.has_sound_rows or max(map(abs, survey.exponents.tolist())) > MODERATE_EXPONENT * n:
            exponent = survey.exponents / np.maximum(survey.filled_rows, 1)
            exponent = (exponent.round() * (np.abs(exponent) > MODERATE_EXPONENT)).clip(-MAX_EXPONENT, MAX_EXPONENT)
            self.packed = self._scaled(torch.from_numpy(np.exp2(-exponent)).to(values.device))
        self.scale = self.packed.scale

    def _unscaled(self) -> Tensor:
        return self.structure.by_rows.gather(self.values)

    def _pack(self, *, test_symmetry: bool) -> tuple[Packed, Survey]:
        return self._kernels.pack(self.structure.by_rows.layout, self._unscaled(), test_symmetry=test_symmetry)

    @property
    def n(self) -> int:
        return self.structure.shape[0] // self.structure.members

    @property
    def is_finite(self) -> Mask:
        return self.survey.broken_rows == 0

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.apply(self.packed, x.contiguous())

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        return self._minding_overflow(self._kernels.residual(self.packed, b, x, correction))

    def _minding_overflow(self, result: Residual) -> Residual:
        if np.count_nonzero(self.survey.zero_pivots):  # An empty column would hide an overflow in x from the product.
            result.r_norm[self.ranks.any_row(~result.x.isfinite())] = np.nan
        return result

    @cached_property
    def is_hermitian(self) -> Mask:
        tested = (
            self
            if self._tested_symmetry
            else StoredOperator(self.structure, self.values, adjoint=False, test_symmetry=True)
        )
        return tested.survey.asymmetric_rows == 0

    def magnitudes(self, x: Tensor) -> Tensor:
        """|A||x|, in the scale of the product."""
        return self._kernels.magnitudes(self.packed, x.contiguous())

    def empty_rows(self) -> Tensor:
        """A (systems, n) mask of the rows that hold nothing but zeros."""
        magnitudes = self._unscaled().abs()
        ones = magnitudes.new_ones(len(magnitudes), self.structure.shape[1], 1)
        multiply = self._kernels.product(self.structure.by_rows.product_layout, ones.dtype, ones.shape)
        return multiply(magnitudes, None, ones).view(-1, self.n) == 0

    def row_major(self) -> Tensor:
        """The scaled values, in the order of the structure's CSR."""
        return self._scaled_values(self._unscaled(), self.scale)

    def adjoint_product(self, x: Tensor) -> Tensor:
        """With the user's values, which are not scaled."""
        return self.structure.transposed().product(self.values.conj(), x.mT).mT

    def _scaled_values(self, values: Tensor, scale: Tensor | None) -> Tensor:
        return values if scale is None else _times(values, self.of_entries(scale))

    def of_entries(self, scale: Tensor) -> Tensor:
        """From a number for each system to one that broadcasts to its values."""
        if self.structure.members == 1:
            return scale[:, None]
        starts, cols = self.structure.by_rows.sorting.csr  # Every device keeps such a batch in row-major order.
        counts = starts[:: self.n].diff()
        return scale.view(-1, self.structure.members).repeat_interleave(counts, 1, output_size=len(cols))

    def _scaled(self, scale: Tensor) -> Packed:
        matrix = self.packed
        # An empty row's stand-in pivot is 1, which scaling could carry out of range.
        pivots = _times(matrix.pivots, scale[:, None])
        pivots = torch.where(pivots.isfinite() & pivots.reciprocal().isfinite(), pivots, 1)
        return Packed(matrix.layout, self._scaled_values(matrix.values, scale), pivots, scale)


def _times(values: Tensor, scale: Tensor) -> Tensor:
    return (portable.widen(values) * scale).to(values.dtype)


class FreeOperator:
    """One system, known only by its products. Those are in the working precision."""

    packed, ranks = None, ALONE

    def __init__(self, form: MatrixFree, params: Sequence[Tensor], like: Tensor, *, adjoint: bool) -> None:
        self.n, self._like = form.shape[0], like.new_empty(0, form.shape[0])
        self._unscaled = form.bind(params, like, adjoint=adjoint)
        self._apply, scale = normalised(self._unscaled, like)
        self.is_finite: Mask = np.array([bool(self(self._probe(0)).isfinite().all())])
        self.has_sound_rows = bool(self.is_finite[0])
        self.scale = like.new_full((1,), scale, dtype=torch.float64) if self.is_finite[0] else None
        if adjoint and self.is_finite[0]:
            forward, forward_scale = normalised(form.bind(params, like, adjoint=False), like)
            if not self._is_adjoint_of(forward, scale / forward_scale):
                raise form.wrong_adjoint()

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(x)

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        def products(x: Tensor) -> tuple[Tensor, Tensor]:
            # |A| is out of reach, but random signs on x stop the cancellation in A x almost as well.
            scale = 1.0 if self.scale is None else self.scale
            ax, bound = self._unscaled(x), self._unscaled(x * self._probe(1))
            return portable.widen(ax) * scale, portable.widen(bound) * scale

        return portable.residual_from(products, self.scale, b, x, correction)

    @cached_property
    def is_hermitian(self) -> Mask:
        return np.array([self._is_adjoint_of(self, 1.0)])

    def magnitudes(self, x: Tensor) -> Tensor:
        """A rough |A||x|, from several sets of random signs."""
        return torch.stack([self(x * self._probe(seed)).abs() for seed in range(3)]).sum(0)

    def _probe(self, seed: int) -> Tensor:
        return probe(self._like, seed)[None, None]

    def _is_adjoint_of(self, other: LinearMap, ratio: float) -> bool:
        """Whether ⟨self u, v⟩ = ratio · ⟨u, other v⟩, up to rounding errors of random sign in the terms.

        u and v are made small where the operator is large, or a few penalty rows would hide all the others.
        """
        size = self(self._probe(0)).abs()
        weight = (size / size.median()).nan_to_num(1, 1).clamp(min=1).rsqrt()
        u, v = weight * self._probe(2), weight * self._probe(3)
        left, right = portable.widen(self(u).conj() * v), ratio * portable.widen(u.conj() * other(v))
        return bool((left - right).sum().abs() <= rounding_allowance(u.dtype) * (norm(left) + norm(right)))


Operator = StoredOperator | FreeOperator
