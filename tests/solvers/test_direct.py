"""Direct solves: each kind of factorisation, static pivots, and when those give way to SuperLU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import MODES, assert_trees_close, twins
from problems import (
    DTYPES,
    FACTORED_SHAPES,
    arrow,
    assert_near,
    default_rtol,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    relative_residual,
    sparse,
    tridiagonal,
)
from test_collection import OTHERS, POSITIVE_DEFINITE, load
from test_runtime import linux_only, run_python
from threadpoolctl import threadpool_info, threadpool_limits
from units import stokes

import tsolve
from tsolve._kernels.multifrontal import analysis
from tsolve._solvers import memory

KINDS = ["definite", "negative", "indefinite", "complex symmetric", "general", "saddle point", "permuted"]


def of_kind(kind, pattern, is_complex, rng):
    """Random entries. Only the first two kinds have a dominant diagonal, so the others need pivoting."""
    n, matrix = pattern.shape[0], sp.csr_array(pattern + sp.eye_array(pattern.shape[0]))
    matrix.data = rng.normal(size=matrix.nnz) + (1j * rng.normal(size=matrix.nnz) if is_complex else 0)
    hermitian = matrix + matrix.conj().T
    definite = hermitian + sp.diags_array(1.1 * abs(hermitian).sum(1))
    constraints = matrix[: n // 3]
    return {
        "definite": definite,
        "negative": -definite,
        "indefinite": hermitian,
        "complex symmetric": matrix + matrix.T,
        "general": matrix,
        "saddle point": sp.block_array([[definite, constraints.conj().T], [constraints, None]]),
        "permuted": sp.csr_array(definite + 0.1 * matrix)[rng.permutation(n)],
    }[kind]


def assert_solves(A, columns=(), tolerance=1e-6, **options):
    """x and the gradient for b against dense LU, without the help of SuperLU."""
    b, x_bar = (random_like(A, *A.shape[:-1], *columns) for _ in range(2))
    x, info = tsolve.solve_ex(A, b.requires_grad_(), method="direct", **options)
    x.backward(x_bar)
    assert info.converged.all() and info.adjoint.converged.all() and not info.fallbacks + info.adjoint.fallbacks
    wide = torch.promote_types(A.dtype, torch.float64)
    for found, matrix, side in ((x, A, b), (b.grad, A.mH, x_bar)):
        assert_near(found.to(wide), torch.linalg.solve(matrix.to_dense().to(wide), side.to(wide)), tolerance)
    return info


@given(st.sampled_from(KINDS), st.booleans(), st.integers(3, 150), st.integers(1, 3), st.integers(0, 1000))
def test_random_matrices_of_each_kind(device, kind, is_complex, n, block, seed):
    pattern = sp.kron(dominant(n, hermitian=False, per_row=2, seed=seed), np.ones((block, block)))
    A = tsolve.as_sparse(sp.csr_array(of_kind(kind, pattern, is_complex, np.random.default_rng(seed)))).to(device)
    assert_solves(A, (1 + seed % 3,))


@pytest.mark.parametrize("name", FACTORED_SHAPES)
@pytest.mark.parametrize(
    ("kind", "is_complex"),
    [
        ("negative", False),
        ("indefinite", True),
        ("complex symmetric", True),
        ("general", False),
        ("saddle point", False),
    ],
)
def test_trees_of_each_shape(name, kind, is_complex, device):
    matrix = of_kind(kind, FACTORED_SHAPES[name](), is_complex, np.random.default_rng(0))
    A = tsolve.as_sparse(sp.csr_array(matrix)).to(device)
    b = (A @ random_like(A, A.shape[0], 2)).requires_grad_()
    x, info = tsolve.solve_ex(A, b, method="direct", rtol=1e-12)
    x.backward(x_bar := A.mH @ b.detach())
    assert max(*relative_residual(A, x, b), *relative_residual(A.mH, b.grad, x_bar)) <= 1e-12
    assert not info.adjoint.fallbacks and (kind != "negative" or (info.iterations == 1).all())


@pytest.fixture(params=[2, 5, 16])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("kind", "copies", "columns"), [("general", 1, 1), ("indefinite", 7, 2), ("definite", 1, 70)])
def test_threads_share_a_tree_a_batch_or_the_columns(threads, kind, copies, columns):
    A = sparse(of_kind(kind, tsolve.gallery.poisson((14, 14, 14)).to_scipy(), False, np.random.default_rng(0)))
    batch, b = A.with_values(A.values * 2.0 ** torch.arange(copies)[:, None]), random_like(A, 14**3, columns)
    x, again = (tsolve.solve(batch, b, method="direct") for _ in range(2))
    assert torch.equal(x, again)
    assert all(relative_residual(A, 2**copy * x[copy], b).max() <= 1e-8 for copy in range(copies))


def test_fewer_threads_than_were_asked_for_do_all_the_work():
    code = """
import torch, tsolve
torch.set_num_threads(8)
A = tsolve.gallery.poisson((16, 16, 16))
A, x = A.with_values(A.values.requires_grad_()), torch.rand(4096, dtype=A.dtype)
assert torch.allclose(tsolve.solve(A, A @ x, method="direct"), x, rtol=0, atol=1e-12)
assert abs(torch.autograd.grad(tsolve.logdet(A), A.values)[0] @ A.values - 4096) < 1e-8
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"OMP_THREAD_LIMIT": "3"})


def test_threads_share_a_selected_inverse(threads):
    A = tsolve.gallery.poisson((12, 12, 12))
    (gradient,) = torch.autograd.grad(tsolve.logdet(A.with_values(A.values.requires_grad_())), A.values)
    inverse = torch.from_numpy(np.linalg.inv(A.to_dense().detach().numpy()))
    assert_near(gradient, inverse[A.pattern.rows, A.pattern.cols], 1e-13)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("hermitian", [True, False])
def test_every_dtype_and_scale(dtype, scale, hermitian, device):
    A = sparse(scale * dominant(400, hermitian=hermitian, complex_=dtype.is_complex), dtype, device)
    assert_solves(A, (2,), default_rtol(dtype))


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode_with_symmetric_factors(mode, dtype, device):
    """The tables of the derivative modes give "direct" a general matrix."""
    ours, theirs, theta, b = twins("cg", dtype, device, by="direct")
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


@pytest.fixture
def analyses(monkeypatch):
    calls, analyse = [], analysis.analyse
    monkeypatch.setattr(analysis, "analyse", lambda *arguments: (calls.append(1), analyse(*arguments))[1])
    return calls


def test_new_values_reuse_the_analysis_and_the_matching(analyses, device):
    for matrix in (poisson(30), stokes(12)[0]):
        A = sparse(matrix, device=device)
        for _ in range(3):
            assert_solves(A.with_values(A.values * (1 + 0.1 * torch.rand_like(A.values))))
    assert len(analyses) == 2


def test_a_matching_is_renewed_when_it_fails(analyses, device):
    shifts = [np.roll(np.eye(300), shift, 1) for shift in (37, 101)]
    A = sparse(sum(shifts), device=device)
    for shift in shifts:
        weights = torch.from_numpy(shift).to(device)[A.pattern.rows, A.pattern.cols]
        for _ in range(2):
            assert_solves(A.with_values(weights + 1e-30))
    assert len(analyses) == 2


def test_nothing_is_remembered_under_deterministic_algorithms(device):
    matrices = [
        sparse(dominant(200, hermitian=False)[::-1] + s * sp.eye_array(200, k=7), device=device) for s in (1, 99)
    ]
    A, b = matrices[0], random_like(matrices[0], 200)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        expected = tsolve.solve(matrices[1], b, method="direct")
        tsolve.solve(A, b, method="direct")
        assert torch.equal(tsolve.solve(A.with_values(matrices[1].values), b, method="direct"), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_superlu_takes_over_where_static_pivots_fail_and_info_says_so(monkeypatch, factorisations, device):
    monkeypatch.setattr(analysis.Pivots, "__new__", lambda cls, **_: tuple.__new__(cls, (None, None)))  # No matching.
    A = sparse(np.roll(np.eye(300), 37, 1), device=device)
    b = random_like(A, 300).requires_grad_()
    x, info = tsolve.solve_ex(A, b, method="direct")
    x.backward(b.detach())
    assert info.method == "direct" and "SuperLU" in info.fallbacks[0] and len(factorisations) == 1
    assert_near(x, A.mT @ b), assert_near(b.grad, A @ b)


@pytest.mark.parametrize("gap", [1e-9, 1e-10, 1e-11, 1e-12])
@pytest.mark.parametrize("one_pattern", [True, False])
def test_a_pivot_that_is_tiny_but_true_keeps_its_digits(gap, one_pattern, device):
    """A changed pivot leaves a residual of about the gap, whatever it does to x."""
    tie = [[1 + gap, -1, 0], [-1, 1 + gap, 0], [0, 0, 1]]
    for members in ([[[0, 1, 0], [1, 0, 2], [1, 0, 2 + gap]]], [tie, np.diag([1, -1, 1])], [tie, np.tri(3)]):
        matrices = torch.tensor(np.array(members), device=device)
        A = tsolve.as_sparse(matrices if one_pattern else matrices.to_sparse())
        expected = 1 + torch.rand_like(matrices[..., :1])
        for method in ("auto", "direct") if len(members) == 1 else ("direct",):
            x = tsolve.solve(A, b := (matrices @ expected).requires_grad_(), method=method)
            x.backward(matrices.mT @ expected)
            assert_near(x, expected, 1e-14 / gap), assert_near(b.grad, expected, 1e-14 / gap)


@pytest.mark.parametrize("matrix", [[[1, 2], [1, 2]], [[1, -1], [-1, 1]], [[1, 0], [0, 0]]])
def test_a_replaced_pivot_does_not_hide_a_singular_matrix(matrix, device):
    A = sparse(np.array(matrix, float), device=device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, A @ A.values.new_tensor([1, 2]), method="direct")


def test_duplicates_any_order_and_zeros_stored_on_one_side(device):
    matrix, rng = poisson(30).tocoo(), np.random.default_rng(0)
    rows, cols = (np.concatenate((side, side, rng.integers(900, size=50))) for side in matrix.coords)
    values, order = np.concatenate((0.25 * matrix.data, 0.75 * matrix.data, np.zeros(50))), rng.permutation(len(rows))
    A = tsolve.SparseMatrix.from_coo(*(torch.tensor(a[order], device=device) for a in (rows, cols, values)), (900, 900))
    assert assert_solves(A, tolerance=1e-12).iterations == 1


@pytest.mark.parametrize("one_pattern", [True, False])
@pytest.mark.parametrize("skew", [0, 0.1])
def test_a_batch_whose_members_are_of_different_kinds(one_pattern, skew, device):
    skewed = poisson(14) + skew * sp.triu(poisson(14), 1)
    members = [poisson(14), -poisson(14), poisson(14, shift=-2.1), skewed, poisson(14) if one_pattern else arrow(196)]
    matrices = torch.tensor(np.array([member.toarray() for member in members]), device=device)
    A = tsolve.as_sparse(matrices if one_pattern else matrices.to_sparse())
    b = random_like(A, 5, 196, 2)
    expected = torch.from_numpy(np.linalg.solve(matrices.cpu().numpy(), b.cpu().numpy()))
    assert_near(tsolve.solve(A, b, method="direct").cpu(), expected, 1e-8)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("side", [25, 26, 27, 28, 90])
def test_a_singular_matrix_raises_whichever_way_its_last_pivot_rounds(side, weighted, device):
    A = sparse(graph_laplacian(side, weighted), device=device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, 1 + random_like(A, side**2), method="direct")
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.logdet(A)


def test_an_ill_conditioned_or_badly_scaled_matrix_is_not_taken_for_singular(device):
    scales = 10.0 ** np.random.default_rng(0).uniform(-40, 40, 900)
    nearly = graph_laplacian(30, True) + 1e-12 * sp.eye_array(900)
    scaled, expected = sp.diags_array(scales) @ nearly @ sp.diags_array(scales), np.linalg.slogdet(nearly.toarray())[1]
    assert float(tsolve.logdet(sparse(nearly, device=device))) == pytest.approx(expected, abs=0.01)
    unscaled = float(tsolve.logdet(sparse(scaled, device=device))) - 2 * np.log(scales).sum()
    assert unscaled == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", POSITIVE_DEFINITE + OTHERS)
def test_real_matrices(name, data, device):
    A = load(data, name, device)
    b, x_bar = (A @ random_like(A, A.shape[0])).requires_grad_(), A.mH @ random_like(A, A.shape[0])
    x, info = tsolve.solve_ex(A, b, method="direct")
    x.backward(x_bar)
    assert info.converged and info.adjoint.converged and not info.adjoint.fallbacks
    tolerance = 1e-13 if name in POSITIVE_DEFINITE else 1e-8
    assert max(relative_residual(A, x, b), relative_residual(A.mH, b.grad, x_bar)) <= tolerance


def test_a_full_row_and_column_cost_no_more_than_their_fill(device):
    n = 160_000
    border = sp.coo_array((np.full(n, 1 / n), (np.zeros(n, int), np.arange(n))), (n, n))
    A = sparse(tridiagonal(n, 4.0) + 0.5 * sp.eye_array(n, k=1) + border - border.T, device=device)
    x, info = tsolve.solve_ex(A, b := random_like(A, n), method="direct")
    assert relative_residual(A, x, b) <= 1e-13 and not info.fallbacks


def blas_threads():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


def test_threads_that_factor_at_once_get_the_same_bits_and_leave_blas_as_it_was():
    A = sparse(poisson(60))
    before, b = blas_threads(), random_like(A, 3600, 4)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: tsolve.solve(A, b, method="direct"), range(9))
        assert all(torch.equal(first, x) for x in others) and blas_threads() == before
        with threadpool_limits(1):  # Which a thread of the pool must not have taken the control of.
            assert set(blas_threads()) == {1}


@linux_only
@pytest.mark.parametrize(
    ("matrix", "copies", "words"),
    [
        ("poisson((64,) * 3)", 2, "Cholesky factors of these 2 systems"),
        ("convection_diffusion((55,) * 3, (1, 1, 1))", 1, "LU factors of A"),
    ],
)
def test_factors_that_cannot_fit_are_refused_before_they_are_begun(matrix, copies, words):
    code = f"""
        import resource
        small, A = tsolve.gallery.poisson((10,) * 3), tsolve.gallery.{matrix}
        tsolve.solve(small, torch.ones(10**3, dtype=A.dtype), method="direct")
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
        try:
            tsolve.solve(A.with_values(A.values.expand({copies}, -1)), A.values.new_ones(A.shape[0]), method="direct")
        except MemoryError as error:
            print(error)
    """
    assert re.search(rf"{words} would take [\d.]+ GB.*Krylov method", run_python(code))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1024_000),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max"}, 1024_000),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/memory.max": "9000",
                "sys/fs/cgroup/a/memory.max": "5000",
                "sys/fs/cgroup/a/memory.current": "3000",
                "sys/fs/cgroup/a/memory.stat": "active_file 7\ninactive_file 500",
            },
            2500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/seen/from/the/host",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            4000,
        ),
    ],
    ids=["no groups", "no limit", "an enclosing group", "a legacy container"],
)
def test_available_memory_minds_control_groups(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * 1024))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_memory(tmp_path) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("shift", [1, 1j], ids=["Cholesky", "complex symmetric"])
def test_a_solver_solves_on_the_gpu_from_any_stream_and_thread(shift):
    A = tsolve.as_sparse(poisson(100, shift)).to("cuda")
    solver, sides = tsolve.Solver(A, method="direct"), random_like(A, 6, 10_000, 2)
    torch.cuda.synchronize()

    def residuals(b):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = solver.solve(b := b.clone().requires_grad_())
            x.backward(b.detach())
            return max(relative_residual(A, x, b).max(), relative_residual(A.mH, b.grad, b).max())

    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(residuals, sides)) <= 1e-8


@pytest.mark.cuda
def test_factors_that_do_not_fit_on_the_gpu_are_made_on_the_host(monkeypatch):
    A = tsolve.gallery.poisson((500, 500), device="cuda")
    monkeypatch.setattr(memory, "fits", lambda needed, device: device.type == "cpu")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = tsolve.solve(A, b := random_like(A, 250_000), method="direct")
    assert relative_residual(A, x, b) <= 1e-12 and torch.cuda.max_memory_allocated() - before < 2**27
