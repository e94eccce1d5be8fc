"""Files that would take endless time or memory to read."""

import bz2
import gzip
import lzma

import pytest

import tsolve

BANNER, SIZES, ENTRY = b"%%MatrixMarket matrix coordinate real general\n", b"2 2 2\n", b"1 1 1\n"


@pytest.mark.parametrize(
    ("start", "padding"),
    [
        (b"", b"\n"),
        (BANNER, b"%\n"),
        (BANNER, b" " * 2**16 + b"\n"),
        (BANNER + SIZES, b"\n"),
        (BANNER + SIZES + ENTRY, b"%" * 2**16 + b"\n"),
        (BANNER + SIZES + 2 * ENTRY, b"\t\r"),
        (BANNER + b"2 2 99999999\n", b" " * 2**16 + ENTRY),
    ],
    ids=["before", "comments", "spaces", "body", "long comments", "after", "indented entries"],
)
def test_a_file_of_endless_padding_is_refused(start, padding, tmp_path):
    """The stream ends in damage, so a reader that went through all of it would name another cause."""
    path = tmp_path / "endless.mtx.gz"
    path.write_bytes(gzip.compress(start) + 40 * gzip.compress(padding * (2**20 // len(padding))) + b"damage")
    with pytest.raises(ValueError, match="too many blank lines, comments or spaces"):
        tsolve.io.read(path)


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, lambda text: gzip.compress(gzip.compress(text))])
def test_no_other_compression_is_unpacked(compress, tmp_path):
    (path := tmp_path / "packed.mtx").write_bytes(compress(BANNER + SIZES + b"\n" * 1000))
    with pytest.raises(ValueError, match="line 1 "):
        tsolve.io.read(path)


def test_the_limits_on_lines_and_characters_grow_with_the_entries(tmp_path):
    path, count = tmp_path / "long.mtx", 1_100_000
    path.write_bytes(BANNER + b"2 2 %d\n" % count + b"1 1 1.000000000000000000000000000\n" * count)
    assert tsolve.io.read(path).values.sum() == count
