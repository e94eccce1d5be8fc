"""cholesky against dense torch: the factor, its pattern, first derivatives in every mode, and refusals."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import (
    DTYPES,
    FACTORED_SHAPES,
    arrow,
    assert_near,
    dominant,
    graph_laplacian,
    poisson,
    sparse,
    tridiagonal,
)
from test_compile import fresh_compiler, with_gradients  # noqa: F401 (a fixture)
from test_direct import of_kind

import tsolve


def dense_factor(matrix, order):
    rows = matrix.take_along_dim(order.expand(matrix.shape[:-1])[..., None], -2)
    ordered = rows.take_along_dim(order.expand(matrix.shape[:-1])[..., None, :], -1)
    return torch.linalg.cholesky((ordered + ordered.mH) / 2)


def assert_as_dense(A, tolerance=1e-11):
    """The factor, and its tangent and gradient in random directions."""
    order, wide = tsolve.cholesky(A)[1], torch.promote_types(A.dtype, torch.float64)
    assert torch.equal(order.sort().values, torch.arange(A.shape[-1], device=A.device).expand(A.pattern.shape[:-1]))
    values, direction = A.values.detach().requires_grad_(), torch.randn_like(A.values)
    weights, results = torch.randn(A.shape, dtype=A.dtype).to(A.device), []
    for factor in (
        lambda values: tsolve.cholesky(A.with_values(values))[0].to_dense(),
        lambda values: dense_factor(A.with_values(values.to(wide)).to_dense(), order).to(A.dtype),
    ):
        L, tangent = torch.func.jvp(factor, (values.detach(),), (direction,))
        results.append((L, tangent, *torch.autograd.grad(factor(values), values, weights)))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(dtype, device):
    A = sparse(dominant(200, hermitian=True, complex_=dtype.is_complex), dtype, device)
    for view in (A, A.mT):
        assert_as_dense(view, 200 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", FACTORED_SHAPES)
def test_trees_of_each_shape(name, device):
    pattern = sp.csr_array(FACTORED_SHAPES[name]())[:800, :800]
    assert_as_dense(sparse(of_kind("definite", pattern, False, np.random.default_rng(0)), device=device))


@given(st.integers(1, 80), st.booleans(), st.integers(0, 60), st.integers(0, 1000))
def test_any_order_with_duplicates_and_stored_zeros(n, complex_, zeros, seed):
    matrix, rng = sp.coo_array(dominant(n, hermitian=True, complex_=complex_, seed=seed)), np.random.default_rng(seed)
    rows, cols = (np.concatenate((side, side, rng.integers(n, size=zeros))) for side in matrix.coords)
    values, order = np.concatenate((1.5 * matrix.data, -0.5 * matrix.data, np.zeros(zeros))), rng.permutation(len(rows))
    assert_as_dense(tsolve.SparseMatrix.from_coo(*(torch.tensor(a[order]) for a in (rows, cols, values)), (n, n)))


@pytest.mark.parametrize("one_pattern", [True, False])
def test_batches(one_pattern, device):
    members = [dominant(40, hermitian=True, per_row=1, seed=seed).toarray() for seed in range(5)] + [np.eye(40)]
    members = torch.tensor(np.array(members), device=device).view(2, 3, 40, 40)
    A = tsolve.as_sparse(members if one_pattern else members.to_sparse())
    assert_as_dense(A)
    assert_as_dense(A.with_values(torch.stack((A.values, 2 * A.values))))


def test_the_pattern_is_the_fill_and_no_more_and_is_kept(device):
    A = sparse(poisson(30), device=device)
    (L, order), (again, same) = tsolve.cholesky(A), tsolve.cholesky(A.with_values(2 * A.values))
    assert (L.values != 0).all() and len(L.values) < 13_000 and (L.pattern.rows >= L.pattern.cols).all()
    assert torch.equal(order, same) and again.pattern._structure is L.pattern._structure
    assert len(tsolve.cholesky(sparse(arrow(500), device=device))[0].values) <= 5 * 500
    order.zero_()
    assert torch.equal(tsolve.cholesky(A)[1], same)


def test_units_do_not_matter(device):
    scales = 10.0 ** np.random.default_rng(0).uniform(-100, 100, 144)
    L, order = tsolve.cholesky(sparse(sp.diags_array(scales) @ poisson(12) @ sp.diags_array(scales), device=device))
    expected = dense_factor(torch.tensor(poisson(12).toarray(), device=device), order)
    assert_near(L.to_dense() / torch.tensor(scales, device=device)[order, None], expected, 1e-13)


def test_a_large_field_is_sampled_with_the_gradient_of_its_variance(device):
    """With x = L⁻ᵀ z, the mean of ‖x‖² is tr Q⁻¹, which the spectrum gives."""
    side, shift = 120, torch.tensor(0.5, dtype=torch.float64, device=device, requires_grad=True)
    L, _ = tsolve.cholesky(
        sparse(poisson(side), device=device) + shift * tsolve.eye(side**2, dtype=shift.dtype, device=device)
    )
    x = tsolve.solve_triangular(L.mT, torch.randn(side**2, 32, dtype=shift.dtype).to(device), upper=True)
    along = 2 - 2 * torch.cos(torch.arange(1, side + 1).to(shift) * torch.pi / (side + 1))
    results = x.square().sum() / 32, (along + along[:, None] + shift).reciprocal().sum()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, shift)) for y in results), rtol=0.02, atol=0)


def twins(dtype, device):
    A = sparse(dominant(6, hermitian=True, complex_=dtype.is_complex), dtype, device)
    placement, order = A.with_values(torch.ones_like(A.values).diag()).to_dense(), tsolve.cholesky(A)[1]

    def values(theta):
        return A.values * theta[A.pattern.rows] * theta[A.pattern.cols].conj()

    def theirs(theta):
        return dense_factor(torch.tensordot(values(theta), placement, 1), order).sum(1).sin().sum().real

    def ours(theta):
        return (tsolve.cholesky(A.with_values(values(theta)))[0] @ torch.ones_like(theta)).sin().sum().real

    return ours, theirs, (1 + 0.1 * torch.randn(6, dtype=dtype)).to(device)


def test_a_compiled_function_calls_it_between_its_graphs(device):
    ours, theirs, theta = twins(torch.float64, device)
    assert_trees_close(with_gradients(torch.compile(ours, backend="aot_eager"), theta), with_gradients(theirs, theta))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.strided])
def test_a_torch_tensor_gets_its_gradient_in_its_layout(layout, device):
    matrix = torch.tensor(poisson(5).toarray(), device=device)
    A = (matrix.clone() if layout == torch.strided else matrix.to_sparse(layout=layout)).requires_grad_()
    (gradient,) = torch.autograd.grad(2 * tsolve.cholesky(A)[0].diagonal().log().sum(), A)
    assert gradient.layout == layout
    assert_near(gradient.to_dense(), matrix.inverse() * (1 if layout == torch.strided else matrix != 0), 1e-12)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (dominant(30, hermitian=False), "A is not symmetric"),
        (sp.tril(poisson(4)), "A is not symmetric. Store both triangles"),
        (tridiagonal(30, 3 + 1j), "A is not Hermitian"),
        (sp.block_diag((poisson(3), [[1e-30, 0], [1e3, 1e30]])), "A is not symmetric"),
        (-poisson(6), "not positive definite: the diagonal entry in row 0"),
        ([[1.0, 1], [1, 0]], "not positive definite: the diagonal entry in row 1"),
        (poisson(12, shift=-2.1), "not positive definite: it has a negative eigenvalue"),
        ([[1e-30, 1e30], [1e30, 1e-30]], "not positive definite: it has a negative eigenvalue"),
        *((graph_laplacian(side, True), "singular to working precision") for side in (2, 5, 40, 41)),
        ([[1.0, 1], [1, np.inf]], r"non-finite value \(NaN or Inf\) in row 1, column 1"),
    ],
)
@pytest.mark.parametrize("single", [False, True])
def test_a_failure_names_its_cause(matrix, cause, single, device):
    A = tsolve.as_sparse(sp.csr_array(matrix)).to(device)
    A = A.to(torch.complex64 if A.dtype.is_complex else torch.float32) if single else A
    with pytest.raises(tsolve.SolveError, match=f"^cholesky failed: .*{cause}"):
        tsolve.cholesky(A)


def test_a_failure_names_its_system(device):
    A = sparse(poisson(4), device=device)
    with pytest.raises(tsolve.SolveError, match=r"for system \(1, 0\): A is not positive definite"):
        tsolve.cholesky(A.with_values(torch.tensor([[1, 2], [-1, 3]], device=device)[..., None] * A.values))


@pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 2, 2)])
def test_empty_input(shape, device):
    for A in (torch.zeros(shape, device=device), torch.zeros(shape, device=device).to_sparse()):
        L, order = tsolve.cholesky(A.requires_grad_())
        assert L.shape == shape and order.shape[-1] == shape[-1]
        assert torch.autograd.grad(L.values.sum(), A)[0].shape == shape


def test_malformed_input():
    with pytest.raises(TypeError, match="cholesky needs the matrix's entries"):
        tsolve.cholesky(tsolve.LinearOperator(lambda x: x, (2, 2)))
    with pytest.raises(ValueError, match="must be square"):
        tsolve.cholesky(torch.ones(2, 3))
    with pytest.raises(TypeError, match="float16"):
        tsolve.cholesky(torch.eye(2).half())
