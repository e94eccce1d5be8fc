"""SciPy's .npz: a zip archive with the arrays of one sparse matrix."""

import io
import math
import zlib
from tokenize import TokenError
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from numpy.lib import format as npy

from .._sparse.matrix import SparseMatrix, as_sparse

MAGIC = b"PK"

_INTEGER_ARRAYS = ("shape", "indices", "indptr", "row", "col", "coords", "offsets")

# The most that each of NumPy's two ways of storing an array can shrink it.
_GREATEST_RATIO = {ZIP_STORED: 1, ZIP_DEFLATED: 1032}


def read(file: io.BufferedReader) -> SparseMatrix:
    from scipy.sparse import load_npz

    try:
        sizes = _checked_sizes(file)
        if "format" not in sizes:
            raise ValueError(f"this is not a file from scipy.sparse.save_npz: it holds {sorted(sizes)}")
        file.seek(0)
        A = load_npz(file)
        if A.data.size != sizes["data"]:  # SciPy has dropped the rest.
            raise ValueError(f"indptr accounts for {A.data.size:,} of the {sizes['data']:,} values")
        return _from_diagonals(A) if A.format == "dia" else as_sparse(A)
    except (BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the zip archive is truncated or corrupt: {error}") from None
    except (LookupError, TypeError, AttributeError, ArithmeticError, NotImplementedError) as error:
        # SciPy hands whatever it finds to a constructor, which fails in whichever way it happens to.
        raise ValueError(f"the arrays do not make a sparse matrix: {error}") from None


def write(file: BinaryIO, A: Any) -> None:
    from scipy.sparse import save_npz

    save_npz(file, A)


def _checked_sizes(file: io.BufferedReader) -> dict[str, int]:
    """The number of elements of each array. NumPy allocates what a header claims before it reads anything."""
    file_size = file.seek(0, io.SEEK_END)
    with ZipFile(file) as archive:
        return {m.filename.removesuffix(".npy"): _checked_size(archive, m, file_size) for m in archive.infolist()}


def _checked_size(archive: ZipFile, member: ZipInfo, file_size: int) -> int:
    name = member.filename
    is_encrypted = member.flag_bits & 1
    if not name.endswith(".npy") or is_encrypted or member.compress_type not in _GREATEST_RATIO:
        raise ValueError(f"this zip archive is not an .npz: {name!r} is not an array as NumPy stores them")
    if not 0 <= member.header_offset <= file_size - member.compress_size:
        raise BadZipFile(f"{name} lies outside the file")
    if member.file_size > _GREATEST_RATIO[member.compress_type] * member.compress_size:
        raise BadZipFile(f"it claims {member.file_size:,} bytes for {name} but holds {member.compress_size:,}")

    with archive.open(member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        try:
            shape, _, dtype = read_header(stream)
        except (SyntaxError, TokenError):
            raise BadZipFile(f"the header of {name} cannot be parsed") from None
        held = member.file_size - stream.tell()
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never loaded")
    if (claimed := math.prod(shape) * dtype.itemsize) != held:
        raise ValueError(f"the header of {name} claims {claimed:,} bytes but the archive holds {held:,}")
    if name.removesuffix(".npy") in _INTEGER_ARRAYS and dtype.kind not in "iu":  # SciPy would round them down.
        raise ValueError(f"{name} must hold integers, not {dtype}")
    return math.prod(shape)


def _from_diagonals(A: Any) -> SparseMatrix:
    """The entries keep the file's order, diagonal by diagonal, on which values that were stored apart depend."""
    from scipy.sparse import coo_array

    diagonals, cols = A.data.nonzero()
    rows = cols - A.offsets[diagonals]
    inside = (rows >= 0) & (rows < A.shape[0]) & (cols < A.shape[1])
    return as_sparse(coo_array((A.data[diagonals, cols][inside], (rows[inside], cols[inside])), shape=A.shape))
