"""Products on CUDA in which neighbouring rows share their gathers."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import DTYPES, assert_near, poisson, random_like, sparse

import tsolve
from tsolve._kernels.cuda.products import merged_rows
from tsolve._sparse.indices import recent, structure

pytestmark = pytest.mark.cuda


def ragged_band(height, width, reach, density=0.8):
    """With empty rows, some of which fill whole groups."""
    rows, cols = np.indices((height, width))
    kept = (abs(rows - cols) <= reach) & (np.random.default_rng(0).random((height, width)) < density)
    kept[5], kept[40:52] = False, False
    return sp.csr_array(kept.astype(float))


# Each with whether it is merged, and then whether its transpose is.
PATTERNS = {
    "short rows": (lambda: ragged_band(301, 297, 3), True, True),
    "rows of several rounds": (lambda: ragged_band(202, 315, 45), True, True),
    "the longest rows": (lambda: ragged_band(303, 255, 400, 1), True, False),
    "little in common": (lambda: poisson(17), False, False),
}


@pytest.fixture(autouse=True)
def whatever_the_size(monkeypatch):
    monkeypatch.setattr(merged_rows, "_FEWEST_ENTRIES", 1)
    monkeypatch.setattr(recent, "_recent", ())


def merged_sides(A):
    """Whether products have merged the rows of A, and those of its transpose."""
    layouts = (side.product_layout for side in (A.pattern._structure.by_rows, A.pattern._structure.by_cols))
    return [vars(layout).get("_unions") is not None for layout in layouts]


def assert_a_batch_matches_dense_torch(A, columns):
    values, x = (random_like(A, 2, *shape).requires_grad_() for shape in ([A.pattern.nnz], [A.shape[1], columns]))
    A, y_bar = A.with_values(values), random_like(A, 2, A.shape[0], columns)
    found, expected = ([y, *torch.autograd.grad(y, (values, x), y_bar)] for y in (A @ x, A.to_dense() @ x))
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 50 * torch.finfo(A.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [32, 36, 64, 131, 280])
@pytest.mark.parametrize("kind", PATTERNS)
def test_products_and_gradients(kind, columns, dtype):
    make, *are_merged = PATTERNS[kind]
    assert_a_batch_matches_dense_torch(A := sparse(make(), dtype, "cuda"), columns)
    pays = (True, columns >= 128) if dtype == torch.float32 else (columns >= 64 and dtype.itemsize == 8, False)
    assert merged_sides(A) == [*np.logical_and(are_merged, pays)]


@pytest.mark.parametrize("has_duplicates", [False, True])
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_entries_in_any_order(has_duplicates, index, monkeypatch):
    if index == torch.int64:
        monkeypatch.setattr(structure, "_LARGEST_FOR_INT32", 0)
    A = sparse(ragged_band(202, 315, 45), torch.float32, "cuda")
    order = torch.randperm(A.pattern.nnz + 100 * has_duplicates, device="cuda") % A.pattern.nnz
    A = tsolve.SparseMatrix.from_coo(A.pattern.rows[order], A.pattern.cols[order], A.values[order], A.shape)
    assert_a_batch_matches_dense_torch(A, 128)
    assert all(merged_sides(A)) and A.pattern._structure.rows.dtype == index


@pytest.mark.parametrize("columns", [128, 131, 280])
def test_an_inf_reaches_only_the_rows_that_have_its_column(columns):
    matrix = ragged_band(301, 297, 3)
    A = sparse(matrix, torch.float32, "cuda")
    x, y_bar = random_like(A, 297, columns).abs(), random_like(A, 301, columns).abs()
    x[[0, 101]] = y_bar[[0, 202]] = torch.inf
    y = A.with_values(A.values.requires_grad_()) @ x.requires_grad_()
    y.backward(y_bar)
    for found, operator, operand in ((y, matrix, x), (x.grad, matrix.T, y_bar)):
        np.testing.assert_allclose(found.detach().cpu(), operator @ operand.detach().cpu().numpy(), atol=1e-5)
    assert all(merged_sides(A))
    rows, cols = A.pattern.rows, A.pattern.cols
    assert torch.equal(A.values.grad.isfinite(), y_bar[rows, 0].isfinite() & x[cols, 0].isfinite())
    assert not A.values.grad.isnan().any()
