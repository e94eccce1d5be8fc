"""With `nullspace=`, a solve is the product with the pseudoinverse."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from modes import MODES, assert_trees_close
from problems import (
    DTYPES,
    GENERAL,
    METHODS,
    assert_near,
    dense,
    graph_laplacian,
    poisson,
    random_like,
    sparse,
)
from routes import NATIVE, PLACES, every_route
from units import floating_body

import tsolve


def assert_pseudoinverse(A, rank, tolerance=1e-6, columns=(), **options):
    """x and both gradients, for a b and a loss that have parts in the null spaces."""
    b, x_bar = random_like(A, *A.shape[:-1], *columns), random_like(A, *A.shape[:-1], *columns)
    values = A.values.detach().requires_grad_()
    x, info = tsolve.solve_ex(A.with_values(values), b.requires_grad_(), **options)
    b_bar, values_bar = torch.autograd.grad(x, (b, values), x_bar)
    assert info.converged.all() and info.adjoint.converged.all()

    wide = torch.promote_types(A.dtype, torch.float64)
    U, sigma, Vh = torch.linalg.svd(A.to_dense().to(wide))
    inverse = (Vh.mH[..., :rank] / sigma[..., None, :rank]) @ U.mH[..., :rank, :]
    solution, adjoint = (
        M @ side.detach().to(wide).reshape(*A.shape[:-1], -1) for M, side in ((inverse, b), (inverse.mH, x_bar))
    )
    assert_near(x.to(wide), solution.view_as(x), tolerance)
    assert_near(b_bar.to(wide), adjoint.view_as(x), tolerance)
    expected = -(adjoint @ solution.mH) * A.with_values(torch.ones_like(values)).to_dense()
    assert_near(A.with_values(values_bar).to_dense().to(wide), expected, tolerance)


@every_route(places=NATIVE + PLACES)
def test_a_pure_neumann_problem(backend, device, method):
    A = sparse(graph_laplacian(9, weighted=True), device=device)
    assert_pseudoinverse(A, 80, method=method, backend=backend, nullspace="constant")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_floating_body(method, dtype, device):
    (matrix, motions), order = floating_body((4, 3, 2)), torch.randperm(180)
    matrix, motions = matrix[order.numpy()][:, order.numpy()], motions[order]
    tolerance = 1e-3 if torch.finfo(dtype).bits == 32 else 1e-6
    options = {"method": method, "nullspace": motions.to(device, dtype.to_real())}
    assert_pseudoinverse(sparse(2e11 * matrix, dtype, device), len(motions) - 6, tolerance, (2,), **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("by_name", [False, True], ids=["vectors", "constant"])
def test_a_graph_of_several_parts_with_a_lone_node(method, by_name, device):
    parts = [graph_laplacian(4, weighted=True), sp.csr_array((1, 1)), 1e4 * graph_laplacian(3, weighted=True)]
    order = np.random.default_rng(0).permutation(26)
    A = sparse(sp.csr_array(sp.block_diag(parts))[order][:, order], device=device)
    indicators = torch.eye(3, dtype=torch.bool)[np.repeat([0, 1, 2], [16, 1, 9])[order]].to(device)
    assert_pseudoinverse(A, 23, method=method, nullspace="constant" if by_name else indicators)


@pytest.mark.parametrize("method", GENERAL)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("orders", [0, 3])
def test_different_null_spaces_on_the_two_sides(method, dtype, orders, device):
    rates = -sp.triu(poisson(5), 1) - 3 * sp.tril(poisson(5), -1)
    generator = (rates - sp.diags_array(rates.sum(1))).toarray()
    rows, columns = torch.randn(2, 25, dtype=dtype).sgn() * 10 ** (orders * torch.rand(2, 25))
    matrix = rows[:, None] * torch.from_numpy(generator) * columns
    right, left = 1 / columns, torch.from_numpy(np.linalg.svd(generator)[0][:, -1]) / rows.conj()
    nullspace = right.to(device), left.to(device)
    assert_pseudoinverse(sparse(matrix.numpy(), dtype, device), 24, 1e-5, method=method, nullspace=nullspace)


@pytest.mark.parametrize("method", ["minres", "direct", "auto"])
def test_the_pressure_of_an_enclosed_flow(method, device):
    divergence = sp.eye_array(9, 8) - sp.eye_array(9, 8, k=-1)
    A = sparse(sp.block_array([[poisson(3)[:8, :8], divergence.T], [divergence, None]]), device=device)
    assert_pseudoinverse(A, 16, method=method, nullspace=torch.arange(17, device=device) >= 8)


@pytest.mark.parametrize("method", ["cg", "direct"])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["one pattern", "different patterns"])
@pytest.mark.parametrize("by_name", [False, True], ids=["vectors", "constant"])
def test_batches(method, is_mixed, by_name, device):
    L = torch.from_numpy(graph_laplacian(4, weighted=True).toarray()).to(device)
    order = torch.randperm(16) if is_mixed else torch.arange(16)
    matrices, A = torch.stack((L, -3 * L[order][:, order], 1e9 * L)), tsolve.as_sparse(L.to_sparse())
    A = (
        tsolve.as_sparse(matrices.to_sparse())
        if is_mixed
        else A.with_values(matrices[:, A.pattern.rows, A.pattern.cols])
    )
    assert_pseudoinverse(A, 15, method=method, nullspace="constant" if by_name else L.new_ones(16))


@pytest.mark.parametrize("preconditioner", [None, "ic0", "ilu0", "amg", tsolve.BlockJacobi(4)], ids=str)
@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_every_preconditioner(method, preconditioner, device):
    A = sparse(graph_laplacian(24, weighted=True), device=device)
    assert_pseudoinverse(A, 575, method=method, preconditioner=preconditioner, nullspace="constant")


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize("method", ["auto", "direct", "cg"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_large_neumann_problem_with_the_squared_norm_as_its_loss(method, dtype, device):
    matrix = graph_laplacian(256, weighted=True)
    factors = sp.linalg.splu(sp.csc_array(matrix[1:, 1:]), permc_spec="MMD_AT_PLUS_A")

    def pseudoinverse(b):
        x = torch.from_numpy(np.r_[0, factors.solve((b - b.mean()).numpy()[1:])])
        return x - x.mean()

    b = torch.randn(256**2, dtype=dtype) + 1e-5
    expected, b = pseudoinverse(b.double()), b.to(device).requires_grad_()
    x = tsolve.solve(sparse(matrix, dtype, device), b, method=method, nullspace="constant")
    x.square().sum().backward()
    assert_near(x.cpu().double(), expected, 1e-3 if dtype == torch.float32 else 1e-6)
    assert_near(b.grad.cpu().double(), pseudoinverse(2 * expected), 1e-3 if dtype == torch.float32 else 1e-6)


def test_multigrid_takes_as_few_steps_as_on_a_nonsingular_problem(device):
    A = sparse(graph_laplacian(128, weighted=True), device=device)
    _, info = tsolve.solve_ex(A, random_like(A, 128**2), preconditioner="amg", nullspace="constant")
    assert info.converged and info.iterations < 25 and not info.fallbacks
    matrix, motions = floating_body((60, 30))
    A, motions = sparse(matrix, device=device), motions.to(device)
    options = {"preconditioner": tsolve.AMG(motions, block_size=2), "nullspace": motions}
    _, info = tsolve.solve_ex(A, random_like(A, len(motions)), **options)
    assert info.converged and info.iterations < 35 and not info.fallbacks


def ring(method, dtype, device):
    """(ours, theirs, theta, b) for a weighted Laplacian. Its null space is the same for every theta."""
    first = torch.arange(5, device=device)
    second = first.roll(1)
    pattern = tsolve.Pattern(
        torch.cat((first, second, first, second)), torch.cat((first, second, second, first)), (5, 5)
    )

    def values(theta):
        weights = 1 + theta.abs().square().to(dtype)
        return torch.cat((weights, weights, -weights, -weights))

    def ours(theta, b):
        nullspace = "constant" if dtype.is_complex else torch.ones(5, device=device)
        return tsolve.solve(
            tsolve.SparseMatrix(pattern, values(theta)), b, method=method, rtol=1e-13, nullspace=nullspace
        )

    def theirs(theta, b):
        return (torch.linalg.inv(dense(pattern, values(theta)) + 1 / 5) - 1 / 5) @ b

    return ours, theirs, torch.randn(5, dtype=dtype).to(device), torch.randn(5, 2, dtype=dtype).to(device)


@pytest.mark.parametrize("method", ["direct", "auto"])
@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode(method, mode, dtype, device):
    ours, theirs, theta, b = ring(method, dtype, device)
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_under_compile(dtype, device):
    torch.compiler.reset()
    ours, theirs, theta, b = ring("auto", dtype, device)
    results = [f(theta.requires_grad_(), b) for f in (torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs)]
    assert_trees_close(*[(x, torch.autograd.grad(x.abs().sum(), theta)) for x in results])


@pytest.mark.parametrize("hermitian", [False, True])
def test_a_linear_operator(hermitian, device):
    def matvec(x, weights):
        flow = weights * (x - x.roll(1))
        return flow - flow.roll(-1)

    weights, b = (1 + torch.rand(2, 12, dtype=torch.float64, device=device)).requires_grad_()
    A = tsolve.LinearOperator(matvec, (12, 12), (weights,), hermitian)
    matrix = torch.func.vmap(matvec, (1, None), 1)(torch.eye(12).to(b), weights)
    results = tsolve.solve(A, b, nullspace="constant"), torch.linalg.pinv(matrix, rtol=1e-10) @ b
    for pair in zip(*[(x, *torch.autograd.grad(x.pow(3).sum(), (weights, b))) for x in results], strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("method", ["cg", "direct"])
def test_a_solver_with_a_guess_new_values_and_a_copy(method, device):
    A = sparse(graph_laplacian(6, weighted=True), device=device)
    solver, (b, guess) = tsolve.Solver(A, method=method, nullspace=A.values.new_ones(36)), random_like(A, 2, 36)
    for _ in range(2):
        expected = torch.linalg.pinv(A.to_dense(), rtol=1e-10) @ b
        assert_near(solver.solve(b, x0=guess + 5), expected)
        assert_near(solver.solve(b, x0=expected + 5), expected)
        assert_near(pickle.loads(pickle.dumps(solver)).solve(b), expected)
        A.values.mul_(2)
    with pytest.raises(ValueError, match="no logdet"):
        solver.logdet()


@pytest.mark.parametrize("method", METHODS)
def test_a_right_hand_side_in_the_null_space_gives_zero(method, device):
    A = sparse(graph_laplacian(7, weighted=True), device=device)
    assert not tsolve.solve(A, A.values.new_full((49,), 0.1), method=method, nullspace="constant").any()


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab"])
def test_a_fixed_budget_far_beyond_convergence_stays_accurate(method, device):
    A = sparse(graph_laplacian(24, weighted=True), torch.float32, device)
    b = random_like(A, 576)
    x = tsolve.solve(A, b, method=method, nullspace="constant", rtol=0, max_iterations=1000)
    assert_near(x.double(), torch.linalg.pinv(A.to_dense().double(), rtol=1e-5) @ b.double(), 1e-4)


def test_a_solver_notices_new_vectors(device):
    matrix, motions = floating_body((3, 3))
    A, vectors = sparse(matrix, device=device), (motions * torch.tensor([1, 1, 0])).to(device)
    solver, b = tsolve.Solver(A, nullspace=vectors), random_like(A, 32)
    assert not solver.solve_ex(b)[1].converged
    vectors.copy_(motions)
    assert_near(solver.solve(b), torch.linalg.pinv(A.to_dense(), rtol=1e-10) @ b)


def test_a_heavy_load_in_the_null_space_leaves_a_light_one_alone(device):
    L = graph_laplacian(4, weighted=False)
    A, light = sparse(sp.block_diag([1e18 * L, L]), device=device), torch.randn(16, dtype=torch.float64)
    x = tsolve.solve(A, torch.cat((torch.full_like(light, 2.0**60), light)).to(device), nullspace="constant")
    assert_near(x[16:].cpu(), torch.from_numpy(np.linalg.pinv(L.toarray())) @ light)


def test_dependent_vectors_span_the_same_space(device):
    matrix, motions = floating_body((3, 3))
    mixed = (motions @ torch.randn(3, 5, dtype=torch.float64)).to(device)
    for method in ("cg", "direct"):
        assert_pseudoinverse(sparse(matrix, device=device), len(motions) - 3, method=method, nullspace=mixed)


@pytest.mark.parametrize("method", METHODS)
def test_a_missing_vector_is_named(method, device):
    matrix, motions = floating_body((4, 4))
    A = sparse(matrix, device=device)
    with pytest.raises(tsolve.SolveError, match="outside the null space that was given"):
        tsolve.solve(A, random_like(A, 50), method=method, nullspace=motions[:, :2].to(device))


def test_vectors_that_are_not_annihilated_are_refused(device):
    L, b = graph_laplacian(5, weighted=True), torch.randn(25, dtype=torch.float64).to(device)
    wrong = [(L + 1e-6 * sp.eye_array(25), "constant"), (L, b), (L, b * torch.nan), (poisson(5), "constant")]
    for (matrix, nullspace), solve in itertools.product(wrong, (tsolve.solve, tsolve.solve_ex)):
        with pytest.raises(ValueError, match="not a null space of A"):
            solve(sparse(matrix, device=device), b, nullspace=nullspace)
    for dtype in (torch.float32, torch.float64):
        with pytest.raises(ValueError, match="not a null space of A"):
            shifted = sparse(L + 1e-4 * sp.eye_array(25), dtype, device)
            tsolve.solve(shifted, b.to(dtype), nullspace=torch.ones(25, device=device))
    with pytest.raises(ValueError, match=r"not a left null space.*\(right, left\)"):
        tsolve.solve(sparse(sp.diags_array(np.arange(1.0, 26)) @ L, device=device), b, nullspace="constant")
    with pytest.raises(ValueError, match="as many independent left vectors"):
        tsolve.solve(sparse(L, device=device), b, nullspace=("constant", torch.zeros_like(b)))


@pytest.mark.parametrize(
    ("nullspace", "error", "message"),
    [
        ("rigid", ValueError, "must be 'constant'"),
        (np.ones(9), TypeError, "got ndarray"),
        ([torch.ones(9)] * 3, ValueError, "got 3 items"),
        (torch.ones(8), ValueError, r"shape \(9,\) or \(9, m\)"),
        (torch.ones(9, 0), ValueError, r"shape \(9,\) or \(9, m\)"),
        (torch.ones(9, requires_grad=True), ValueError, "requires grad"),
        (torch.ones(9, dtype=torch.complex128), TypeError, "the system is real"),
        (torch.ones(9, device="meta"), ValueError, "is on meta"),
    ],
)
def test_a_malformed_option_is_refused(nullspace, error, message):
    with pytest.raises(error, match=message):
        tsolve.solve(sparse(graph_laplacian(3, weighted=False)), torch.ones(9).double(), nullspace=nullspace)


def test_vmap_over_the_vectors_is_refused():
    A, b = sparse(graph_laplacian(3, weighted=False)), torch.ones(9).double()
    with pytest.raises(ValueError, match="vmap cannot map over nullspace"):
        torch.func.vmap(lambda vector: tsolve.solve(A, b, nullspace=vector))(b.expand(2, 9))


def test_a_matrix_with_a_nan_is_reported_as_such(device):
    A = sparse(graph_laplacian(3, weighted=False), device=device)
    A.values[4] = torch.nan
    with pytest.raises(tsolve.SolveError, match="non-finite"):
        tsolve.solve(A, random_like(A, 9), nullspace="constant")
    A, b = sparse(graph_laplacian(3, weighted=False), device=device), random_like(A, 9)
    b[3] = torch.nan
    with pytest.raises(tsolve.SolveError, match=r"b has a non-finite value .* in row 3"):
        tsolve.solve(A, b, nullspace="constant")
