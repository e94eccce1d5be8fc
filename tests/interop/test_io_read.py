"""Reading Matrix Market files."""

import csv
import gzip
import io
import math
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsolve
from tsolve.io import read

REAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = REAL + "% a comment\n2 3 4\n1 1 1.5e+02\n2 1 -2.5e-01\n1 3 7\n2 3 .5\n"
CLEAN_MATRIX = [[150, 0, 7], [-0.25, 0, 0.5]]


def banner(words):
    return f"%%MatrixMarket {words}\n"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("read") / "sample.mtx"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="module")
def long_file():
    """A matrix and the lines of its file, which is many blocks long."""
    A = scipy.sparse.random_array((500, 400), density=0.2, rng=0)
    entries = [f"{i + 1} {j + 1} {value:.16e}\n" for i, j, value in zip(A.row, A.col, A.data, strict=True)]
    return A.toarray().tolist(), [REAL, f"500 400 {A.nnz}\n", *entries]


SPELLINGS = {
    "clean": CLEAN,
    "gzip under a plain name": gzip.compress(CLEAN.encode()),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \t\n"),
    "fortran": CLEAN.replace("e+", "D+").replace("e-", "d-"),
    "plus signs": CLEAN.replace("1 3 7", "+1 +3 +7"),
    "tabs and indentation": CLEAN.replace(" ", "\t ").replace("\n", " \n  "),
    "no last line end": CLEAN[:-1],
    "a space for the last line end": CLEAN[:-1] + " ",
    "comments among the entries": CLEAN.replace("1 3 7", "% 1 2 3 ∂\n1 3 7") + "% end",
    "latin-1 comment": CLEAN.replace("a comment", "Müller\x85").encode("latin-1"),
    "all at once": gzip.compress(CLEAN.replace("e+", "d+").upper().replace("\n", "\r\n\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_matter(saved, spelling):
    A = read(saved(SPELLINGS[spelling]))
    assert isinstance(A, tsolve.SparseMatrix) and A.dtype == torch.float64
    assert A.to_dense().tolist() == CLEAN_MATRIX


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("matrix coordinate integer general", "1 2 1\n1 2 -3\n", [[0, -3]]),
        ("matrix coordinate integer general", f"1 1 1\n1 1 {2**64}\n", [[2.0**64]]),
        ("matrix coordinate integer skew-symmetric", f"2 2 1\n2 1 {-(2**63)}\n", [[0, 2**63], [-(2**63), 0]]),
        ("matrix coordinate pattern symmetric", "2 2 2\n1 1\n2 1\n", [[1, 1], [1, 0]]),
        ("matrix coordinate real general", "1 1 2\n1 1 1\n1 1 2\n", [[3]]),
        ("matrix coordinate real general", "1 2 2\n1 1 -INF\n1 2 Infinity\n", [[-math.inf, math.inf]]),
        ("matrix coordinate real general", "0 0 0\n", []),
        ("matrix coordinate real general", "1 2 0", [[0, 0]]),
        ("matrix coordinate real symmetric", "2 2 1\n1 2 5\n", [[0, 5], [5, 0]]),
        ("matrix coordinate real symmetric", "3 3 3\n1 2 5\n3 1 1\n3 1 1\n", [[0, 5, 2], [5, 0, 0], [2, 0, 0]]),
        ("matrix coordinate complex symmetric", "2 2 1\n2 1 1 2\n", [[0, 1 + 2j], [1 + 2j, 0]]),
        ("matrix coordinate complex hermitian", "2 2 1\n2 1 1D0 2D0\n", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("matrix array real general", "2 2\n1\n\n2\n3\n4D1\n", [[1, 3], [2, 40]]),
        ("matrix array integer general", "2 1\n1\n2\n", [1, 2]),
        ("matrix array real general", "1 2\n1\n2\n", [[1, 2]]),
        ("matrix array real general", "0 2\n", []),
        ("matrix array real symmetric", "3 3\n1\n2\n3\n4\n5\n6\n", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("matrix array real skew-symmetric", "2 2\n3\n", [[0, -3], [3, 0]]),
        ("matrix array complex hermitian", "2 2\n1 0\n2 1\n3 0\n", [[1, 2 - 1j], [2 + 1j, 3]]),
        ("vector array real general", "2\n1\n2\n", [1, 2]),
        ("vector coordinate complex general", "3 3\n3 1 1\n1 2 0\n3 1 0\n", [2, 0, 2 + 1j]),
        ("vector coordinate pattern general", "2 1\n2\n", [0, 1]),
    ],
)
def test_every_kind_of_file(saved, kind, body, expected):
    A = read(saved(banner(kind) + body))
    assert isinstance(A, tsolve.SparseMatrix if kind.startswith("matrix coordinate") else torch.Tensor)
    assert A.dtype == (torch.complex128 if "complex" in kind else torch.float64)
    assert A.to_dense().tolist() == expected


FIXED_FORMAT = REAL + "3 3 3\n1 1 1.250000e+00\n2 2 -2.500000e-01\n3 3 1.250000e-10\n"
MALFORMED = [
    ("", "empty"),
    ("1 1 1\n", "line 1 .* neither a Matrix Market file nor an .npz"),
    (bytes(range(256)), "neither a Matrix Market file"),
    (banner("matrix coordinate real"), "must name object, format, field, symmetry"),
    (banner("matrix coordinate quaternion general"), "the field must be one of"),
    (banner("matrix array pattern general") + "1 1\n", "a pattern has no values"),
    (REAL + "% only a comment\n", "truncated"),
    (REAL + "2 2\n", "line 2 .* rows, columns, entries"),
    (REAL + "2 -2 0\n", "whole numbers"),
    (REAL + f"{2**63} 2 0\n", "64 bits"),
    (REAL + "2 2 2\n1 1 1\n", "claims 2 entries but the file holds 1: it is truncated"),
    (REAL + "2 2 1\n1 1 1\n\n2 2 1\n", "line 5 .* more entries than the 1"),
    (REAL + "2 2 1\n1 1 1,5\n", r"line 3 \('1 1 1,5'\).* Decimals take a point"),
    (REAL + "2 2 1\n1 1 1 5\n", "line 3 .* expected two indices and a real number"),
    (REAL + "2 2 1\n1 1.5\n", "line 3 .* expected two indices"),
    (REAL + "2 2 1\n1 1 1\0\n", "line 3"),
    (REAL + "2 2 1\n1 1 1.5-100\n", "line 3"),
    (REAL + "2 2 1\n1 1 −1\n", "line 3"),
    (REAL + "2 2 1\n1 1 1e", "truncated in the middle of an entry"),
    (REAL + "2 2 2\n1 1 inf\n% note\n2 2 1D400\n", "line 5 .* too large for float64"),
    (REAL + "% note\n2 3 2\n\n1 1 1\n0 1 1\n", "line 6 .* out of range: they run from 1 to 2 and from 1 to 3"),
    (REAL + "2 2 1\n1 3 1\n", "line 3 .* out of range"),
    (REAL + f"2 2 1\n{2**32 + 1} 1 1\n", "line 3 .* out of range"),
    (REAL + f"2 2 1\n1 {2**64 + 1} 1\n", "line 3 .* out of range"),
    (banner("vector coordinate real general") + "2 1\n3 1\n", "line 3 .* from 1 to 2$"),
    (banner("matrix coordinate integer general") + "1 1 1\n1 1 1.5\n", "and an integer"),
    (banner("matrix coordinate pattern general") + "1 1 1\n1 1 2\n", "expected two indices$"),
    (banner("matrix coordinate complex general") + "1 1 1\n1 1 2\n", "two real numbers"),
    (banner("matrix coordinate real symmetric") + "3 2 1\n2 1 1\n", "must be square"),
    (banner("matrix coordinate real symmetric") + "2 2 3\n2 1 1\n1 1 1\n1 2 1\n", "line 5 .* in both"),
    (banner("matrix array real symmetric") + "2 2\n1\n2\n", "claims 3 entries but the file holds 2"),
    (banner("matrix array real general") + "2 2\n1 2\n3 4\n", "line 3 .* expected a real number"),
    (gzip.compress(CLEAN.encode())[:-8] + bytes(8), "gzip stream is corrupt"),
]


@pytest.mark.parametrize(("content", "cause"), MALFORMED, ids=[cause for _, cause in MALFORMED])
def test_a_malformed_file_is_refused_with_its_name_and_the_cause(saved, content, cause):
    with pytest.raises(ValueError, match=f"sample.mtx: .*{cause}"):
        read(saved(content))


@given(st.text("0123456789+-.eD, ", min_size=1, max_size=7))
def test_a_value_is_read_as_python_reads_it_or_refused(saved, word):
    path = saved(f"{REAL}1 1 1\n1 1 {word}\n")
    try:
        expected = float(word.replace("D", "e"))
    except ValueError:
        expected = math.inf
    if math.isinf(expected):
        with pytest.raises(ValueError, match="line 3"):
            read(path)
    else:
        assert read(path).values.tolist() == [expected]


@pytest.mark.parametrize("whole", [FIXED_FORMAT[:-1].encode(), gzip.compress(CLEAN.encode())], ids=["text", "gzip"])
def test_a_cut_at_any_byte_is_noticed(saved, whole):
    assert read(saved(whole)).pattern.nnz >= 3
    for length in range(len("%%MatrixMarket"), len(whole)):
        with pytest.raises(ValueError, match="truncated"):
            read(saved(whole[:length]))


@pytest.mark.parametrize(
    "content",
    [
        REAL + f"10 10 {10**9}\n1 1 1\n",
        gzip.compress(f"{REAL}10 10 {10**15}\n1 1 1\n".encode()),
        banner("matrix array real general") + "100000 100000\n1\n",
        banner("vector coordinate real general") + f"{10**9} 1\n1 1\n",
    ],
    ids=["coordinate", "gzip", "array", "vector"],
)
def test_a_boastful_header_allocates_nothing(saved, content):
    path = saved(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the header claims"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_sparse_matrix_may_have_any_shape(saved):
    n = 10**15
    A = read(saved(banner("matrix coordinate real symmetric") + f"{n} {n} 2\n{n} 1 2\n1 2 3\n"))
    assert A.shape == (n, n)
    assert (A.pattern.rows.tolist(), A.values.tolist()) == ([n - 1, 0, 0, 1], [2, 3, 2, 3])


def test_an_endless_line_is_refused(saved):
    with pytest.raises(ValueError, match="a line has more than"):
        read(saved(gzip.compress(f"{REAL}1 1 1\n".encode() + bytes(2**25))))


def test_a_tar_archive_is_named_as_such(saved):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(saved(CLEAN), "sample/sample.mtx")
    with pytest.raises(ValueError, match="tar archive: extract"):
        read(saved(archive.getvalue()))


def test_oddities_deep_in_a_long_file(saved, long_file):
    expected, lines = long_file
    lines = [*lines[:30_000], "\n% halfway\n" + lines[30_000].replace("e", "D"), *lines[30_001:]]
    assert read(saved("".join(lines).replace("\n", "\r\n"))).to_dense().tolist() == expected


@pytest.mark.parametrize("fault", ["1 1 1,5\n", "501 1 1\n", "1 1 1e999\n"])
def test_faults_deep_in_a_long_file_are_placed(saved, long_file, fault):
    _, lines = long_file
    with pytest.raises(ValueError, match=f"line 30002 \\('{fault.strip()}'\\)"):
        read(saved("".join([*lines[:10], "\n", *lines[10:30_000], fault, *lines[30_001:]])))


def test_dtype_and_device(saved, device):
    A = read(str(saved(CLEAN)), dtype=torch.complex64, device=device)
    assert (A.dtype, A.device.type, A.to_dense().tolist()) == (torch.complex64, device.type, CLEAN_MATRIX)
    b = read(saved(banner("vector array real general") + "1\n2\n"), dtype=torch.float32, device=device)
    assert (b.dtype, b.device.type, b.tolist()) == (torch.float32, device.type, [2])


def test_a_dtype_that_cannot_hold_the_values_is_refused(saved):
    with pytest.raises(TypeError, match="floating-point or complex"):
        read(saved(CLEAN), dtype=torch.int64)
    with pytest.raises(ValueError, match=r"1e\+300 is too large for torch.float32"):
        read(saved(REAL + "1 1 1\n1 1 1e300\n"), dtype=torch.float32)
    with pytest.raises(ValueError, match="imaginary parts"):
        read(saved(banner("vector array complex general") + "1\n1 1\n"), dtype=torch.float64)


def test_importing_does_not_import_scipy():
    code = "import sys, tsolve.io; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_public_format_samples(data):
    identity = np.eye(3).tolist()
    written_out = {
        "vector_coordinate.mtx": [101, 202, 0, 404],
        "permissive_banner_leading_spaces_eye3.mtx": identity,
        "permissive_banner_one_percent_eye3.mtx": identity,
        "permissive_lines_indented.mtx": [[1]],
    }
    paths = sorted((data / "matrix-market").glob("*.mtx"))
    assert paths
    for path in paths:
        expected = written_out.get(path.name)
        if expected is None:
            expected = scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray().tolist()
        assert read(path).to_dense().tolist() == expected, path.name


def test_the_collection_agrees_with_its_index_and_with_scipy(data):
    rows = list(csv.DictReader((data / "matrices" / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))
    assert rows
    for row in rows:
        path = data / "matrices" / f"{row['name']}.mtx.gz"
        A = read(path).to_scipy()
        assert (*A.shape, A.count_nonzero()) == (int(row["rows"]), int(row["cols"]), int(row["nonzeros"])), path.name
        assert (scipy.io.mmread(path, spmatrix=False).tocsr() != A).nnz == 0, path.name
