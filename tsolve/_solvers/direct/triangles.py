"""Which systems of a batch are triangular, judged by their values, and their determinants and inverses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import resolved
from ..._kernels.portable import widen
from ..._sparse.indices import derived
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure

# The elements of one block of the inverse's columns, and the most columns.
_BLOCK_ELEMENTS, _BLOCK_COLUMNS = 2**22, 32


class _Entries(NamedTuple):
    """Of the distinct entries, in row-major order."""

    rows: Tensor
    above: Tensor
    below: Tensor
    on_diagonal: Tensor
    """Positions, where the other two are masks."""
    bounds: Tensor
    """Where each member's entries start."""


def _entries_of(structure: Structure) -> _Entries:
    (rows, cols), starts = distinct_entries(structure), structure.by_rows.sorting.csr.starts
    n = structure.shape[0] // structure.members
    return _Entries(rows, cols > rows, cols < rows, (cols == rows).nonzero().squeeze(1), starts[::n].long())


class Triangles:
    """Masks and results have the shape (copies, members). Those for a system that is not triangular mean nothing."""

    def __init__(self, structure: Structure, values: Tensor) -> None:
        self._structure, self._values, self._n = structure, values, structure.shape[0] // structure.members
        self._entries = entries = derived.once(_entries_of, structure)
        structure.by_rows.kernels.in_use(*entries)
        distinct = structure.by_rows.gather(values)
        is_nonzero = distinct != 0
        self._has_upper, self._has_lower = self._any(is_nonzero & entries.above), self._any(is_nonzero & entries.below)
        self.is_triangular = ~(self._has_upper & self._has_lower)
        self.is_finite = ~self._any(~distinct.isfinite())

        diagonals = distinct.new_zeros(len(distinct), structure.shape[0])
        diagonals[:, entries.rows[entries.on_diagonal]] = distinct[:, entries.on_diagonal]
        self.diagonals = widen(diagonals).unflatten(1, (structure.members, self._n))

    def _any(self, mask: Tensor) -> Tensor:
        if self._structure.members == 1:
            return mask.any(1, keepdim=True)
        return torch.nn.functional.pad(mask.cumsum(1), (1, 0))[:, self._entries.bounds].diff() > 0

    def logdets(self) -> Tensor:
        """Of the determinant's modulus if the matrix is real, and the principal value if it is complex."""
        log_modulus = self.diagonals.abs().log().sum(2)
        if not self.diagonals.is_complex():
            return log_modulus
        return torch.complex(log_modulus, self.diagonals.sgn().prod(2).angle())

    def transposed_inverse(self) -> Tensor:
        """A⁻ᵀ at the distinct entries. It is triangular the other way, so meets A's nonzeros only on the diagonal."""
        entries, diagonals = self._entries, self.diagonals.flatten(1)
        result = diagonals.new_zeros(len(diagonals), len(entries.rows))
        result[:, entries.on_diagonal] = diagonals[:, entries.rows[entries.on_diagonal]].reciprocal()
        self._fill_stored_zeros(result, self._has_lower & self.is_triangular, upper=True)
        self._fill_stored_zeros(result, self._has_upper & self.is_triangular, upper=False)
        return result

    def _fill_stored_zeros(self, result: Tensor, systems: Tensor, *, upper: bool) -> None:
        """Zeros that are stored in the empty triangle have derivatives too. Each of their columns takes a sweep."""
        copies = systems.any(1).nonzero().squeeze(1)
        if not len(copies) or not len(across := (self._entries.above if upper else self._entries.below).nonzero()):
            return
        structure, n, across = self._structure, self._n, across.squeeze(1)
        rows, cols = self._entries.rows[across], structure.by_rows.sorting.csr.cols[across] % n
        is_wanted, (columns, ranks) = systems[copies][:, rows // n], cols.unique(return_inverse=True)
        transposed = structure.by_cols
        schedule, values = (
            transposed.schedule(upper=upper, unit=False),
            transposed.distinct(widen(self._values[copies]))[0],
        )
        row_in_member = torch.arange(structure.shape[0], device=cols.device)[:, None] % n
        width = max(1, min(_BLOCK_COLUMNS, _BLOCK_ELEMENTS // (len(copies) * structure.shape[0])))
        for number, block in enumerate(columns.split(width)):
            identity = resolved((row_in_member == block).to(values.dtype).expand(len(copies), -1, -1))
            x, _ = transposed.kernels.substitute(schedule, values, identity)
            own = (ranks // width == number).nonzero().squeeze(1)
            at = copies[:, None], across[own]
            result[at] = x[:, rows[own], ranks[own] % width].where(is_wanted[:, own], result[at])
