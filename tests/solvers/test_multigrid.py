"""Multigrid against PyAMG's iteration counts, and what a pattern keeps of it."""

import functools
import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    arrow,
    assert_near,
    graph_laplacian,
    nodes_of,
    poisson,
    power_law,
    random_like,
    relative_residual,
    sparse,
    tridiagonal,
)

import tsolve
from tsolve._solvers.preconditioners.multigrid import levels, precision
from tsolve._solvers.preconditioners.multigrid.cycle import Cycle
from tsolve._solvers.preconditioners.multigrid.preconditioner import Multigrid
from tsolve._sparse.indices import derived


def anisotropic(side, across, down):
    return sp.csr_array(sp.kronsum(across * tridiagonal(side), down * tridiagonal(side)))


def rotated(side):
    """Bilinear elements, with a hundred times the diffusion along a line at 30° to the grid."""
    from pyamg.gallery import diffusion_stencil_2d, stencil_grid

    return stencil_grid(diffusion_stencil_2d(0.01, np.pi / 6, "FE"), (side, side), format="csr")


def on_bricks(side, diffusivities):
    """Bilinear or trilinear elements, with that much diffusion along each axis."""
    stiffness, mass = tridiagonal(side), sp.diags_array([1.0, 4, 1], offsets=[-1, 0, 1], shape=(side, side))
    axes = range(len(diffusivities))
    terms = (functools.reduce(sp.kron, [stiffness if a == b else mass for b in axes]) for a in axes)
    return sp.csr_array(sum(size * term for size, term in zip(diffusivities, terms, strict=True)))


def rigid_motions(shape):
    points, unit = nodes_of(shape).double(), torch.eye(len(shape), dtype=torch.float64)
    pairs = itertools.combinations(range(len(shape)), 2)
    turns = [points[:, a, None] * unit[b] - points[:, b, None] * unit[a] for a, b in pairs]
    return torch.stack([motion.expand_as(points).flatten() for motion in (*unit, *turns)], 1)


PROBLEMS = {
    "Poisson 2D": lambda: (poisson(256), None),
    "Poisson 3D": lambda: (tsolve.gallery.poisson((40, 40, 40)).to_scipy(), None),
    "uneven coefficient": lambda: (
        tsolve.gallery.poisson((200, 200), torch.randn(200, 200).double().exp()).to_scipy(),
        None,
    ),
    "anisotropic 10": lambda: (anisotropic(150, 1, 0.1), None),
    "anisotropic 1000": lambda: (anisotropic(150, 1, 1e-3), None),
    "anisotropic, rotated": lambda: (rotated(100), None),
    "elasticity 2D": lambda: (tsolve.gallery.elasticity((100, 50)).to_scipy(), (100, 50)),
    "elasticity 3D": lambda: (tsolve.gallery.elasticity((18, 12, 12)).to_scipy(), (18, 12, 12)),
}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_iterations_are_within_half_as_many_again_as_pyamgs(problem, device):
    pyamg = pytest.importorskip("pyamg")
    matrix, elements = PROBLEMS[problem]()
    A, theirs, residuals = sparse(matrix, device=device), sp.csr_matrix(matrix), []
    theirs.indices, theirs.indptr = theirs.indices.astype(np.int32), theirs.indptr.astype(np.int32)
    b, option, motions = random_like(A, A.shape[0]), "amg", None
    if elements is not None:
        motions, theirs = rigid_motions(elements), theirs.tobsr((len(elements),) * 2)
        option = tsolve.AMG(motions.to(device), block_size=len(elements))
    np.random.seed(0)  # PyAMG's estimates of spectral radii draw on it.
    oracle = pyamg.smoothed_aggregation_solver(theirs, B=None if motions is None else motions.numpy())
    oracle.solve(b.cpu().numpy(), tol=1e-8, accel="cg", maxiter=300, residuals=residuals)
    x, info = tsolve.solve_ex(A, b, method="cg", preconditioner=option)
    assert relative_residual(A, x, b) <= 1e-8 and info.iterations <= 1.5 * (len(residuals) - 1)


def steps(A, preconditioner="amg", **options):
    b = torch.randn(A.shape[-1], dtype=A.dtype, generator=torch.Generator().manual_seed(1)).to(A.device)
    _, info = tsolve.solve_ex(A, b, **{"method": "cg", "preconditioner": preconditioner, **options})
    assert info.converged.all()
    return int(info.iterations.max())


def test_iterations_hardly_grow_with_the_grid(device):
    assert steps(sparse(poisson(400), device=device)) <= steps(sparse(poisson(50), device=device)) + 3


def test_the_near_nullspace_takes_effect(device):
    A, motions = tsolve.gallery.elasticity((160, 10), device=device), rigid_motions((160, 10)).to(device)
    assert steps(A, tsolve.AMG(motions, 2)) < 0.6 * steps(A, tsolve.AMG(block_size=2)) < 0.6 * steps(A)
    scales = tsolve.diags(torch.randn(3600, dtype=A.dtype).mul(2).exp().to(device))
    scaled = scales @ sparse(poisson(60), device=device) @ scales
    assert steps(scaled, tsolve.AMG(1 / scales.values)) <= 14 < 0.5 * steps(scaled)


@pytest.mark.parametrize("shape", [(160, 10), (40, 5, 5)])
def test_coordinates_give_the_rigid_motions_in_any_units(shape, device):
    A, points = tsolve.gallery.elasticity(shape, device=device), nodes_of(shape).to(device)
    expected = steps(A, tsolve.AMG(rigid_motions(shape).to(device), len(shape)))
    for placed in (points, 1e-9 * points.float().requires_grad_(), 1e13 + points.double()):
        assert abs(steps(A, tsolve.AMG(coordinates=placed)) - expected) <= 1


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "coordinates must be a dense torch tensor", {"coordinates": np.ones((12, 2))}),
        (TypeError, "must be real", {"coordinates": torch.ones(12, 2) * 1j}),
        (ValueError, r"shape \(nodes, 2\) or \(nodes, 3\)", {"coordinates": torch.ones(24)}),
        (ValueError, "give them alone", {"coordinates": torch.ones(12, 2), "block_size": 3}),
        (ValueError, "give them alone", {"coordinates": torch.ones(12, 2), "near_nullspace": torch.ones(24)}),
        (ValueError, "do not fit the 24 unknowns", {"coordinates": torch.ones(16, 2)}),
        (ValueError, "non-finite", {"coordinates": torch.full((12, 2), torch.nan)}),
    ],
)
def test_coordinates_that_do_not_fit_are_refused(error, message, options):
    with pytest.raises(error, match=message):
        steps(tsolve.gallery.elasticity((3, 3)), tsolve.AMG(**options))


@pytest.mark.parametrize("ratio", [1e-1, 1e-2, 1e-6])
@pytest.mark.parametrize(("side", "is_weak"), [(120, (0, 1)), (24, (1, 0, 1)), (24, (0, 0, 1))])
def test_anisotropy_on_bilinear_and_trilinear_elements(side, is_weak, ratio, device):
    assert steps(sparse(on_bricks(side, ratio ** np.array(is_weak)), device=device)) <= 45


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_stretched_elements_in_a_batch_with_unknowns_of_either_sign(dtype, device):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], 6400)
    matrix = sp.csr_array(sp.diags_array(signs) @ on_bricks(80, (1e-3, 1)) @ sp.diags_array(signs))
    A = tsolve.as_sparse(matrix).to(device, dtype)
    batch = A.with_values(A.values * torch.tensor([[1], [-300]], device=device))
    assert steps(batch, tsolve.AMG(torch.tensor(signs, device=device)), rtol=1e-4) <= 20


def test_dependent_vectors_and_vectors_without_blocks_do_no_harm(device):
    A, ones = sparse(poisson(40), device=device), torch.ones(1600, 1, device=device)
    assert steps(A, tsolve.AMG(torch.cat((ones, 2 * ones, 0 * ones, ones.cumsum(0)), 1))) <= steps(A) + 1


@pytest.mark.parametrize(
    "matrix",
    [arrow(5000), power_law(5000), sp.diags_array(np.arange(1.0, 1000)), tridiagonal(20_000), sp.csr_array([[2.0]])],
    ids=["arrow", "power law", "diagonal", "chain", "one row"],
)
def test_graphs_that_are_no_grids_keep_a_small_hierarchy(matrix, device):
    A = sparse(matrix, device=device)
    assert steps(A) < 25
    ways = derived.once(pytest.fail, A.pattern._structure, key=(Multigrid, None))[A.dtype].plan.ways
    assert sum(way.applied.extended.entries + way.coarse.pattern.entries for way in ways) < 12 * A.pattern.nnz


def test_fixed_rows_and_a_contrast_of_a_billion(device):
    kappa = torch.full((120, 120), 1e-9, dtype=torch.float64, device=device)
    kappa[:, :10] = kappa[::20] = kappa[1::20] = 1
    A = tsolve.gallery.poisson((120, 120), kappa)
    A, _ = tsolve.dirichlet(A, A.diagonal(), torch.arange(0, 14400, 97, device=device))
    assert steps(A) < 30


def bilinear(kappa):
    """Diffusion on square elements with a conductivity each, held along one side."""
    element = (np.kron([[1, -1], [-1, 1]], [[2, 1], [1, 2]]) + np.kron([[2, 1], [1, 2]], [[1, -1], [-1, 1]])) / 6
    side = len(kappa) + 1
    corners = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1) + np.array([0, 1, side, side + 1])
    places = corners.repeat(4, 1).ravel(), np.tile(corners, 4).ravel()
    return sp.csr_array(((kappa.reshape(-1, 1, 1) * element).ravel(), places))[side:, side:]


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize("contrast", [1e-6, 1e4, 1e6])
def test_scattered_inclusions_of_high_contrast(contrast, device):
    cells = np.where(np.random.default_rng(0).random((40, 40)) < 0.3, contrast, 1)
    assert steps(sparse(bilinear(np.kron(cells, np.ones((4, 4)))), device=device), rtol=1e-6) <= 30


def test_stiff_inclusions_in_an_elastic_body(device):
    cells = torch.where(torch.rand(5, 5, 5) < 0.3, 1e4, 1).double()
    A = tsolve.gallery.elasticity((15, 15, 15), torch.kron(cells, torch.ones(3, 3, 3)), device=device)
    assert steps(A, tsolve.AMG(coordinates=nodes_of((15, 15, 15)).to(device))) <= 55


@pytest.fixture
def precisions(monkeypatch):
    """That of each cycle that is made. Even a small matrix may have single."""
    dtypes, make = [], Cycle.__init__
    monkeypatch.setattr(precision, "_FEWEST_ENTRIES", 0)
    monkeypatch.setattr(Cycle, "__init__", lambda *a, **k: dtypes.append(a[5]) or make(*a, **k))
    return dtypes


@pytest.mark.parametrize("scale", [1.0, 1e-120])
def test_single_precision_costs_no_steps_and_no_accuracy(scale, precisions, monkeypatch, device):
    A = on_own_pattern(poisson(70), device)
    expected = scale * random_like(A, 4900)
    options = {"method": "cg", "preconditioner": "amg", "rtol": 1e-13}
    x, info = tsolve.solve_ex(A, A @ expected, **options)
    assert_near(x / scale, expected / scale, 1e-10)
    monkeypatch.setattr(precision, "_MOST_CONDITION", 0)
    in_double = tsolve.solve_ex(on_own_pattern(poisson(70), device), A @ expected, **options)[1]
    assert precisions == [torch.float32, torch.float64] and info.iterations <= in_double.iterations + 1


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
def test_other_methods_and_a_nearly_floating_inclusion_keep_double_precision(precisions, device):
    for method in ("gmres", "minres", "bicgstab"):
        steps(on_own_pattern(poisson(40), device), method=method)
    kappa = np.ones((40, 40))
    kappa[10:30, 10:30] = 1e11
    assert steps(on_own_pattern(bilinear(kappa), device), rtol=1e-2) < 20
    assert precisions == [torch.float64] * 4


@pytest.mark.parametrize(("penalty", "dtype"), [(1e30, torch.float32), (1e100, torch.float64)])
def test_so_does_an_extreme_penalty_on_a_known_pattern(penalty, dtype, precisions, device):
    A = on_own_pattern(poisson(40), device)
    first, is_held = steps(A), (A.pattern.rows == A.pattern.cols) & (A.pattern.rows < 40)
    assert steps(A.with_values(A.values.masked_fill(is_held, penalty))) <= 2 * first and precisions[-1] == dtype


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], levels.build
    monkeypatch.setattr(levels, "build", lambda *a: calls.append(None) or build(*a))
    return calls


def on_own_pattern(matrix, device):
    A = sparse(matrix, device=device)
    return tsolve.SparseMatrix(tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.shape), A.values)


def test_values_that_drift_are_refreshed_on_the_same_aggregates(builds, device):
    A, log_kappa = on_own_pattern(poisson(100), device), torch.zeros(100, 100, dtype=torch.float64)
    first = steps(A)
    for _ in range(5):
        log_kappa += 0.2 * torch.randn_like(log_kappa)
        moved = A.with_values(tsolve.gallery.poisson((100, 100), 1e3 * log_kappa.exp()).coalesce().values.to(device))
        assert steps(moved) <= first + 4
    assert len(builds) == 1 and steps(A) == first


def test_aggregates_that_have_begun_to_hurt_are_rebuilt_at_once(builds, device):
    A = on_own_pattern(anisotropic(100, 1, 1e-3), device)
    turned, first = A.with_values(sparse(anisotropic(100, 1e-3, 1), device=device).values), steps(A)
    assert steps(turned) < 3.5 * first and len(builds) == 2
    assert steps(turned) <= first + 2 and len(builds) == 2


def test_deterministic_mode_forgets_earlier_values(device):
    A, fresh = (on_own_pattern(poisson(40), device) for _ in range(2))
    b = random_like(A, 1600)
    steps(A.with_values(sparse(anisotropic(40, 1, 0.1), device=device).values))
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(*(tsolve.solve(matrix, b, preconditioner="amg") for matrix in (A, fresh)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_near_nullspace_that_changes_in_place_is_noticed(builds, device):
    A, vectors = on_own_pattern(poisson(40), device), torch.ones(1600, dtype=torch.float64, device=device)
    good = steps(A, tsolve.AMG(vectors))
    assert steps(A, tsolve.AMG(vectors.clone())) == good and len(builds) == 1
    vectors[::2] = -1
    assert steps(A, tsolve.AMG(vectors)) > 2 * good


def test_nodes_that_move_keep_their_aggregates(monkeypatch, device):
    A, points = on_own_pattern(tsolve.gallery.elasticity((80, 8)).to_scipy(), device), nodes_of((80, 8)).to(device)
    good = steps(on_own_pattern(A.to_scipy(), device), tsolve.AMG(coordinates=points))
    assert steps(A, tsolve.AMG(coordinates=points[torch.randperm(len(points))])) > 1.5 * good
    monkeypatch.setattr(levels, "coarsen", pytest.fail)
    assert steps(A, tsolve.AMG(coordinates=points)) <= good + 8


@pytest.mark.parametrize("preconditioner", ["amg", "ic0", "ilu0", tsolve.BlockJacobi(4)], ids=str)
def test_what_is_kept_dies_with_the_pattern(preconditioner, device):
    A = on_own_pattern(poisson(40), device)
    steps(A, preconditioner)
    watched = [weakref.ref(t) for t in (A.values, A.pattern._structure.by_rows)]
    gc.disable()
    try:
        del A
        assert all(reference() is None for reference in watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("side", [12, 60])
@pytest.mark.parametrize("noise", [1e-13, 1e-10])
def test_noise_in_the_null_space_is_not_amplified(side, noise, device):
    A = on_own_pattern(graph_laplacian(side, True), device)
    b = random_like(A, side**2)
    x, info = tsolve.solve_ex(A, b - b.mean() + noise, method="cg", preconditioner="amg")
    assert info.converged and info.iterations < 15 and x.abs().max() < 1e3


def test_nor_is_it_by_aggregates_from_a_nonsingular_matrix(device):
    A = on_own_pattern(graph_laplacian(60, True), device)
    b = random_like(A, 3600)
    steps(A.with_values(sparse(poisson(60), device=device).values))
    x, info = tsolve.solve_ex(A, b - b.mean() + 1e-10, method="cg", preconditioner="amg")
    assert info.converged and info.iterations < 35 and x.abs().max() < 1e3


def test_a_fixed_budget_does_not_depend_on_earlier_values(device):
    A, fresh = (on_own_pattern(poisson(40), device) for _ in range(2))
    steps(A.with_values(sparse(poisson(40, shift=1000), device=device).values))
    b, options = random_like(A, 1600), {"preconditioner": "amg", "rtol": 0, "max_iterations": 8}
    assert torch.equal(tsolve.solve(A, b, **options), tsolve.solve(fresh, b, **options))


def test_a_run_that_failed_sets_no_standard_for_later_ones(device):
    A = on_own_pattern(poisson(100), device)
    swamped = A.with_values(A.values.where(A.pattern.rows != A.pattern.cols, 1e-3 * random_like(A, A.pattern.nnz)))
    options = {"method": "gmres", "preconditioner": "amg", "max_iterations": 300}
    assert not tsolve.solve_ex(swamped, random_like(A, 10_000), **options)[1].converged
    steps(turned := A.with_values(sparse(anisotropic(100, 1e-3, 1), device=device).values), method="gmres")
    assert steps(turned, method="gmres") < 20


def test_a_solver_outlives_a_rebuild_that_was_interrupted(monkeypatch, device):
    def interrupt(*_):
        raise KeyboardInterrupt

    A = on_own_pattern(anisotropic(40, 1, 1e-3), device)
    steps(A)
    turned, b = A.with_values(sparse(anisotropic(40, 1e-3, 1), device=device).values), random_like(A, 1600)
    solver = tsolve.Solver(turned, preconditioner="amg")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(levels, "build", interrupt)
        solver.solve(b)
    assert relative_residual(turned, solver.solve(b), b) <= 1e-8


def test_a_large_singular_system_converges_in_single_precision(device):
    A = sparse(graph_laplacian(300, True), torch.float32, device)
    b = random_like(A, 90_000)
    _, info = tsolve.solve_ex(A, b - b.mean() + 1e-7, method="cg", preconditioner="amg", rtol=5e-5)
    assert info.residual <= 5e-5 and info.iterations < 10
