"""Matrices for the tests, built with SciPy, and a residual computed without tsolve."""

import numpy as np
import scipy.sparse as sp
import torch
from hypothesis import strategies as st

import tsolve

KRYLOV = ["cg", "bicgstab", "minres", "gmres"]
METHODS = [*KRYLOV, "direct", "auto"]
HERMITIAN_ONLY = ["cg", "minres"]
GENERAL = [method for method in METHODS if method not in HERMITIAN_ONLY]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def default_rtol(dtype):
    return 1e-5 if dtype in (torch.float32, torch.complex64) else 1e-8


def tridiagonal(n, diagonal=2.0):
    return sp.diags_array([-1.0, diagonal, -1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")


def poisson(side, shift=0.0):
    return sp.csr_array(sp.kronsum(tridiagonal(side, 2 + shift), tridiagonal(side)))


def arrow(n):
    """Full first and last rows and columns among short ones."""
    border = sp.lil_array((n, n))
    border[[0, n - 1], :] = np.random.default_rng(0).uniform(-1, 1, (2, n)) / n
    return tridiagonal(n, 4.0) + border + border.T


def in_blocks(matrix, size):
    return sp.csr_array(sp.kron(matrix, np.eye(size) + 0.05))


def power_law(n):
    """A few hubs among many short rows, and positive definite."""
    rng = np.random.default_rng(0)
    links = sp.csr_array(
        (rng.uniform(-1, 1, 4 * n), (rng.integers(n, size=4 * n), (n * rng.random(4 * n) ** 5).astype(int))), (n, n)
    )
    links = links + links.T
    return sp.csr_array(links + sp.diags_array(1.3 * abs(links).sum(1) + 1))


def saddle_point():
    constraints = sp.eye_array(5, 36)
    return sp.block_array([[poisson(6), constraints.T], [constraints, None]])


def nodes_of(shape):
    """The coordinates that go with `gallery.elasticity`."""
    return torch.cartesian_prod(torch.arange(1, shape[0] + 1), *(torch.arange(size + 1) for size in shape[1:]))


def graph_laplacian(side, weighted):
    """Singular: its null space is the constants."""
    weights = -sp.triu(poisson(side), 1).tocsr()
    if weighted:
        weights.data = np.random.default_rng(0).uniform(0.5, 2, weights.nnz)
    weights = weights + weights.T
    return sp.csr_array(sp.diags_array(weights.sum(1)) - weights)


def dominant(n, *, hermitian, complex_=False, per_row=3, seed=0):
    """Random and well conditioned, with an uneven diagonal. Positive definite if Hermitian."""
    rng = np.random.default_rng(seed)
    rows, cols = np.repeat(np.arange(n), per_row), rng.integers(n, size=n * per_row)
    values = rng.normal(size=rows.size) + (1j * rng.normal(size=rows.size) if complex_ else 0)
    matrix = sp.csr_array((values, (rows, cols)), shape=(n, n))
    matrix = matrix + matrix.conj().T if hermitian else matrix
    return sp.csr_array(matrix + sp.diags_array((abs(matrix).sum(1) + 1) * rng.uniform(1.2, 3, n)))


@st.composite
def definite_matrices(draw):
    n, per_row, seed = draw(st.integers(1, 150)), draw(st.integers(0, 4)), draw(st.integers(0, 1000))
    matrix = dominant(n, hermitian=True, complex_=draw(st.booleans()), per_row=per_row, seed=seed)
    matrix = in_blocks(matrix, draw(st.integers(1, 3)))
    return sp.csr_array(sp.block_diag([matrix] * draw(st.integers(1, 2))))


FACTORED_SHAPES = {
    "grid": lambda: poisson(40),
    "cube": lambda: tsolve.gallery.poisson((11, 11, 11)).to_scipy(),
    "chain": lambda: tridiagonal(1500, 2.5),
    "hubs": lambda: arrow(1500),
    "power law": lambda: power_law(1500),
    "blocks": lambda: in_blocks(poisson(15), 3),
    "diagonal": lambda: sp.diags_array(np.arange(1.0, 2500)),
    "dense, in several blocks": lambda: sp.csr_array(np.eye(450) + 0.5),
}


def suited_to(method, n, dtype=torch.float64, device="cpu", seed=0):
    """The most general kind of matrix that the method takes."""
    matrix = dominant(n, hermitian=method in HERMITIAN_ONLY, complex_=dtype.is_complex, seed=seed)
    return sparse(matrix, dtype, device)


def sparse(matrix, dtype=torch.float64, device="cpu"):
    return tsolve.as_sparse(sp.csr_array(matrix)).to(device, dtype)


def random_like(A, *shape):
    return torch.randn(shape, dtype=A.dtype).to(A.device)


def relative_residual(A, x, b):
    """Of each column, by SciPy in double precision."""
    x, b, values = (t.detach().cpu().to(torch.complex128).numpy(force=True) for t in (x, b, A.values))
    matrix = sp.coo_array((values, (A.pattern.rows.cpu(), A.pattern.cols.cpu())), shape=A.shape)
    return np.linalg.norm(b - matrix @ x, axis=0) / np.linalg.norm(b, axis=0)


def dense(pattern, values):
    """Differentiable in every mode, by torch alone."""
    rows, cols = pattern.rows.long(), pattern.cols.long()
    placement = torch.nn.functional.one_hot(rows * pattern.shape[1] + cols, max(1, pattern.shape.numel()))
    return (values @ placement[:, : pattern.shape.numel()].to(values.dtype)).unflatten(-1, pattern.shape)


def assert_near(actual, expected, tolerance=1e-6):
    """Relative to the largest element, which is how a solve's error behaves."""
    scale = float(expected.detach().abs().max()) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
