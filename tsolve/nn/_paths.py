"""The sparse and the dense path of a layer's products, and what all paths share. Their tensors are row-major."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .._kernels import has_own_kernels
from .._sparse.indices.structure import Structure
from .._torch.internals import int8_matmul
from .._torch.untracked import untracked
from ._masks import unpacked

# On the CPU the rows of x go through in blocks whose transpose stays in the cache.
_ROWS_AT_ONCE = 64


def narrowed(places: Tensor, size: int) -> Tensor:
    return places.int() if size < 2**31 else places


class MaskEntries:
    """A mask's indices in the forms that the paths need, each built on first use. It lives as long as its Weight."""

    def __init__(self, bits: Tensor, inputs: int) -> None:
        self.bits, self.shape = bits, (len(bits), inputs)

    def mask(self) -> Tensor:
        return unpacked(self.bits, self.shape[1])

    @cached_property
    def places(self) -> Tensor:
        """In the flattened dense weight."""
        with untracked(self.bits.device):
            return narrowed(self.mask().flatten().nonzero().squeeze(1), self.shape[0] * self.shape[1])

    @cached_property
    def structure(self) -> Structure:
        with untracked(self.bits.device):
            rows, cols = torch.nonzero(self.mask(), as_tuple=True)
            return Structure.from_coordinates(rows, cols, self.shape)

    def keep_only(self, *, places: bool, structure: bool) -> None:
        for name, is_needed in (("places", places), ("structure", structure)):
            if not is_needed:
                vars(self).pop(name, None)


class Mirror:
    """A copy of a layer's values in the layout that a library needs, brought up to date before each use.

    A tensor's version counter misses edits through `.data`, as in weight averaging. So every use compares the values.
    """

    def __init__(self, target: Tensor, places: Tensor | None) -> None:
        """Value i belongs at target[places[i]], or at target[i]. The target is flat, and starts as zeros."""
        self._target, self._places = target, places
        self._last = target.new_zeros(0 if places is None else len(places))
        self._scatter: Callable[[Tensor], None] | None = None
        if places is not None and target.is_cuda and has_own_kernels(target.device):
            from .._kernels.cuda.formats.mirror import scatter_of_changes

            self._scatter = scatter_of_changes(self._last, places, target)

    def refresh(self, values: Tensor) -> None:
        if self._places is None:
            self._target.copy_(values)
        elif self._scatter is not None:
            self._scatter(values)
        elif not torch.equal(values, self._last):
            self._target[self._places] = values
            self._last.copy_(values)


class SparsePath:
    """tsolve's own kernels, which want the features along the rows."""

    name = "sparse"

    def __init__(self, entries: MaskEntries, dtype: torch.dtype) -> None:
        self._structure = entries.structure
        self._transposed, canonical = self._structure.transposed(), self._structure.by_rows
        kind = canonical.product_layout, torch.float64 if dtype == torch.int8 else dtype, torch.Size(entries.shape[1:])
        self._times_vector, self._with_bias = canonical.kernels.product(*kind), canonical.kernels.biased_product(*kind)
        self._usual_bias = entries.shape[:1], entries.bits.device

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
        if x.dtype == torch.int8:  # Double precision holds every sum exactly.
            y = self.forward(values.double(), x.double(), None).int()
            return y if bias is None else y.add_(bias)
        structure, rows = self._transposed if transposed else self._structure, x.shape[0]
        if rows == 1 and not transposed:
            if self._with_bias is not None and bias is not None and (bias.shape, bias.device) == self._usual_bias:
                return self._with_bias(values, x, bias)
            y = self._times_vector(values, None, x)
            return (y if bias is None else y.add_(bias)).unsqueeze_(0)
        y, step = x.new_empty(rows, structure.shape[0]), _ROWS_AT_ONCE if x.is_cpu else rows
        for part, target in zip(x.split(step), y.split(step), strict=True) if rows > step else ((x, y),):
            block = structure.product(values, part.mT).mT
            if bias is None:
                target.copy_(block)
            else:
                torch.add(block, bias, out=target)
        return y

    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor:
        """y W."""
        return self.forward(values, y, None, transposed=True)

    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor:
        """yᵀ conj(x), at the entries."""
        return self._structure.sampled_product(y.mT, x.mT)


class DensePath:
    """torch's matrix product, on a dense copy of the weight."""

    name = "dense"

    def __init__(self, entries: MaskEntries, dtype: torch.dtype) -> None:
        self._places = entries.places
        with untracked(entries.bits.device):
            self._dense = entries.bits.new_zeros(entries.shape, dtype=dtype)
            self._mirror = Mirror(self._dense.view(-1), self._places)

    @staticmethod
    def takes_int8(entries: MaskEntries) -> bool:
        return entries.bits.is_cuda and not (entries.shape[0] % 8 or entries.shape[1] % 8)

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        self._mirror.refresh(values)
        if x.dtype != torch.int8:
            return linear(x, self._dense, bias)
        y = int8_matmul(pad(x, (0, 0, 0, -len(x) % 32)) if len(x) % 32 else x, self._dense.mT)[: len(x)]
        return y if bias is None else y.add_(bias)

    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor:
        self._mirror.refresh(values)
        return y @ self._dense

    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor:
        return (y.mT @ x.conj()).view(-1).index_select(0, self._places)
