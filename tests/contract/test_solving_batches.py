"""Solves on a batch whose members have different patterns."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from modes import assert_trees_close
from problems import DTYPES, HERMITIAN_ONLY, METHODS, assert_near, default_rtol, dominant, graph_laplacian, random_like

import tsolve


def batch_of(members, dtype=torch.float64, device="cpu"):
    full = torch.tensor(np.stack([sp.csr_array(member).toarray() for member in members]))
    return tsolve.as_sparse(full.to(device, dtype).to_sparse())


def mixed(method, dtype, device, n=37):
    kind = {"hermitian": method in HERMITIAN_ONLY, "complex_": dtype.is_complex}
    return batch_of([dominant(n, per_row=count, seed=count, **kind) for count in (1, 6, 3)], dtype, device)


def with_gradients(x, inputs, upstream):
    return x, *torch.autograd.grad(x, inputs, upstream)


@pytest.mark.parametrize("method", [*METHODS, "lower", "upper", "callable"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_results_and_gradients_equal_dense_torch(method, dtype, device):
    A = mixed(method, dtype, device)
    ours, part = partial(tsolve.solve, method=method), lambda M: M
    if method == "callable":
        ours = partial(tsolve.solve, method=lambda M, b: torch.linalg.solve(M.to_dense(), b))
    elif method in ("lower", "upper"):
        ours, part = (
            partial(tsolve.solve_triangular, upper=method == "upper"),
            torch.triu if method == "upper" else torch.tril,
        )
    inputs, upstream = (A.values.requires_grad_(), random_like(A, 3, 37, 2).requires_grad_()), random_like(A, 3, 37, 2)
    actual = with_gradients(ours(A, inputs[1]), inputs, upstream)
    expected = with_gradients(torch.linalg.solve(part(A.to_dense()), inputs[1]), inputs, upstream)
    for mine, wanted in zip(actual, expected, strict=True):
        assert_near(mine, wanted, 30 * default_rtol(dtype))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_torch_batches(layout, device):
    full = torch.stack([4 * torch.eye(6) + torch.eye(6).roll(shift, 0) for shift in (1, 2, 3)]).to(
        device, torch.float64
    )
    A, b = full.to_sparse(layout=layout).requires_grad_(), torch.randn(3, 6, dtype=torch.float64).to(device)
    (gradient,) = torch.autograd.grad(tsolve.solve(A, b).sum(), A)
    (expected,) = torch.autograd.grad(torch.linalg.solve(full.requires_grad_(), b).sum(), full)
    assert gradient.layout == layout
    assert_near(gradient.to_dense(), expected * (full != 0))


@pytest.mark.parametrize(
    ("outer", "shape"), [((), (37,)), ((), (3, 37)), ((), (4, 1, 37, 2)), ((2,), (37, 1)), ((2,), (2, 3, 37))]
)
def test_broadcasting(outer, shape, device):
    A = mixed("auto", torch.float64, device)
    A, b = A.with_values(A.values * (1 + 0.05 * random_like(A, *outer, A.pattern.nnz))), random_like(A, *shape)
    expected = torch.linalg.solve(A.to_dense(), b)
    x, info = tsolve.solve_ex(A, b, x0=torch.ones_like(expected))
    assert_near(x, expected)
    assert info.converged.all() and info.converged.numel() == x.numel() // 37
    assert_near(tsolve.solve_triangular(A, b, upper=False), torch.linalg.solve(A.to_dense().tril(), b))


@pytest.mark.parametrize("method", METHODS)
def test_each_member_is_scaled_stopped_and_judged_on_its_own(method, device):
    hard, singular = dominant(16, hermitian=True, per_row=5), graph_laplacian(4, True)
    A = batch_of([1e-200 * hard, 3 * sp.eye_array(16), singular, 1e200 * hard], device=device)
    x, info = tsolve.solve_ex(A, b := torch.ones(4, 16, dtype=A.dtype, device=device), method=method)
    assert info.converged.tolist() == [True, True, False, True] and info.iterations[1] == 1
    expected = torch.linalg.solve(torch.tensor(hard.toarray(), device=device), b[0])
    assert_near(x[0] * 1e-200, expected), assert_near(x[3] * 1e200, expected)
    with pytest.raises(tsolve.SolveError, match=r"system 2: A is singular"):
        tsolve.solve(A, b, method=method)


@pytest.mark.parametrize("solve", [tsolve.solve, partial(tsolve.solve_triangular, upper=True)])
def test_a_fault_is_placed_within_its_member(solve, device):
    for value, message in ((np.nan, "non-finite value .* in row 1, column 1"), (0, "singular.* row 1")):
        A = batch_of([np.eye(3), np.ones((3, 3)) + np.eye(3), np.diag([1, value, 1])], device=device)
        with pytest.raises(tsolve.SolveError, match=f"system 2: .*{message}"):
            solve(A, torch.ones(3, dtype=A.dtype, device=device))


@pytest.mark.parametrize("triangular", [False, True])
def test_transforms_and_compilation(triangular, device):
    torch.compiler.reset()
    A = mixed("auto", torch.float64, device, n=4)
    b = random_like(A, 3, 4)

    def ours(values):
        M = A.with_values(values)
        return tsolve.solve_triangular(M, b, upper=False) if triangular else tsolve.solve_ex(M, b, rtol=1e-13)[0]

    def theirs(values):
        M = A.with_values(values).to_dense()
        return (torch.linalg.inv(M.tril() if triangular else M) @ b[..., None])[..., 0]

    for transform in (
        lambda f: torch.func.hessian(lambda v: f(v).square().sum())(A.values),
        lambda f: torch.func.vmap(f)(torch.stack((A.values, 2 * A.values))),
    ):
        assert_trees_close(transform(ours), transform(theirs))
    graph, values = torch.compile(ours, fullgraph=True, backend="aot_eager"), A.values.clone().requires_grad_()
    assert_trees_close(with_gradients(graph(values), values, b), with_gradients(theirs(values), values, b))


def test_a_batch_of_no_members(device):
    A, b = tsolve.as_sparse(torch.zeros(0, 3, 3, device=device).to_sparse()), torch.ones(3, device=device)
    assert tsolve.solve(A, b).shape == tsolve.solve_triangular(A, b, upper=True).shape == (0, 3)
