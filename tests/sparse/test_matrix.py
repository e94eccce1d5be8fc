"""Patterns, matrices, conversions and products."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from modes import assert_trees_close
from problems import assert_near, dense, random_like, sparse, suited_to
from torch.autograd import gradcheck, gradgradcheck

import tsolve

MATRIX = np.array([[1.0, 0, 0, 2], [0, 0, 0, 0], [3, 4, 0, 0], [0, 0, 5, 6], [0, 7, 0, 0], [0, 0, 0, 8]])


def test_a_pattern_owns_its_indices(device):
    rows, cols = torch.tensor([[1, 0], [0, 1]], dtype=torch.int32, device=device)
    A = tsolve.SparseMatrix(tsolve.Pattern(rows, cols, (2, 2)), torch.tensor([2.0, 3.0], device=device))
    rows.zero_(), A.pattern.cols.zero_(), A.to_torch().col_indices().zero_()
    assert A.to_dense().tolist() == [[0, 3], [2, 0]] and (A @ A.values).tolist() == [9, 4]


def test_known_indices_are_not_analysed_again_and_edited_ones_are_not_mistaken_for_them(device):
    rows, cols = torch.tensor([[0, 1], [0, 1]], device=device)
    values = torch.tensor([2.0, 4.0], device=device)
    first, again = (tsolve.SparseMatrix.from_coo(rows.clone(), cols, values, (2, 2)) for _ in range(2))
    assert first.pattern._structure is again.pattern._structure
    cols.data.copy_(cols.flip(0))
    assert tsolve.SparseMatrix.from_coo(rows, cols, values, (2, 2)).to_dense().tolist() == [[0, 2], [4, 0]]


def test_what_is_cached_dies_with_its_pattern_or_is_pushed_out():
    def used(pattern):
        values = torch.ones(pattern.nnz, requires_grad=True)
        tsolve.solve(tsolve.SparseMatrix(pattern, values), torch.ones(pattern.nnz)).sum().backward()
        return weakref.ref(pattern._structure.by_cols)

    def identity(n):
        return tsolve.SparseMatrix.from_coo(torch.arange(n), torch.arange(n), torch.ones(n), (n, n)).pattern

    dropped = used(tsolve.Pattern(torch.arange(3), torch.arange(3), (3, 3)))
    assert dropped() is None
    remembered = [used(identity(n)) for n in range(1, 21)]
    assert [reference() is not None for reference in remembered] == [False] * 12 + [True] * 8


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_torch_layouts(layout, device):
    blocks = {"blocksize": (3, 2)} if layout.startswith("b") else {}
    A = torch.tensor(MATRIX, device=device).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    x = torch.randn(4, 2, dtype=A.dtype, device=device)
    y = tsolve.matmul(A.requires_grad_(), x)
    assert_near(y, torch.tensor(MATRIX, device=device) @ x)
    (gradient,) = torch.autograd.grad(y.sum(), A)
    stored = torch.ones(6, 4) if blocks else torch.tensor(MATRIX != 0)
    assert gradient.layout == A.layout
    assert_near(gradient.to_dense(), x.sum(1) * stored.to(device))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.strided])
def test_a_torch_batch_on_one_pattern(layout, device):
    batch = torch.tensor(np.stack((MATRIX, 2 * MATRIX)), device=device)
    A = tsolve.as_sparse(batch if layout == torch.strided else batch.to_sparse(layout=layout))
    assert A.values.shape == (2, 8) and torch.equal(A.to_dense(), batch)
    assert all(torch.equal(A.to_torch(to).to_dense(), batch) for to in (torch.sparse_coo, torch.sparse_csr))


def test_a_dense_matrix_that_is_differentiated_gets_its_whole_gradient(device):
    A, b = torch.eye(3, dtype=torch.float64, device=device) * 2, torch.arange(3.0, dtype=torch.float64, device=device)
    assert_trees_close(torch.func.jacrev(tsolve.solve)(A, b), torch.func.jacrev(torch.linalg.solve)(A, b))
    assert gradcheck(tsolve.solve, (A.requires_grad_(), b), check_forward_ad=True)


def test_second_derivatives_for_a_torch_sparse_leaf(device):
    source = suited_to("auto", 5, device=device)
    A, b = source.to_torch(torch.sparse_coo).requires_grad_(), random_like(source, 5)
    values = source.values.requires_grad_()
    (gradient,) = torch.autograd.grad(tsolve.solve(A, b, rtol=1e-12).sum(), A, create_graph=True)
    (expected,) = torch.autograd.grad(
        torch.linalg.solve(dense(source.pattern, values), b).sum(), values, create_graph=True
    )
    (second,) = torch.autograd.grad(gradient.values().square().sum(), A)
    assert_near(second.coalesce().values(), torch.autograd.grad(expected.square().sum(), values)[0])


@pytest.mark.parametrize(
    ("batch", "shape"),
    [((), (4,)), ((), (5, 4, 2)), ((3,), (4,)), ((3,), (4, 4)), ((3, 1), (2, 4, 5)), ((1,), (2, 4, 1))],
)
def test_products_broadcast_as_torch_matmul_does(batch, shape, device):
    single = sparse(MATRIX, device=device)
    A, x = single.with_values(random_like(single, *batch, 8)), random_like(single, *shape)
    assert_near(tsolve.matmul(A, x), A.to_dense() @ x)
    left = x if x.ndim == 1 else x.mT
    for product in (tsolve.matmul(left, A.mT), left @ A.mT):
        assert_near(product, left @ A.to_dense().mT)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_products_in_every_derivative_mode(dtype, device):
    A = sparse(MATRIX, dtype, device)

    def function(values, x, u):
        return A.with_values(values) @ x, tsolve.sampled_matmul(A.pattern, u, x.mT).values

    inputs = tuple(random_like(A, *shape).requires_grad_() for shape in [(8,), (4, 2), (3, 6, 2)])
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_products_accumulate_in_single(dtype, device):
    A = sparse(np.ones((1, 4096)), dtype, device)
    y = A @ torch.ones(4096, dtype=dtype, device=device)
    assert y.dtype == dtype and y.item() == 4096


@pytest.mark.parametrize("route", ["torch.save", "deepcopy"])
def test_a_stored_matrix_opens_whole(route, device):
    A = suited_to("auto", 6, torch.complex64, device).mT
    if route == "deepcopy":
        B = copy.deepcopy(A)
    else:
        torch.save({"A": A}, file := io.BytesIO())
        assert b"tsolve._" not in file.getvalue(), "a stored file must not name private modules"
        B = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["A"]
    assert B.pattern.rows.dtype == A.pattern.rows.dtype and torch.equal(B.values, A.values)
    assert torch.equal(B.to_dense(), A.to_dense()) and repr(B) == repr(A)
