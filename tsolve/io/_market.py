"""Matrix Market files: from the entries that are listed to the matrix that they stand for, and back.

SciPy converts the numbers, but only once the file has been checked, since it trusts what it is given.
"""

import io
from typing import Any, BinaryIO, TextIO

import numpy as np
import torch
from torch import Tensor

from .._sparse.matrix import SparseMatrix
from ._entries import Entries, fault_at, read_entries
from ._header import Header, read_header
from ._text import decoded

_MIRROR_IMAGE = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}

# A vector is returned dense, so its header alone could demand any amount of memory. It gets this much on trust
# (1 GiB of float64), and beyond that only in proportion to the entries in the file.
_TRUSTED_LENGTH = 2**27
_LENGTH_PER_ENTRY = 2**10


def read(file: io.BufferedReader) -> SparseMatrix | Tensor:
    with decoded(file) as text:
        header = read_header(text)
        entries = read_entries(text, header)
        if header.is_array:
            return torch.from_numpy(_dense_array(entries.values, header))
        if len(header.shape) == 1:
            return torch.from_numpy(_dense_vector(entries, header.shape[0]))
        if header.symmetry != "general":
            _check_listed_once(text, entries, header.symmetry)
            entries = _with_mirror_images(entries, header.symmetry)
    rows, cols, values = map(torch.from_numpy, entries)
    return SparseMatrix.from_coo(rows, cols, values, header.shape)


def write(file: BinaryIO | io.BufferedIOBase, A: Any) -> None:
    """A is a SciPy COO array or a NumPy matrix."""
    from scipy.io import mmwrite

    field = "complex" if A.dtype.kind == "c" else "real"
    if A.size == 0:  # SciPy would call it real, whatever it is.
        layout, entries = ("array", "") if isinstance(A, np.ndarray) else ("coordinate", " 0")
        file.write(f"%%MatrixMarket matrix {layout} {field} general\n{A.shape[0]} {A.shape[1]}{entries}\n".encode())
    else:
        # Naming the field makes SciPy print doubles. The shorter digits of a float32 are another number in float64.
        mmwrite(file, A, field=field, symmetry="general")


def _dense_array(values: np.ndarray, header: Header) -> np.ndarray:
    """The values run down the columns, of the lower triangle only if there is a symmetry."""
    if header.symmetry == "general":
        dense = np.ascontiguousarray(values.reshape(header.shape, order="F"))
    else:
        cols, rows = np.triu_indices(header.shape[0], k=1 if header.symmetry == "skew-symmetric" else 0)
        dense = np.zeros(header.shape, values.dtype)
        dense[cols, rows] = _MIRROR_IMAGE[header.symmetry](values)
        dense[rows, cols] = values
    return dense.ravel() if header.shape[1:] == (1,) else dense


def _dense_vector(entries: Entries, length: int) -> np.ndarray:
    if length > max(_TRUSTED_LENGTH, _LENGTH_PER_ENTRY * len(entries.values)):
        raise ValueError(
            f"the header claims a vector of length {length:,} for {len(entries.values):,} entries, which is too long "
            "to make dense. If that is right, store it as a coordinate matrix of one column"
        )
    dense = np.zeros(length, entries.values.dtype)
    np.add.at(dense, entries.cols, entries.values)
    return dense


def _check_listed_once(text: TextIO, entries: Entries, symmetry: str) -> None:
    """An entry may be in either triangle, but one that is listed in both would count twice."""
    is_upper = entries.rows < entries.cols
    if not (is_upper.any() and (entries.rows > entries.cols).any()):
        return
    low, high = np.minimum(entries.rows, entries.cols), np.maximum(entries.rows, entries.cols)
    order = np.lexsort((low, high))
    is_repeat = (np.diff(low[order]) == 0) & (np.diff(high[order]) == 0) & np.diff(is_upper[order])
    if is_repeat.any():
        problem = f"a {symmetry} file lists one triangle, but this entry is in both. Is the matrix 'general'?"
        raise fault_at(text, int(order[1:][is_repeat].min()), problem)


def _with_mirror_images(entries: Entries, symmetry: str) -> Entries:
    rows, cols, values = entries
    off_diagonal = rows != cols
    images = cols[off_diagonal], rows[off_diagonal], _MIRROR_IMAGE[symmetry](values[off_diagonal])
    return Entries(*(np.concatenate(halves) for halves in zip(entries, images, strict=True)))
