"""The entries of a Matrix Market file, converted by SciPy."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np

from ._header import Header, read_header
from ._syntax import check_body
from ._text import BLOCK_SIZE, blocks, has_content, malformed

_BLANK_OR_COMMENT = re.compile(r"\n[ \t]*(?:%.*)?(?=\n)")
_WITHOUT_D = bytes.maketrans(b"dD", b"ee")


class Entries(NamedTuple):
    """Indices count from 0. Those that a file does not list are 0: a vector's rows, and both in an array."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray


def read_entries(text: TextIO, header: Header) -> Entries:
    """The entries as they are listed. The text is read twice, so that nothing is allocated for a malformed file."""
    from scipy.io import mmread

    unusual_blocks = check_body(text, header)
    stream = io.BufferedReader(_Stream(_as_coordinate_file(text, header, unusual_blocks)), BLOCK_SIZE)
    try:
        listed = mmread(stream, spmatrix=False)
    except (ValueError, OverflowError) as error:
        # The syntax is right, so only an index can be wrong.
        if (place := re.match(r"Line (\d+): .*out of (bounds|range)", str(error))) is None:
            raise
        limits = " and ".join(f"from 1 to {size}" for size in header.shape)
        raise fault_at(text, int(place[1]) - 3, f"an index is out of range: they run {limits}") from None
    _check_overflow(text, header, listed.data)
    return Entries(listed.row, listed.col, listed.data)


def fault_at(text: TextIO, entry: int, problem: str) -> ValueError:
    """An error that names the line of an entry, counted from 0."""
    return malformed(*next(_lines_of(text, {entry})), problem)


def _lines_of(text: TextIO, entries: set[int]) -> Iterator[tuple[int, str]]:
    lines = enumerate(text, _rewind_to_body(text).lines + 1)
    listed = ((number, line) for number, line in lines if has_content(line))
    return (numbered for entry, numbered in enumerate(listed) if entry in entries)


def _rewind_to_body(text: TextIO) -> Header:
    text.seek(0)
    return read_header(text)


def _check_overflow(text: TextIO, header: Header, values: np.ndarray) -> None:
    """SciPy reads 1e400 as infinity, which only the text can tell from an infinity that was meant."""
    if infinite := set(np.flatnonzero(np.isinf(values)).tolist()):
        for number, line in _lines_of(text, infinite):
            words = line.lower().replace("d", "e").split()[header.indices_per_entry :]
            if any(np.isinf(float(word)) and "inf" not in word for word in words):
                raise malformed(number, line, "the value is too large for float64")


def _as_coordinate_file(text: TextIO, header: Header, unusual_blocks: set[int]) -> Iterator[bytes]:
    """The file as a general coordinate matrix with two lines of header and then one entry a line.

    That is the one kind that SciPy reads faithfully. It refuses vectors, and in arrays it drops the sign of -0 and
    crashes if there are no rows. So the indices that such files lack are filled in with 1.
    """
    rows, cols = (1, 1, *header.shape[: header.indices_per_entry])[-2:]
    field = "real" if header.field == "integer" else header.field  # Rounds large integers instead of overflowing.
    yield f"%%MatrixMarket matrix coordinate {field} general\n{rows} {cols} {header.entries}".encode()

    line_start = b"\n" + b"1 " * (2 - header.indices_per_entry)
    _rewind_to_body(text)
    for number, block in enumerate(blocks(text)):
        block = "\n" + block.removesuffix("\n")
        lines = _simplified(block) if number in unusual_blocks else block.encode()
        yield lines if line_start == b"\n" else lines.replace(b"\n", line_start)
    yield b"\n"  # SciPy crashes on a last line that ends in a space instead.


def _simplified(block: str) -> bytes:
    """Without blank lines, comments, D exponents and plus signs. Each line comes after its line end."""
    return _BLANK_OR_COMMENT.sub("", block + "\n")[:-1].encode().translate(_WITHOUT_D, delete=b"+")


class _Stream(io.RawIOBase):
    """Pieces of bytes as a file."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._current = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if size := self._current.readinto(buffer):
            return size
        self._current = io.BytesIO(next(self._pieces, b""))
        return self._current.readinto(buffer)
