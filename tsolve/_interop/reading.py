"""From the arrays of a sparse format, as tensors, to a pattern with its values.

The libraries' own conversions trust the indices, so the arrays come to our checks as they are. Indices may be
borrowed, since a pattern copies them. Values are kept, so they must be the caller's own copy.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._sparse.algebra import Stored
from .._sparse.errors import PrecisionWarning
from .._sparse.indices import notations
from .._sparse.indices.validation import as_indices
from .._sparse.pattern import Pattern, handle_from

_EXACT_INTEGERS = 2**53


def check_matrix_shape(shape: Sequence[int]) -> None:
    if len(shape) < 2:
        raise ValueError(f"a matrix must have at least two dimensions, got shape {tuple(shape)}")


def from_host(array: np.ndarray) -> Tensor:
    """A copy, whatever the array's strides and byte order."""
    if array.dtype.char not in "?bBhHiIlLqQefdFD":
        raise TypeError(f"torch has no dtype for {array.dtype}: convert the matrix with .astype first")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def widened(indices: Tensor) -> Tensor:
    """Integers of any width as int32 or int64."""
    if indices.dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16):
        return indices.int()
    return indices.long() if indices.dtype in (torch.uint32, torch.uint64) else indices


def floating(values: Tensor) -> Tensor:
    return values if values.is_floating_point() or values.is_complex() else values.to(torch.float64)


def numbers(values: Tensor) -> Tensor:
    """`floating`, for values that can be looked at."""
    result = floating(values)
    if values.dtype in (torch.int64, torch.uint64) and bool((result.abs() >= _EXACT_INTEGERS).any()):
        message = "this matrix has integers of 2**53 or more, which float64 may round. Convert it first to accept that"
        warnings.warn(message, PrecisionWarning, stacklevel=1)
    return result


def stacked_pattern(indices: Tensor, shape: Sequence[int]) -> Pattern:
    """From one row of indices for each dimension. Those before the last two make a batch."""
    handle = handle_from(notations.stacked_coordinates, [indices], shape)
    return Pattern._holding(handle, shape, indices.shape[1], indices.dtype, indices.device)


def coo(values: Tensor, indices: Sequence[Tensor], shape: Sequence[int]) -> Stored:
    if len(shape) == 2:
        return Stored(Pattern._recognised(indices[0], indices[1], shape), values)
    indices = [as_indices(f"indices[{axis}]", index) for axis, index in enumerate(indices)]
    if len({len(index) for index in indices}) > 1:
        raise ValueError(f"the dimensions have different numbers of indices: {[len(index) for index in indices]}")
    return Stored(stacked_pattern(torch.stack(indices), shape), values)


def csr(values: Tensor, starts: Tensor, cols: Tensor, shape: Sequence[int]) -> Stored:
    return Stored(Pattern._recognised(starts, cols, shape, compressed=True), values)


def csc(values: Tensor, starts: Tensor, rows: Tensor, shape: Sequence[int]) -> Stored:
    return Stored(csr(values, starts, rows, shape[::-1]).pattern._transposed(), values)


def bsr(blocks: Tensor, starts: Tensor, cols: Tensor, shape: Sequence[int]) -> Stored:
    starts, cols = as_indices("crow", starts), as_indices("cols", cols)
    if blocks.ndim != 3 or len(blocks) != len(cols):
        raise ValueError(f"data has shape {tuple(blocks.shape)}, but the indices are those of {len(cols)} blocks")
    handle = handle_from(notations.blocked, [starts, cols], (*shape, *blocks.shape[1:], True))
    pattern = Pattern._holding(handle, shape, blocks.numel(), _holding(shape, cols.dtype), cols.device)
    return Stored(pattern, blocks.flatten())


def dia(diagonals: Tensor, offsets: Tensor, shape: Sequence[int]) -> Stored:
    """diagonals[d, j] belongs at (j − offsets[d], j). The format cannot tell a stored zero from a gap, so the entries
    are the nonzeros that fall inside the matrix, in row-major order."""
    offsets, (height, width) = as_indices("offsets", offsets), shape
    if diagonals.ndim != 2 or len(diagonals) != len(offsets):
        raise ValueError(f"data has shape {tuple(diagonals.shape)}, but there are {len(offsets)} offsets")
    cols, which = diagonals[:, :width].mT.nonzero().unbind(1)
    rows = cols - offsets[which]
    inside = ((rows >= 0) & (rows < height)).nonzero().squeeze(1)
    order = inside[rows[inside].argsort(stable=True)]
    rows, cols, dtype = rows[order], cols[order], _holding(shape, offsets.dtype)
    return coo(diagonals[which[order], cols], (rows.to(dtype), cols.to(dtype)), shape)


def _holding(shape: Sequence[int], dtype: torch.dtype) -> torch.dtype:
    """The index of a block or of a diagonal may fit a dtype that those of its entries do not."""
    return dtype if max(shape) <= torch.iinfo(dtype).max else torch.int64
