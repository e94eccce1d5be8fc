"""Writing files."""

import gzip
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

import tsolve
from tsolve.io import read, write

SUFFIXES = [".mtx", ".mtx.gz", ".npz"]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
DENSE = torch.tensor([[1.0, 0.0, 2.0], [0.0, -3.0, 0.0]])
SPARSE = tsolve.as_sparse(DENSE)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def bits(values):
    return values.cpu().contiguous().view(torch.uint8).tolist()


def awkward_values(dtype):
    """Random bit patterns, which cover every exponent, and the special values."""
    limits = torch.finfo(dtype)
    noise = torch.randint(256, (8000,), dtype=torch.uint8).view(dtype.to_real())
    special = [-0.0, -0.0, math.inf, -math.inf, math.nan, 0.1, limits.max, limits.tiny * limits.eps]
    return torch.cat((noise.nan_to_num(), noise.new_tensor(special))).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_sparse_matrix_comes_back_bit_for_bit_in_its_order(tmp_path, suffix, dtype, device):
    values = awkward_values(dtype)
    rows, cols = torch.randint(20, (2, len(values)))
    path = tmp_path / f"A{suffix}"
    write(path, tsolve.SparseMatrix.from_coo(rows, cols, values, (20, 10**12)).to(device))
    A = read(path, dtype=dtype)
    assert (A.shape, A.pattern.rows.tolist(), A.pattern.cols.tolist()) == ((20, 10**12), rows.tolist(), cols.tolist())
    assert bits(A.values) == bits(values)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(-1,), (2, -1)])
def test_a_dense_tensor_comes_back_bit_for_bit(tmp_path, dtype, shape, device):
    values = awkward_values(dtype).reshape(shape)
    write(tmp_path / "x.mtx", values.to(device))
    assert bits(read(tmp_path / "x.mtx", dtype=dtype)) == bits(values)


def test_single_precision_is_exact_when_read_as_double(tmp_path):
    write(tmp_path / "A.mtx", SPARSE.with_values(torch.full((3,), 0.1)))
    assert read(tmp_path / "A.mtx").values.tolist() == [float(np.float32(0.1))] * 3


SOURCES = {
    "SparseMatrix": SPARSE,
    "with gradient": SPARSE.with_values(SPARSE.values.clone().requires_grad_()),
    "bfloat16": SPARSE.to(torch.bfloat16),
    "lazy conjugate": SPARSE.mT.to(torch.complex64).mH,
    "torch COO": DENSE.to_sparse(),
    "SciPy integers": scipy.sparse.csc_array(DENSE.long().numpy()),
    "dense": DENSE.mT.contiguous().mT.requires_grad_(),
    "dense integers": DENSE.long(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("suffix", [*SUFFIXES, ".MTX"])
def test_scipy_reads_what_was_written(tmp_path, source, suffix):
    path = tmp_path / f"A{suffix}"
    write(str(path), SOURCES[source])
    A = scipy.sparse.load_npz(path) if suffix == ".npz" else scipy.io.mmread(path, spmatrix=False)
    assert isinstance(A, np.ndarray) == (source.startswith("dense") and suffix != ".npz")
    assert scipy.sparse.coo_array(A).toarray().tolist() == DENSE.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(0, 0), (0, 2), (2, 0), (2, 3)])
@pytest.mark.parametrize("convert", [tsolve.as_sparse, torch.clone])
def test_a_matrix_without_entries_keeps_its_shape_and_dtype(tmp_path, suffix, shape, convert):
    write(tmp_path / f"A{suffix}", convert(torch.zeros(shape, dtype=torch.complex128)))
    A = read(tmp_path / f"A{suffix}")
    assert (A.shape, A.dtype) == (shape, torch.complex128)


def test_gzip_holds_the_plain_file_and_no_name_or_time(tmp_path):
    write(tmp_path / "A.mtx", SPARSE)
    write(tmp_path / "A.mtx.gz", SPARSE)
    compressed = (tmp_path / "A.mtx.gz").read_bytes()
    assert gzip.decompress(compressed) == (tmp_path / "A.mtx").read_bytes()
    assert compressed[3:8] == bytes(5)


@pytest.mark.parametrize(
    ("name", "A", "error", "cause"),
    [
        ("A.txt", SPARSE, ValueError, "must end in"),
        ("A.gz", SPARSE, ValueError, "must end in"),
        ("A.mtx", SPARSE.with_values(torch.ones(2, 3)), ValueError, "batch"),
        ("A.mtx", torch.ones(2, 2, 2), ValueError, "one vector or one matrix"),
        ("A.npz", torch.ones(2), ValueError, "two dimensions"),
        ("A.mtx", "text", TypeError, "got str"),
        ("missing/A.mtx", SPARSE, FileNotFoundError, "No such directory"),
    ],
)
def test_what_cannot_be_written_leaves_nothing_behind(tmp_path, name, A, error, cause):
    with pytest.raises(error, match=cause):
        write(tmp_path / name, A)
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "A.mtx"
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(path, SPARSE)
    assert path.read_text() == "precious"
    write(path, SPARSE, overwrite=True)
    assert read(path).to_dense().tolist() == DENSE.tolist()


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "A.mtx"
    monkeypatch.setattr(scipy.io, "mmwrite", lambda *args, **kwargs: path.write_text("precious"))
    with pytest.raises(FileExistsError):
        write(path, SPARSE)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@posix_only
def test_replacing_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "A.mtx"
    target.touch(0o600)
    link.symlink_to(target)
    write(link, DENSE, overwrite=True)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert read(target).tolist() == DENSE.tolist()


FULL_DISK = """
import pathlib, resource, sys, torch, scipy.io, tsolve.io
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    for n in (4, 20, 400):
        try:
            tsolve.io.write(path, torch.randn(n, n), overwrite=True)
        except OSError:
            print("refused")
"""


@posix_only
def test_a_full_disk_harms_nothing(tmp_path):
    for suffix in SUFFIXES:
        (tmp_path / f"A{suffix}").write_text("precious")
    assert subprocess.check_output([sys.executable, "-c", FULL_DISK, tmp_path], text=True).split() == ["refused"] * 9
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"] * 3
