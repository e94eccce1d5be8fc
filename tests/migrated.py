"""torch's sparse tensors as a user of tsolve.compat holds them, and a comparison with dense autograd."""

import pytest
import torch
from problems import assert_near, dominant

layouts = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
quiet = pytest.mark.filterwarnings("error::RuntimeWarning")


def dense_matrix(n=20, *, hermitian=False, dtype=torch.float64, device="cpu", seed=0):
    matrix = dominant(n, hermitian=hermitian, complex_=dtype.is_complex, seed=seed)
    return torch.from_numpy(matrix.toarray()).to(device, dtype)


def as_layout(dense, layout, index_dtype=torch.int64):
    A = dense.to_sparse(layout=layout)
    if layout == torch.sparse_coo:
        return A
    indices = A.crow_indices().to(index_dtype), A.col_indices().to(index_dtype)
    return torch.sparse_csr_tensor(*indices, A.values(), A.shape)


def sides(dense, *columns):
    return torch.randn(*dense.shape[:-1], *columns, dtype=dense.dtype).to(dense.device)


def assert_as_dense(function, A, B, reference=torch.linalg.solve, tolerance=1e-4):
    """The result and both gradients, with A's in A's own layout and index dtype."""
    A, B, dense = (t.detach().requires_grad_() for t in (A, B, A.to_dense()))
    result, expected = function(A, B), reference(dense, B)
    assert_near(result, expected, tolerance)

    weights = torch.randn_like(expected)
    A_bar, B_bar = torch.autograd.grad(result, (A, B), weights)
    dense_bar, expected_B_bar = torch.autograd.grad(expected, (dense, B), weights)
    assert A_bar.layout == A.layout
    assert A.layout != torch.sparse_csr or A_bar.col_indices().dtype == A.col_indices().dtype
    assert_near(A_bar.to_dense(), dense_bar if A.layout == torch.strided else dense_bar * (dense != 0), tolerance)
    assert_near(B_bar, expected_B_bar, tolerance)


def assert_second_derivatives_as_dense(function, A, b, tolerance=1e-4):
    def derivatives(solve, A):
        A, side = A.detach().requires_grad_(), b.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(solve(A, side).abs().pow(4).sum(), side, create_graph=True)
        return torch.autograd.grad(gradient.abs().square().sum(), (A, side))

    (A_bar, b_bar), (dense_bar, expected) = derivatives(function, A), derivatives(torch.linalg.solve, A.to_dense())
    assert_near(A_bar.to_dense(), dense_bar * (A.to_dense() != 0), tolerance)
    assert_near(b_bar, expected, tolerance)


def residual(dense, x, b):
    """The largest relative one of any column."""
    x, b = (t.detach()[:, None] if t.ndim == 1 else t.detach() for t in (x, b))
    return float(((b - dense @ x).norm(dim=-2) / b.norm(dim=-2)).max())
