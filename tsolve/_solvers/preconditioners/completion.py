"""Patterns with a whole diagonal, with the int32 indices that the preconditioners take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure


def narrow_structure(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Structure:
    return check_narrow(Structure.from_coordinates(rows, cols, shape))


def sorted_structure(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Structure:
    return check_narrow(Structure.from_sorted(rows, cols, shape))


def check_narrow(structure: Structure) -> Structure:
    if structure.rows.dtype != torch.int32:
        raise ValueError("of the built-in preconditioners, only 'jacobi' can have 2³¹ rows or entries")
    return structure


class Completion(NamedTuple):
    """A pattern in row-major order with a whole diagonal, whose entries come from another's."""

    structure: Structure
    sources: Tensor | None
    """For each entry, its place among the other's values, or one past their end for a zero. None if that is its own."""
    diagonal: Tensor

    def values_from(self, values: Tensor) -> Tensor:
        if self.sources is None:
            return values
        return self.structure.by_rows.take(torch.nn.functional.pad(values, (0, 1)), self.sources)


def completed(rows: Tensor, cols: Tensor, sources: Tensor, n: int, entries: int) -> Completion:
    """Distinct positions, whose values are at `sources` among that many entries, and the diagonal that they lack."""
    is_missing = torch.ones(n, dtype=torch.bool, device=rows.device)
    is_missing[rows[rows == cols]] = False
    missing = is_missing.nonzero().squeeze(1).to(rows.dtype)
    structure = narrow_structure(torch.cat((rows, missing)), torch.cat((cols, missing)), (n, n))
    order = structure.by_rows.sorting.order
    if order is not None or len(missing):
        sources = torch.cat((sources, sources.new_full(missing.shape, entries)))
        sources = sources if order is None else sources[order]
        structure = narrow_structure(*distinct_entries(structure), (n, n))
    is_same = len(sources) == entries and order is None and not len(missing)
    return Completion(structure, None if is_same else sources, diagonal_of(structure))


def whole_diagonal(structure: Structure) -> Completion:
    rows, cols = distinct_entries(structure)
    every_entry = torch.arange(len(cols), dtype=cols.dtype, device=cols.device)
    return completed(rows, cols, every_entry, structure.shape[0], len(cols))


def diagonal_of(structure: Structure) -> Tensor:
    return (structure.rows == structure.cols).nonzero().squeeze(1).int()


def reciprocal_or_zero(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(0, 0, 0)
