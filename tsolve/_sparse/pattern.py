"""The public Pattern."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._torch.compile import Expression, behind, computed, function, later, make, now, traced
from .._torch.handles import handle_for, resolve
from .._torch.untracked import unwrap
from . import products
from .backend_products import structure_for
from .backends import NATIVE
from .indices import derived, notations, recent, symbolic
from .indices.members import split
from .indices.structure import Structure
from .indices.validation import as_indices, check_batch_shape, check_shape, check_size
from .resample import Resampling, TracedResampling, resample
from .traced import TracedStructure, coordinates, oriented


def handle_from(
    notation: notations.Notation, indices: Sequence[Tensor], sizes: Sequence[int], *, look_up: bool = True
) -> Tensor:
    """The handle of the structure that the indices describe."""
    if torch.compiler.is_compiling():
        return make(later(recent.recognise, function(notation), [now(unwrap, given) for given in indices], sizes))
    if look_up:
        return handle_for(recent.recognise(notation, indices, sizes))
    return handle_for(Structure.from_coordinates(*notations.read(notation, indices, sizes)))


class Pattern:
    """The positions of a sparse matrix's entries, and everything that follows from them alone.

    Make one and reuse it: the indices are checked and copied here, and sorted and laid out for the kernels on
    first use. A Pattern never changes.

    Args:
        rows, cols: int32 or int64 indices in any order, as tensors or as NumPy or JAX arrays. Entries at the same
            position add up.
        shape: (rows, columns), or (*batch, rows, columns) with `members`.
        members: for a batch of different patterns, the member that each entry is in, counting through the batch
            in row-major order.
    """

    def __init__(self, rows: Tensor, cols: Tensor, shape: Sequence[int], members: Tensor | None = None) -> None:
        self._set_up(rows, cols, shape, members, compressed=False, look_up=False)

    @staticmethod
    def from_elements(dofs: Tensor, n: int) -> "Pattern":
        """The n × n pattern that finite elements assemble into.

        Args:
            dofs: (elements, k), the unknowns of each element. A matrix's values are then the (elements, k, k)
                element matrices, flattened.
        """
        dofs, n = as_indices("dofs", dofs, ndim=2), check_size("n", n)
        handle = handle_from(notations.elements, [dofs], [n])
        return Pattern._holding(handle, (n, n), dofs.shape[0] * dofs.shape[1] ** 2, dofs.dtype, dofs.device)

    def _set_up(
        self, first: Any, cols: Any, shape: Sequence[int], members: Any, *, compressed: bool, look_up: bool
    ) -> None:
        given = {"crow" if compressed else "rows": first} | ({} if members is None else {"members": members})
        given, cols = {name: as_indices(name, indices) for name, indices in given.items()}, as_indices("cols", cols)
        if members is None and not look_up and isinstance(shape, (tuple, list)) and len(shape) > 2:
            raise ValueError(f"shape must be (rows, columns) unless `members` is given, got {tuple(shape)}")
        shape = check_shape(shape) if members is None else check_batch_shape(shape)
        for name, indices in given.items():
            if indices.device != cols.device:
                raise ValueError(f"{name} is on {indices.device} but cols is on {cols.device}")
            if not compressed and indices.shape != cols.shape:
                raise ValueError(f"{name} has {indices.shape[0]} entries but cols has {cols.shape[0]}")
        first = given["crow" if compressed else "rows"]
        if members is None:
            notation = notations.compressed if compressed else notations.coordinates
            handle = handle_from(notation, [first, cols], shape, look_up=look_up)
        else:
            sizes = math.prod(shape[:-2]), *shape[-2:]
            handle = handle_from(notations.member_coordinates, [given["members"], first, cols], sizes, look_up=look_up)
        self._hold(handle, shape, cols.shape[0], torch.promote_types(first.dtype, cols.dtype), cols.device)

    def _hold(
        self,
        handle: Tensor,
        shape: Sequence[int],
        entries: int,
        index_dtype: torch.dtype,
        device: torch.device,
        is_transposed: bool = False,
    ) -> "Pattern":
        # All that torch.compile sees of a pattern is here: the structure itself stays behind the handle.
        self._handle, self._is_transposed, self._entries = handle, is_transposed, entries
        self._batch, self._shape = tuple(shape[:-2]), (shape[-2], shape[-1])
        self._index_dtype, self._device = index_dtype, device
        return self

    @staticmethod
    def _holding(*fields: Any) -> "Pattern":
        return Pattern.__new__(Pattern)._hold(*fields)

    @staticmethod
    def _recognised(
        first: Any, cols: Any, shape: Sequence[int], members: Any = None, *, compressed: bool = False
    ) -> "Pattern":
        """A pattern that shares its analysis with a recent one that has the same indices."""
        pattern = Pattern.__new__(Pattern)
        pattern._set_up(first, cols, shape, members, compressed=compressed, look_up=True)
        return pattern

    @staticmethod
    def _around(structure: Structure, index_dtype: torch.dtype, shape: Sequence[int] | None = None) -> "Pattern":
        """Without a shape, a block-diagonal structure is taken as one matrix."""
        fields = shape or structure.shape, structure.entries, index_dtype, structure.rows.device
        return Pattern._holding(handle_for(structure), *fields)

    def _transposed(self) -> "Pattern":
        shape = *self._batch, self._shape[1], self._shape[0]
        fields = shape, self._entries, self._index_dtype, self._device, not self._is_transposed
        return Pattern._holding(self._handle, *fields)

    @property
    def shape(self) -> torch.Size:
        """(rows, columns), with the batch in front if its members have patterns of their own."""
        return torch.Size(self._batch + self._shape)

    @property
    def nnz(self) -> int:
        """The number of entries as given, duplicates included: the length of a matrix's values."""
        return self._entries

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def rows(self) -> Tensor:
        """A copy of the row indices, in the order and dtype given."""
        return self._indices()[1].to(self._index_dtype, copy=True)

    @property
    def cols(self) -> Tensor:
        """A copy of the column indices, in the order and dtype given."""
        return self._indices()[2].to(self._index_dtype, copy=True)

    @property
    def members(self) -> Tensor | None:
        """The member that each entry is in, counting through the batch in row-major order. None without a batch."""
        members = self._indices()[0]
        return None if members is None else members.long()

    def to(self, device: torch.device | str | int) -> "Pattern":
        if torch.empty(0, device=device).device == self._device:
            return self
        members = None if self.members is None else self.members.to(device)
        return Pattern._recognised(self.rows.to(device), self.cols.to(device), self.shape, members)

    def _is(self, other: "Pattern") -> bool:
        """Whether the two are known to share their structure. A compiled graph knows only their handles."""
        if torch.compiler.is_compiling():
            return self._handle is other._handle and self._is_transposed == other._is_transposed
        return self._structure.by_rows is other._structure.by_rows

    def _equals(self, other: "Pattern") -> bool:
        if (self.shape, self._device) != (other.shape, other._device):
            return False
        a, b = self._structure, other._structure
        return a.by_rows is b.by_rows or (torch.equal(a.rows, b.rows) and torch.equal(a.cols, b.cols))

    def _indices(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """Members, rows and columns. Not copies."""
        if torch.compiler.is_compiling():
            rows, cols = computed(later(coordinates, self._later), (2, self._entries), torch.int64, self._device)
        else:
            rows, cols = self._structure.rows, self._structure.cols
            self._structure.by_rows.kernels.keep_for_replay(self._structure)
        return split(rows, cols, *self._shape) if self._batch else (None, rows, cols)

    @property
    def _count(self) -> int:
        """The number of members."""
        return math.prod(self._batch)

    @cached_property
    def _structure(self) -> Structure:
        return oriented(resolve(self._handle), self._is_transposed)

    @property
    def _later(self) -> Expression:
        """The structure, when a compiled graph runs."""
        return later(oriented, behind(self._handle), self._is_transposed)

    def _stand_in(self, backend: str = NATIVE) -> Expression:
        """The structure, while a graph is traced."""
        shape = self._count * self._shape[0], self._count * self._shape[1]
        return now(TracedStructure, self._handle, self._is_transposed, shape, self._entries, backend)

    def _broadcast_to(self, batch: Sequence[int]) -> "Pattern":
        """Whole copies of the entries, one after another, for the members that broadcasting adds."""
        if tuple(batch) == self._batch:
            return self
        shape = *batch, *self._shape
        own = (1,) * (len(batch) - len(self._batch)) + self._batch
        copies = math.prod([size for size, had in zip(batch, own, strict=True) if had == 1])
        return Pattern._derived(symbolic.broadcast, [self], shape, (*own, *shape), copies * self._entries)

    @staticmethod
    def _derived(
        operation: symbolic.Operation,
        operands: Sequence["Pattern"],
        shape: Sequence[int],
        settings: Sequence[Any],
        entries: int | None = None,
    ) -> "Pattern":
        """The pattern of a result, worked out once for these operands. Give `entries` if the shapes decide it."""
        index_dtype = torch.int64 if shape[-2] >= 2**31 or shape[-1] >= 2**31 else torch.int32
        for operand in operands:
            index_dtype = torch.promote_types(index_dtype, operand._index_dtype)
        if not torch.compiler.is_compiling():
            structure = derived.structure(operation, [operand._structure for operand in operands], settings)
            return Pattern._around(structure, index_dtype, shape)
        from .._torch import dynamo

        handle = make(later(derived.structure, function(operation), [operand._later for operand in operands], settings))
        entries = dynamo.with_a_row_for_each_entry(handle).shape[0] if entries is None else entries
        return Pattern._holding(handle, shape, entries, index_dtype, operands[0]._device)

    def _product(self, values: Tensor, x: Tensor, backend: str = NATIVE) -> Tensor:
        if torch.compiler.is_compiling():
            return traced(products.product, self._stand_in(backend), values, x)
        return products.product(structure_for(self._structure, backend), values, x)

    def _sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return traced(products.sampled_product, self._stand_in(), u, v)
        return products.sampled_product(self._structure, u, v)

    def _sampled_sparse_product(
        self, u: "Pattern", u_values: Tensor, v: "Pattern", v_values: Tensor, backend: str
    ) -> Tensor:
        if torch.compiler.is_compiling():
            patterns = now(products.ProductPatterns, *[pattern._stand_in(backend) for pattern in (self, u, v)])
            return traced(products.sampled_sparse_product, patterns, u_values, v_values)
        factors = products.ProductPatterns(*(structure_for(pattern._structure, backend) for pattern in (self, u, v)))
        return products.sampled_sparse_product(factors, u_values, v_values)

    def _resample(self, source: "Pattern", values: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return traced(resample, now(TracedResampling, self._stand_in(), source._stand_in()), values)
        return resample(Resampling(self._structure, source._structure), values)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored pattern is a call of the public constructor, so it opens in any release."""
        arguments = self.rows, self.cols, self._batch + self._shape
        return Pattern, (*arguments, self.members) if self._batch else arguments

    def __repr__(self) -> str:
        return f"Pattern(shape={self._batch + self._shape}, nnz={self._entries}, device='{self._device}')"
