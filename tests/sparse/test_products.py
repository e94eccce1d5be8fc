"""Products with dense operands and their gradients, against dense torch."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from modes import MODES, assert_trees_close
from problems import DTYPES, arrow, assert_near, dense, in_blocks, random_like, sparse

import tsolve


def rectangle(dtype, device):
    A = sparse(sp.vstack([sp.random_array((40, 50), density=0.15, rng=0), np.ones((1, 50))]), dtype, device)
    return A.with_values(random_like(A, A.pattern.nnz))


def check_against_dense(A, x, tolerance):
    """A x, xᵀ Aᴴ and the sampled product, each with both gradients."""
    upstream, u = (
        random_like(A, *A.shape[:-1], x.shape[-1]),
        random_like(A, *A.shape[:-1], x.shape[-1]).requires_grad_(),
    )
    rows, cols, wide = A.pattern.rows, A.pattern.cols, torch.promote_types(A.dtype, torch.float64)
    inputs = A.values.requires_grad_(), x.requires_grad_(), u
    full, wide_x, wide_u = A.to(wide).to_dense(), x.to(wide), u.to(wide)
    for actual, expected, weights, wanted in [
        (A @ x, full @ wide_x, upstream, inputs[:2]),
        (x.mT @ A.mH, wide_x.mT @ full.mH, upstream.mT, inputs[:2]),
        (tsolve.sampled_matmul(A.pattern, u, x.mT).values, (wide_u @ wide_x.mT)[..., rows, cols], A.values, inputs[1:]),
    ]:
        assert actual.dtype == A.dtype and actual.is_contiguous()
        assert_near(actual.to(wide), expected, tolerance)
        theirs = torch.autograd.grad(expected, wanted, weights.detach().to(wide), retain_graph=True)
        for mine, other in zip(torch.autograd.grad(actual, wanted, weights.detach()), theirs, strict=True):
            assert_near(mine, other, tolerance)


@pytest.mark.parametrize("layout", ["csr", "coo", "coo with duplicates"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [1, 5, 64, 296])
def test_results_and_gradients_equal_dense_torch(layout, index_dtype, dtype, columns, device):
    source = rectangle(dtype, device)
    rows, cols, nnz = source.pattern.rows.to(index_dtype), source.pattern.cols.to(index_dtype), source.pattern.nnz
    if layout == "csr":
        crow = torch.searchsorted(rows, torch.arange(42, device=device)).to(index_dtype)
        A = tsolve.SparseMatrix.from_csr(crow, cols, source.values, source.shape)
    else:
        picks = (torch.randperm(nnz) if layout == "coo" else torch.randint(nnz, (nnz,))).to(device)
        A = tsolve.SparseMatrix.from_coo(rows[picks], cols[picks], source.values, source.shape)
    check_against_dense(A, random_like(A, 50, columns), (1 if dtype.itemsize == 2 else 20) * torch.finfo(dtype).eps)


@pytest.mark.parametrize("columns", [1, 17, 160])
@pytest.mark.parametrize("make", [lambda: arrow(1100), lambda: in_blocks(arrow(60), 3)], ids=["full rows", "blocks"])
def test_batches_of_values_on_each_storage(make, columns, device):
    A = sparse(make(), device=device)
    check_against_dense(A.with_values(random_like(A, 2, A.pattern.nnz)), random_like(A, 2, A.shape[0], columns), 1e-14)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
@pytest.mark.parametrize("shape", [(3,), (3, 16)], ids=["vector", "many columns"])
def test_every_derivative_mode(mode, dtype, shape, device):
    A = sparse(np.array([[1, 0, 1], [0, 1, 1]]), dtype, device)
    spread = torch.linspace(0.5, 1, 16, device=device) if len(shape) == 2 else None

    def twin(multiply):
        return lambda values, x: multiply(values * values, x[:, 0] if spread is None else x * spread)

    ours, theirs = twin(lambda v, x: A.with_values(v) @ x), twin(lambda v, x: dense(A.pattern, v) @ x)
    inputs = random_like(A, 4), random_like(A, 3, 1)
    assert_trees_close(mode(ours, *inputs), mode(theirs, *inputs))


def test_a_backward_pass_that_runs_inside_or_after_a_transform(device):
    A = rectangle(torch.float64, device)
    values, x, upstream = A.values.requires_grad_(), random_like(A, 50, 32).requires_grad_(), random_like(A, 3, 41, 32)
    y = A @ x
    expected = torch.func.vmap(torch.func.vjp(lambda v, x: dense(A.pattern, v) @ x, values, x)[1])(upstream)
    assert_trees_close(
        torch.autograd.grad(y, (values, x), upstream, retain_graph=True, is_grads_batched=True), expected
    )
    assert_trees_close(torch.func.vmap(lambda g: torch.autograd.grad(y, (values, x), g))(upstream), expected)
    _, pull_back = torch.func.vjp(lambda v, x: A.with_values(v) @ x, values, x)
    with torch.no_grad():
        assert_trees_close(pull_back(upstream[0]), tuple(gradients[0] for gradients in expected))


def test_a_repeated_product_notices_every_change_in_its_operands(device):
    A = rectangle(torch.complex128, device)
    x, values = random_like(A, 50, 4), A.values
    for _ in range(2):
        for v, operand in [
            (values, x),
            (values * 2, x),
            (values.conj(), x),
            (values, x.conj()),
            (values, x.T.contiguous().T),
            (values, x.real.contiguous()),
            (values.conj().imag, x.real.contiguous()),
            (values.expand(2, -1), x),
            (values, x[:, 0]),
        ]:
            assert_near(A @ x, A.to_dense() @ x)
            assert_near(A.with_values(v) @ operand, dense(A.pattern, v) @ operand.to(v.dtype))
    with pytest.raises(ValueError, match="cannot multiply"):
        A @ x[1:]
    with pytest.raises(TypeError, match="precision"):
        A @ x.to(torch.complex64)
    with torch.autograd.forward_ad.dual_level():
        dual = A @ torch.autograd.forward_ad.make_dual(x, 3 * x)
        assert_near(torch.autograd.forward_ad.unpack_dual(dual).tangent, 3 * (A @ x))
    x.requires_grad_()
    with torch.no_grad():
        assert not any((A @ x).requires_grad for _ in range(2))
    assert all((A @ x).requires_grad for _ in range(2))


def test_a_view_that_starts_anywhere_gives_the_same_bits(device):
    A = rectangle(torch.float32, device)
    x, u = (random_like(A, n * 32 + 1)[1:].view(n, 32) for n in (50, 41))
    assert torch.equal(A @ x.clone(), A @ x)
    assert torch.equal(*(tsolve.sampled_matmul(A.pattern, left, x.T).values for left in (u, u.clone())))


def test_what_is_not_stored_takes_no_part(device):
    """Not even as a zero, which would turn an Inf into NaN."""
    A = rectangle(torch.float64, device)
    for columns in (1, 3, 64):
        x = random_like(A, 50, columns).index_fill(0, torch.tensor([0], device=device), torch.inf)
        touched = torch.zeros(41, dtype=torch.bool, device=device).index_fill(
            0, A.pattern.rows[A.pattern.cols == 0].long(), True
        )
        assert torch.equal((A @ x).isfinite().all(1), ~touched)


@pytest.mark.parametrize(("height", "width", "columns"), [(0, 3, 2), (3, 0, 32), (3, 2, 0), (3, 2, 32), (0, 0, 1)])
def test_nothing_stored(height, width, columns, device):
    A = sparse(sp.csr_array((height, width)), device=device)
    x = random_like(A, width, columns).requires_grad_()
    y = A.with_values(A.values.requires_grad_()) @ x
    assert torch.equal(y, x.new_zeros(height, columns))
    assert not any(gradient.any() for gradient in torch.autograd.grad(y.sum(), (A.values, x)))


@pytest.mark.cuda
def test_side_streams():
    A = sparse(arrow(3000), device="cuda")
    x = random_like(A, 3000, 32)
    expected = A @ x
    torch.cuda.synchronize()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            assert torch.equal(A @ (x + 0), expected)


@pytest.mark.cuda
def test_more_columns_than_the_kernels_can_count_are_refused(monkeypatch):
    monkeypatch.setattr("tsolve._kernels.cuda.products.multiplier._MOST_COLUMNS", 999)
    A = tsolve.eye(1, device="cuda")
    with pytest.raises(ValueError, match="at most 999 columns, got 1,000"):
        A @ A.values.new_ones(1, 1000)


@pytest.mark.parametrize("columns", [36, 131, 280])
def test_a_last_strip_that_is_not_full_keeps_an_inf_an_inf(columns, device):
    A = sparse(arrow(50), torch.float32, device)
    x, y_bar = torch.ones(2, 50, columns, device=device)
    y_bar[7, -1] = torch.inf
    (A.with_values(A.values.requires_grad_()) @ x.requires_grad_()).backward(y_bar)
    assert torch.equal(A.values.grad, torch.where(A.pattern.rows == 7, torch.inf, float(columns)))
