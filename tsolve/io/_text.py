"""A text file as lines, whatever its compression, encoding and line ends."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_GZIP_MAGIC = b"\x1f\x8b"

# In characters. A block and the arrays made from it stay in the processor's cache.
BLOCK_SIZE = 2**17
_LONGEST_LINE = 2**24

# Gzip packs a gigabyte of blank lines into a megabyte, so the text must stay in proportion to the entries in it.
_SPARE_LINES, _LINES_PER_ENTRY = 2**20, 4
_SPARE_CHARACTERS, _CHARACTERS_PER_ENTRY = 2**25, 2**10


@contextmanager
def decoded(file: io.BufferedReader) -> Iterator[TextIO]:
    """The file's text, with "\\n" for every kind of line end."""
    try:
        data = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
        start = data.read(512)
        data.seek(0)
        if start[257:].startswith((b"ustar\0", b"ustar  \0")):
            raise ValueError("this is a tar archive: extract the .mtx file from it")
        # Comments come in any encoding. Anywhere else, a replaced character is refused like any other stray one.
        with io.TextIOWrapper(data, json.detect_encoding(start), errors="replace") as text:
            yield text
    except EOFError:
        raise ValueError("the file is truncated: its gzip stream stops before the end") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"the gzip stream is corrupt: {error}") from None


def read_line(text: TextIO) -> str:
    line = text.readline(_LONGEST_LINE)
    if len(line) == _LONGEST_LINE:
        raise ValueError(f"a line has more than {_LONGEST_LINE - 1:,} characters, so this is not Matrix Market")
    return line


def blocks(text: TextIO) -> Iterator[str]:
    """The rest of the text in runs of whole lines. A last line that lacks its line end comes on its own."""
    while block := text.read(BLOCK_SIZE) + read_line(text):
        end = block.rfind("\n") + 1
        yield from filter(None, (block[:end], block[end:]))


def check_padding(lines: int, characters: int, entries: int) -> None:
    """For the header or the body, as far as it has been read."""
    most_lines = _SPARE_LINES + _LINES_PER_ENTRY * entries
    most_characters = _SPARE_CHARACTERS + _CHARACTERS_PER_ENTRY * entries
    if lines > most_lines or characters > most_characters:
        limit = f"{most_lines:,} lines" if lines > most_lines else f"{most_characters:,} characters"
        raise ValueError(
            f"there are too many blank lines, comments or spaces: more than {limit} hold {entries:,} entries"
        )


def has_content(line: str) -> bool:
    """Whether the line is neither blank nor a comment."""
    return line.lstrip(" \t")[:1] not in ("", "\n", "%")


def malformed(number: int, line: str, problem: str) -> ValueError:
    shown = line.strip(" \t\n")
    return ValueError(f"line {number} ({shown[:80]!r}{'...' if len(shown) > 80 else ''}): {problem}")
