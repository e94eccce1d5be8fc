"""Ill-conditioned systems are solved, and singular ones are found to be so."""

import re

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import KRYLOV, assert_near, graph_laplacian, poisson, relative_residual, sparse, tridiagonal
from routes import ITERATIVE, NATIVE, PLACES, every_route
from scipy.fft import dctn, idctn

import tsolve


def cantilever(elements, rigidity=2e11 * 8e-6, length=3.0):
    """Cubic beam elements, clamped at one end. The unknowns are each node's deflection and slope."""
    h = length / elements
    shape = np.array([[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]])
    element = rigidity / h**3 * shape * np.outer([1, h, 1, h], [1, h, 1, h])
    dofs = 2 * np.arange(elements)[:, None] + np.arange(4)
    rows, cols = np.repeat(dofs, 4, 1).ravel(), np.tile(dofs, 4).ravel()
    return sp.csr_array((np.tile(element.ravel(), elements), (rows, cols)))[2:, 2:], length**3 / (3 * rigidity)


def digits_in(caught):
    (warning,) = caught
    return int(re.search(r"correct to about (\d+) digit", str(warning.message))[1])


@every_route(["direct", "auto"], NATIVE + PLACES, without=["jax"])
def test_a_slender_cantilever_is_solved_with_the_digits_that_it_has(backend, device, method):
    matrix, compliance = cantilever(2000)
    load = torch.zeros(4000, dtype=torch.float64, device=device)
    load[-2] = 1e3
    with pytest.warns(tsolve.PrecisionWarning) as caught:
        x = tsolve.solve(sparse(matrix, device=device), load, method=method, backend=backend)
    assert digits_in(caught) >= 2 and x[-2].item() == pytest.approx(1e3 * compliance, rel=10.0 ** -digits_in(caught))


@pytest.mark.parametrize("method", ["direct", "auto"])
@pytest.mark.parametrize(("dtype", "shift"), [(torch.float32, 2**-18), (torch.float64, 2**-44)], ids=str)
def test_a_tiny_shift_that_is_exact_makes_a_laplacian_nonsingular(method, dtype, shift, device):
    A = sparse(graph_laplacian(20, weighted=False) + shift * sp.eye_array(400), dtype, device)
    b = torch.rand(400, dtype=dtype, device=device)
    with pytest.warns(tsolve.PrecisionWarning, match="digit"):
        x = tsolve.solve(A, b, method=method)
    assert x.double().mean().item() == pytest.approx(b.double().mean().item() / shift, rel=0.02)


def divergence(side, dtype, device):
    """Of a random flow through the inner faces of a grid, so its sum is zero but for rounding."""
    down, across = torch.randn(side - 1, side, dtype=dtype), torch.randn(side, side - 1, dtype=dtype)
    pad = torch.nn.functional.pad
    return (pad(down, (0, 0, 1, 1)).diff(dim=0) + pad(across, (1, 1)).diff(dim=1)).flatten().to(device)


@pytest.mark.parametrize(("side", "weighted"), [(30, False), (99, False), (100, False), (173, True), (400, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_auto_solves_a_consistent_neumann_problem_at_every_size(side, weighted, dtype, device):
    A, b = sparse(graph_laplacian(side, weighted), dtype, device), divergence(side, dtype, device)
    x = tsolve.solve(A, b)
    assert relative_residual(A, x, b) <= (1e-5 if dtype == torch.float32 else 1e-8)
    if not weighted:  # The cosine transform diagonalises it.
        line = 2 - 2 * np.cos(np.pi * np.arange(side) / side)
        eigenvalues = line[:, None] + line
        eigenvalues[0, 0] = np.inf
        expected = idctn(dctn(b.cpu().double().numpy().reshape(side, side)) / eigenvalues).ravel()
        assert_near((x - x.mean()).cpu().double(), torch.from_numpy(expected), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_auto_solves_a_consistent_problem_that_is_too_slow_to_iterate_on(dtype, device):
    step = sp.eye_array(19_999, 20_000, k=1) - sp.eye_array(19_999, 20_000)
    A, flow = sparse(step.T @ step, dtype, device), torch.randn(19_999, dtype=dtype).to(device)
    b = -torch.nn.functional.pad(flow, (1, 1)).diff()
    assert_near(tsolve.solve(A, b, rtol=1e-4).diff(), flow, 1e-2)


@pytest.mark.parametrize("method", ["auto", "direct", "cg"])
def test_a_slight_inconsistency_in_single_precision_is_an_error(method, device):
    A, b = sparse(graph_laplacian(256, weighted=True), torch.float32, device), divergence(256, torch.float32, device)
    with pytest.raises(tsolve.SolveError, match=r"singular.*nullspace="):
        tsolve.solve(A, b / b.norm() + 1e-5, method=method)


@every_route([*ITERATIVE, "auto"], NATIVE + PLACES)
def test_a_loss_that_depends_on_the_free_constant_is_named(backend, device, method):
    A, b = sparse(graph_laplacian(12, weighted=True), device=device), divergence(12, torch.float64, device)
    x = tsolve.solve(A, b.requires_grad_(), method=method, backend=backend)
    with pytest.raises(tsolve.SolveError, match=r"loss depends on its free constant.*nullspace="):
        (x + 1).square().sum().backward()


@pytest.mark.parametrize("method", [*KRYLOV, "direct", "auto"])
@pytest.mark.parametrize("seed", range(2))
def test_one_floating_part_among_several_is_singular(method, seed, device):
    A = sparse(sp.block_diag([poisson(80), graph_laplacian(80, weighted=bool(seed))]), device=device)
    b = torch.randn(12800, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(device)
    with pytest.raises(tsolve.SolveError, match=r"singular.*nullspace="):
        tsolve.solve(A, b, method=method)


def held_beside_floating(penalty):
    held = np.arange(64) < 8
    parts = graph_laplacian(8, weighted=True) + sp.diags_array(penalty * held), graph_laplacian(5, weighted=True)
    return sp.block_diag(parts), np.r_[penalty * held, np.ones(25)]


def one_of_two_fields_held():
    is_first = np.arange(50) == 0
    return sp.kron(graph_laplacian(5, True), [[1, 0.3], [0.3, 1]]) + sp.diags_array(
        1e30 * is_first
    ), 1 + 1e30 * is_first


def floating_in_small_units(rows, columns):
    return sp.block_diag([poisson(5), rows * columns * graph_laplacian(5, weighted=True)]), np.repeat([1, rows], 25)


@pytest.mark.parametrize("method", ["auto", "direct", "cg", "gmres"])
@pytest.mark.parametrize(
    ("problem", "dtype"),
    [
        (held_beside_floating(1e30), torch.float64),
        (held_beside_floating(1e10), torch.float64),
        (held_beside_floating(1e6), torch.float32),
        (one_of_two_fields_held(), torch.float64),
        (floating_in_small_units(1e-10, 1), torch.float64),
        (floating_in_small_units(1e-10, 1e-10), torch.float64),
    ],
)
def test_large_rows_do_not_hide_a_floating_part(problem, dtype, method, device):
    with pytest.raises(tsolve.SolveError, match=r"singular.*nullspace="):
        tsolve.solve(sparse(problem[0], dtype, device), torch.from_numpy(problem[1]).to(device, dtype), method=method)


@pytest.mark.parametrize("method", ["auto", "direct", "bicgstab", "gmres"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e-3), (torch.float32, 3e-4), (torch.float64, 1e-7)])
def test_a_slight_inconsistency_where_the_two_null_spaces_differ(method, dtype, offset, device):
    volumes = np.random.default_rng(0).uniform(1, 2, 64)
    A = sparse(sp.diags_array(volumes) @ graph_laplacian(8, weighted=True), dtype, device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, A @ torch.randn(64, dtype=dtype).to(device) + offset, method=method)


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize("matrix", [np.array([[0.1, 0.3], [0.3, 0.9]]), np.arange(1, 10).reshape(3, 3) / 10])
def test_a_residual_that_vanishes_by_luck_is_not_believed(matrix, method, device):
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(sparse(matrix, device=device), torch.eye(len(matrix)).double()[0].to(device), method=method)


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
def test_a_method_that_fails_on_a_matrix_with_an_inverse_does_not_call_it_singular(device):
    A = sparse(tridiagonal(120) @ tridiagonal(120), torch.float32, device)
    _, info = tsolve.solve_ex(A, torch.ones(120, device=device), method="cg")
    assert info.status != 8
