"""The tall matrix M of a least-squares problem: A, or Aᴴ if A is wide, with damp · I below it if there is a damp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import MAX_EXPONENT
from .._kernels.portable import widen
from .._kernels.probes import probe
from .._solvers.protocol import LinearMap, VectorMap
from .._sparse.indices.canonical import Canonical
from .._sparse.indices.structure import Structure
from .matrix_free import MatrixFree, checked
from .stored import FreeOperator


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
    def blocks(self) -> list[int]:
        """The lengths of an augmented vector's parts: M's rows from A, those from damp, and M's columns. Each part
        holds all the members of a batch with different patterns, one below the other."""
        long, short = self.members * self.long_side, self.members * self.short_side
        return [long, short if self.is_damped else 0, short]

    def part_for(self, augmented: Tensor, *, equations: bool) -> Tensor:
        """The elements of one system's augmented vectors that belong to A's rows, or else to its columns."""
        return augmented[..., -self.short_side :] if equations == self.is_wide else augmented[..., : self.long_side]

    def without_damp(self, params: Sequence[Any]) -> Sequence[Any]:
        """A's params. If there is a damp, it follows them, as (systems, members)."""
        return params[:-1] if self.is_damped else params


def unit_for(magnitude: Tensor) -> Tensor:
    """The power of two that brings a magnitude to between 1/2 and 1."""
    exponent = torch.frexp(magnitude.nan_to_num(0, 0)).exponent.clamp(-MAX_EXPONENT, MAX_EXPONENT)
    return torch.exp2(-exponent.double())


def _stored_product(canonical: Canonical, values: Tensor, width: int) -> LinearMap:
    in_order = canonical.gather(values)

    def apply(vectors: Tensor) -> Tensor:
        systems, columns, _ = vectors.shape
        x = vectors.mT.contiguous().view(len(values), width, columns)
        y = canonical.kernels.product(canonical.product_layout, x.dtype, x.shape)(in_order, None, x)
        return y.view(systems, -1, columns).mT

    return apply


def _stored_products(structure: Structure, values: Tensor) -> tuple[LinearMap, LinearMap]:
    height, width = structure.shape
    return _stored_product(structure.by_rows, values, width), _stored_product(structure.by_cols, values.conj(), height)


def _vector_products(form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> tuple[VectorMap, VectorMap]:
    def vetted(size: int, *, adjoint: bool) -> VectorMap:
        function, source = form.on_one_vector(params, like, adjoint=adjoint)
        return lambda x: checked(function(x.clone()), (size,), x, source)

    return vetted(form.shape[0], adjoint=False), vetted(form.shape[1], adjoint=True)


def dilation(form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> tuple[MatrixFree, tuple[()], Tensor]:
    """[[0, A], [Aᴴ, 0]], to which the checks on a square operator apply, with its params and one of its vectors."""
    forward, adjoint = _vector_products(form, params, like)
    height, size = form.shape[0], sum(form.shape)

    def matvec(z: Tensor) -> Tensor:
        return torch.cat((forward(z[height:]), adjoint(z[:height])))

    return MatrixFree(matvec, None, True, (size, size)), (), like.new_empty(size)


def _free_products(form: MatrixFree, params: Sequence[Tensor], like: Tensor, scale: float) -> list[LinearMap]:
    def on_each_task(function: VectorMap) -> LinearMap:
        return lambda vectors: scale * widen(torch.stack([function(x) for x in vectors[0].to(like.dtype)]))[None]

    return [on_each_task(function) for function in _vector_products(form, params, like)]


class Tall:
    """M times `scale`, a power of two for each system that brings it to a norm near 1.

    It takes and returns double precision. The error of a least-squares solution can grow with the square of the
    condition number, which soon uses up single precision. Only a matvec still runs in the user's dtype.
    """

    def __init__(self, form: Structure | MatrixFree, layout: Layout, params: Sequence[Tensor], like: Tensor) -> None:
        """`like` has the user's dtype and device."""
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
        self.scale = unit_for(self.row_sizes.amax(-1, keepdim=True).maximum(self.damp.abs()))
        self.damp = self.damp * self.scale

        products: Sequence[LinearMap]
        if isinstance(form, MatrixFree):
            products = _free_products(form, params, like, float(self.scale))
            whole = FreeOperator(*dilation(form, params, like), adjoint=False)
            if whole.has_sound_rows and not whole.is_hermitian[0]:
                raise form.wrong_adjoint()
        else:
            scale = self.scale.view(-1, layout.members)
            scale = scale if layout.members == 1 else scale[:, form.rows // layout.height]
            products = _stored_products(form, widen(params[0]) * scale)
        self._lengthen, self._shorten = products[::-1] if layout.is_wide else products

    def times(self, x: Tensor) -> Tensor:
        return torch.cat((self._lengthen(x), self.damp * x), -1) if self.layout.is_damped else self._lengthen(x)

    def adjoint_times(self, y: Tensor) -> Tensor:
        if not self.layout.is_damped:
            return self._shorten(y)
        length = self.layout.long_side
        return self._shorten(y[..., :length]).addcmul_(self.damp, y[..., length:])

    def stored_columns(self) -> Tensor:
        """A (systems, 1, n) mask of the columns of M in which A has an entry."""
        form, layout = self._form, self.layout
        stored = self.scale.new_full((layout.blocks[2],), isinstance(form, MatrixFree), dtype=torch.bool)
        if isinstance(form, Structure):
            stored[form.rows if layout.is_wide else form.cols] = True
        return stored.view(layout.members, 1, -1).repeat(len(self.scale) // layout.members, 1, 1)
