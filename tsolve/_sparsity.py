"""The public Pattern."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autograd import products
from ._driver.handles import handle_for, resolve
from ._pattern import recent
from ._pattern.structure import Structure
from ._pattern.validation import as_indices, check_shape


class Pattern:
    """The positions of a sparse matrix's entries, and everything that follows from them alone.

    Make one and reuse it: the indices are checked and copied here, and sorted and laid out for the kernels on
    first use. A Pattern never changes.

    Args:
        rows, cols: int32 or int64 indices, in any order. Entries at the same position add up.
        shape: (rows, columns).
    """

    def __init__(self, rows: Tensor, cols: Tensor, shape: Sequence[int]) -> None:
        self._set_up(rows, cols, shape, compressed=False, look_up=False)

    def _set_up(self, first: Any, cols: Any, shape: Sequence[int], *, compressed: bool, look_up: bool) -> None:
        name = "crow" if compressed else "rows"
        first, cols, size = as_indices(name, first), as_indices("cols", cols), check_shape(shape)
        if first.device != cols.device:
            raise ValueError(f"{name} is on {first.device} but cols is on {cols.device}")
        if not compressed and first.shape != cols.shape:
            raise ValueError(f"rows has {first.shape[0]} entries but cols has {cols.shape[0]}")
        if torch.compiler.is_compiling():
            from ._autograd import traced

            handle = traced.structure(first, cols, size[0], size[1], compressed)
        elif look_up:
            handle = handle_for((recent.from_starts if compressed else recent.from_coordinates)(first, cols, size))
        else:
            handle = handle_for(Structure.from_coordinates(first, cols, size))
        self._hold(handle, False, size, cols.shape[0], torch.promote_types(first.dtype, cols.dtype), cols.device)

    def _hold(
        self,
        handle: Tensor,
        is_transposed: bool,
        shape: tuple[int, int],
        entries: int,
        index_dtype: torch.dtype,
        device: torch.device,
    ) -> "Pattern":
        # All that torch.compile sees of a pattern is here: the structure itself stays behind the handle.
        self._handle, self._is_transposed, self._shape, self._entries = handle, is_transposed, shape, entries
        self._index_dtype, self._device = index_dtype, device
        return self

    @staticmethod
    def _recognised(first: Any, cols: Any, shape: Sequence[int], *, compressed: bool = False) -> "Pattern":
        """A pattern that shares its analysis with a recent one that has the same indices."""
        pattern = Pattern.__new__(Pattern)
        pattern._set_up(first, cols, shape, compressed=compressed, look_up=True)
        return pattern

    @staticmethod
    def _around(structure: Structure, index_dtype: torch.dtype) -> "Pattern":
        fields = structure.shape, structure.entries, index_dtype, structure.rows.device
        return Pattern.__new__(Pattern)._hold(handle_for(structure), False, *fields)

    def _transposed(self) -> "Pattern":
        fields = (self._shape[1], self._shape[0]), self._entries, self._index_dtype, self._device
        return Pattern.__new__(Pattern)._hold(self._handle, not self._is_transposed, *fields)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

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
        return self._indices(0)

    @property
    def cols(self) -> Tensor:
        """A copy of the column indices, in the order and dtype given."""
        return self._indices(1)

    def to(self, device: torch.device | str | int) -> "Pattern":
        if torch.empty(0, device=device).device == self._device:
            return self
        return Pattern._recognised(self.rows.to(device), self.cols.to(device), self._shape)

    def _equals(self, other: "Pattern") -> bool:
        a, b = self._structure, other._structure
        if (a.shape, self._device) != (b.shape, other._device):
            return False
        return a.by_rows is b.by_rows or (torch.equal(a.rows, b.rows) and torch.equal(a.cols, b.cols))

    def _indices(self, axis: int) -> Tensor:
        if torch.compiler.is_compiling():
            from ._autograd import traced

            both = traced.indices(self._handle, self._entries, self._index_dtype, self._device)
            return both[1 - axis if self._is_transposed else axis]
        return (self._structure.rows, self._structure.cols)[axis].to(self._index_dtype, copy=True)

    @property
    def _structure(self) -> Structure:
        structure = resolve(self._handle)
        return structure.transposed() if self._is_transposed else structure

    @property
    def _description(self) -> tuple[Tensor, bool, int, int, int]:
        return self._handle, self._is_transposed, self._shape[0], self._shape[1], self._entries

    def _product(self, values: Tensor, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            from ._autograd import traced

            return traced.product(self._description, values, x)
        return products.product(self._structure, values, x)

    def _sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            from ._autograd import traced

            return traced.sampled_product(self._description, u, v)
        return products.sampled_product(self._structure, u, v)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored pattern is a call of the public constructor, so it opens in any release."""
        return Pattern, (self.rows, self.cols, self._shape)

    def __repr__(self) -> str:
        return f"Pattern(shape={self._shape}, nnz={self._entries}, device='{self._device}')"
