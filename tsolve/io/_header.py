"""The banner and the size line of a Matrix Market file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from ._text import check_padding, has_content, malformed, read_line

_BANNER_WORDS = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": ("real", "complex", "integer", "pattern", "double", "unsigned-integer"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_FIELD_SYNONYMS = {"double": "real", "unsigned-integer": "integer"}


@dataclass(frozen=True)
class Header:
    is_array: bool
    field: str
    symmetry: str
    shape: tuple[int, ...]  # A vector has one dimension.
    entries: int  # How many the file must list.
    lines: int  # How many lines the header takes.

    @property
    def indices_per_entry(self) -> int:
        return 0 if self.is_array else len(self.shape)

    @property
    def numbers_per_value(self) -> int:
        return {"pattern": 0, "complex": 2}.get(self.field, 1)


def read_header(text: TextIO) -> Header:
    """Leaves `text` at the line after the sizes."""
    lines = _numbered_lines(text)
    banner = next(((number, line) for number, line in lines if line.strip()), None)
    if banner is None:
        raise ValueError("the file is empty")
    kind, layout, field, symmetry = _parse_banner(*banner)

    size_line = next(((number, line) for number, line in lines if has_content(line)), None)
    if size_line is None:
        raise ValueError("the file is truncated: it ends before the line with the sizes")
    dimensions = ["length"] if kind == "vector" else ["rows", "columns"]
    sizes = _parse_sizes(*size_line, dimensions if layout == "array" else [*dimensions, "entries"])
    shape = sizes[: len(dimensions)]
    if symmetry != "general" and shape != (shape[0], shape[0]):
        raise malformed(*size_line, f"a {symmetry} matrix must be square")
    entries = _array_entries(shape, symmetry) if layout == "array" else sizes[-1]
    return Header(layout == "array", field, symmetry, shape, entries, lines=size_line[0])


def _numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    characters = 0
    for number, line in enumerate(iter(lambda: read_line(text), ""), start=1):
        characters += len(line)
        check_padding(number, characters, 0)
        yield number, line


def _parse_banner(number: int, line: str) -> tuple[str, str, str, str]:
    marker, *words = line.lower().split()
    if marker not in ("%%matrixmarket", "%matrixmarket"):
        raise malformed(number, line, "expected %%MatrixMarket, so this is neither a Matrix Market file nor an .npz")
    if len(words) != len(_BANNER_WORDS):
        raise _incomplete(number, line, f"the banner must name {', '.join(_BANNER_WORDS)}")
    for word, (role, known) in zip(words, _BANNER_WORDS.items(), strict=True):
        if word not in known:
            raise _incomplete(number, line, f"the {role} must be one of {', '.join(known)}")
    kind, layout, field, symmetry = words
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise malformed(number, line, "a pattern has no values, so it can be neither an array nor skew-symmetric")
    return kind, layout, _FIELD_SYNONYMS.get(field, field), symmetry


def _parse_sizes(number: int, line: str, names: list[str]) -> tuple[int, ...]:
    words = line.split()
    if len(words) != len(names) or not all(re.fullmatch(r"\+?[0-9]{1,100}", word) for word in words):
        raise _incomplete(number, line, f"expected the sizes as whole numbers: {', '.join(names)}")
    sizes = tuple(int(word) for word in words)
    if max(sizes) >= 2**63:
        raise malformed(number, line, "the header claims a size that does not fit in 64 bits")
    return sizes


def _incomplete(number: int, line: str, problem: str) -> ValueError:
    return malformed(number, line, problem if line.endswith("\n") else f"the file is truncated: {problem}")


def _array_entries(shape: tuple[int, ...], symmetry: str) -> int:
    n = shape[0]
    if symmetry == "general":
        return n if len(shape) == 1 else n * shape[1]
    return n * (n - 1) // 2 if symmetry == "skew-symmetric" else n * (n + 1) // 2
