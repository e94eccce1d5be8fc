"""The tall matrix M of a least-squares problem: A, or Aᴴ if A is wide, with damp · I below it if there is a damp."""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import plain, resolved
from .._kernels.indexing import expand_starts
from .._kernels.interface import DampedMatrix, Lsmr
from .._kernels.portable.residuals import unit_of, widen
from .._kernels.probes import probe
from .._kernels.readback import Reader
from .._sparse.indices.structure import Orientation, Structure
from .._sparse.matrix import SparseMatrix
from .._sparse.pattern import Pattern
from .._torch.untracked import untracked
from .functions import LinearMap, VectorMap, checked
from .matrix_free import MatrixFree
from .protocol import Operator

# The products from which the norms of a LinearOperator's rows are estimated. With this many, even the worst of a
# million estimates is within a factor of about five.
_SAMPLES = 8

# A row or column of a LinearOperator counts as zero unless it exceeds its rounding errors by this factor.
_SIGNAL_TO_NOISE = 16


class Layout(NamedTuple):
    """The sizes of one system, and how A sits in M."""

    height: int
    width: int
    members: int
    is_damped: bool

    @property
    def is_wide(self) -> bool:
        return self.height < self.width

    @property
    def long_side(self) -> int:
        return self.width if self.is_wide else self.height

    @property
    def short_side(self) -> int:
        return self.height if self.is_wide else self.width

    @property
    def lengths(self) -> list[int]:
        """Of the parts of one system's augmented vector: M's rows from A, those from damp, and M's columns."""
        return [self.long_side, self.short_side if self.is_damped else 0, self.short_side]

    @property
    def blocks(self) -> list[int]:
        """The same in the primitive's vectors, where each part holds all members one below the other."""
        return [self.members * length for length in self.lengths]

    def part_for(self, augmented: Tensor, *, equations: bool) -> Tensor:
        """The elements of one system's augmented vectors that belong to A's rows, or else to its columns."""
        return augmented[..., -self.short_side :] if equations == self.is_wide else augmented[..., : self.long_side]

    def without_damp(self, params: Sequence[Any]) -> Sequence[Any]:
        """A's params. If there is a damp, it follows them, as (systems, members)."""
        return params[:-1] if self.is_damped else params


def _stored_product(orientation: Orientation, in_order: Tensor, width: int) -> LinearMap:
    def apply(vectors: Tensor) -> Tensor:
        systems, columns, _ = vectors.shape
        x = vectors.mT.contiguous().view(len(in_order), width, columns)
        y = orientation.kernels.product(orientation.product_layout, x.dtype, x.shape)(in_order, None, x)
        return y.view(systems, -1, columns).mT

    return apply


def _vector_products(form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> tuple[VectorMap, VectorMap]:
    def vetted(size: int, *, adjoint: bool) -> VectorMap:
        function, source = form.on_one_vector(params, like, adjoint=adjoint)
        return lambda x: checked(function(x.clone()), (size,), x, source)

    return vetted(form.shape[0], adjoint=False), vetted(form.shape[1], adjoint=True)


def dilation_of(form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> tuple[MatrixFree, Tensor]:
    """[[0, A], [Aᴴ, 0]], to which the checks on a square operator apply, with one of its vectors."""
    forward, adjoint = _vector_products(form, params, like)
    height, size = form.shape[0], sum(form.shape)

    def matvec(z: Tensor) -> Tensor:
        return torch.cat((forward(z[height:]), adjoint(z[:height])))

    return MatrixFree(matvec, None, True, (size, size)), like.new_empty(size)


def _free_products(form: MatrixFree, params: Sequence[Tensor], like: Tensor, scale: float) -> list[LinearMap]:
    def on_each_task(function: VectorMap) -> LinearMap:
        return lambda vectors: scale * widen(torch.stack([function(x) for x in vectors[0].to(like.dtype)]))[None]

    return [on_each_task(function) for function in _vector_products(form, params, like)]


class DampedOperator(Operator):
    """M times `scale`, a power of two for each system that brings it to a norm near 1. It lives for one solve.

    It takes and returns double precision. The error of a least-squares solution can grow with the square of the
    condition number, which soon uses up single precision. Only a matvec still runs in the user's dtype.
    """

    scale: Tensor
    _column_factors: Tensor | None = None

    def __init__(
        self, form: Structure | MatrixFree, layout: Layout, params: Sequence[Tensor], like: Tensor, reader: Reader
    ) -> None:
        """`like` has the user's dtype and device."""
        self.reader, self.is_adjoint, params = reader, False, [plain(param) for param in params]
        self._form, self.layout, self.dtype = form, layout, like.dtype
        self.shape = layout.long_side + layout.is_damped * layout.short_side, layout.short_side
        self.damp = widen(params[-1] if layout.is_damped else like.real.new_zeros(1)).view(-1, 1, 1)
        params = layout.without_damp(params)
        self.eps = torch.finfo(like.dtype if isinstance(form, MatrixFree) else torch.float64).eps
        """The precision of the products."""

        if isinstance(form, MatrixFree):
            image = _free_products(form, params, like, 1.0)[0](probe(like.new_empty(layout.width), 0)[None, None])
        else:
            magnitudes = widen(params[0]).abs()
            image = form.product(magnitudes, magnitudes.new_ones(len(magnitudes), form.shape[1], 1))
        self.row_sizes = image.abs().view(-1, 1, layout.height)
        """Of A. They show where it is not finite."""
        self.given_size = self.row_sizes.amax(-1, keepdim=True).maximum(self.damp.abs())
        """About the norm of M before it is scaled. It is finite if A and the damp are."""
        self.scale = unit_of(self.given_size)
        self.damp = self.damp * self.scale

        products: Sequence[LinearMap]
        if isinstance(form, MatrixFree):
            products = _free_products(form, params, like, float(self.scale))
            dilation, vector = dilation_of(form, params, like)
            whole = dilation.bind((), vector, reader, adjoint=False)
            if whole.has_sound_rows and not whole.is_hermitian[0]:
                raise form.wrong_adjoint()
        else:
            scale = self.scale.view(-1, layout.members)
            scale = scale if layout.members == 1 else scale[:, form.rows // layout.height]
            self._values = widen(params[0]) * scale
            self._in_order = form.by_rows.gather(self._values), form.by_cols.gather(self._values.conj())
            products = list(map(_stored_product, (form.by_rows, form.by_cols), self._in_order, form.shape[::-1]))
        self._lengthen, self._shorten = products[::-1] if layout.is_wide else products

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat((self._lengthen(x), self.damp * x), -1) if self.layout.is_damped else self._lengthen(x)

    def adjoint_product(self, y: Tensor) -> Tensor:
        if not self.layout.is_damped:
            return self._shorten(y)
        length = self.layout.long_side
        return self._shorten(y[..., :length]).addcmul_(self.damp, y[..., length:])

    @property
    def has_entries(self) -> bool:  # type: ignore[override]
        return isinstance(self._form, Structure)

    @property
    def memory(self) -> dict[Any, Any]:
        """What A's pattern keeps. A LinearOperator has none."""
        return self._form.by_rows.kept if isinstance(self._form, Structure) else {}

    def tall_matrix(self) -> SparseMatrix:
        """M without the damp. The members of a batch of different patterns are along its diagonal."""
        assert isinstance(self._form, Structure)
        matrix = SparseMatrix(Pattern._around(self._form, torch.int64), self._values)
        return matrix.mH if self.layout.is_wide else matrix

    def with_scaled_columns(self, factors: Tensor) -> "DampedOperator":
        """M · diag(factors), for its products alone."""
        scaled, lengthen, shorten = copy.copy(self), self._lengthen, self._shorten
        scaled._lengthen, scaled._shorten = lambda x: lengthen(factors * x), lambda y: factors * shorten(y)
        scaled.damp, scaled._column_factors = self.damp * factors, factors
        return scaled

    def as_stored(self, lsmr: Lsmr, *, adjoint: bool) -> DampedMatrix:
        """M or Mᴴ, for a compiled loop."""
        assert isinstance(self._form, Structure)
        layout, systems, step = self.layout, len(self.scale), -1 if self.layout.is_wide else 1
        L, LH = (self._form.by_rows.sorting.csr, self._form.by_cols.sorting.csr)[::step]
        of_L, of_LH = self._in_order[::step]
        if self._column_factors is not None:
            factors = self._column_factors.expand(systems, 1, layout.short_side).reshape(len(of_L), -1)
            of_L = of_L * factors.index_select(1, L.cols)
            of_LH = of_LH * factors.repeat_interleave(LH.starts.diff(), 1, output_size=len(LH.cols))
        damp = self.damp.expand(systems, 1, layout.short_side)[:, 0, : layout.lengths[1]].contiguous()
        if Lsmr not in self.memory:
            with untracked(damp.device):
                self.memory[Lsmr] = lsmr.arrange(self._form.by_rows.profile, self._form.by_cols.profile)
        matrices = list(zip(self.memory[Lsmr][::step], map(resolved, (of_L, of_LH)), strict=True))
        forward, backward = matrices[::-1] if adjoint else matrices
        return DampedMatrix(forward, backward, damp, self.shape[not adjoint])

    def _samples(self, factors: Tensor, *, of_rows: bool) -> Iterator[Tensor]:
        """Products with random vectors. An element's root mean square estimates the 2-norm of its row or column."""
        product = self._lengthen if of_rows else self._shorten
        return (product(factors * probe(factors, seed)) for seed in range(_SAMPLES))

    def rough_sizes(self, *, of_rows: bool) -> Iterator[Tensor]:
        """Cheap sizes of M's rows or columns: 1-norms, or for a LinearOperator ever better estimates of 2-norms."""
        form, layout = self._form, self.layout
        if isinstance(form, MatrixFree):
            ones = self.scale.new_ones(1, 1, layout.short_side if of_rows else layout.long_side)
            moduli = map(torch.abs, self._samples(ones, of_rows=of_rows))
            yield from islice(accumulate(moduli, torch.hypot), 1, None)
        elif of_rows != layout.is_wide:
            yield self.row_sizes * self.scale
        else:
            ones = self.scale.new_ones(len(self.scale), 1, layout.height)
            yield _stored_product(form.by_cols, form.by_cols.gather(self._values.abs()), form.shape[0])(ones)

    def sizes(self, factors: Tensor, *, of_rows: bool) -> Tensor:
        """The size of each row of M · diag(factors), or of each column of diag(factors) · M, leaving out the damp.

        That is the largest modulus of an entry, or for a LinearOperator an estimate of the 2-norm. Both the factors
        and the result are (systems, 1, length).
        """
        form, layout = self._form, self.layout
        if isinstance(form, MatrixFree):
            norms = noise = factors.new_zeros(())
            for image, tripled in zip(*(self._samples(c * factors, of_rows=of_rows) for c in (1, 3)), strict=True):
                norms, noise = norms.hypot(image.abs()), noise.hypot((image - tripled / 3).abs())
            # Where a matvec leaves rounding errors in the place of zeros, as an FFT does, they are not linear.
            return norms * (norms > _SIGNAL_TO_NOISE * noise) / _SAMPLES**0.5
        orientation = form.by_cols if of_rows == layout.is_wide else form.by_rows
        csr, magnitudes = orientation.sorting.csr, orientation.gather(self._values).abs()
        magnitudes = magnitudes * factors.reshape(len(magnitudes), -1).index_select(1, csr.cols)
        lines = expand_starts(csr.starts, len(csr.cols)).long().expand_as(magnitudes)
        largest = magnitudes.new_zeros(len(magnitudes), orientation.height)
        return largest.scatter_reduce_(1, lines, magnitudes, "amax").view(len(factors), 1, -1)

    def stored_columns(self) -> Tensor:
        """A (systems, 1, n) mask of the columns of M in which A has an entry."""
        form, layout = self._form, self.layout
        stored = self.scale.new_full((layout.blocks[2],), isinstance(form, MatrixFree), dtype=torch.bool)
        if isinstance(form, Structure):
            stored[form.rows if layout.is_wide else form.cols] = True
        return stored.view(layout.members, 1, -1).repeat(len(self.scale) // layout.members, 1, 1)
