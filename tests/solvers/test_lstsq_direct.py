"""Least-squares problems that are too ill-conditioned for LSMR's trial, against dense QR."""

import pytest
import torch

import tsolve
from tsolve._solvers.least_squares.lsmr import LSMR

N = 520


def smoother(weight, dtype=torch.float64):
    """[I; weight D²] with its entries perturbed, and dense."""
    identity = torch.eye(N, dtype=torch.float64)
    stack = torch.cat((identity, weight * identity.diff(2, 0))).to(dtype)
    return stack * (1 + 1e-6 * torch.rand_like(stack))


def by_qr(A, b, damp=0.0):
    if A.shape[-2] < A.shape[-1]:
        Q, R = torch.linalg.qr(A.mH)
        return Q @ torch.linalg.solve_triangular(R.mH, b, upper=False)
    Q, R = torch.linalg.qr(torch.cat((A, damp * torch.eye(A.shape[-1]).to(A))) if damp else A)
    return torch.linalg.solve_triangular(R, Q[: len(b)].mH @ b, upper=True)


def relative_error(x, expected):
    return float((x.cpu() - expected).norm() / expected.norm())


@pytest.fixture
def lsmr_runs(monkeypatch):
    runs, solve = [], LSMR.solve
    monkeypatch.setattr(LSMR, "solve", lambda *arguments: runs.append(1) or solve(*arguments))
    return runs


@pytest.mark.parametrize(
    ("dtype", "weight", "is_wide", "damp"),
    [
        (torch.float64, 1e4, False, 0.0),
        (torch.float64, 1e4, True, 0.0),
        (torch.complex128, 1e3, False, 0.5),
        (torch.complex128, 1e3, True, 0.0),
        (torch.float32, 1e3, False, 0.0),
    ],
)
def test_a_smoother_and_its_gradients(dtype, weight, is_wide, damp, device, lsmr_runs):
    dense = smoother(weight, dtype).mH if is_wide else smoother(weight, dtype)
    rows, cols = dense.nonzero().T
    b, weights = (torch.randn(size, 2, dtype=dtype) for size in dense.shape)
    wide = torch.promote_types(dtype, torch.float64)
    inputs = [each.to(wide, copy=True).requires_grad_() for each in (dense[rows, cols], b)]
    x = by_qr(dense.to(wide).index_put((rows, cols), inputs[0]), inputs[1], damp)
    expected = x.detach(), *torch.autograd.grad(x, inputs, weights.to(wide))

    pattern, tolerance = tsolve.Pattern(rows, cols, dense.shape).to(device), 1e-8 if dtype == wide else 1e-5
    for _ in range(2):
        lsmr_runs.clear()
        inputs = [each.to(device, copy=True).requires_grad_() for each in (dense[rows, cols], b)]
        x = tsolve.lstsq(tsolve.SparseMatrix(pattern, inputs[0]), inputs[1], damp=damp)
        actual = x.detach(), *torch.autograd.grad(x, inputs, weights.to(device))
        assert max(map(relative_error, actual, expected)) <= tolerance
    assert not lsmr_runs


@pytest.mark.parametrize("has_members", [False, True])
def test_a_batch_with_columns_in_different_units_and_an_empty_one(has_members, device, lsmr_runs):
    dense, units = torch.stack((smoother(300), smoother(1000))), 10 ** (3 * torch.rand(N).double())
    given, b = torch.nn.functional.pad(dense * units, (0, 1)), torch.randn(2, dense.shape[1], 3, dtype=torch.float64)
    if has_members:
        A = tsolve.as_sparse(given.to_sparse())
    else:
        rows, cols = given[0].nonzero().T
        A = tsolve.SparseMatrix.from_coo(rows, cols, given[:, rows, cols], given.shape[1:])
    tsolve.lstsq(A := A.to(device), b.to(device))
    lsmr_runs.clear()
    x = tsolve.lstsq(A, b.to(device)).cpu()
    assert not lsmr_runs
    assert not x[:, -1].any()
    assert relative_error(x[:, :-1] * units[:, None], torch.stack(list(map(by_qr, dense, b)))) <= 1e-8


def test_a_rank_deficient_matrix_still_gets_the_shortest_solution_and_no_gradient(device):
    """Its pattern has just been solved by factors."""
    dense = torch.eye(N, dtype=torch.float64).diff(1, 0).repeat(2, 1)
    A, b = tsolve.as_sparse(dense.to_sparse()).to(device), torch.randn(len(dense), dtype=torch.float64)
    tsolve.lstsq(A.with_values(A.values * (1 + 0.01 * torch.rand_like(A.values))), b.to(device))
    x = tsolve.lstsq(A.with_values(A.values.clone().requires_grad_()), b.to(device))
    assert relative_error(x.detach(), torch.linalg.pinv(dense) @ b) <= 1e-8
    with pytest.raises(tsolve.SolveError, match="rank-deficient"):
        x[0].backward()
