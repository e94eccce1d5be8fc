"""Which systems of a batch are triangular, judged by their values, and their diagonals and inverses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import resolved
from ..._kernels.portable import widen
from ..._sparse.indices import derived
from ..._sparse.indices.members import any_entry
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure

# The elements of one block of the inverse's columns, and the most columns.
_BLOCK_ELEMENTS, _BLOCK_COLUMNS = 2**22, 32


class _Positions(NamedTuple):
    """Of the distinct entries, in row-major order."""

    rows: Tensor
    above: Tensor
    below: Tensor
    on_diagonal: Tensor
    """Positions, where the other two are masks."""


def _positions_of(structure: Structure) -> _Positions:
    rows, cols = distinct_entries(structure)
    return _Positions(rows, cols > rows, cols < rows, (cols == rows).nonzero().squeeze(1))


class Triangles:
    """One set of values, for one call of `logdet`. Results for a system that is not triangular mean nothing."""

    def __init__(self, structure: Structure, values: Tensor) -> None:
        self._structure, self._values, self._n = structure, values, structure.n
        self._entries = entries = derived.once(_positions_of, structure)
        structure.by_rows.kernels.in_use(*entries)
        distinct = structure.by_rows.gather(values)
        is_nonzero = distinct != 0
        self._has_upper = any_entry(structure, is_nonzero & entries.above)
        self._has_lower = any_entry(structure, is_nonzero & entries.below)
        self.is_triangular = ~(self._has_upper & self._has_lower)
        self.is_finite = ~any_entry(structure, ~distinct.isfinite())

        diagonals = distinct.new_zeros(len(distinct), structure.shape[0])
        diagonals[:, entries.rows[entries.on_diagonal]] = distinct[:, entries.on_diagonal]
        self.diagonals = widen(diagonals).view(-1, self._n)

    def transposed_inverse(self) -> Tensor:
        """A⁻ᵀ at the distinct entries. It is triangular the other way, so meets A's nonzeros only on the diagonal."""
        entries, diagonals = self._entries, self.diagonals.view(len(self._values), -1)
        result = diagonals.new_zeros(len(diagonals), len(entries.rows))
        result[:, entries.on_diagonal] = diagonals[:, entries.rows[entries.on_diagonal]].reciprocal()
        self._fill_stored_zeros(result, self._has_lower & self.is_triangular, upper=True)
        self._fill_stored_zeros(result, self._has_upper & self.is_triangular, upper=False)
        return result

    def _fill_stored_zeros(self, result: Tensor, systems: Tensor, *, upper: bool) -> None:
        """Zeros that are stored in the empty triangle have derivatives too. Each of their columns takes a solve."""
        systems = systems.view(len(self._values), -1)
        copies = systems.any(1).nonzero().squeeze(1)
        if not len(copies) or not len(across := (self._entries.above if upper else self._entries.below).nonzero()):
            return
        structure, n, across = self._structure, self._n, across.squeeze(1)
        rows, cols = self._entries.rows[across], structure.by_rows.sorting.csr.cols[across] % n
        is_wanted, (columns, ranks) = systems[copies][:, rows // n], cols.unique(return_inverse=True)
        transposed = structure.by_cols
        schedule = transposed.schedule(upper=upper, unit=False)
        values = transposed.distinct(widen(self._values[copies]))[0]
        row_in_member = torch.arange(structure.shape[0], device=cols.device)[:, None] % n
        width = max(1, min(_BLOCK_COLUMNS, _BLOCK_ELEMENTS // (len(copies) * structure.shape[0])))
        for number, block in enumerate(columns.split(width)):
            identity = resolved((row_in_member == block).to(values.dtype).expand(len(copies), -1, -1))
            x, _ = transposed.kernels.substitute(schedule, values, identity)
            own = (ranks // width == number).nonzero().squeeze(1)
            at = copies[:, None], across[own]
            result[at] = x[:, rows[own], ranks[own] % width].where(is_wanted[:, own], result[at])
