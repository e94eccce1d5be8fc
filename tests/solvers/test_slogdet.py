"""slogdet, and logdet of matrices that are not definite, against dense torch."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import FACTORED_SHAPES, assert_near, dominant, graph_laplacian, poisson, random_like, sparse, tridiagonal
from test_collection import OTHERS, load
from test_compile import compiled, fresh_compiler, with_gradients  # noqa: F401 (a fixture)
from test_direct import KINDS, of_kind, threads  # noqa: F401 (a fixture)
from units import stokes

import tsolve
from tsolve._kernels.multifrontal import analysis


def assert_as_dense(A, tolerance=1e-9):
    """Both results, and the gradient for every entry."""
    values, wide = A.values.detach().requires_grad_(), torch.promote_types(A.dtype, torch.float64)
    ours = tsolve.slogdet(A.with_values(values))
    members = A.with_values(values.to(wide)).to_dense().reshape(-1, *A.shape[-2:])
    theirs = [torch.stack(part).view(A.shape[:-2]) for part in zip(*map(torch.linalg.slogdet, members), strict=True)]
    assert (ours.sign.dtype, ours.logabsdet.dtype) == (A.dtype, A.values.real.dtype)
    torch.testing.assert_close(tuple(ours), tuple(theirs), rtol=tolerance, atol=tolerance, check_dtype=False)
    weights = torch.randn(A.shape[:-2], dtype=A.dtype).to(A.device)
    losses = ((weights * (sign + log)).real.sum() for sign, log in (ours, theirs))
    assert_near(*(torch.autograd.grad(loss, values)[0] for loss in losses), tolerance)


@given(st.sampled_from(KINDS), st.booleans(), st.integers(3, 100), st.integers(1, 3), st.integers(0, 1000))
def test_random_matrices_of_each_kind(device, kind, is_complex, n, block, seed):
    pattern = sp.kron(dominant(n, hermitian=False, per_row=2, seed=seed), np.ones((block, block)))
    matrix = sp.csr_array(of_kind(kind, pattern, is_complex, np.random.default_rng(seed)))
    assert_as_dense(tsolve.as_sparse(matrix).to(device), 1e-7)


@pytest.mark.parametrize("name", ["grid", "chain", "hubs", "dense, in several blocks"])
@pytest.mark.parametrize(
    ("kind", "is_complex"), [("indefinite", False), ("complex symmetric", True), ("permuted", False)]
)
def test_trees_of_each_shape(name, kind, is_complex, device):
    matrix = of_kind(kind, sp.csr_array(FACTORED_SHAPES[name]())[:700, :700], is_complex, np.random.default_rng(0))
    assert_as_dense(tsolve.as_sparse(sp.csr_array(matrix)).to(device), 1e-7)


def test_threads_share_the_selected_inverse_of_a_general_matrix(threads):  # noqa: F811
    assert_as_dense(tsolve.gallery.convection_diffusion((12, 12, 12), (1, 2, 3)), 1e-12)


@pytest.mark.parametrize(
    "matrix",
    [
        dominant(30, hermitian=False),
        tridiagonal(30, 3 + 1j),
        sp.block_diag((poisson(3), [[1e-30, 0], [1e3, 1e30]])),
        -poisson(6),
        poisson(12, shift=-2.1) @ poisson(12, shift=-2.2),
        stokes(6)[0] @ stokes(6)[0],
    ],
)
@pytest.mark.parametrize("single", [False, True])
def test_logdet_takes_what_torch_gives_a_finite_value_for(matrix, single, device):
    A = tsolve.as_sparse(sp.csr_array(matrix)).to(device)
    A = A.to(torch.complex64 if A.dtype.is_complex else torch.float32) if single else A
    expected = A.to_dense().to(torch.promote_types(A.dtype, torch.float64)).logdet()
    torch.testing.assert_close(tsolve.logdet(A), expected.to(A.dtype))


@pytest.mark.parametrize("kind", ["definite", "indefinite", "general", "saddle point"])
def test_units_do_not_matter(kind, device):
    rng = np.random.default_rng(1)
    matrix = sp.csr_array(of_kind(kind, poisson(8), False, rng))
    rows, cols = 10.0 ** rng.uniform(-12, 12, (2, matrix.shape[0]))
    for right in (rows, cols):
        A = sparse(sp.diags_array(rows) @ matrix @ sp.diags_array(right), device=device)
        sign, log = tsolve.slogdet(A.with_values(A.values.requires_grad_()))
        expected_sign, expected = np.linalg.slogdet(matrix.toarray())
        assert (sign.item(), log.item()) == pytest.approx(
            (expected_sign, expected + np.log(rows * right).sum()), abs=1e-8
        )
        terms = A.with_values(torch.autograd.grad(log, A.values)[0] * A.values.detach()).to_dense().cpu()
        assert_near(terms, torch.from_numpy(np.linalg.inv(matrix.toarray()).T * matrix.toarray()), 1e-8)


@pytest.mark.parametrize("one_pattern", [True, False])
def test_a_batch_may_mix_every_kind_and_singular_members(one_pattern, device):
    rng, n = np.random.default_rng(0), 49
    regular = [of_kind(kind, poisson(7), False, rng).toarray() for kind in KINDS if kind != "saddle point"]
    regular += [np.roll(np.eye(n), 3, 0), np.eye(n)[[1, 0, *range(2, n)]], -np.tri(n)]
    singular = [graph_laplacian(7, True).toarray(), np.zeros((n, n)), np.tri(n, k=-1), regular[4] * (np.arange(n) > 0)]
    for members in (regular, regular + singular):
        matrices = torch.tensor(np.array(members), device=device)
        A = tsolve.as_sparse(matrices if one_pattern else matrices.to_sparse())
        if members is regular:
            assert_as_dense(A)
    sign, log = tsolve.slogdet(A.with_values(A.values.requires_grad_()))
    assert_trees_close((sign[:-4], log[:-4]), tuple(torch.linalg.slogdet(matrices[:-4])))
    assert not sign[-4:].any() and (log[-4:] == -math.inf).all()
    with pytest.raises(tsolve.SolveError, match=r"slogdet failed for system \d+: A is singular"):
        log[0].backward()


@pytest.mark.parametrize("side", [3, 20, 21, 60])
@pytest.mark.parametrize("is_general", [False, True])
def test_a_matrix_that_only_rounding_keeps_from_being_singular(side, is_general, device):
    weights = np.random.default_rng(side).uniform(1, 2, side**2) if is_general else np.ones(side**2)
    A = sparse(sp.diags_array(weights) @ graph_laplacian(side, True), device=device)
    assert tuple(map(float, tsolve.slogdet(A))) == (0, -math.inf)
    with pytest.raises(tsolve.SolveError, match="singular to working precision"):
        tsolve.logdet(A)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_a_saddle_point_whose_constraints_are_dependent(dtype, device):
    """The huge part of its inverse lies where it has no entries."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        constraints = sp.csr_array(rng.integers(-3, 4, (4, 36)) * (rng.random((4, 36)) < 0.3))
        constraints = sp.vstack((constraints, 3 * constraints[[0]] - 7 * constraints[[1]]))
        A = sparse(sp.block_array([[poisson(6), constraints.T], [constraints, None]]), dtype, device)
        sign, log = tsolve.slogdet(A)
        assert (sign, log) == (0, -math.inf)


@pytest.mark.parametrize(("skew", "shift"), [(4e-6, 0), (4e-6, -0.3), (0, 1e-5j), (1e-7, 1)])
def test_a_slight_asymmetry_counts_in_single_precision(skew, shift, device):
    matrix = sp.diags_array([skew - 1, 2 + shift, -skew - 1], offsets=[-1, 0, 1], shape=(1000, 1000))
    assert_as_dense(sparse(matrix, torch.complex64 if isinstance(shift, complex) else torch.float32, device), 1e-5)


def test_a_singular_matrix_that_is_nearly_symmetric(device):
    A = torch.tensor([[1, 1], [1 + 2**-20, 1 + 2**-20]], device=device)
    assert not tsolve.slogdet(A).sign and not tsolve.slogdet(A.mT).sign


def test_an_ill_conditioned_matrix_keeps_its_determinant(device):
    nearly = sp.diags_array(np.linspace(1, 2, 400)) @ (graph_laplacian(20, True) + 1e-11 * sp.eye_array(400))
    assert_as_dense(sparse(nearly, device=device), 1e-3)
    assert_as_dense(sparse(np.array([[0, 1, 0], [1, 0, 2], [1, 0, 2 + 1e-11]]), device=device), 1e-4)
    order = np.random.default_rng(0).permutation(200)
    far_from_normal = (np.eye(200) - 2 * np.eye(200, k=1))[order][:, order]
    assert tuple(map(float, tsolve.slogdet(sparse(far_from_normal, device=device)))) == pytest.approx((1, 0), abs=1e-12)
    # Its least eigenvalue is below an epsilon of float32, but its entries are exact.
    assert float(tsolve.slogdet(sparse(tridiagonal(20_000), torch.float32, device))[1]) == pytest.approx(
        math.log(20_001)
    )


def test_partial_pivoting_takes_over_where_static_pivots_fail(monkeypatch, factorisations, device):
    monkeypatch.setattr("tsolve._solvers.direct.analysis._pivots", lambda *_: analysis.Pivots())  # No matching.
    assert_as_dense(sparse(np.roll(np.eye(300) + 0.5 * np.eye(300, k=2), 37, 1), device=device))
    assert len(factorisations) == 1


@pytest.mark.parametrize("name", [name for name in OTHERS if name != "bratu3d"])  # SuperLU is slow on that one.
def test_real_matrices(name, data, device):
    from scipy.sparse.linalg import splu

    A = load(data, name, device)
    log = tsolve.slogdet(A.with_values(A.values.requires_grad_())).logabsdet
    assert log.item() == pytest.approx(np.log(abs(splu(A.to_scipy().tocsc()).U.diagonal())).sum(), rel=1e-7, abs=1e-4)
    trace = (torch.autograd.grad(log, A.values)[0].conj() * A.values).sum()
    assert trace.real.item() == pytest.approx(A.shape[0], rel=1e-4)


def twins(dtype, device):
    A = tsolve.as_sparse(sp.csr_array(of_kind("permuted", poisson(3), dtype.is_complex, np.random.default_rng(0)))).to(
        device
    )
    placement = A.with_values(torch.ones_like(A.values).diag()).to_dense()

    def values(theta):
        return A.values * theta[A.pattern.rows] + theta[A.pattern.cols]

    def theirs(theta):
        det = torch.tensordot(values(theta), placement, 1).det()
        return (det / det.abs() * det.abs().log().sin()).real

    def ours(theta):
        sign, log = tsolve.slogdet(A.with_values(values(theta)))
        return (sign * log.sin()).real

    return ours, theirs, (1 + 0.1 * torch.randn(9, dtype=dtype)).to(device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_compiled(dtype, device):
    ours, theirs, theta = twins(dtype, device)
    assert_trees_close(with_gradients(compiled(ours), theta), with_gradients(theirs, theta))


def test_a_solver_of_a_general_matrix_factors_once_for_its_logdet_and_its_solves(factored, device):
    A = tsolve.gallery.convection_diffusion((20, 20), (1, 2), device=device)
    solver, b = tsolve.Solver(A.with_values(A.values.requires_grad_())), random_like(A, 400)
    log, (x, info) = solver.logdet(), solver.solve_ex(b)
    results = log + b @ x, A.to_dense().logdet() + b @ A.to_dense().inverse() @ b
    assert_trees_close(*((y, torch.autograd.grad(y, A.values)) for y in results))
    assert factored == [1] and info.method == "direct"


def test_empty_input(device):
    assert tuple(map(float, tsolve.slogdet(torch.zeros(0, 0, device=device)))) == (1, 0)
    assert tsolve.slogdet(torch.zeros(0, 2, 2, device=device)).sign.shape == (0,)
