"""Check that the body of a Matrix Market file is what its header says, in constant memory.

SciPy reads as much of a number as it understands and skips the rest of the line, so that "1,5" and "1 5" both
give 1. Every line must therefore be matched against the grammar, but to do so one by one would take several
times as long as reading them. Whether a line is well formed depends only on its outline, in which each run of
digits is a single 0, and a million lines have only a handful of outlines between them.
"""

import re
from typing import TextIO

import numpy as np

from ._header import Header
from ._text import blocks, check_padding, has_content, malformed

_INDEX = r"\+?[0-9]+"
_INTEGER = r"[+-]?[0-9]+"
_REAL = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[ed][+-]?[0-9]+)?|inf|infinity|nan)"

# What is well formed but beyond SciPy: blank lines, comments, D exponents and a plus sign before a number.
_UNUSUAL = re.compile(r"^[ \t]*$|[%dD]|(?<![eE])\+")


def check_body(text: TextIO, header: Header) -> set[int]:
    """Returns the numbers of the blocks that must be simplified before SciPy can read them."""
    entry = _entry_grammar(header)
    unusual, entries, characters, first_line, previous = set(), 0, 0, header.lines + 1, ""
    for number, block in enumerate(blocks(text)):
        outlines = _outlines(block)
        distinct = [outline.decode() for outline in set(outlines)]
        skipped = {outline.encode() for outline in distinct if not has_content(outline)}
        entries += sum(outline not in skipped for outline in outlines) if skipped else len(outlines)
        if entries > header.entries or not all(map(entry.fullmatch, filter(has_content, distinct))):
            raise _first_fault(block, first_line, entries, header)
        if not block.endswith("\n") and has_content(block) and _is_cut_short(block, previous):
            problem = "its last number is shorter than those before it. If it is complete, add a line end"
            raise malformed(first_line, block, f"the file looks truncated: {problem}")
        if any(map(_UNUSUAL.search, distinct)):
            unusual.add(number)
        characters, first_line, previous = characters + len(block), first_line + len(outlines), block
        check_padding(first_line - header.lines - 1, characters, entries)
    if entries < header.entries:
        claim = f"the header claims {header.entries:,} entries but the file holds {entries:,}"
        raise ValueError(f"{claim}: it is truncated, or the header is wrong")
    return unusual


def _entry_grammar(header: Header) -> re.Pattern[str]:
    number = _INTEGER if header.field == "integer" else _REAL
    words = [_INDEX] * header.indices_per_entry + [number] * header.numbers_per_value
    return re.compile(r"[ \t]*" + r"[ \t]+".join(words) + r"[ \t]*", re.IGNORECASE | re.ASCII)


def _outlines(block: str) -> list[bytes]:
    """Each line, with every run of digits reduced to one 0."""
    codes = np.frombuffer(block.encode("ascii", errors="replace"), np.uint8)
    is_kept = codes - ord("0") > 9  # All but the digits, since smaller codes wrap around.
    is_kept[:-1] |= is_kept[1:].copy()  # And the last digit of each run.
    is_kept[-1] = not block.endswith("\n")
    outlines = codes.compress(is_kept)
    digits = outlines - ord("0")
    return (outlines - digits * (digits <= 9)).tobytes().split(b"\n")


def _first_fault(block: str, first_line: int, entries_at_end: int, header: Header) -> ValueError:
    entry = _entry_grammar(header)
    lines = [(number, line) for number, line in enumerate(block.split("\n"), first_line) if has_content(line)]
    for count, (number, line) in enumerate(lines, entries_at_end - len(lines) + 1):
        if not entry.fullmatch(line):
            # The line is the start of an entry if one of these completes it.
            endings = (digit + " 0" * words for digit in ("", "0") for words in range(4))
            is_cut = not block.endswith("\n") and any(entry.fullmatch(line + ending) for ending in endings)
            problem = "the file is truncated in the middle of an entry" if is_cut else _explain(line, header)
            return malformed(number, line, problem)
        if count > header.entries:
            return malformed(number, line, f"there are more entries than the {header.entries:,} that the header claims")
    raise AssertionError("a line and its outline match the same grammar")


def _explain(line: str, header: Header) -> str:
    indices = ("", "an index", "two indices")[header.indices_per_entry]
    value = {"real": "a real number", "integer": "an integer", "complex": "two real numbers"}.get(header.field)
    hint = ". Decimals take a point, and only spaces separate numbers" if "," in line else ""
    return f"expected {' and '.join(filter(None, (indices, value)))}{hint}"


def _is_cut_short(last_line: str, lines_before: str) -> bool:
    """Whether the last number is a mere beginning of the fixed format, such as %.16e, of the numbers before it.

    A cut that leaves a valid number shows in no other way, and complete files too may lack the last line end.
    """

    def after_point(line: str) -> str:
        return re.sub("[0-9]", "0", line.split()[-1].partition(".")[2].replace("+", "-"))

    before = [after_point(line) for line in lines_before.split("\n")[-100:] if has_content(line)]
    last = after_point(last_line)
    # A few short decimals of equal length are no sign of a format: people type them too.
    is_fixed = len(before) >= 2 and len(set(before)) == 1 and len(before[0]) >= 6
    return is_fixed and last != before[0] and before[0].startswith(last)
