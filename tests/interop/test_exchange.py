"""Matrices from and to other libraries, each compared with that library's own dense form."""

import contextlib
import importlib.util
import operator
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import assert_near, random_like
from torch.autograd import gradcheck, gradgradcheck

import tsolve

MATRIX = np.array([[1.0, 0, 0, 2], [0, 0, 0, 0], [3, 4, 0, 0], [0, 0, 5, 6], [0, 7, 0, 0], [0, 0, 0, 8]])
ONE_PATTERN = np.arange(1, 7).reshape(2, 3, 1, 1) * MATRIX
MIXED = np.stack((MATRIX, np.zeros((6, 4)), np.tril(MATRIX), MATRIX[::-1])).reshape(2, 2, 6, 4)

SCIPY_FORMATS = ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]
INDEX_DTYPES = [torch.int32, torch.int64]


def untidy(device="cpu", dtype=torch.float64, index_dtype=torch.int32):
    """Out of order, with a duplicate, a stored zero and an empty row, and lazily conjugated if complex."""
    rows, cols = torch.tensor([[5, 0, 2, 0, 3, 2], [3, 1, 0, 1, 2, 3]], dtype=index_dtype, device=device)
    values = torch.tensor([1.0, 2, 3, 4, 0, 5], device=device).to(dtype) * (1 + 2j if dtype.is_complex else 1)
    return tsolve.SparseMatrix.from_coo(rows, cols, values.requires_grad_().conj(), (6, 4))


def batches(device):
    """On one pattern, on a pattern each, and both at once."""
    mixed = tsolve.as_sparse(torch.tensor(MIXED, dtype=torch.float32, device=device).to_sparse())
    single = untidy(device, torch.float32)
    return [
        single.with_values(random_like(single, 2, 3, 6)),
        mixed,
        mixed.mT.with_values(random_like(mixed, 3, mixed.pattern.nnz)),
    ]


def assert_holds(A, expected):
    np.testing.assert_array_equal(A.to_dense().numpy(force=True), np.asarray(expected), strict=True)


def test_nothing_is_imported_to_recognise_a_matrix():
    program = """
import sys, torch, tsolve
A = tsolve.as_sparse(torch.eye(2))
assert A.__add__("text") is NotImplemented
print([name for name in ("scipy.sparse", "jax", "cupy", "nvmath") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_a_dense_array_is_refused_with_the_way_to_a_tensor(jax):
    for array in (MATRIX, jax.numpy.asarray(MATRIX)):
        with pytest.raises(TypeError, match=r"torch\.from_dlpack"):
            tsolve.as_sparse(array)


# torch


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES)
@pytest.mark.parametrize("blocksize", [(1, 1), (2, 2), (3, 2), (1, 4), (6, 4)])
@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc])
def test_torch_blocks(layout, blocksize, index_dtype, device):
    A = untidy(device, torch.complex128, index_dtype)
    B = A.to_torch(layout, blocksize).detach()
    expected = A.with_values(torch.ones_like(A.values)).to_dense().cpu().to_sparse(layout=layout, blocksize=blocksize)
    by_rows = layout == torch.sparse_bsr
    indices = (B.crow_indices(), B.col_indices()) if by_rows else (B.ccol_indices(), B.row_indices())
    torch.sparse_compressed_tensor(*indices, B.values(), B.shape, layout=layout, check_invariants=True)
    assert B.layout == layout and B.values().shape == expected.values().shape
    assert all(index.dtype == index_dtype for index in indices)
    assert torch.equal(B.to_dense(), A.to_dense())


@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc])
def test_torch_blocks_of_batches_and_their_gradients(layout, device):
    mixed = tsolve.as_sparse(torch.tensor(np.stack((MATRIX, MATRIX[::-1])), device=device).to_sparse())
    for A, outer in [(untidy(device), ()), (untidy(device), (2, 3)), (mixed, ()), (mixed, (2,))]:
        A = A.with_values(random_like(A, *outer, A.pattern.nnz).requires_grad_())
        assert torch.equal(A.to_torch(layout, (2, 2)).to_dense(), A.to_dense())

        def round_trip(values, A=A):
            return tsolve.as_sparse(A.with_values(values).to_torch(layout, (2, 2))).to_dense()

        weights = random_like(A, *A.shape)
        actual, expected = (torch.autograd.grad(B, A.values, weights) for B in (round_trip(A.values), A.to_dense()))
        assert_near(actual[0], expected[0])


@pytest.mark.parametrize("layout", [torch.sparse_bsr, torch.sparse_bsc])
@pytest.mark.filterwarnings("ignore:second derivatives through torch's sparse")
def test_torch_blocks_have_second_derivatives(layout, device):
    A = untidy(device, torch.complex128)

    def function(values):
        return tsolve.as_sparse(A.with_values(values).to_torch(layout, (3, 2))).values.square()

    values = random_like(A, 6).requires_grad_()
    assert gradcheck(function, values, fast_mode=True) and gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.strided,), ValueError, "layout must be one of"),
        ((torch.sparse_bsr,), TypeError, "blocksize must be two integers"),
        ((torch.sparse_bsr, (2.0, 2)), TypeError, "blocksize must be two integers"),
        ((torch.sparse_bsc, (2, 3)), ValueError, r"\(2, 3\) do not tile"),
        ((torch.sparse_bsr, (0, 2)), ValueError, "do not tile"),
        ((torch.sparse_csr, (2, 2)), ValueError, "blocksize is for"),
    ],
)
def test_torch_layouts_that_cannot_be_made(arguments, error, message):
    with pytest.raises(error, match=message):
        untidy().to_torch(*arguments)


# SciPy


@pytest.mark.parametrize("format", SCIPY_FORMATS)
@pytest.mark.parametrize("kind", [sp.coo_array, sp.coo_matrix])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int32, np.uint64, np.float32, np.complex128])
def test_from_scipy(format, kind, dtype):
    source = kind(MATRIX.astype(dtype)).asformat(format)
    assert_holds(tsolve.as_sparse(source), source.toarray().astype(dtype if np.dtype(dtype).kind in "fc" else float))


@pytest.mark.parametrize("format", SCIPY_FORMATS)
@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (2, 0)])
def test_scipy_without_entries(format, shape):
    A = tsolve.as_sparse(sp.coo_array(shape).asformat(format))
    assert A.shape == shape and A.pattern.nnz == 0
    assert A.to_scipy(format).shape == shape


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
def test_scipy_keeps_its_stored_zeros_and_shares_nothing(format):
    source = sp.csr_array(MATRIX).asformat(format)
    source.data.flat[0] = 0
    A, expected = tsolve.as_sparse(source), source.toarray()
    assert A.values.tolist() == source.data.ravel().tolist()
    source.data[:] = 9
    assert_holds(A, expected)


@pytest.mark.parametrize("length", [2, 4, 7])
def test_scipy_diagonals_lose_their_padding(length):
    diagonals = np.arange(5.0 * length).reshape(5, length)
    source = sp.dia_array((diagonals, [2, -9, 0, -4, 5]), shape=(6, 4))
    A = tsolve.as_sparse(source)
    assert_holds(A, source.toarray())
    assert A.values.tolist() == source.toarray()[source.toarray() != 0].tolist()


def test_scipy_arrays_with_any_strides_and_byte_order():
    source = sp.coo_array(MATRIX)
    source.data, source.coords = source.data.astype(">f8")[::-1], tuple(index[::-1] for index in source.coords)
    assert_holds(tsolve.as_sparse(source), MATRIX)


def test_a_scipy_array_of_more_dimensions_is_a_batch_and_of_fewer_is_refused():
    assert_holds(tsolve.as_sparse(sp.coo_array(MIXED)), MIXED)
    for format in ("coo", "csr", "dok"):
        with pytest.raises(ValueError, match="two dimensions"):
            tsolve.as_sparse(sp.coo_array(MATRIX[0]).asformat(format))


def test_precision_is_not_lost_in_silence():
    for dtype in (np.longdouble, np.clongdouble):
        with pytest.raises(TypeError, match="astype"):
            tsolve.as_sparse(sp.csr_array(MATRIX.astype(dtype)))
    with pytest.warns(tsolve.PrecisionWarning, match=r"2\*\*53"):
        tsolve.as_sparse(sp.csr_array([[-(2**53) - 1]]))


@pytest.mark.parametrize(
    ("format", "array", "replacement", "message"),
    [
        ("bsr", "indices", [0, 1, 0, 1, 0, 2**30], r"cols\[5\] is 1073741824"),
        ("bsr", "indptr", [0, 4, 2, 6], "falls"),
        ("bsr", "data", np.ones((5, 2, 2)), "6 blocks"),
        ("csc", "indices", [0, 2, 2, 4, 3, 0, 3, -1], "negative"),
        ("dia", "offsets", [0], "1 offsets"),
    ],
)
def test_scipy_arrays_that_were_edited_into_nonsense(format, array, replacement, message):
    source = sp.bsr_array(MATRIX, blocksize=(2, 2)) if format == "bsr" else sp.coo_array(MATRIX).asformat(format)
    setattr(source, array, np.array(replacement, getattr(source, array).dtype))
    with pytest.raises(ValueError, match=message):
        tsolve.as_sparse(source)


@pytest.mark.parametrize("format", SCIPY_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16])
def test_to_scipy(format, dtype, device):
    A = untidy(device, dtype)
    B = A.to_scipy(format)
    assert type(B) is getattr(sp, f"{format}_array")
    assert_holds(A.to(torch.promote_types(dtype, torch.float32)), B.toarray())


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES)
def test_to_scipy_keeps_the_index_dtype_and_shares_nothing(format, index_dtype):
    A = untidy(index_dtype=index_dtype).coalesce()
    B, expected = A.to_scipy(format), A.to_dense().detach()
    indices = B.coords if format == "coo" else (B.indptr, B.indices)
    assert B.nnz == 5 and all(torch.from_numpy(index).dtype == index_dtype for index in indices)
    for array in (B.data, *indices):
        array[:] = 0
    assert_holds(A, expected)
    assert_holds(A, A.to_scipy(format).toarray())


def test_only_scipy_coo_holds_a_batch(device):
    for A in batches(device):
        assert_holds(A, A.to_scipy("coo").toarray())
        with pytest.raises(ValueError, match="no batches of CSC"):
            A.to_scipy("csc")


def test_an_unknown_format_is_refused_with_the_known_ones(jax):
    with pytest.raises(ValueError, match="'bcsr': choose from 'csr'"):
        untidy().to_scipy("bcsr")
    with pytest.raises(ValueError, match="'csr': choose from 'bcsr', 'bcoo'"):
        untidy().to_jax("csr")


# JAX


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other tests need the GPU's memory too.
    pytest.importorskip("jax.experimental.sparse")
    return sys.modules["jax"]


@pytest.fixture
def jsparse(jax, device):
    """JAX's sparse module, making its arrays on the device and in double precision."""
    with jax.default_device(jax.devices(device.type)[0]), jax.enable_x64(True):
        yield jax.experimental.sparse


@pytest.mark.parametrize("kind", ["BCOO", "BCSR", "COO", "CSR", "CSC"])
@pytest.mark.parametrize("nse", [8, 11])
def test_from_jax_with_and_without_padding(kind, nse, jax, jsparse, device):
    with jax.default_device(jax.devices("cpu")[0]):
        source = getattr(jsparse, kind).fromdense(jax.numpy.asarray(MATRIX * (1 + 1j)), nse=nse)
    source = jax.device_put(source, jax.devices(device.type)[0])
    with jax.enable_x64(False):
        A = tsolve.as_sparse(source)
    assert A.device.type == device.type and A.pattern.rows.dtype == torch.int32
    assert A.pattern.nnz == (nse if kind == "COO" else 8), "only the old COO pads with entries that are in range"
    assert_holds(A, MATRIX * (1 + 1j))


@pytest.mark.parametrize("index_dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_jax_entries_keep_their_order_and_their_duplicates(index_dtype, jsparse):
    data = np.array([1.0, 2, 3, 4, 5])
    coordinates = np.array([[2, 1], [0, 3], [3, 0], [2, 1], [1, 9]], index_dtype)
    cols, starts = np.array([3, 0, 9, 3, 1], index_dtype), np.array([0, 4, 4, 4], index_dtype)
    for source in (jsparse.BCOO((data, coordinates), shape=(3, 4)), jsparse.BCSR((data, cols, starts), shape=(3, 4))):
        A = tsolve.as_sparse(source)
        assert A.values.tolist() == [1, 2, 4]
        assert_holds(A, source.todense())


@pytest.mark.parametrize(("kind", "n_batch"), [("BCSR", 2), *(("BCOO", n_batch) for n_batch in range(5))])
@pytest.mark.parametrize("batch", [ONE_PATTERN, MIXED], ids=["one pattern", "mixed"])
def test_jax_batches(kind, n_batch, batch, jax, jsparse):
    # Without jit, JAX would compile each of the conversion's operations on its own.
    nse = int(np.count_nonzero(batch.reshape(*batch.shape[:n_batch], -1), axis=-1).max())
    A = tsolve.as_sparse(jax.jit(lambda x: getattr(jsparse, kind).fromdense(x, nse=nse, n_batch=n_batch))(batch))
    assert_holds(A, batch)
    assert (A.pattern.members is None) == (batch is ONE_PATTERN and n_batch == 2)


@pytest.mark.parametrize("data_batch", [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("index_batch", [(1, 1), (1, 3), (2, 3)])
def test_jax_batch_dimensions_broadcast(data_batch, index_batch, jsparse):
    rng = np.random.default_rng(0)
    data, indices = rng.integers(9, size=(*data_batch, 5)), rng.integers(5, size=(*index_batch, 5, 2))
    source = jsparse.BCOO((data.astype(float), indices), shape=(2, 3, 4, 4))
    assert_holds(tsolve.as_sparse(source), source.todense())


def test_jax_values_are_copied_and_serve_as_any_operand(jax, jsparse, device):
    source = jsparse.BCSR.fromdense(MATRIX)
    tsolve.as_sparse(source).values.zero_()
    A, x = untidy(device), torch.randn(4, dtype=torch.float64, device=device)
    assert_near(tsolve.matmul(source, x), torch.tensor(MATRIX, device=device) @ x)
    assert_holds(A + source, A.to_dense().numpy(force=True) + MATRIX)
    assert_holds(A.mT @ source, A.to_dense().numpy(force=True).T @ MATRIX)
    assert_holds(tsolve.as_sparse(jax.device_get(source)), MATRIX)


def test_jax_arrays_that_are_no_matrices(jax, jsparse):
    with pytest.raises(ValueError, match="n_dense=1"):
        tsolve.as_sparse(jsparse.BCOO.fromdense(MATRIX, n_dense=1))
    with pytest.raises(ValueError, match="two dimensions"):
        tsolve.as_sparse(jsparse.BCOO.fromdense(MATRIX[0]))
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(tsolve.as_sparse)(jsparse.BCOO.fromdense(MATRIX))
    with pytest.raises(ValueError, match=r"cols\[0\] is -1"):
        tsolve.as_sparse(jsparse.BCOO((np.ones(1), np.array([[0, -1]])), shape=(2, 2)))
    for starts, message in [([0, 2, 1], "indptr falls"), ([0, 1, 3], "indptr must end within"), ([1, 1, 2], "start")]:
        with pytest.raises(ValueError, match=message):
            tsolve.as_sparse(jsparse.BCSR((np.ones(2), np.arange(2), np.array(starts)), shape=(2, 2)))


@pytest.mark.parametrize("format", ["bcsr", "bcoo"])
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_to_jax(format, index_dtype, dtype, jax, jsparse, device):
    A = untidy(device, dtype, index_dtype)
    B = A.to_jax(format)
    assert type(B) is getattr(jsparse, format.upper()) and B.nse == 5
    assert B.data.devices() == {jax.devices(device.type)[0]} and B.indices.dtype.itemsize == index_dtype.itemsize
    assert_holds(A, B.todense())


@pytest.mark.parametrize("format", ["bcsr", "bcoo"])
def test_batches_to_jax_and_back(format, jax, jsparse, device):
    for A in batches(device):
        B, x = A.to_jax(format), np.arange(A.shape[-1], dtype=np.float32)
        assert B.n_batch == len(A.shape) - 2
        assert_holds(A, B.todense())
        assert_holds(tsolve.as_sparse(B), B.todense())
        multiply = operator.matmul
        for _ in range(B.n_batch):
            multiply = jax.vmap(multiply, (0, None))
        np.testing.assert_allclose(multiply(B, x), A.to_dense().cpu().numpy() @ x, atol=1e-5)


@pytest.mark.parametrize("format", ["bcsr", "bcoo"])
def test_jax_without_entries(format, jsparse, device):
    for shape in [(3, 2), (0, 2), (2, 3, 2), (0, 3, 2)]:
        B = tsolve.as_sparse(torch.zeros(shape, device=device).to_sparse()).to_jax(format)
        assert B.shape == shape and B.nse == 0
        assert_holds(tsolve.as_sparse(B), np.zeros(shape, np.float32))


def test_to_jax_shares_nothing_and_works_while_jax_traces(jax, jsparse, device):
    A = tsolve.as_sparse(torch.tensor(MATRIX, device=device))
    B, x = A.to_jax(), np.arange(4.0)
    np.testing.assert_array_equal(jax.jit(lambda x: A.to_jax() @ x)(x), MATRIX @ x)
    A.values.zero_()
    np.testing.assert_array_equal(B.todense(), MATRIX)


@pytest.mark.parametrize("format", ["bcsr", "bcoo"])
def test_jax_without_x64_narrows_only_what_fits(format, jax):
    wide = tsolve.SparseMatrix.from_coo([0], [2**31], torch.ones(1), (1, 2**31 + 1))
    with jax.enable_x64(False):
        A = untidy(dtype=torch.float32, index_dtype=torch.int64)
        assert A.to_jax(format).indices.dtype == np.int32
        assert_holds(A, A.to_jax(format).todense())
        assert A.to(torch.bfloat16).to_jax(format).dtype == jax.numpy.bfloat16
        for refused in (untidy(), untidy(dtype=torch.complex128), wide):
            with pytest.raises(TypeError, match="x64 mode"):
                refused.to_jax(format)
        assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        assert int(wide.to_jax(format).indices.max()) == 2**31


# CuPy


@pytest.fixture
def cupy():
    pytest.importorskip("cupyx.scipy.sparse")
    return sys.modules["cupy"]


@pytest.fixture
def csparse(cupy):
    return sys.modules["cupyx.scipy.sparse"]


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_the_error_has_the_install_command():
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'tsolve\[cupy\]'"):
        untidy().to_cupy()


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize(
    "matrix", [MATRIX.astype(np.float32), MATRIX * 1j, MATRIX * 0], ids=["real", "complex", "empty"]
)
def test_from_cupy(format, kind, matrix, csparse):
    source = getattr(csparse, f"{format}_{kind}")(sp.coo_array(matrix).asformat(format))
    A = tsolve.as_sparse(source)
    source.data[...] = 9
    assert A.device.type == "cuda"
    assert_holds(A, matrix)


@pytest.mark.cuda
def test_cupy_arrays_that_are_strided_or_malformed(cupy, csparse):
    source = csparse.coo_array(sp.coo_array(MATRIX))
    source.data, source.row, source.col = source.data[::-1], source.row[::-1], source.col[::-1]
    assert_holds(tsolve.as_sparse(source), MATRIX)
    source.col[0] = 4
    with pytest.raises(ValueError, match=r"cols\[0\] is 4"):
        tsolve.as_sparse(source)
    with pytest.raises(ValueError, match="two dimensions"):
        tsolve.as_sparse(csparse.coo_array(cupy.ones(3)))
    with pytest.raises(TypeError, match=r"torch\.from_dlpack"):
        tsolve.as_sparse(cupy.eye(2))


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16])
def test_to_cupy_and_back(format, index_dtype, dtype, csparse):
    A = untidy("cuda", dtype, index_dtype)
    B, A = A.to_cupy(format), A.to(torch.promote_types(dtype, torch.float32))
    assert type(B) is getattr(csparse, f"{format}_array") and B.nnz == 5
    assert_holds(A, B.toarray().get())
    back = tsolve.as_sparse(B)
    assert back.pattern.rows.dtype == index_dtype and torch.equal(back.to_dense(), A.to_dense())


@pytest.mark.cuda
def test_to_cupy_shares_nothing_and_takes_one_matrix_on_a_gpu(cupy):
    A = tsolve.as_sparse(torch.tensor(MATRIX, device="cuda"))
    B = A.to_cupy()
    for array in (B.data, B.indices, B.indptr):
        array[...] = 0
    assert_holds(A, MATRIX)
    assert_holds(A, A.to_cupy().toarray().get())
    assert tsolve.as_sparse(torch.zeros(3, 2, device="cuda")).to_cupy().nnz == 0
    for refused, message in [(untidy(), "move it"), (batches("cuda")[0], "no batches")]:
        with pytest.raises(ValueError, match=message):
            refused.to_cupy()


@pytest.mark.cuda
@pytest.mark.parametrize("torch_has_its_own", [False, True])
def test_cupy_on_another_stream(torch_has_its_own, cupy):
    """Each library writes the values only after a long wait on its own stream, and overwrites them at once."""
    wait = cupy.RawKernel(
        'extern "C" __global__ void hold() { for (auto start = clock64(); clock64() - start < 200000000;) {} }', "hold"
    )
    torch_stream = torch.cuda.stream(torch.cuda.Stream()) if torch_has_its_own else contextlib.nullcontext()
    with torch_stream, cupy.cuda.Stream(non_blocking=True):
        A = tsolve.as_sparse(torch.tensor(MATRIX, device="cuda"))
        for _ in range(2):  # The first round compiles and sorts, which waits for the device.
            torch.cuda._sleep(200_000_000)
            A.values.fill_(1)
            B = A.to_cupy()
            A.values.fill_(2)
            assert B.data.tolist() == [1] * 8
            wait((1,), (1,), ())
            B.data.fill(3)
            back = tsolve.as_sparse(B)
            B.data.fill(4)
            assert back.values.tolist() == [3] * 8


# nvmath


@pytest.fixture
def ust():
    return pytest.importorskip("nvmath.sparse.ust")


@pytest.fixture(params=["scipy", "torch", *(pytest.param(p, marks=pytest.mark.cuda) for p in ("torch-cuda", "cupy"))])
def universal(request, ust):
    """MATRIX, over each package's arrays."""
    if request.param == "cupy":
        return ust.Tensor.from_package(request.getfixturevalue("csparse").csr_matrix(sp.csr_array(MATRIX)))
    if request.param == "scipy":
        return ust.Tensor.from_package(sp.csr_array(MATRIX))
    return ust.Tensor.from_package(torch.tensor(MATRIX).to_sparse_csr().to(request.param[6:] or "cpu"))


DIAGONAL_FORMATS = [
    f"{skew}DIA{along}{compact}" for skew in ("", "Skew") for along in "IJ" for compact in ("", "Compact")
]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, None) for name in ["COO", "CSR", "CSC", "DCSR", "DCSC", "CROW", "CCOL", *DIAGONAL_FORMATS]),
        *((name, None) for name in ["DenseMatrixRight", "DenseMatrixLeft"]),
        *((name, [(3, 2)]) for name in ["BSRRight", "BSRLeft", "BSCRight", "BSCLeft"]),
        *[("DELTA", [1]), ("Structured", [2, 4]), ("ConstJagged", [2]), ("VarJagged", [2])],
    ],
)
def test_universal_formats(name, arguments, universal, ust):
    format = getattr(ust.NamedFormats, name)
    source = universal.convert(tensor_format=format if arguments is None else format(*arguments))
    A = tsolve.as_sparse(source)
    source.val[...] = 9
    assert A.device.type == source.device and A.pattern.rows.dtype == getattr(torch, source.index_type)
    assert_holds(A, MATRIX)


@pytest.mark.parametrize("name", ["BatchedCSR", "BatchedDIAINonUniform", "BatchedDIAIUniform"])
def test_universal_batches(name, ust):
    batch = MIXED.reshape(4, 6, 4)
    source = ust.Tensor.from_package(torch.tensor(batch).to_sparse())
    assert_holds(tsolve.as_sparse(source.convert(tensor_format=getattr(ust.NamedFormats, name))), batch)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_universal_view_of_a_torch_batch_and_its_clone(layout, ust, device):
    batch = np.stack((MATRIX, MATRIX[::-1], 2 * MATRIX, -MATRIX)).reshape(2, 2, 6, 4)
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    tensor = torch.tensor(batch).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks).to(device)
    view = ust.Tensor.from_package(tensor)
    assert_holds(tsolve.as_sparse(view), batch)
    assert_holds(tsolve.as_sparse(view.clone()), batch)


def test_universal_tensors_that_are_dense_or_empty(ust):
    for dense in (MATRIX, MATRIX.T, ONE_PATTERN):
        assert_holds(tsolve.as_sparse(ust.Tensor.from_package(dense)), dense)
    empty = ust.Tensor.from_package(torch.zeros(3, 2, dtype=torch.float64).to_sparse())
    for format in (ust.NamedFormats.DCSR, ust.NamedFormats.DIAI):
        assert_holds(tsolve.as_sparse(empty.convert(tensor_format=format)), np.zeros((3, 2)))
    with pytest.raises(ValueError, match="two dimensions"):
        tsolve.as_sparse(ust.Tensor.from_package(np.ones(3)))


@pytest.mark.parametrize(
    ("array", "level", "value", "message"),
    [("crd", 1, 4, "out of range"), ("crd", 0, -1, "negative"), ("pos", 1, 99, "falls"), ("pos", 0, 4, "must end at")],
)
def test_universal_arrays_that_were_edited_into_nonsense(array, level, value, message, universal, ust):
    source = universal.convert(tensor_format=ust.NamedFormats.DCSR)
    getattr(source, array)(level)[1] = value
    with pytest.raises(ValueError, match=message):
        tsolve.as_sparse(source)
