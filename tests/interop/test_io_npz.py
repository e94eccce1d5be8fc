"""Reading SciPy's .npz files."""

import io
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch

from tsolve.io import read

DENSE = np.array([[1, 0, 2, 0, 0, 7], [0, 3, 0, 0, 0, 0], [4, 0, 5, 0, 0, 0], [0, 0, 0, 6, 0, 0]])
CSR = {"format": "csr", "shape": [2, 2], "data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2]}
COO = {"format": "coo", "shape": [2, 2], "data": [1.0, 2.0], "row": [0, 1], "col": [0, 1]}
BSR = {**CSR, "format": "bsr", "data": [[[1.0]], [[2.0]]]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sample.npz"


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize(
    ("stored", "dtype"), [("i1", torch.float64), ("f4", torch.float32), ("c16", torch.complex128)], ids=str
)
@pytest.mark.parametrize("compressed", [False, True])
def test_every_format_of_scipy_under_any_name(path, layout, stored, dtype, compressed):
    A = scipy.sparse.coo_array(DENSE.astype(stored))
    scipy.sparse.save_npz(path, A.tobsr((2, 2)) if layout == "bsr" else A.asformat(layout), compressed)
    A = read(path.rename(path.with_suffix(".mtx")))
    assert (A.dtype, A.to_dense().tolist()) == (dtype, DENSE.tolist())


@pytest.mark.parametrize("arrays", [COO, {"format": "dia", "data": [[1.0, 2.0]], "offsets": [0]}])
def test_a_huge_shape_allocates_nothing(path, arrays):
    np.savez(path, **{**arrays, "shape": [10**15, 10**15]})
    A = read(path)
    assert (A.shape, A.pattern.rows.tolist(), A.values.tolist()) == ((10**15, 10**15), [0, 1], [1, 2])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": [1.0]}, "not a file from scipy.sparse.save_npz"),
        ({**CSR, "data": np.array([1.0, None])}, "pickled"),
        ({**CSR, "data": ["a", "b"]}, "dtype|sparse matrix"),
        ({**CSR, "format": "lil"}, "lil"),
        ({**CSR, "format": 3}, "do not make a sparse matrix"),
        ({**CSR, "format": "coo"}, "row"),
        ({**CSR, "indices": [0, 2]}, "out of range"),
        ({**CSR, "indices": [0, -1]}, "negative"),
        ({**CSR, "indices": [0, 2**32]}, "out of range"),
        ({**CSR, "indices": [0, 0.5]}, "must hold integers"),
        ({**CSR, "indptr": [0, 10**9, 2]}, "falls"),
        ({**CSR, "indptr": [0, 1, 1]}, "accounts for 1 of the 2 values"),
        ({**CSR, "format": "csc", "indices": [0, 2]}, "out of range"),
        ({**CSR, "shape": [10**15, 2]}, "index pointer size"),
        ({**COO, "row": [0, 2**32]}, "exceeds"),
        ({**BSR, "indices": [0, 2]}, "is 2, which is out of range"),
        ({**BSR, "indptr": [0, 10**9, 2]}, "crow falls"),
        (
            {**BSR, "data": np.ones((2, 4, 4)), "shape": [8, 8], "indices": np.int32([0, 2**30])},
            "is 1073741824, which is out of range",
        ),
    ],
)
def test_arrays_that_make_no_matrix_are_refused(path, arrays, cause):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=f"sample.npz: .*({cause})"):
        read(path)


@pytest.mark.parametrize("directory_agrees", [False, True])
def test_a_boastful_array_is_refused(path, directory_agrees):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**14,)})
    np.savez(path, **{name: array for name, array in CSR.items() if name != "data"})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.npy", header.getvalue() + bytes(16))
        if directory_agrees:
            archive.getinfo("data.npy").file_size = header.tell() + 8 * 10**14
    with pytest.raises(ValueError, match="claims 800,000,000,000,"):
        read(path)


def test_another_zip_archive_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("matrix.mtx", "")
    with pytest.raises(ValueError, match=r"not an \.npz: 'matrix\.mtx'"):
        read(path)


def test_a_cut_at_any_byte_is_noticed(path):
    np.savez_compressed(path, **CSR)
    whole = path.read_bytes()
    for length in range(2, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_byte_is_harmless_or_noticed(path, save):
    save(path, **CSR)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at] + bytes([byte ^ 0xFF]) + whole[at + 1 :])
        try:
            assert read(path).to_dense().tolist() == [[1, 0], [0, 2]]
        except ValueError as error:
            assert str(error).startswith(str(path))


def test_diagonals_keep_the_order_of_the_file(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.dia_array(([[1.0, 2, 3], [4, 5, 6]], [1, 0]), shape=(3, 3)))
    A = read(tmp_path / "a.npz")
    assert A.values.tolist() == [2, 3, 4, 5, 6] and A.pattern.rows.dtype == torch.int64
