"""The CUDA kernels that keep their work on the chip: resident loops, and the single-block solve of a narrow triangle.

Their tables are checked on any machine, by following them in NumPy.
"""

from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import DTYPES, HERMITIAN_ONLY, assert_near, in_blocks, poisson, random_like, sparse, tridiagonal
from scipy.sparse.linalg import spsolve_triangular

import tsolve
from tsolve._kernels import cuda
from tsolve._kernels.cuda.formats import resident, sliced_ell
from tsolve._kernels.cuda.runtime import teams
from tsolve._kernels.cuda.triangular import single_block
from tsolve._kernels.indexing import Csr
from tsolve._kernels.profile import profile_of
from tsolve._sparse.indices import recent


def banded(n, reach):
    offsets = range(-reach, reach + 1)
    return sp.diags_array([-1.0 if k else 2.1 * reach for k in offsets], offsets=offsets, shape=(n, n), format="csr")


def far_back(n, distance):
    return sp.csr_array(tridiagonal(n, 4.0) + sp.eye_array(n, k=-distance) + sp.eye_array(n, k=distance))


def shuffled(matrix):
    order = np.random.default_rng(0).permutation(matrix.shape[0])
    return matrix[order][:, order].sorted_indices()


def indices_of(matrix):
    return Csr(*(torch.tensor(indices, dtype=torch.int32) for indices in (matrix.indptr, matrix.indices)))


@pytest.mark.parametrize("matrix", [poisson(19), shuffled(poisson(19)), sp.eye_array(70, format="csr")])
def test_each_entry_has_the_place_of_its_column(matrix):
    n, rows, lengths = matrix.shape[0], 64, np.diff(matrix.indptr)
    parts = resident._partition(indices_of(matrix), rows)
    places, halo_starts, halo_rows, is_in_a_halo = (array.numpy() for array in parts.arrays)
    widths = np.array([lengths[first : first + 32].max() for first in range(0, n, 32)])
    for row in range(n):
        block, halo = row // rows, halo_rows[halo_starts[row // rows] : halo_starts[row // rows + 1]]
        seen = np.concatenate((halo, np.full(parts.halo - len(halo), -1), block * rows + np.arange(rows)))
        slots = 32 * (widths[: row // 32].sum() + np.arange(lengths[row])) + row % 32
        np.testing.assert_array_equal(seen[places[slots]], matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]])
    np.testing.assert_array_equal(is_in_a_halo.nonzero()[0], np.unique(halo_rows))


def test_uneven_runs_of_rows_are_not_made_resident():
    assert resident._partition(indices_of(sp.block_diag((banded(64, 20), tridiagonal(640)), "csr")), 64) is None


def launches_on_a_small_gpu(monkeypatch, kilobytes, dtype, columns, matrix=None, finished=None):
    """The layout, and the host's plan for a loop on 20 multiprocessors with that much shared memory."""
    function = MagicMock(resident_blocks=20)
    for module in (teams, resident):
        monkeypatch.setattr(module, "kernel", lambda *_: function)
        monkeypatch.setattr(module, "multiprocessors", lambda _: 20)
    monkeypatch.setattr(resident, "shared_bytes", lambda _: 1024 * kilobytes)
    for module in (teams, resident, sliced_ell):
        monkeypatch.setattr(module, "cache_bytes", lambda _: 2**22)
    monkeypatch.setattr(teams, "in_use", Mock())
    monkeypatch.setattr(sliced_ell, "_repeats_so_far", lambda _: 0)
    layout = sliced_ell.SlicedEll(profile_of(indices_of(poisson(160) if matrix is None else matrix)))
    function.reset_mock()
    layout.launch("cg", "cg", dtype, 1, columns, finished=finished)
    return layout, function.launch.call_args_list


@pytest.mark.parametrize(
    ("kilobytes", "dtype", "fits"),
    [(227, torch.complex128, True), (64, torch.float32, True), (64, torch.complex128, False)],
)
def test_a_loop_is_resident_only_within_the_shared_memory(kilobytes, dtype, fits, monkeypatch):
    layout, (launch,) = launches_on_a_small_gpu(monkeypatch, kilobytes, dtype, 1)
    asked = launch.kwargs["shared"]
    assert 3 * 160**2 * dtype.itemsize / 20 < asked < 1024 * kilobytes if fits else asked == 0
    assert len(layout._planner._partitions) == fits


@pytest.mark.parametrize(("columns", "waves"), [(3, [3]), (4, [2, 2]), (8, [3, 3, 2])])
def test_tasks_that_do_not_fit_on_the_chip_run_in_even_waves(columns, waves, monkeypatch):
    _, launches = launches_on_a_small_gpu(monkeypatch, 227, torch.float64, columns)
    grids, _, descriptors = zip(*(launch.args[:3] for launch in launches), strict=True)
    assert [grid / descriptor[2] for grid, descriptor in zip(grids, descriptors, strict=True)] == waves
    assert max(grids) <= 20
    assert [descriptor[-1] for descriptor in descriptors] == [0, *np.cumsum(waves[:-1])]


def test_a_wave_is_left_out_once_all_its_tasks_have_finished(monkeypatch):
    finished = np.array([1, 0, 1, 1, 1, 1, 1, 0], bool)
    _, launches = launches_on_a_small_gpu(monkeypatch, 227, torch.float64, 8, finished=finished)
    assert [launch.args[2][-1] for launch in launches] == [0, 6]


@pytest.mark.parametrize(("columns", "waves", "is_resident"), [(2, 2, True), (3, 1, False)])
def test_more_columns_share_long_rows_that_are_off_the_chip(columns, waves, is_resident, monkeypatch):
    _, launches = launches_on_a_small_gpu(monkeypatch, 227, torch.float64, columns, banded(25_000, 15))
    assert [launch.kwargs["shared"] > 0 for launch in launches] == [is_resident] * waves


def test_fewer_tasks_go_at_once_if_their_halos_need_the_room(monkeypatch):
    _, launches = launches_on_a_small_gpu(monkeypatch, 120, torch.float64, 2, shuffled(poisson(160)))
    assert [0 < launch.kwargs["shared"] < 120 * 1024 for launch in launches] == [True, True]


def test_a_slice_knows_how_far_back_its_run_of_repeats_began():
    assert sliced_ell._repeats_so_far(torch.tensor([0, 1, 1, 0, 0, 1]).bool()).tolist() == [0, 1, 2, 0, 0, 1]


def test_the_segments_cover_the_levels_and_agree_on_their_barriers():
    sizes = torch.tensor([1, 32, 33, 700, 2, 256, 257])
    segments, levels = single_block._segments(sizes, 32)
    first, count, level, barriers = segments.numpy().T
    np.testing.assert_array_equal(first, count.cumsum() - count)
    assert count.sum() == sizes.sum() and count.max() == 32 and set(sizes.cumsum(0)[:-1].tolist()) <= set(first)
    warps = np.bincount(level)
    assert levels == len(warps) == 10 and warps.max() == 8
    meeting = [0, *(32 * (warps[:-1] + warps[1:])), 0]
    np.testing.assert_array_equal(barriers & 0xFFFF, np.take(meeting, level))
    np.testing.assert_array_equal(barriers >> 16, np.take(meeting, level + 1))


@pytest.mark.parametrize("matrix", [poisson(270), banded(900, 70), far_back(3000, 767), far_back(3000, 768)])
def test_no_level_of_a_single_block_solve_writes_where_it_reads(matrix):
    """The barriers order the levels, but not the warps of one. So here a level spoils its places before it reads."""
    lower, n = sp.tril(matrix, format="csr"), matrix.shape[0]
    begins, ends, depths = lower.indptr[:-1], lower.indptr[1:] - 1, np.zeros(n, int)
    for row in range(n):
        depths[row] = depths[lower.indices[begins[row] : ends[row]]].max(initial=-1) + 1
    steps = np.stack((np.arange(n), begins, ends, ends), 1)[depths.argsort(kind="stable")]
    solver = single_block.SingleBlockSolver.of(
        *map(torch.tensor, (steps, np.bincount(depths), lower.indices, np.arange(lower.nnz)))
    )
    segments, rows, pivots, sources, places = (array.numpy() for array in solver._arrays)
    entries = np.append(lower.data, 0)[sources].T.reshape(n, -1)
    places = places.transpose(1, 0, 2).reshape(n, -1)

    b, x, ring = np.cos(np.arange(n)), np.empty(n), np.append(np.full(solver._ring, np.nan), 0)
    for level in np.split(np.arange(n), segments[np.diff(segments[:, 2], prepend=0) > 0, 0]):
        ring[level % solver._ring] = np.nan
        rest = b[rows[level]] - (entries[level] * ring[places[level]]).sum(1)
        ring[level % solver._ring] = x[rows[level]] = rest / lower.data[pivots[level]]
    np.testing.assert_allclose(x, spsolve_triangular(lower, b), atol=1e-12)


# Each with where its entries live on an H100, in float64.
HOMES = {
    "registers": lambda: poisson(91, shift=0.5),
    "registers and shared memory": lambda: banded(100_003, 9),
    "shared and global memory": lambda: banded(140_003, 10),
    "global memory, with many rows for a thread": lambda: poisson(500, shift=0.5),
    "blocks": lambda: in_blocks(poisson(60, shift=0.5), 3),
    "a halo larger than the rows": lambda: shuffled(poisson(300, shift=0.5)),
    "no halo": lambda: sp.block_diag([banded(32, 2)] * 300, "csr"),
}


@pytest.fixture
def residents(monkeypatch):
    """Whether each loop that was planned is resident."""
    verdicts, teams = [], resident.ResidentPlanner.teams

    def recording(self, program, *tasks):
        found = teams(self, program, *tasks)
        verdicts.extend([found is not None] * (program.source in resident._VECTORS))
        return found

    monkeypatch.setattr(resident.ResidentPlanner, "teams", recording)
    monkeypatch.setattr(recent, "_recent", ())  # A pattern that is recognised from another test has its plans already.
    return verdicts


def uneven(matrix, method, dtype):
    A = sparse(matrix, dtype, "cuda")
    rows, cols = A.pattern.rows, A.pattern.cols
    twist = (rows - cols).sign() * ((0.05j if dtype.is_complex else 0) if method in HERMITIAN_ONLY else 0.1)
    scale = 1 + torch.rand(A.shape[0], device="cuda")
    return A.with_values((A.values * (1 + twist) * (scale[rows] * scale[cols])).to(dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize(
    ("method", "dtype", "jacobi"),
    [
        *(("cg", dtype, dtype.is_complex) for dtype in DTYPES),
        ("bicgstab", torch.float64, False),
        ("bicgstab", torch.complex64, True),
        ("minres", torch.float32, False),
        ("minres", torch.float64, True),
    ],
)
def test_a_resident_loop_takes_the_steps_of_the_recurrence(home, method, dtype, jacobi, residents, monkeypatch):
    A = uneven(HOMES[home](), method, dtype)
    b, divisor = random_like(A, A.shape[0]), A.diagonal() if jacobi else 1
    options = {"method": method, "rtol": 0, "max_iterations": 5}
    expected = tsolve.solve(A, b, preconditioner=lambda r: r / divisor, **options)
    x = tsolve.solve(A, b, preconditioner="jacobi" if jacobi else None, **options)
    assert_near(x, expected, 2000 * torch.finfo(dtype).eps)
    assert residents == [True] or torch.cuda.get_device_capability() != (9, 0)

    monkeypatch.setattr(cuda, "LOOPS", cuda.LOOPS._replace(steps_per_launch=lambda *_: 2))
    assert_near(
        tsolve.solve(A, b, preconditioner="jacobi" if jacobi else None, **options), x, 4 * torch.finfo(dtype).eps
    )


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])
@pytest.mark.parametrize("is_resident", [True, False])
def test_a_batch_converges_to_the_same_bits_each_time_beside_a_nan(method, is_resident, residents, monkeypatch):
    if not is_resident:
        monkeypatch.setattr(resident, "shared_bytes", lambda _: 0)
    A = uneven(poisson(120, shift=0.01), method, torch.float64)
    batch, b = A.with_values(A.values * A.values.new_tensor([[3], [2], [1]])), random_like(A, 3, A.shape[0])
    b[1, 77] = torch.nan
    runs = [tsolve.solve_ex(batch, b, method=method, preconditioner="jacobi") for _ in range(5)]
    assert residents == [is_resident]
    for x, info in runs:
        assert info.converged.tolist() == [True, False, True] and torch.equal(x[::2], runs[0][0][::2])
    assert np.linalg.norm(A.to_scipy() @ x[2].cpu().numpy() - b[2].cpu().numpy()) <= 1e-8 * float(b[2].norm())


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_tasks_that_take_turns_each_stop_on_their_own(method, dtype, residents, monkeypatch):
    """Two at once, so a wave can span two systems, and the last is not full."""
    monkeypatch.setattr(resident, "multiprocessors", lambda _: 5)
    A = uneven(poisson(71, shift=2), method, dtype)
    A, b = A.with_values(A.values * A.values.new_tensor([[3], [2], [1]])), random_like(A, 3, A.shape[0], 13)
    b *= torch.logspace(0, -2, 13, device="cuda")
    b[1, :, 4], b[2, 77, 0] = 0, torch.nan
    options = {"method": method, "preconditioner": "jacobi", "rtol": 0, "atol": 0.05}
    x, info = tsolve.solve_ex(A, b, **options)
    assert all(residents) and residents and (~info.converged).nonzero().tolist() == [[2, 0]]
    assert info.iterations[1, 4] == 0 < info.iterations[0, -1] < info.iterations[0, 0]
    for member in range(3):
        one, columns = A.with_values(A.values[member]), slice(member // 2, None)
        by_function = {"preconditioner": (1 / one.diagonal()).mul}
        expected, its_info = tsolve.solve_ex(one, b[member, :, columns], **options | by_function)
        assert torch.equal(info.iterations[member, columns], its_info.iterations)
        assert_near(x[member, :, columns], expected, 2000 * torch.finfo(dtype).eps)

    monkeypatch.setattr(cuda, "LOOPS", cuda.LOOPS._replace(steps_per_launch=lambda *_: 2))
    assert_near(tsolve.solve_ex(A, b, **options)[0][:2], x[:2], 4 * torch.finfo(dtype).eps)


@pytest.mark.cuda
def test_halos_that_go_one_way_and_empty_rows_give_the_right_gradient(residents):
    n, absent = 20_000, slice(5000, 5100)
    matrix = sp.lil_array(sp.diags_array([-1.0, 4.0, -1.0, -0.5], offsets=[-1, 0, 700, 9001], shape=(n, n)))
    matrix[absent], matrix[:, absent] = 0, 0
    A = sparse(sp.csr_array(matrix), device="cuda")
    b, weights = random_like(A, 2, n)
    b[absent] = weights[absent] = 0
    x = tsolve.solve(A, b.requires_grad_(), method="bicgstab", preconditioner=None, rtol=1e-12)
    (gradient,) = torch.autograd.grad(x, b, weights)
    assert residents == [True, True]
    assert_near(torch.tensor(matrix @ x.detach().cpu().numpy()), b.detach().cpu(), 1e-10)
    assert_near(torch.tensor(matrix.T @ gradient.cpu().numpy()), weights.cpu(), 1e-10)


# Each with whether it suits a single-block solve.
TRIANGLES = {
    "a chain": (lambda: tridiagonal(3000, 3.0), True),
    "a grid": (lambda: poisson(150), True),
    "levels that are cut": (lambda: poisson(290), True),
    "several lanes for a row": (lambda: banded(2000, 70), True),
    "blocks": (lambda: in_blocks(poisson(25), 5), True),
    "the longest reach of its ring": (lambda: far_back(3000, 767), True),
    "the longest ring, which only float32 fits": (lambda: far_back(40_000, 32_000), True),
    "beyond any ring": (lambda: far_back(40_000, 33_000), False),
    "wide levels": (lambda: shuffled(poisson(150)), False),
}


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", TRIANGLES)
@pytest.mark.parametrize("upper", [False, True])
def test_a_single_block_solves_as_scipy_does(kind, upper, dtype):
    make, suits = TRIANGLES[kind]
    A = sparse(make(), dtype, "cuda")
    A, b = A.with_values(A.values * (1 + 0.05 * random_like(A, 2, A.pattern.nnz))), random_like(A, 2, A.shape[0], 3)
    x = tsolve.solve_triangular(A, b, upper=upper)
    assert (A.pattern._structure.by_rows.schedule(upper=upper, unit=False)._single_block is not None) == suits
    triangle = (sp.triu if upper else sp.tril)(A.with_values(A.values[1]).to_scipy(), format="csr").astype(complex)
    expected = torch.tensor(spsolve_triangular(triangle, b[1].cpu().numpy().astype(complex), lower=not upper))
    assert_near(x[1].cpu().to(expected), expected, 100 * torch.finfo(dtype).eps)


@pytest.mark.cuda
def test_many_columns_do_not_wait_for_a_single_block():
    A = sparse(poisson(20), device="cuda")
    b = random_like(A, 400, 1000)
    assert_near(tsolve.solve_triangular(A, b, upper=False), torch.linalg.solve(A.to_dense().tril(), b))
    solver = A.pattern._structure.by_rows.schedule(upper=False, unit=False)._single_block
    assert solver.suits(b[None, :, :2]) and not solver.suits(b[None])
