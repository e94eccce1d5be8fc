"""A pattern whose products a library computes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.indexing import as_systems, expand_starts, product_shape
from .backends import NATIVE, Library, library_named
from .indices.positions import flattened
from .indices.structure import Structure
from .systems import CsrMatrices, CsrPatterns


def structure_for(structure: Structure, backend: str) -> "Structure | LibraryStructure":
    return structure if backend == NATIVE else LibraryStructure(structure, library_named(backend))


@dataclass(frozen=True)
class LibraryStructure:
    """As a Structure. Half precision goes to the library as single."""

    structure: Structure
    library: Library

    def transposed(self) -> "LibraryStructure":
        return LibraryStructure(self.structure.transposed(), self.library)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        if x.element_size() == 2:
            return self.product(values.float(), x.float()).to(x.dtype)
        self.library.refuse_capture(x.device)
        backend, device = self.library.backend, self.library.workplace(x.device)
        shape = product_shape(x.shape, self.structure.shape[0])
        if x.numel() == 0 or values.numel() == 0:
            return x.new_zeros(shape)
        sides = plain(x).to(device).view(as_systems(x.shape)).squeeze(2)
        matrices, expected = self._systems(values), (self.structure.shape[0], *sides.shape[2:])
        results = [backend.multiply(backend.load(matrices[at]), side) for at, side in enumerate(sides)]
        results = [self.library.checked(result, expected, x) for result in results]
        return (results[0].contiguous() if len(results) == 1 else torch.stack(results)).view(shape).detach()

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> None:
        """No library finds both in one pass."""

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        return self.structure.sampled_product(u, v)

    def sampled_sparse_product(
        self, u: "LibraryStructure", u_values: Tensor, v: "LibraryStructure", v_values: Tensor
    ) -> Tensor:
        """The library forms all of u vᴴ, on a pattern of its own, in which each entry is then looked up."""
        if u_values.element_size() == 2:
            return self.sampled_sparse_product(u, u_values.float(), v, v_values.float()).to(u_values.dtype)
        self.library.require("multiply_sparse")
        self.library.refuse_capture(u_values.device)
        backend, structure = self.library.backend, self.structure
        self.library.workplace(u_values.device)
        result = u_values.new_zeros(len(u_values), structure.entries)
        if u_values.numel() == 0 or v_values.numel() == 0:
            return result
        left, right = u._systems(u_values), v.transposed()._systems(v_values.conj_physical())
        wanted = flattened(structure.rows, structure.cols, structure.shape)
        for at, row in enumerate(result):
            whole = backend.multiply_sparse(backend.load(left[at]), backend.load(right[at]))
            if entries := len(whole.cols):
                found = flattened(expand_starts(whole.crow, entries), whole.cols, structure.shape)
                found, order = found.to(row.device).sort()
                place = torch.searchsorted(found, wanted).clamp(max=entries - 1)
                values = self.library.checked(whole.values, (entries,), row)
                row.copy_(values[order[place]].where(found[place] == wanted, 0))
        return result

    def _systems(self, values: Tensor) -> CsrMatrices:
        orientation, device = self.structure.by_rows, self.library.workplace(values.device)
        in_order = orientation.gather(torch.atleast_2d(values))
        return CsrPatterns.of(orientation, self.structure.shape[1], device, split=False).with_values(in_order)
