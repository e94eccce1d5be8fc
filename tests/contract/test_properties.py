"""Any pattern (duplicates, disorder, empty rows), in any layout and index dtype, behaves as its dense matrix."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import GENERAL, assert_near, dense

import tsolve

INDEX_DTYPES = st.sampled_from([torch.int32, torch.int64])
VALUE_DTYPES = st.sampled_from([torch.float64, torch.complex128])


@st.composite
def coordinates(draw, square=False):
    height = draw(st.integers(1, 7))
    width = height if square else draw(st.integers(1, 7))
    places = draw(st.lists(st.tuples(st.integers(0, height - 1), st.integers(0, width - 1)), max_size=25))
    if square:  # A heavy diagonal, dealt in among the rest.
        places = draw(st.permutations([(*p, 0) for p in places] + [(i, i, 60) for i in range(height)]))
    table = torch.tensor(places, dtype=draw(INDEX_DTYPES)).reshape(len(places), 3 if square else 2)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(len(places), dtype=draw(VALUE_DTYPES), generator=generator)
    return table[:, 0], table[:, 1], values + table[:, 2] if square else values, (height, width)


def matrix_on(device, rows, cols, values, shape):
    return tsolve.SparseMatrix(
        tsolve.Pattern(rows.to(device), cols.to(device), shape), values.to(device).requires_grad_()
    )


def assert_same_with_gradients(actual, expected, leaves):
    weights = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, weights) for y in (actual, expected)))


@given(entries=coordinates(), columns=st.integers(0, 3))
def test_products(entries, columns, device):
    A = matrix_on(device, *entries)
    x = torch.randn(A.shape[1], columns, dtype=A.dtype, device=device, requires_grad=True)
    y = torch.randn(columns, A.shape[0], dtype=A.dtype, device=device, requires_grad=True)
    assert_same_with_gradients(A @ x, dense(A.pattern, A.values) @ x, (A.values, x))
    assert_same_with_gradients(y @ A, y @ dense(A.pattern, A.values), (A.values, y))
    assert_same_with_gradients(A.mH @ y.mT, dense(A.pattern, A.values).mH @ y.mT, (A.values, y))
    sampled = tsolve.sampled_matmul(A.pattern, y.mT, x.mT).values
    assert_same_with_gradients(sampled, (y.mT @ x.mT)[A.pattern.rows, A.pattern.cols], (x, y))


@given(entries=coordinates())
def test_coalescing_and_exports(entries, device):
    A = matrix_on(device, *entries)
    for B in (A, A.mT):
        coalesced, places = B.coalesce(), set(zip(B.pattern.rows.tolist(), B.pattern.cols.tolist(), strict=True))
        assert list(zip(coalesced.pattern.rows.tolist(), coalesced.pattern.cols.tolist(), strict=True)) == sorted(
            places
        )
        assert_same_with_gradients(B.coalesce().to_dense(), dense(B.pattern, B.values), A.values)
        torch.testing.assert_close(torch.tensor(B.to_scipy().toarray()), dense(B.pattern, B.values).detach().cpu())
        for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            torch.testing.assert_close(B.to_torch(layout).detach().to_dense(), dense(B.pattern, B.values).detach())
            assert_same_with_gradients(
                tsolve.as_sparse(B.to_torch(layout)).to_dense(), dense(B.pattern, B.values), A.values
            )
    assert A.to_torch().crow_indices().dtype == A.coalesce().pattern.rows.dtype == entries[0].dtype


@pytest.mark.parametrize("method", GENERAL)
@given(entries=coordinates(square=True))
def test_solves(method, entries, device):
    A = matrix_on(device, *entries)
    b = torch.randn(A.shape[0], 2, dtype=A.dtype, device=device, requires_grad=True)
    expected = torch.linalg.solve(dense(A.pattern, A.values), b)
    assert_same_with_gradients(tsolve.solve(A, b, method=method, rtol=1e-12), expected, (A.values, b))


@given(entries=coordinates(square=True))
def test_layout_and_index_dtype_change_no_bit(entries, device):
    rows, cols, values = (t.to(device) for t in entries[:3])
    shape, by_row = entries[3], rows.argsort(stable=True)
    crow = torch.searchsorted(rows[by_row], torch.arange(shape[0] + 1, dtype=rows.dtype, device=device))
    b, results = torch.randn(shape[0], dtype=values.dtype, device=device), []
    values.requires_grad_()
    for index in (torch.int32, torch.int64):
        for A in (
            tsolve.SparseMatrix.from_coo(rows.to(index), cols.to(index), values, shape),
            tsolve.SparseMatrix.from_csr(crow.to(index), cols[by_row].to(index), values[by_row], shape),
        ):
            x = tsolve.solve(A, b)
            results.append(torch.cat((x, *torch.autograd.grad(x, values, b))))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("operation", [tsolve.solve, tsolve.matmul])
@given(entries=coordinates(square=True), layout=st.sampled_from(["uncoalesced", "coo", "csr", "csc"]))
def test_a_torch_sparse_leaf_gets_a_gradient_like_itself(operation, entries, layout, device):
    source = matrix_on(device, *entries)
    if layout == "uncoalesced":
        A = torch.sparse_coo_tensor(torch.stack(entries[:2]).to(device), source.values.detach(), source.shape)
    else:
        A = source.to_torch(getattr(torch, f"sparse_{layout}")).detach()
    full, b = source.to_dense().detach().requires_grad_(), torch.randn(A.shape[0], dtype=A.dtype, device=device)
    (gradient,) = torch.autograd.grad(operation(A.requires_grad_(), b), A, b)
    (expected,) = torch.autograd.grad(torch.linalg.solve(full, b) if operation is tsolve.solve else full @ b, full, b)
    assert gradient.layout == A.layout
    assert layout != "csr" or gradient.col_indices().dtype == entries[0].dtype
    assert_near(gradient.to_dense(), expected * (full != 0))
