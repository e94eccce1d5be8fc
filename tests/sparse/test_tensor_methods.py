"""The methods of a tensor, `*`, `kron`, `block` and `diags`, against dense torch and SciPy."""

import operator

import pytest
import scipy.sparse as sp
import torch
from dense_twins import assert_as_dense, matrices
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from scattered import scattered
from watching import Operations

import tsolve

SIZES = st.integers(0, 4)
BROADCASTING = [((), ()), ((), ()), ((3,), ()), ((), (3,)), ((2,), (3,)), ((2, 1), ()), ((), (2, 1))]


def dense_kron(a, b):
    """torch's also takes the product over the batch."""
    return (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-4, -3).flatten(-2)


@given(matrices(), st.sampled_from(["abs", "conj", "clone", "cpu"]))
def test_a_method_that_keeps_the_shape(A, name):
    result = assert_as_dense(operator.methodcaller(name), operator.methodcaller(name), A)
    assert isinstance(result, tsolve.SparseMatrix) and result.requires_grad


@given(matrices(batches=[((), ())]))
def test_the_transpose(A):
    assert assert_as_dense(lambda A: A.T, lambda A: A.T, A).values is A.values


@given(matrices(), st.booleans(), st.data())
def test_sums(A, keepdim, data):
    dims = st.integers(-A.ndim, A.ndim - 1)
    dim = data.draw(dims | st.lists(dims, unique_by=lambda dim: dim % A.ndim).map(tuple) | st.none())
    result = assert_as_dense(lambda A: A.sum(dim, keepdim), lambda A: A.sum(dim, keepdim), A)
    assert isinstance(result, torch.Tensor)


def test_a_sum_in_half_precision_is_rounded_once(device):
    A = tsolve.as_sparse(torch.tensor([[6e4, 6e4], [-6e4, -5e4]], dtype=torch.float16, device=device))
    torch.testing.assert_close(A.sum(), A.to_dense().float().sum().half())


def test_attributes_and_conversions(device):
    A, a = scattered((3, 4, 5), (2,), device=device)
    assert (A.ndim, A.nnz, A.requires_grad) == (4, A.values.shape[-1], False)
    A.values.requires_grad_()
    assert A.requires_grad and not A.detach().requires_grad and A.detach().values.data_ptr() == A.values.data_ptr()
    assert A.clone().values.data_ptr() != A.values.data_ptr()
    assert all(B.pattern is A.pattern for B in (A.detach(), A.clone(), A.float(), A.conj()))
    assert A.float().double().dtype == torch.float64 and A.float().double().requires_grad
    torch.testing.assert_close((A.float().to_dense(), A.cpu().to_dense()), (a.float(), a.cpu()))
    assert_trees_close(abs(A).to_dense(), abs(a))


@pytest.mark.cuda
def test_to_the_gpu_and_back():
    A, _ = scattered((4, 5))
    assert A.cuda().pattern.device.type == "cuda"
    assert_as_dense(lambda A: A.cuda().cpu(), lambda A: A, A)


@given(SIZES, SIZES, st.data())
def test_the_product_element_by_element(m, n, data):
    A, B = (data.draw(matrices((m, n), BROADCASTING)) for _ in range(2))
    assert assert_as_dense(operator.mul, operator.mul, A, B).shape[-2:] == (m, n)
    assert_as_dense(lambda A: A * A, lambda A: A * A, A)


@given(matrices(batches=BROADCASTING), st.sampled_from([(), (3,), (2, 1), (4, 1, 1)]), st.data())
def test_a_dense_factor_broadcasts(A, batch, data):
    core = [data.draw(st.sampled_from([size, 1])) for size in A.shape[-2:]]
    c = 1 + torch.rand(data.draw(st.sampled_from([(*batch, *core), core[1:]])), dtype=torch.float64)
    for operation in (operator.mul, operator.truediv, lambda A, c: c * A):
        assert isinstance(assert_as_dense(operation, operation, A, c), tsolve.SparseMatrix)


def test_factors_of_other_kinds():
    (A, a), (_, b) = scattered((4, 4)), scattered((4, 4))
    for product in (A * sp.csr_array(b.numpy()), A * b.to_sparse(), b.to_sparse_csr() * A):
        assert_trees_close(product.to_dense(), a * b)
    assert_trees_close((A * (b > 0)).to_dense(), a * (b > 0))


@given(matrices(batches=BROADCASTING), matrices(batches=BROADCASTING))
def test_kron(A, B):
    result = assert_as_dense(tsolve.kron, dense_kron, A, B)
    assert result.coalesce() is result


@given(st.lists(SIZES, min_size=1, max_size=3), st.lists(SIZES, min_size=1, max_size=3), st.data())
def test_block(heights, widths, data):
    # The first row and column give all the sizes.
    places = [(i, j) for i in range(len(heights)) for j in range(len(widths)) if not i * j or data.draw(st.booleans())]
    given = [data.draw(matrices((heights[i], widths[j]), BROADCASTING)) for i, j in places]

    def ours(*blocks):
        at = dict(zip(places, blocks, strict=True))
        return tsolve.block([[at.get((i, j)) for j in range(len(widths))] for i in range(len(heights))])

    def theirs(*blocks):
        rows, cols = torch.eye(sum(heights)).split(heights), torch.eye(sum(widths)).split(widths)
        return sum(rows[i].T.to(B) @ B @ cols[j].to(B) for (i, j), B in zip(places, blocks, strict=True))

    assert_as_dense(ours, theirs, *given)


def test_block_and_kron_agree_with_scipy(device):
    A, B = scattered((4, 4), device=device)[0], scattered((2, 4), device=device)[0]
    a, b = A.to_scipy(), B.to_scipy()
    ours = tsolve.block([[A, None, B.T], [None] * 3, [B.to_torch(), None, None]]), tsolve.kron(A, B.to_dense())
    theirs = sp.block_array([[a, None, b.T], [None] * 3, [b, None, None]]), sp.kron(a, b)
    assert_trees_close([M.to_dense().cpu().numpy() for M in ours], [M.toarray() for M in theirs])


@given(SIZES, st.integers(-5, 5), st.sampled_from([(), (2,)]), st.sampled_from([torch.float64, torch.complex128]))
def test_diags_with_an_offset(n, offset, batch, dtype):
    v = torch.randn(*batch, n, dtype=dtype)
    assert assert_as_dense(lambda v: tsolve.diags(v, offset), lambda v: v.diag_embed(offset), v).values is v


def test_only_the_first_step_of_a_loop_analyses_anything(device):
    v, analysis = torch.ones(5, dtype=torch.float64, device=device, requires_grad=True), []
    for _ in range(3):
        with Operations() as operations:
            T = tsolve.diags(3 * v) - tsolve.diags(v[1:], 1) - tsolve.diags(v[1:], -1)
            K = tsolve.kron(T, T * T.T)
            tsolve.block([[K, None], [K.abs(), K.T]]).sum(0).sum().backward()
        analysis.append(operations.analysis)
    assert analysis[0] and analysis[1:] == [[], []]
