"""The fused passes and the compiled LSMR take the steps of the recurrences in torch operations, and those of SciPy."""

import pytest
import scipy.sparse.linalg
import torch
from problems import DTYPES, assert_near, dominant, poisson, random_like, sparse, suited_to
from rectangular import full_rank, shapes
from watching import Operations

import tsolve
from tsolve._kernels import cpu

methods = pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])


def fused_and_not(solve, monkeypatch):
    fused = solve()
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "FUSED_PASS", None), patch.setattr(cpu, "LSMR", None)
        return fused, solve()


def as_operator(A, method):
    return tsolve.LinearOperator(lambda x: A @ x, A.shape, hermitian=method != "bicgstab")


@methods
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("jacobi", [False, True], ids=["plain", "jacobi"])
@pytest.mark.parametrize(("n", "columns"), [(50, 3), (30_000, 1), (9000, 2)], ids=["alone", "together", "apart"])
def test_each_iterate_is_that_of_the_recurrence(method, dtype, jacobi, n, columns, two_threads, monkeypatch):
    A = suited_to(method, n, dtype)
    b, diagonal = random_like(A, n, columns), A.diagonal().abs()
    options = {"method": method, "preconditioner": (lambda r: r / diagonal) if jacobi else None, "history": True}
    (x, info), (expected, other) = fused_and_not(
        lambda: tsolve.solve_ex(as_operator(A, method), b, rtol=0, max_iterations=3, **options), monkeypatch
    )
    assert_near(x, expected, 100 * torch.finfo(dtype).eps)
    torch.testing.assert_close(info.history, other.history, rtol=1e-2, atol=10 * torch.finfo(dtype).eps)
    assert (info.iterations == 3).all()


@methods
def test_each_column_stops_by_itself(method, monkeypatch):
    A = sparse(poisson(12))
    eigenvector = torch.linalg.eigh(A.to_dense()).eigenvectors[:, 0]
    b = torch.stack((eigenvector, random_like(A, 144), 0 * eigenvector, eigenvector * torch.nan), 1)
    (x, info), (_, other) = fused_and_not(
        lambda: tsolve.solve_ex(as_operator(A, method), b, method=method), monkeypatch
    )
    assert_near(x[:, :3], torch.linalg.solve(A.to_dense(), b[:, :3]), 1e-7)
    assert info.status.tolist() == other.status.tolist() and info.converged.tolist() == [True, True, True, False]
    assert info.iterations[0] == 1 and (info.iterations - other.iterations).abs().max() <= 1


@methods
def test_a_function_may_work_in_place_and_return_the_same_buffer_each_time(method):
    A = suited_to(method, 80)
    b, diagonal, buffer = random_like(A, 80), A.diagonal().abs(), torch.empty(80, dtype=A.dtype)

    def matvec(x):
        buffer.copy_(A @ x), x.fill_(torch.nan)
        return buffer

    operator = tsolve.LinearOperator(matvec, A.shape, hermitian=method != "bicgstab")
    x = tsolve.solve(operator, b, method=method, preconditioner=lambda r: buffer.copy_(r.div_(diagonal)))
    assert_near(x, torch.linalg.solve(A.to_dense(), b), 1e-7)


@methods
def test_a_step_takes_no_arithmetic_of_torchs(method):
    diagonal = torch.logspace(0, 6, 500, dtype=torch.float64)
    operator, counts = tsolve.LinearOperator(lambda x: diagonal * x, (500, 500), hermitian=True), []
    for steps in (10, 30):
        with Operations() as seen:
            tsolve.solve(operator, torch.ones_like(diagonal), method=method, rtol=0, max_iterations=steps)
        counts.append(sum(name.startswith(("add", "sum", "div", "where", "vdot")) for name in seen.names))
    assert 0 < counts[0] == counts[1]


@shapes
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("damp", [0.0, 0.5])
@pytest.mark.parametrize("steps", [4, None])
def test_lsmr_on_a_batch_of_patterns_in_uneven_units(shape, dtype, damp, steps, monkeypatch):
    units = torch.logspace(-4, 4, 6, dtype=torch.float64)
    dense = full_rank(3, *shape, dtype=dtype) * (units if shape[1] == 6 else units[:, None])
    A = tsolve.as_sparse(dense.to_sparse())
    A, b = A.with_values(torch.stack((A.values, 2 * A.values))), random_like(A, 2, 3, shape[0], 2)
    options = {} if steps is None else {"rtol": 0, "max_iterations": steps}
    x, expected = fused_and_not(lambda: tsolve.lstsq(A, b, damp=damp, **options), monkeypatch)
    assert_near(x, expected, 1e-8)


@pytest.mark.parametrize("damp", [0.0, 0.5])
def test_lsmr_on_several_threads_and_launches_gives_scipys_iterate(damp, two_threads):
    matrix = scipy.sparse.vstack((poisson(120), 0.1 * dominant(120**2, hermitian=False))).tocsr()
    b = random_like(A := sparse(matrix), matrix.shape[0])
    expected = scipy.sparse.linalg.lsmr(matrix, b.numpy(), damp, atol=0, btol=0, conlim=0, maxiter=20)[0]
    assert_near(tsolve.lstsq(A, b, damp=damp, rtol=0, max_iterations=20), torch.from_numpy(expected), 1e-10)
