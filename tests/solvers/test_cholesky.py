"""Direct solves with definite matrices: the Cholesky factor, its analysis, and when it gives way to SuperLU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import (
    DTYPES,
    arrow,
    assert_near,
    default_rtol,
    dominant,
    graph_laplacian,
    in_blocks,
    poisson,
    power_law,
    random_like,
    relative_residual,
    sparse,
    tridiagonal,
)
from scipy.sparse.linalg import splu
from test_collection import POSITIVE_DEFINITE, load
from test_runtime import linux_only, run_python
from threadpoolctl import threadpool_info

import tsolve
from tsolve._kernels.cholesky import dissection, ordering, separators, tree
from tsolve._solvers.direct import superlu
from tsolve._solvers.direct.analysis import analysis_of, by_minimum_degree
from tsolve._solvers.direct.cholesky import Cholesky
from tsolve._solvers.direct.cost import cost_of_factoring
from tsolve._solvers.direct.device_factors import DeviceFactors, _longest_chain
from tsolve._solvers.direct.solver import Direct
from tsolve._solvers.memory import available_memory
from tsolve._torch.handles import resolve
from tsolve.backend import Matrix

NEVER = threading.Event()


def as_matrix(matrix):
    matrix = sp.csr_array(matrix).sorted_indices()
    return Matrix(*map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)), matrix.shape)


def factors_of(solver):
    return resolve(solver._context)._setup._shared_states.get(Direct)


def has_factors(solver):
    return factors_of(solver) is not None and Direct().is_factored(factors_of(solver))


def choleskys_of(solver):
    return factors_of(solver).cholesky.factors


def filled(matrix, order):
    """The pattern of L, by elimination on a dense mask."""
    mask = (matrix.toarray() != 0)[order][:, order]
    for k in range(len(mask)):
        mask[k:, k:] |= np.outer(mask[k:, k], mask[k:, k])
    return np.tril(mask)


@st.composite
def definite_matrices(draw):
    n, per_row, seed = draw(st.integers(1, 150)), draw(st.integers(0, 4)), draw(st.integers(0, 1000))
    matrix = dominant(n, hermitian=True, complex_=draw(st.booleans()), per_row=per_row, seed=seed)
    matrix = in_blocks(matrix, draw(st.integers(1, 3)))
    return sp.csr_array(sp.block_diag([matrix] * draw(st.integers(1, 2))))


@given(definite_matrices(), st.integers(1, 4))
def test_the_factor_solves_and_inverts_as_dense_algebra_does(matrix, columns):
    A, expected = as_matrix(matrix), torch.from_numpy(matrix.toarray())
    factor, b = Cholesky(A, 1, NEVER), torch.randn(matrix.shape[0], columns, dtype=expected.dtype)
    assert_near(factor(b, False), torch.linalg.solve(expected, b), 1e-13)
    assert factor.logdet() == pytest.approx(float(expected.slogdet().logabsdet), rel=1e-13)
    at_entries = expected.inverse()[matrix.sorted_indices().tocoo().coords]
    assert_near(torch.from_numpy(factor.inverse_at_entries(NEVER)), at_entries, 1e-13)


@given(definite_matrices())
def test_supernodes_hold_the_true_fill_and_little_else(matrix):
    graph = ordering.graph_of(matrix.indptr, matrix.indices)
    order = ordering.minimum_degree(graph)
    assert sorted(order) == list(range(matrix.shape[0]))
    supernodes = tree.supernodes_of(graph, order)
    lower = filled(matrix, supernodes.order)
    assert lower.sum() == filled(matrix, order).sum()
    for end, width, below in zip(supernodes.widths.cumsum(), supernodes.widths, supernodes.below, strict=True):
        block, stored = lower[:, end - width : end], width * (width + 1) // 2 + width * below
        assert block[end:].any(1).sum() == below
        assert stored - block.sum() <= max(tree._FEW_ZEROS, tree._SHARE_OF_ZEROS * stored)


SHAPES = {
    "grid": lambda: poisson(40),
    "cube": lambda: tsolve.gallery.poisson((11, 11, 11)).to_scipy(),
    "chain": lambda: tridiagonal(1500, 2.5),
    "hubs": lambda: arrow(1500),
    "power law": lambda: power_law(1500),
    "blocks": lambda: in_blocks(poisson(15), 3),
    "diagonal": lambda: sp.diags_array(np.arange(1.0, 2500)),
    "dense, in several panels": lambda: sp.csr_array(np.eye(450) + 0.5),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_order_fills_no_more_than_superlus(name):
    matrix = sp.csc_array(SHAPES[name]())
    theirs = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    order = ordering.minimum_degree(ordering.graph_of(matrix.indptr, matrix.indices))
    ours = splu(matrix[order][:, order], permc_spec="NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    assert ours.L.nnz <= 1.15 * theirs.L.nnz


@given(definite_matrices(), st.integers(0, 1000))
def test_a_separator_separates(matrix, seed):
    graph = ordering.graph_of(matrix.indptr, matrix.indices)
    weighted = separators.Weighted(*graph, np.ones_like(graph.neighbours), np.ones(matrix.shape[0], np.int32))
    sides = separators.separate(weighted, np.random.default_rng(seed))
    assert matrix[sides == separators.LEFT][:, sides == separators.RIGHT].nnz == 0


@pytest.mark.parametrize("name", SHAPES)
def test_dissection_orders_any_graph(name):
    matrix = sp.csr_array(SHAPES[name]())
    order = dissection.nested_dissection(ordering.graph_of(matrix.indptr, matrix.indices))
    assert sorted(order) == list(range(matrix.shape[0]))


def test_a_large_3d_mesh_is_dissected_however_it_is_numbered(device):
    shuffle = np.random.default_rng(0).permutation(30**3)
    matrix = tsolve.gallery.poisson((30, 30, 30)).to_scipy()[shuffle][:, shuffle]
    A = as_matrix(matrix)
    assert analysis_of(A).multiply_adds < 0.5 * by_minimum_degree(A).multiply_adds
    A = sparse(matrix, device=device)
    b = random_like(A, 30**3, 2)
    assert relative_residual(A, tsolve.solve(A, b, method="direct"), b).max() <= 1e-13


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_direct_factors_a_definite_matrix_by_cholesky(name, sign, device):
    A = sparse(sign * SHAPES[name](), device=device)
    solver = tsolve.Solver(A, method="direct")
    for b in (random_like(A, A.shape[0]), random_like(A, A.shape[0], 3)):
        x, info = solver.solve_ex(b)
        assert relative_residual(A, x, b).max() <= 1e-12
        assert info.method == "direct" and (info.iterations == 1).all()
    assert choleskys_of(solver)[0].sign == sign and has_factors(solver)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_every_dtype_and_scale_with_gradients(dtype, scale, device):
    A = sparse(scale * dominant(400, hermitian=True, complex_=dtype.is_complex), dtype, device)
    values, b = A.values.requires_grad_(), (scale * random_like(A, 400, 2)).requires_grad_()
    solver, wide = tsolve.Solver(A, method="direct"), torch.promote_types(dtype, torch.float64)
    x, expected = solver.solve(b), torch.linalg.solve(A.to_dense().to(wide), b.to(wide)).to(dtype)
    ours, theirs = (torch.autograd.grad(y, (values, b), x.detach()) for y in (x, expected))
    for pair in zip((x, *ours), (expected, *theirs), strict=True):
        assert_near(*pair, default_rtol(dtype))
    assert choleskys_of(solver)[0] is not None


def test_new_values_reuse_the_analysis(device):
    A, layouts = sparse(poisson(30), device=device), []
    for shift in (0, 1):
        B = A.with_values(A.values + shift * (A.pattern.rows == A.pattern.cols))
        solver, b = tsolve.Solver(B, method="direct"), random_like(A, 900)
        assert relative_residual(B, solver.solve(b), b) <= 1e-13
        layouts.append(choleskys_of(solver)[0]._layout)
    assert layouts[0] is layouts[1]


def test_duplicates_any_order_and_zeros_stored_on_one_side(device):
    matrix, rng = poisson(30).tocoo(), np.random.default_rng(0)
    rows, cols = (np.concatenate((side, side, rng.integers(900, size=50))) for side in matrix.coords)
    values, order = np.concatenate((0.25 * matrix.data, 0.75 * matrix.data, np.zeros(50))), rng.permutation(len(rows))
    A = tsolve.SparseMatrix.from_coo(*(torch.tensor(a[order], device=device) for a in (rows, cols, values)), (900, 900))
    solver, b = tsolve.Solver(A, method="direct"), random_like(A, 900)
    assert relative_residual(A, solver.solve(b), b) <= 1e-13 and choleskys_of(solver)[0] is not None


@pytest.mark.parametrize("one_pattern", [True, False])
def test_each_member_of_a_batch_gets_the_factorisation_that_suits_it(one_pattern, device):
    skewed = poisson(14) + 0.1 * sp.triu(poisson(14), 1)
    members = [poisson(14), -poisson(14), poisson(14, shift=-2.1), skewed, poisson(14) if one_pattern else arrow(196)]
    expected = torch.tensor(np.array([member.toarray() for member in members]), device=device)
    A = tsolve.as_sparse(expected if one_pattern else expected.to_sparse())
    solver, b = tsolve.Solver(A, method="direct"), random_like(A, 5, 196, 2)
    assert_near(solver.solve(b), torch.linalg.solve(expected, b), 1e-8)
    assert [system for system, factor in choleskys_of(solver).items() if factor] == [0, 1, 4]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("side", [25, 26, 27, 28, 90])
def test_a_singular_matrix_is_left_to_superlu_whichever_way_its_last_pivot_rounds(side, weighted, device):
    A = sparse(graph_laplacian(side, weighted), device=device)
    solver = tsolve.Solver(A, method="direct")
    with pytest.raises(tsolve.SolveError, match="singular"):
        solver.solve(1 + random_like(A, side**2))
    assert choleskys_of(solver) == {0: None}


def test_an_ill_conditioned_or_badly_scaled_matrix_is_not_taken_for_singular():
    scales = sp.diags_array(10.0 ** np.random.default_rng(0).uniform(-40, 40, 900))
    nearly = graph_laplacian(30, True) + 1e-12 * sp.eye_array(900)
    for matrix in (nearly, scales @ nearly @ scales):
        factor = Cholesky(as_matrix(matrix), 1, NEVER)
        assert factor.is_definite and not factor.is_singular(np.finfo(float).eps)


@pytest.mark.parametrize("name", POSITIVE_DEFINITE)
def test_real_matrices(name, data, device):
    A = load(data, name, device)
    solver, b = tsolve.Solver(A, method="direct"), A @ random_like(A, A.shape[0])
    assert relative_residual(A, solver.solve(b), b) <= 1e-13 and choleskys_of(solver)[0] is not None


def test_threads_that_factor_at_once_get_the_same_bits_and_leave_blas_as_it_was():
    def get_threads():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    A = sparse(poisson(60))
    before, b = get_threads(), random_like(A, 3600, 4)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: tsolve.solve(A, b, method="direct"), range(9))
    assert all(torch.equal(first, x) for x in others) and get_threads() == before


def test_a_tiny_solve_and_its_cost_do_not_wait_for_the_compiler():
    code = """
        import sys
        A = tsolve.gallery.poisson((9, 9))
        tsolve.solve(A, torch.ones(81, dtype=A.dtype), method="direct")
        tsolve._solvers.direct.cost.cost_of_factoring(A.pattern._structure, cholesky=True, is_complex=False)
        print("tsolve._kernels.cholesky" in sys.modules)
    """
    assert run_python(code) == "False"


def test_the_cost_bounds_the_memory_and_lays_nothing_out(device):
    matrix = poisson(100)
    structure = sparse(matrix, device=device).pattern._structure
    ours, lu = (cost_of_factoring(structure, cholesky=flag, is_complex=False) for flag in (True, False))
    assert structure.by_rows.kept[analysis_of]._layout is None
    assert 1 <= ours.bytes / Cholesky(as_matrix(matrix), 1, NEVER).nbytes <= 2.5
    assert 1 <= lu.bytes / (12 * splu(matrix.tocsc()).nnz) <= 6
    assert ours.work < lu.work < cost_of_factoring(structure, cholesky=False, is_complex=True).work


def test_the_cost_of_different_patterns_is_that_of_the_mean_member():
    members = [torch.from_numpy(matrix.toarray()).to_sparse() for matrix in (poisson(30), tridiagonal(900))]
    whole, *each = (
        cost_of_factoring(tsolve.as_sparse(A).pattern._structure, cholesky=True, is_complex=False)
        for A in (torch.stack(members), *members)
    )
    assert whole == pytest.approx(np.mean(each, 0), rel=0.05)


@linux_only
def test_a_factor_that_cannot_fit_is_refused_before_it_is_begun():
    code = """
        import resource
        small, A = (tsolve.gallery.poisson((side,) * 3) for side in (10, 64))
        tsolve.solve(small, torch.ones(10**3, dtype=A.dtype), method="direct")
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
        try:
            tsolve.solve(A.with_values(A.values.expand(2, -1)), torch.ones(64**3, dtype=A.dtype), method="direct")
        except MemoryError as error:
            print(error)
    """
    assert "Cholesky factors of these 2 systems would take" in run_python(code)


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
    assert available_memory(tmp_path) == expected


@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize("kind", ["positive", "negative", "pivoted"])
def test_sweeps_by_the_substitution_kernels(kind, complex_, device):
    matrix = dominant(260, hermitian=kind != "pivoted", complex_=complex_)
    if kind == "pivoted":
        matrix = matrix[np.random.default_rng(0).permutation(260)]
        sweeps = DeviceFactors.of_superlu(superlu.lower_upper(as_matrix(matrix)), device)
    else:
        sign = 1 if kind == "positive" else -1
        matrix = sign * matrix
        sweeps = Cholesky(as_matrix(matrix), sign, NEVER).uploaded(device)
    A = torch.tensor(matrix.toarray(), device=device)
    for columns in (1, 3):
        b = torch.randn(260, columns, dtype=A.dtype).to(device)
        assert_near(sweeps(b, False), torch.linalg.solve(A, b), 1e-12)
        assert_near(sweeps(b, True), torch.linalg.solve(A.mH, b), 1e-12)


@given(definite_matrices())
def test_the_longest_chain_of_a_factor(matrix):
    lower = filled(matrix, np.arange(matrix.shape[0]))
    levels = np.zeros(len(lower), int)
    for row, needed in enumerate(lower):
        levels[row] = 1 + levels[needed].max()
    assert _longest_chain(*lower.nonzero(), len(lower)) == levels.max()


@pytest.mark.cuda
@pytest.mark.parametrize("diagonal", [3, 3 + 1j], ids=["Cholesky", "SuperLU"])
def test_a_narrow_band_is_swept_on_the_host(diagonal):
    A = tsolve.as_sparse(tridiagonal(10_000, diagonal)).to("cuda")
    solver, b = tsolve.Solver(A, method="direct"), random_like(A, 10_000)
    assert relative_residual(A, solver.solve(b), b) <= 1e-13
    assert not isinstance(factors_of(solver)._factors[0], DeviceFactors)


@pytest.mark.cuda
@pytest.mark.parametrize("shift", [1, 1j], ids=["Cholesky", "SuperLU"])
def test_a_solver_sweeps_on_the_gpu_from_any_stream_and_thread(shift):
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
    assert isinstance(factors_of(solver)._factors[0], DeviceFactors)
