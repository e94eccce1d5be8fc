"""From a pattern with its values to the arrays of a sparse format, sorted and without duplicates.

They may be the matrix's own memory, so that the one copy is made by the library that will own it.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._sparse.algebra import Stored, coalesce, values_at
from .._sparse.indices import symbolic
from .._sparse.indices.members import Coordinates, split_compressed, unravel
from .._sparse.indices.notations import expand_blocks
from .._sparse.indices.structure import Structure
from .._sparse.operands import accumulator_dtype
from .._sparse.pattern import Pattern


def check_format(format: Any, formats: Sequence[str], library: str) -> None:
    if not isinstance(format, str) or format not in formats:
        raise ValueError(f"unknown {library} format {format!r}: choose from {', '.join(map(repr, formats))}")


def detached(matrix: Stored) -> Stored:
    """With values that mean what their memory says, as another library will assume."""
    return Stored(matrix.pattern, matrix.values.detach().resolve_conj().resolve_neg())


def transposed(matrix: Stored) -> Stored:
    return Stored(matrix.pattern._transposed(), matrix.values)


def coo(matrix: Stored) -> tuple[Tensor, list[Tensor]]:
    """The values of the whole batch in one row, and their indices along each dimension."""
    pattern, values = coalesce(matrix)
    members, *indices = pattern._indices()
    own = [] if members is None else unravel(members, pattern._batch)
    indices = [index.to(pattern._index_dtype) for index in (*own, *indices)]
    if values.ndim > 1:
        *outer, entries = torch.ones_like(values, dtype=torch.bool).nonzero().unbind(1)
        indices = [index.to(pattern._index_dtype) for index in outer] + [index[entries] for index in indices]
    return values.flatten(), indices


def csr(matrix: Stored) -> tuple[Tensor, Tensor, Tensor]:
    """Values, row pointers and columns."""
    pattern, values = coalesce(matrix)
    return values, *_compressed(pattern)


def bsr(matrix: Stored, down: int, across: int) -> tuple[Tensor, Tensor, Tensor]:
    """The blocks that hold an entry, filled up with zeros, and their row pointers and columns."""
    pattern, (height, width) = matrix.pattern, matrix.pattern._shape
    settings = pattern._count, down, across
    blocks = Pattern._derived(_occupied, [pattern], (*pattern._batch, height // down, width // across), settings)
    filled = Pattern._derived(_filled, [blocks], pattern.shape, settings)
    return values_at(filled, matrix).unflatten(-1, (blocks.nnz, down, across)), *_compressed(blocks)


def _occupied(entries: Structure, count: int, down: int, across: int) -> Coordinates:
    shape = entries.shape[0] // down, entries.shape[1] // across
    return symbolic.distinct(Structure.from_coordinates(entries.rows // down, entries.cols // across, shape), count)


def _filled(blocks: Structure, count: int, down: int, across: int) -> Coordinates:
    shape = blocks.shape[0] * down, blocks.shape[1] * across
    return Coordinates(*expand_blocks(blocks.rows.long(), blocks.cols.long(), (down, across)), shape, count)


def _compressed(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Row pointers and columns, with the pattern's own batch in front."""
    starts, cols = pattern._structure.by_rows.sorting.csr
    dtype = torch.promote_types(pattern._index_dtype, starts.dtype)
    if pattern._batch:
        starts, cols = split_compressed(starts, cols, pattern.shape)
    return starts.to(dtype), cols.to(dtype)


def like_scipy(matrix: Stored, library: ModuleType, format: str, copy: Callable[[Tensor], Any]) -> Any:
    """A COO, CSR or CSC array of SciPy's or CuPy's `sparse` module. Neither has half precision."""
    pattern, values = detached(matrix)
    matrix = Stored(pattern, values.to(accumulator_dtype(values.dtype)))
    if format == "coo":
        values, indices = coo(matrix)
        arrays: tuple[Any, ...] = copy(values), tuple(map(copy, indices))
    else:
        values, starts, others = csr(transposed(matrix) if format == "csc" else matrix)
        arrays = copy(values), copy(others), copy(starts)
    result = getattr(library, f"{format}_array")(arrays, shape=matrix.shape())
    result.has_canonical_format = True
    return result
