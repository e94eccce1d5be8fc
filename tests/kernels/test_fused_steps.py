"""The fused passes and the compiled LSMR take the steps of the recurrences in torch operations, and those of SciPy."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from problems import (
    DTYPES,
    arrow,
    assert_near,
    dominant,
    poisson,
    power_law,
    random_like,
    sparse,
    suited_to,
    tridiagonal,
)
from rectangular import full_rank, shapes
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from watching import Operations

import tsolve
from tsolve._kernels import cpu, cuda

methods = pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])


def fused_and_not(solve, monkeypatch):
    fused = solve()
    with monkeypatch.context() as patch:
        for kernels in (cpu, cuda):
            patch.setattr(kernels, "FUSED_PASSES", None), patch.setattr(kernels, "LSMR", None)
        return fused, solve()


def as_operator(A, method):
    return tsolve.LinearOperator(lambda x: A @ x, A.shape, hermitian=method != "bicgstab")


@methods
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("jacobi", [False, True], ids=["plain", "jacobi"])
@pytest.mark.parametrize(("n", "columns"), [(50, 3), (30_000, 1), (9000, 2)], ids=["alone", "together", "apart"])
def test_each_iterate_is_that_of_the_recurrence(method, dtype, jacobi, n, columns, device, two_threads, monkeypatch):
    A = suited_to(method, n, dtype, device)
    b, diagonal = random_like(A, n, columns), A.diagonal().abs()
    options = {"method": method, "preconditioner": (lambda r: r / diagonal) if jacobi else None, "history": True}
    (x, info), (expected, other) = fused_and_not(
        lambda: tsolve.solve_ex(as_operator(A, method), b, rtol=0, max_iterations=3, **options), monkeypatch
    )
    assert_near(x, expected, 100 * torch.finfo(dtype).eps)
    torch.testing.assert_close(info.history, other.history, rtol=1e-2, atol=10 * torch.finfo(dtype).eps)
    assert (info.iterations == 3).all()


@methods
def test_each_column_stops_by_itself(method, device, monkeypatch):
    A = sparse(poisson(12), device=device)
    eigenvector = torch.linalg.eigh(A.to_dense()).eigenvectors[:, 0]
    b = torch.stack((eigenvector, random_like(A, 144), 0 * eigenvector, eigenvector * torch.nan), 1)
    (x, info), (_, other) = fused_and_not(
        lambda: tsolve.solve_ex(as_operator(A, method), b, method=method), monkeypatch
    )
    assert_near(x[:, :3], torch.linalg.solve(A.to_dense(), b[:, :3]), 1e-7)
    assert info.status.tolist() == other.status.tolist() and info.converged.tolist() == [True, True, True, False]
    assert info.iterations[0] == 1 and (info.iterations - other.iterations).abs().max() <= 1


@methods
def test_a_function_may_work_in_place_and_return_the_same_buffer_each_time(method, device):
    A = suited_to(method, 80, device=device)
    b, diagonal, buffer = random_like(A, 80), A.diagonal().abs(), A.values.new_empty(80)

    def matvec(x):
        buffer.copy_(A @ x), x.fill_(torch.nan)
        return buffer

    operator = tsolve.LinearOperator(matvec, A.shape, hermitian=method != "bicgstab")
    x = tsolve.solve(operator, b, method=method, preconditioner=lambda r: buffer.copy_(r.div_(diagonal)))
    assert_near(x, torch.linalg.solve(A.to_dense(), b), 1e-7)


@methods
def test_a_function_may_return_a_tensor_that_only_wraps_its_memory(method, device):
    A = suited_to(method, 80, device=device)
    operator = tsolve.LinearOperator(lambda x: AsyncCollectiveTensor(A @ x), A.shape, hermitian=method != "bicgstab")
    x = tsolve.solve(operator, b := random_like(A, 80), method=method)
    assert_near(x, torch.linalg.solve(A.to_dense(), b), 1e-7)


@methods
def test_a_step_takes_no_arithmetic_of_torchs(method, device):
    diagonal = torch.logspace(0, 6, 500, dtype=torch.float64, device=device)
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
def test_lsmr_on_a_batch_of_patterns_in_uneven_units(shape, dtype, damp, steps, device, monkeypatch):
    units = torch.logspace(-4, 4, 6, dtype=torch.float64)
    dense = full_rank(3, *shape, dtype=dtype) * (units if shape[1] == 6 else units[:, None])
    A = tsolve.as_sparse(dense.to_sparse()).to(device)
    A, b = A.with_values(torch.stack((A.values, 2 * A.values))), random_like(A, 2, 3, shape[0], 2)
    options = {} if steps is None else {"rtol": 0, "max_iterations": steps}
    x, expected = fused_and_not(lambda: tsolve.lstsq(A, b, damp=damp, **options), monkeypatch)
    assert_near(x, expected, 1e-8)


@methods
def test_many_long_columns_share_the_passes(method, device):
    diagonal = torch.linspace(1, 2, 300_001, dtype=torch.float64, device=device)
    operator = tsolve.LinearOperator(lambda x: diagonal * x, (len(diagonal),) * 2, hermitian=True)
    b = torch.randn(len(diagonal), 3, dtype=torch.float64).to(device)
    assert_near(tsolve.solve(operator, b, method=method), b / diagonal[:, None], 1e-7)


TALL = {
    "uneven rows": lambda: scipy.sparse.vstack((poisson(120), 0.1 * dominant(120**2, hermitian=False))),
    "even rows": lambda: scipy.sparse.vstack((poisson(200), scipy.sparse.eye_array(200**2))),
    "a narrow band": lambda: poisson(50)[:, :-77],
    "full rows and columns": lambda: scipy.sparse.vstack((arrow(9000), tridiagonal(9000, 3.0)[:4001])),
    "hubs": lambda: (lambda A: A / A.max())(power_law(20_000))[:, :15_000],
    "one column": lambda: scipy.sparse.csr_array(np.linspace(1, 2, 5000)[:, None]),
}


@pytest.mark.parametrize("kind", TALL)
@pytest.mark.parametrize("is_wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize(("damp", "phase"), [(0.0, 1), (0.5, 1), (0.0, 0.6 + 0.8j)])
def test_lsmr_in_several_launches_gives_scipys_iterate(kind, is_wide, damp, phase, device, two_threads):
    matrix = (phase * (TALL[kind]().T if is_wide else TALL[kind]())).tocsr()
    A, steps = tsolve.as_sparse(matrix).to(device), min(10, *matrix.shape)
    b = random_like(A, matrix.shape[0], 2)
    # A wide problem with a damp is solved as the shortest solution of [A, damp I] z = b.
    posed = scipy.sparse.hstack((matrix, damp * scipy.sparse.eye_array(matrix.shape[0]))) if is_wide else matrix
    expected = [
        scipy.sparse.linalg.lsmr(posed, side, damp * (not is_wide), atol=0, btol=0, conlim=0, maxiter=steps)[0]
        for side in b.cpu().numpy().T
    ]
    x = tsolve.lstsq(A, b, damp=damp, rtol=0, max_iterations=steps)
    assert_near(x.cpu(), torch.from_numpy(np.stack(expected, 1)[: matrix.shape[1]]), 1e-8)


@pytest.mark.cuda
@pytest.mark.parametrize("is_wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j], ids=["real", "complex"])
@pytest.mark.parametrize(("share", "columns"), [(1.0, 1), (0.5, 3)])
def test_lsmr_on_a_matrix_that_exceeds_the_cache(is_wide, phase, share, columns):
    """Both matrices and the vectors together are about twice the size of the L2 cache."""
    entries = 0.75 * share * torch.cuda.get_device_properties(0).L2_cache_size / np.asarray(phase * 1.0).itemsize
    side = int((entries / 6) ** 0.5) | 1
    matrix = phase * scipy.sparse.vstack((poisson(side), scipy.sparse.eye_array(side**2))).tocsr()
    matrix.data *= np.random.default_rng(0).uniform(0.9, 1.1, matrix.nnz)
    A = tsolve.as_sparse(matrix := (matrix.T if is_wide else matrix).tocsr()).to("cuda")
    b = random_like(A, matrix.shape[0], columns)
    expected = scipy.sparse.linalg.lsmr(matrix, b[:, -1].cpu().numpy(), atol=0, btol=0, conlim=0, maxiter=10)[0]
    assert_near(tsolve.lstsq(A, b, rtol=0, max_iterations=10)[:, -1].cpu(), torch.from_numpy(expected), 1e-8)
