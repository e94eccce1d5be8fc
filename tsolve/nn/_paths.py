"""The general and the dense way to each of a layer's three products. All operands and results are row-major."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .._torch.internals import int8_matmul
from .._torch.untracked import untracked
from ._entries import MaskEntries
from ._mirror import Mirror

# On the CPU the rows of x go through in blocks whose transpose stays in the cache.
_ROWS_AT_ONCE = 64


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
