"""The stand-ins for patterns while a graph is traced. `_torch/compile.py` explains them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.compile import StandIn, behind, later, like
from .backend_products import structure_for
from .indices.structure import Structure


def oriented(structure: Structure, is_transposed: bool) -> Structure:
    return structure.transposed() if is_transposed else structure


def coordinates(structure: Structure) -> Tensor:
    structure.by_rows.kernels.in_use(structure.rows, structure.cols)
    return torch.stack((structure.rows, structure.cols)).long()


class TracedStructure(StandIn):
    def __init__(self, handle: Tensor, is_transposed: bool, shape: Sequence[int], entries: int, backend: str) -> None:
        super().__init__(later(structure_for, later(oriented, behind(handle), is_transposed), backend))
        self._handle, self._is_transposed, self._backend = handle, is_transposed, backend
        self.shape, self.entries = shape, entries

    def transposed(self) -> "TracedStructure":
        return TracedStructure(self._handle, not self._is_transposed, self.shape[::-1], self.entries, self._backend)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        return self._record("product", (values, x), like(x, x.shape[0], self.shape[0], x.shape[2]))[0]

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> None:
        """A graph records the two apart, so that it can drop either."""

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        return self._record("sampled_product", (u, v), like(u, u.shape[0], self.entries))[0]

    def sampled_sparse_product(self, u: StandIn, u_values: Tensor, v: StandIn, v_values: Tensor) -> Tensor:
        output = like(u_values, u_values.shape[0], self.entries)
        return self._record("sampled_sparse_product", (u, u_values, v, v_values), output)[0]
