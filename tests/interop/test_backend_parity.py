"""Every back end gives dense torch's results and derivatives, in the user's own layout and index dtype."""

import modes
import pytest
import scipy.sparse as sp
import torch
from problems import DTYPES, HERMITIAN_ONLY, assert_near, default_rtol, dominant, random_like, relative_residual
from routes import NATIVE, PLACES, THROUGH_THE_HOST, every_backend, every_route

import tsolve

N = 24
EVERYWHERE = PLACES + THROUGH_THE_HOST + NATIVE


def grid(test):
    for name, choices in [("layout", ["coo", "csr"]), ("index_dtype", [torch.int32, torch.int64]), ("dtype", DTYPES)]:
        test = pytest.mark.parametrize(name, choices, ids=str)(test)
    return test


class Case:
    """One matrix as tsolve's, as torch's sparse tensor and as a dense one. The COO entries are shuffled."""

    def __init__(self, matrix, layout, index_dtype, dtype, device):
        matrix, self.shape, self.layout, self.index_dtype = sp.csr_array(matrix), matrix.shape, layout, index_dtype
        order = torch.randperm(matrix.nnz) if layout == "coo" else slice(None)
        self.rows, self.cols = (torch.tensor(a)[order].to(device, index_dtype) for a in matrix.tocoo().coords)
        self.crow = torch.tensor(matrix.indptr).to(device, index_dtype)
        self.values = torch.tensor(matrix.data)[order].to(device, dtype)

    def ours(self, values):
        if self.layout == "coo":
            return tsolve.SparseMatrix.from_coo(self.rows, self.cols, values, self.shape)
        return tsolve.SparseMatrix.from_csr(self.crow, self.cols, values, self.shape)

    def dense(self, values):
        return values.new_zeros(self.shape).index_put((self.rows.long(), self.cols.long()), values)

    def torch_leaf(self):
        if self.layout == "coo":  # torch widens these indices to int64.
            return torch.sparse_coo_tensor(torch.stack((self.rows, self.cols)), self.values, self.shape)
        return torch.sparse_csr_tensor(self.crow, self.cols, self.values, self.shape)

    def compare(self, ours, theirs, b):
        """The result, both gradients, and a Hessian-vector product in both arguments."""
        tolerance = 100 * default_rtol(b.dtype)
        found, expected = (
            derivatives(lambda values, b, f=f, matrix=matrix: f(matrix(values), b), self.values, b)
            for f, matrix in [(ours, self.ours), (theirs, self.dense)]
        )
        for one, other in zip(found, expected, strict=True):
            assert_near(one, other, tolerance)

        A = self.torch_leaf().requires_grad_()
        loss(ours(A, b)).backward()
        assert A.grad.layout == A.layout and A.grad.dtype == A.dtype and A.grad._nnz() == len(self.values)
        if self.layout == "csr":
            assert A.grad.crow_indices().dtype == A.grad.col_indices().dtype == self.index_dtype
        assert_near(A.grad.to_dense(), self.dense(expected[1]), tolerance)


def loss(x):
    return (x + 0.1).abs().pow(3).sum()


def derivatives(function, values, b):
    inputs = values.clone().requires_grad_(), b.clone().requires_grad_()
    x = function(*inputs)
    first = torch.autograd.grad(loss(x), inputs, create_graph=True)
    second = torch.autograd.grad(first, inputs, [t.detach().cos() for t in (values.sgn(), b)])
    return x, *first, *second


@every_route(places=EVERYWHERE)
@grid
def test_solve(backend, device, method, layout, index_dtype, dtype):
    matrix = dominant(N, hermitian=method in HERMITIAN_ONLY, complex_=dtype.is_complex)
    case = Case(matrix, layout, index_dtype, dtype, device)
    b = random_like(case.values, N, 2)
    case.compare(lambda A, b: tsolve.solve(A, b, method=method, backend=backend), torch.linalg.solve, b)

    x, info = tsolve.solve_ex(A := case.ours(case.values), b.requires_grad_(), method=method, backend=backend)
    x.backward(b.detach())
    assert (relative_residual(A, x, b) <= default_rtol(dtype)).all() and info.converged.all()
    assert info.backend == info.adjoint.backend == backend and not info.fallbacks
    assert method in ("auto", info.method)


@every_backend(EVERYWHERE, without=["jax"])
@grid
@pytest.mark.parametrize(("upper", "unit"), [(False, False), (True, False), (False, True), (True, True)])
def test_triangular_solve(backend, device, layout, index_dtype, dtype, upper, unit):
    case = Case(0.3 * dominant(N, hermitian=False, complex_=dtype.is_complex), layout, index_dtype, dtype, device)

    def theirs(A, b):
        T = A.triu(int(unit)) if upper else A.tril(-int(unit))
        return torch.linalg.solve(T + unit * torch.eye(N, device=device), b)

    def ours(A, b):
        return tsolve.solve_triangular(A, b, upper=upper, unitriangular=unit, backend=backend)

    case.compare(ours, theirs, random_like(case.values, N, 3))


@every_backend(EVERYWHERE)
@grid
@pytest.mark.parametrize("columns", [(), (3,)], ids=["vector", "matrix"])
def test_product(backend, device, layout, index_dtype, dtype, columns):
    case = Case(dominant(N, hermitian=False, complex_=dtype.is_complex)[:17], layout, index_dtype, dtype, device)
    case.compare(lambda A, x: tsolve.matmul(A, x, backend=backend), torch.matmul, random_like(case.values, N, *columns))
    left = random_like(case.values, *columns, 17)
    case.compare(lambda A, x: tsolve.matmul(x, A, backend=backend), lambda A, x: x @ A, left)


@every_backend(EVERYWHERE, without=["jax"])
@grid
def test_sparse_product(backend, device, layout, index_dtype, dtype):
    left, right = (dominant(N, hermitian=False, complex_=dtype.is_complex, seed=seed) for seed in (0, 1))
    case, other = (Case(matrix, layout, index_dtype, dtype, device) for matrix in (left[:17], right[:, :11]))
    other.values[::3] = 0  # SciPy leaves zeros out of its result.
    case.compare(
        lambda A, values: tsolve.matmul(A, other.ours(values), backend=backend).to_dense(),
        lambda A, values: A @ other.dense(values),
        other.values,
    )


@every_backend()
@pytest.mark.parametrize(("mode", "dtype"), modes.MODES)
def test_every_mode_of_differentiation(backend, device, mode, dtype):
    ours, theirs, theta, b = modes.twins("gmres", dtype, device, backend=backend)
    modes.assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


@every_backend()
def test_a_full_graph_runs_on_the_back_end(backend, device):
    case = Case(dominant(N, hermitian=False), "coo", torch.int64, torch.float64, device)
    pattern, b = case.ours(case.values).pattern, random_like(case.values, N, 2)

    def ours(values, b):
        A = tsolve.SparseMatrix(pattern, values)
        x, info = tsolve.solve_ex(A, tsolve.matmul(A.mT, b, backend=backend), backend=backend)
        if backend != "jax":
            x = tsolve.solve_triangular(tsolve.matmul(A, A, backend=backend), x, upper=True, backend=backend)
        return x, info

    def theirs(values, b):
        A = case.dense(values)
        x = torch.linalg.solve(A, A.mT @ b)
        return x if backend == "jax" else torch.linalg.solve((A @ A).triu(), x)

    inputs = case.values.requires_grad_(), b.requires_grad_()
    x, info = torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs)
    assert_near(x, theirs(*inputs))
    for found, expected in zip(*(torch.autograd.grad(loss(y), inputs) for y in (x, theirs(*inputs))), strict=True):
        assert_near(found, expected)
    assert info.backend == info.adjoint.backend == backend


def mixed_batch(hermitian, device):
    members = [torch.tensor(dominant(N, hermitian=hermitian, seed=seed).toarray()) for seed in range(3)]
    dense = torch.stack((members[0], 1e20 * members[1], members[2])).to(device)
    return tsolve.as_sparse(dense.to_sparse()), dense


@every_route()
@pytest.mark.parametrize("patterns", ["one pattern", "different patterns"])
def test_batches(backend, device, method, patterns):
    A, dense = mixed_batch(method in HERMITIAN_ONLY, device)
    A = tsolve.as_sparse(dense) if patterns == "one pattern" else A
    b = random_like(A, 2, 3, N, 2)
    x, info = tsolve.solve_ex(A, b, method=method, backend=backend)
    assert info.converged.shape == (2, 3, 2) and info.converged.all()
    assert_near(dense @ x, b)


@every_backend()
def test_batched_products_and_substitution(backend, device):
    A, dense = mixed_batch(False, device)
    A, dense = A.with_values(torch.stack((A.values, 2 * A.values))), torch.stack((dense, 2 * dense))
    b = random_like(A, 2, 3, N, 2)
    torch.testing.assert_close(tsolve.matmul(A, b, backend=backend), dense @ b)
    if backend != "jax":
        assert_near(dense.tril() @ tsolve.solve_triangular(A, b, upper=False, backend=backend), b)
        torch.testing.assert_close(tsolve.matmul(A, A.mT, backend=backend).to_dense(), dense @ dense.mT)


@every_backend()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_products(backend, device, dtype):
    case = Case(dominant(N, hermitian=False), "csr", torch.int32, dtype, device)
    x = random_like(case.values, N, 3)
    y = tsolve.matmul(case.ours(case.values), x, backend=backend)
    torch.testing.assert_close(y, (case.dense(case.values).double() @ x.double()).to(dtype))


@every_backend()
@pytest.mark.parametrize(("shape", "columns", "entries"), [((3, 4), 2, 0), ((0, 4), 2, 0), ((3, 4), 0, 2)])
def test_empty_products(backend, device, shape, columns, entries):
    index = torch.arange(entries, device=device)
    A = tsolve.SparseMatrix.from_coo(index, index, torch.ones(entries, device=device, requires_grad=True), shape)
    y = tsolve.matmul(A, torch.ones(4, columns, device=device), backend=backend)
    assert torch.equal(y, torch.zeros(shape[0], columns, device=device))
    assert not torch.autograd.grad(y.sum(), A.values)[0].any()
