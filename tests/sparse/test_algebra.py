"""Sums, multiples, products and parts of sparse matrices, against dense torch."""

import operator

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import DTYPES, assert_near, dense, random_like
from scattered import scattered
from test_derivative_modes import MODES
from torch.autograd import gradcheck, gradgradcheck

import tsolve
from tsolve._sparse.indices import symbolic


def block_diag(*blocks):
    """For either kind of matrix, since torch's takes no batch."""
    if isinstance(blocks[0], tsolve.SparseMatrix):
        return tsolve.block_diag(*blocks)
    a, b = blocks
    pad = torch.nn.functional.pad
    return pad(a, (0, b.shape[-1], 0, b.shape[-2])) + pad(b, (a.shape[-1], 0, a.shape[-2], 0))


def diagonal(A, offset):
    return A.diagonal(offset) if isinstance(A, tsolve.SparseMatrix) else A.diagonal(offset, -2, -1)


def as_dense(A):
    return A.to_dense() if isinstance(A, tsolve.SparseMatrix) else A


EXPRESSIONS = {
    "sum": operator.add,
    "difference": operator.sub,
    "multiples": lambda A, B: 2 * -A + B / 4 - A * 0.5,
    "product": lambda A, B: A @ B.mH,
    "product with itself": lambda A, B: A.mT @ A @ B.mT,
    "triangles": lambda A, B: A.tril() + B.triu(1) - A.mT.triu(-1).mT + B.tril(-2),
    "diagonals": lambda A, B: diagonal(A, 1).sum(-1, keepdim=True) + diagonal(B.mT, -1),
    "blocks": lambda A, B: block_diag(A, B.mT),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_values_and_gradients_equal_dense_torch(layout, index_dtype, dtype, device):
    A, B = (scattered((5, 7), (), dtype, device, index_dtype)[0] for _ in range(2))
    if layout == "csr":
        A, B = (tsolve.as_sparse(M.to_torch()) for M in (A, B))
    leaves = A.values.requires_grad_(), B.values.requires_grad_()
    for expression in EXPRESSIONS.values():
        result, expected = expression(A, B), expression(dense(A.pattern, A.values), dense(B.pattern, B.values))
        assert isinstance(result, torch.Tensor) or result.pattern.rows.dtype == index_dtype
        weights = random_like(expected, *expected.shape)
        gradients = [torch.autograd.grad(y, leaves, weights) for y in (as_dense(result), expected)]
        torch.testing.assert_close((as_dense(result), gradients[0]), (expected, gradients[1]), rtol=1e-5, atol=1e-5)


BATCHES = [
    # The batch of the values and of the pattern, for each operand.
    ((3,), (), (), ()),
    ((2, 1), (), (3,), ()),
    ((), (3,), (), (3,)),
    ((), (3,), (), ()),
    ((2, 3), (), (), (3,)),
    ((2,), (3, 1), (), (1, 4)),
    ((2, 1), (4,), (), (3, 1)),
    ((), (0,), (2, 1), ()),
]


@pytest.mark.parametrize(("outer_a", "batch_a", "outer_b", "batch_b"), BATCHES)
def test_batches_broadcast_and_real_meets_complex(outer_a, batch_a, outer_b, batch_b, device):
    A, a = scattered((*batch_a, 4, 5), outer_a, torch.float64, device)
    B, b = scattered((*batch_b, 4, 5), outer_b, torch.complex128, device)
    for expression in EXPRESSIONS.values():
        assert_trees_close(as_dense(expression(A, B)), expression(a.to(b.dtype), b))
    c = 2 + random_like(B, *B.shape[:-2], 1, 1)
    assert_trees_close(((c * A).to_dense(), (A / c).to_dense()), (c * a, a / c))


@given(st.integers(0, 5), st.integers(0, 5), st.integers(0, 5), st.integers(-7, 7), st.sampled_from([(), (2,)]))
def test_any_small_shape_and_offset(m, k, n, offset, batch):
    (A, a), (B, b), (C, c) = (scattered((*batch, *shape)) for shape in [(m, k), (k, n), (m, n)])
    ours = A @ B - C, A.tril(offset), A.triu(offset), A.diagonal(offset), block_diag(A, B)
    theirs = a @ b - c, a.tril(offset), a.triu(offset), diagonal(a, offset), block_diag(a, b)
    assert_trees_close(tuple(map(as_dense, ours)), theirs)


@pytest.mark.parametrize("chunk", [1, 7, 10**6])
@pytest.mark.parametrize("shape", [(9, 12, 8), (3, 0, 3), (0, 3, 3), (1, 20, 20)])
def test_the_symbolic_product_in_chunks_equals_scipy_s(shape, chunk, device):
    A, B = scattered(shape[:2])[0].pattern, scattered(shape[1:])[0].pattern
    expected = symbolic.product_by_scipy(A._structure, B._structure, 1)
    found = symbolic.product_by_sorting(A.to(device)._structure, B.to(device)._structure, 1, chunk)
    assert (found.rows.tolist(), found.cols.tolist()) == (expected.rows.tolist(), expected.cols.tolist())


def test_entries_that_cancel_keep_their_place_and_their_gradient(device):
    row, column = (tsolve.as_sparse(torch.tensor(m, device=device)) for m in ([[1.0, 1]], [[1.0], [-1]]))
    column.values.requires_grad_()
    product = row @ column
    assert product.values.tolist() == [0] and (row - column.mT).values.tolist() == [0, 2]
    assert torch.autograd.grad(product.values.sum(), column.values)[0].tolist() == [1, 1]


def test_what_is_dropped_does_not_poison_what_stays(device):
    A = tsolve.as_sparse(torch.tensor([[1.0, torch.nan], [2, torch.inf]], device=device))
    assert A.tril(-1).values.tolist() == [2] and A.diagonal().tolist() == [1, torch.inf]


def test_a_sum_on_one_pattern_only_adds_the_values(device):
    A, _ = scattered((5, 5), device=device)
    total = sum([A, A.with_values(2 * A.values)])
    assert total.pattern is A.pattern and torch.equal(total.values, A.values + 2 * A.values)


def test_operands_from_other_libraries():
    A, a = scattered((4, 4))
    _, b = scattered((4, 4))
    for B in (sp.csr_array(b.numpy()), b.to_sparse(), b.to_sparse_csr()):
        ours = A + B, B - A, A @ B, tsolve.matmul(B, A), tsolve.matmul(B, B), tsolve.block_diag(B, a)
        assert_trees_close([M.to_dense() for M in ours], [a + b, b - a, a @ b, b @ a, b @ b, torch.block_diag(b, a)])
    assert isinstance(tsolve.matmul(a, b), torch.Tensor) and isinstance(A @ b, torch.Tensor)
    for c in (np.float32(2), np.complex64(2j), 2j, torch.tensor(2)):
        assert_trees_close((c * A).to_dense(), a * (c.item() if hasattr(c, "item") else c))


def test_eye_and_diags(device):
    L, _ = scattered((4, 4), device=device, index_dtype=torch.int32)
    v = random_like(L, 2, 4)
    assert tsolve.diags(v).values is v and torch.equal(tsolve.diags(v).to_dense(), v.diag_embed())
    assert tsolve.diags(v[0]).diagonal().data_ptr() != v.data_ptr()
    assert torch.equal(tsolve.eye(4, device=device).to_dense(), torch.eye(4, device=device))
    assert (tsolve.eye(4, dtype=L.dtype, device=device) + L).pattern.rows.dtype == torch.int32
    assert tsolve.eye(0).shape == (0, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, device):
    A, B = (scattered((6, 6), (), dtype, device)[0] for _ in range(2))
    for operation in (operator.add, operator.matmul):
        result = operation(A, B)
        assert result.dtype == dtype
        assert_near(result.to_dense().float(), operation(*(M.to(torch.float32).to_dense() for M in (A, B))), 2e-2)


def twins(dtype, device):
    """One function that uses every operation, on a batch of different patterns and on a plain matrix."""
    A, B = scattered((2, 3, 3), (), dtype, device)[0], scattered((3, 3), (), dtype, device)[0]
    each = torch.eye(A.pattern.nnz, dtype=dtype, device=device)
    placement = A.with_values(each).to_dense().flatten(1)

    def expression(A, B, diags, theta):
        M = (A * theta[:2, None, None] + B.mT) @ (A - diags(theta[:3] ** 2)).tril()
        # The 1 keeps clear of zero, where the modulus in a mode's loss has no second derivative.
        return 1 + as_dense(block_diag(M / (3 + theta[2]), B @ B)) * diagonal(M, 0).sum()

    def ours(theta, phi):
        return expression(A.with_values(theta), B.with_values(phi), tsolve.diags, theta)

    def theirs(theta, phi):
        return expression((theta @ placement).view(A.shape), dense(B.pattern, phi), torch.diag_embed, theta)

    return ours, theirs, A.values / 2, B.values / 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(dtype, device):
    ours, _, *inputs = twins(dtype, device)
    inputs, batched = [t.requires_grad_() for t in inputs], {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode(mode, dtype, device):
    ours, theirs, theta, phi = twins(dtype, device)

    def of_columns(function):
        return lambda theta, columns: function(theta, columns.prod(1))

    columns = torch.stack((phi, phi.cos()), 1)
    assert_trees_close(mode(of_columns(ours), theta, columns), mode(of_columns(theirs), theta, columns))


def test_an_integer_factor_may_be_beyond_the_range_of_half_precision(device):
    A, count = 1024 * tsolve.eye(2, dtype=torch.float16, device=device), torch.tensor(2**17, device=device)
    assert (A / count).dtype == torch.float16 and (A / count).values.tolist() == [2**-7] * 2


def test_an_operand_of_an_unknown_type_gets_its_turn():
    class Other:
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = lambda self, A: "its turn"

    A = tsolve.eye(2)
    assert {A + Other(), A - Other(), A * Other(), A / Other()} == {"its turn"}
