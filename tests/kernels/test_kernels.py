"""Each compiled kernel against its version in torch operations."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    DTYPES,
    HERMITIAN_ONLY,
    arrow,
    assert_near,
    dominant,
    in_blocks,
    poisson,
    power_law,
    random_like,
    relative_residual,
    sparse,
    tridiagonal,
)

import tsolve
from tsolve._kernels import kernels_for, portable
from tsolve._kernels.cuda.formats import resident
from tsolve._kernels.indexing import Csr, expand_starts
from tsolve._kernels.interface import Scaling, Step
from tsolve._kernels.profile import profile_of
from tsolve._sparse.indices import recent
from tsolve._sparse.indices.triangle import triangle_of

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


SHAPES = {
    "one row": lambda: sp.csr_array([[3.0]]),
    "part of a slice": lambda: dominant(21, hermitian=True),
    "ragged": lambda: dominant(333, hermitian=True, per_row=9),
    "long rows": lambda: arrow(2500),
    "power law": lambda: power_law(3000),
    "blocks": lambda: in_blocks(poisson(27, shift=0.5), 3),
    "several threads or blocks": lambda: poisson(90, shift=0.5),
}
every_shape = pytest.mark.parametrize("shape", SHAPES)


@pytest.fixture(autouse=True)
def three_threads():
    """An odd count, whatever the machine has, so that rows never divide evenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def near(actual, expected):
    assert_near(actual, expected, (2 if expected.element_size() == 2 else 100) * torch.finfo(expected.dtype).eps)


def csr_of(matrix, device, index_dtype=torch.int32):
    matrix = sp.csr_array(matrix).sorted_indices()
    return Csr(
        *(torch.tensor(indices, dtype=index_dtype, device=device) for indices in (matrix.indptr, matrix.indices))
    )


def normal(dtype, device, *shape):
    return torch.randn(shape, dtype=dtype).to(device)


RECTANGLES = {
    "uneven": lambda: sp.vstack(
        [sp.random_array((70, 90), density=0.1, rng=0), np.ones((1, 90)), sp.csr_array((2, 90))]
    ),
    "split rows": lambda: sp.vstack([sp.csr_array(arrow(1100))] * 2),
    "even": lambda: poisson(9)[:70],
    "one long row": lambda: np.ones((1, 20_000)),
    "wide band": lambda: sp.random_array((100, 40_000), density=1e-3, rng=0),
    "blocks": lambda: in_blocks(sp.random_array((30, 40), density=0.2, rng=0), 3),
}


def check_products(csr, width, dtype, columns, device):
    compiled, profile, entries = kernels_for(device), profile_of(csr), len(csr.cols)
    values, x, u = (normal(dtype, device, 2, *s) for s in [(entries,), (width, columns), (profile.height, columns)])
    shuffle, layout = torch.randperm(entries).to(csr.cols), compiled.arrange_for_products(profile)
    for order in (None, shuffle):
        near(
            *(k.product(own, dtype, x.shape)(values, order, x) for k, own in ((compiled, layout), (portable, profile)))
        )
    near(compiled.sampled_rows(layout, u, x), portable.sampled_rows(profile, u, x))
    rows = expand_starts(csr.starts, entries)
    near(*(k.sampled_product(rows[shuffle], csr.cols, u, x) for k in (compiled, portable)))


@every_dtype
@pytest.mark.parametrize("columns", [1, 3, 32, 70])
@pytest.mark.parametrize("shape", RECTANGLES)
def test_products(dtype, columns, shape, device):
    matrix = RECTANGLES[shape]()
    check_products(csr_of(matrix, device), matrix.shape[1], dtype, columns, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("shape", "columns"), [("uneven", 2), ("split rows", 1), ("split rows", 8), ("uneven", 512)])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.exhaustive
def test_products_in_half_precision_and_with_wide_indices(dtype, shape, columns, index_dtype, device):
    matrix = RECTANGLES[shape]()
    check_products(csr_of(matrix, device, index_dtype), matrix.shape[1], dtype, columns, device)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
@pytest.mark.exhaustive
def test_each_size_of_block(size, device):
    csr = csr_of(in_blocks(poisson(13), size), device)
    assert profile_of(csr).block == size
    check_products(csr, 169 * size, torch.float64, 1, device)
    check_matrix_kernels(csr, torch.float64, device, 1, 1)


@every_dtype
def test_sums_of_duplicates(dtype, device):
    starts, cols = csr_of(RECTANGLES["uneven"](), device)
    values, order = normal(dtype, device, 2, len(cols)), torch.randperm(len(cols)).to(cols)
    near(kernels_for(device).sum_runs(values, order, starts), portable.sum_runs(values, order, starts))


@every_dtype
@every_shape
@pytest.mark.parametrize(("upper", "systems", "columns"), [(False, 1, 1), (True, 2, 3), (False, 1, 43)])
def test_substitution(dtype, shape, upper, systems, columns, device, monkeypatch):
    if device.type == "cuda":  # test_on_chip.py has the other kernel, which most of these shapes would get.
        monkeypatch.setattr(kernels_for(device).schedule, "_single_block", None)
    matrix = sp.csr_array(SHAPES[shape]()).sorted_indices()
    values = torch.tensor(matrix.data).to(device, dtype) * (1 + 0.05 * normal(dtype, device, systems, matrix.nnz))
    triangle = triangle_of(csr_of(matrix, device), None, upper=upper, unit=False)
    b = normal(dtype, device, systems, matrix.shape[0], columns)
    (x, status), (expected, _) = (
        k.substitute(k.schedule(triangle), values, b) for k in (kernels_for(device), portable)
    )
    assert status.item() == 0
    near(x, expected)


@every_dtype
def test_the_sampled_product_of_sparse_matrices(dtype, device):
    u, v = csr_of(arrow(300)[:200], device), csr_of(sp.random_array((70, 300), density=0.1, rng=0), device)
    rows, cols = (
        t.flatten().int().to(device) for t in torch.meshgrid(torch.arange(200), torch.arange(70), indexing="ij")
    )
    operands = u, normal(dtype, device, 2, len(u.cols)), v, normal(dtype, device, 2, len(v.cols))
    actual, expected = (k.sampled_sparse_product(rows, cols, *operands) for k in (kernels_for(device), portable))
    near(actual, expected)


def packed_both_ways(csr, values, members=1):
    profile = profile_of(csr, members)
    return [
        (k, *k.pack(k.arrange(profile), values, test_symmetry=True)) for k in (kernels_for(values.device), portable)
    ]


@every_dtype
@pytest.mark.parametrize(("count", "n"), [(1, 40), (500, 1), (300, 3), (7, 33), (2, 200)])
def test_small_dense_inverses(count, n, dtype, device):
    matrices = (normal(dtype, device, count, n, n) / n + torch.eye(n, device=device).flip(0)) * 3
    matrices[-1, 0] *= count == 1
    inverses = kernels_for(device).invert(matrices)
    regular = count if count == 1 else count - 1
    torch.testing.assert_close(
        inverses[:regular], torch.stack([*map(torch.inverse, matrices[:regular])]), rtol=1e-2, atol=1e-4
    )
    assert count == 1 or not inverses[-1].isfinite().all()


def check_matrix_kernels(csr, dtype, device, systems, columns, members=1):
    n, values = (len(csr.starts) - 1) // members, normal(dtype, device, systems, len(csr.cols))
    systems *= members
    values[:, ::7] = 0
    (compiled, ours, statistics), (_, reference, expected_statistics) = packed_both_ways(csr, values, members)
    np.testing.assert_array_equal(statistics[:-1].cpu(), expected_statistics[:-1].cpu())
    np.testing.assert_allclose(statistics[-1].cpu(), expected_statistics[-1].cpu(), rtol=1e-12)  # The spread.
    near(ours.diagonal, reference.diagonal)

    b, x, correction = normal(dtype, device, 3, systems, columns, n)
    near(compiled.apply(ours, x), portable.apply(reference, x))
    scale = torch.full((systems,), 0.25, dtype=torch.float64, device=device)
    for operands, scaled in [
        ((None, None), None),
        ((x, None), None),
        ((None, correction), scale),
        ((x, correction), scale),
    ]:
        actual = compiled.residual(ours._replace(scale=scaled), 100 * b, *operands)
        expected = portable.residual(reference._replace(scale=scaled), 100 * b, *operands)
        near(actual.x, expected.x), near(actual.r, expected.r)
        np.testing.assert_allclose(actual.norms.cpu(), expected.norms.cpu(), rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@every_shape
def test_equilibrated_residuals(dtype, shape, device):
    csr = csr_of(SHAPES[shape](), device)
    n, values = len(csr.starts) - 1, normal(dtype, device, 2, len(csr.cols))
    (compiled, ours, _), (_, reference, _) = packed_both_ways(csr, values)
    rows, columns = 2.0 ** torch.randint(-9, 9, (2, 2, n), device=device).double()
    scaling, unit = Scaling(rows, columns, rows.new_tensor([2, 1e6])), rows.new_full((2, 3), 4)
    x, correction = normal(dtype, device, 2, 2, 3, n)
    b = portable.apply(reference, x)
    b[..., ::3] = 0  # The other rows are at their rounding floor.
    for step in (Step(), Step(x), Step(None, correction, unit), Step(x, correction, unit)):
        actual = compiled.equilibrated_residual(ours, scaling, b, step)
        expected = portable.equilibrated_residual(reference, scaling, b, step)
        near(actual.x, expected.x), assert_near(actual.r, expected.r, 1e-5)
        np.testing.assert_allclose(actual.norms.cpu(), expected.norms.cpu(), rtol=1e-5)


@every_dtype
@every_shape
@pytest.mark.parametrize(("systems", "columns"), [(1, 1), (3, 2)])
def test_packing_products_and_residuals(dtype, shape, systems, columns, device):
    check_matrix_kernels(csr_of(SHAPES[shape](), device), dtype, device, systems, columns)


@pytest.mark.parametrize("n", [45, 7000])
def test_packing_products_and_residuals_of_members_with_different_patterns(n, device):
    members = [arrow(n), sp.csr_array((n, n)), power_law(n), tridiagonal(n)]
    check_matrix_kernels(csr_of(sp.block_diag(members), device), torch.float64, device, 2, 3, len(members))


@pytest.mark.parametrize("index_dtype", [torch.int32, pytest.param(torch.int64, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("reach", [32_735, 32_767, 32_768])
def test_offsets_at_the_edge_of_two_bytes(index_dtype, reach, device):
    matrix = sp.diags_array([1.0, 1.0, 1.0], offsets=[-reach, 0, reach], shape=(32_800, 32_800))
    check_matrix_kernels(csr_of(matrix, device, index_dtype), torch.float64, device, 1, 1)
    check_products(csr_of(matrix, device, index_dtype), 32_800, torch.float64, 1, device)


def test_the_statistics_count_rows_that_are_not_finite(device):
    values = torch.tensor([[1, torch.nan, 0, -torch.inf, -8]], device=device)
    for _, _, statistics in packed_both_ways(csr_of(sp.eye_array(5), device), values):
        assert statistics.flatten().tolist() == [2, 1 + 4, 2, 0, 1, 2, 1, 8]


def both_loops(A, b, method, jacobi, **options):
    """A callable preconditioner selects steps that the host runs."""
    diagonal = torch.as_tensor(A.to_scipy().diagonal(), device=A.device)
    divisor = (diagonal.abs() if method in HERMITIAN_ONLY else diagonal) if jacobi else 1
    choices = "jacobi" if jacobi else None, lambda r: r / divisor
    return [tsolve.solve_ex(A, b, method=method, preconditioner=choice, **options) for choice in choices]


every_loop = pytest.mark.parametrize("method", ["cg", "bicgstab", "minres", "gmres"])
plain_and_jacobi = pytest.mark.parametrize("jacobi", [False, True], ids=["plain", "jacobi"])


def loop_problem(shape, method, dtype, device):
    A = sparse(SHAPES[shape](), dtype, device)
    rows, cols = A.pattern.rows, A.pattern.cols
    twist = (rows - cols).sign() * (0.2j if dtype.is_complex else 0)
    return A.with_values(A.values * (1 + twist + (0 if method in HERMITIAN_ONLY else 0.2 * (rows > cols))).to(dtype))


@every_loop
@plain_and_jacobi
@every_dtype
@pytest.mark.parametrize(("shape", "columns"), [("ragged", 4), ("long rows", 1), ("several threads or blocks", 1)])
def test_loops_take_the_same_steps(method, jacobi, dtype, shape, columns, device):
    A = loop_problem(shape, method, dtype, device)
    (x, info), (expected, _) = both_loops(
        A, random_like(A, A.shape[0], columns), method, jacobi, rtol=0, max_iterations=3
    )
    assert_near(x, expected, 2000 * torch.finfo(dtype).eps)
    assert (info.iterations == 3).all() and (info.residual > 2 * torch.finfo(dtype).eps).all()


@every_loop
@pytest.mark.parametrize(
    ("shape", "columns", "dtype"),
    [
        ("several threads or blocks", 7, torch.float32),
        ("several threads or blocks", 3, torch.float64),
        pytest.param("power law", 3, torch.complex64, marks=pytest.mark.exhaustive),
        pytest.param("blocks", 2, torch.complex128, marks=pytest.mark.exhaustive),
    ],
)
def test_columns_that_share_a_pass_each_stop_on_their_own(method, shape, columns, dtype, device, monkeypatch):
    monkeypatch.setattr(resident, "shared_bytes", lambda _: 0)  # On the chip, the columns would not share.
    monkeypatch.setattr(recent, "_recent", ())
    A = loop_problem(shape, method, dtype, device)
    b, kernels = random_like(A, A.shape[0], columns), kernels_for(device)
    b[:, 1] *= 0.05
    options = {"rtol": 0, "atol": 1.0}  # Few steps, since BiCGSTAB amplifies any difference in rounding.
    monkeypatch.setattr(kernels, "LOOPS", kernels.LOOPS._replace(steps_per_launch=lambda *_: 3))
    (x, info), (expected, its_info) = both_loops(A, b, method, True, **options)
    assert info.converged.all() and torch.equal(info.iterations, its_info.iterations)
    assert 0 < info.iterations[1] < info.iterations[0]
    for column in range(columns):
        assert_near(x[:, column], expected[:, column], 1e-3)

    b[3, 0] = torch.nan
    beside_nan, info = tsolve.solve_ex(A, b, method=method)
    assert info.converged.tolist() == [False] + [True] * (columns - 1)
    assert (relative_residual(A, beside_nan[:, 1:], b[:, 1:]) < 1.1e-5).all()


@every_loop
@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
def test_a_crowd_of_small_systems_each_stop_on_their_own(method, preconditioner, device):
    A = loop_problem("part of a slice", method, torch.float64, device)
    shifts = torch.logspace(0, 9, 301, dtype=A.dtype, device=device)[:, None] * (A.pattern.rows == A.pattern.cols)
    batch, b = A.with_values(A.values + shifts), random_like(A, 301, 21, 2)
    batch.values[5, 0] = torch.nan
    x, info = tsolve.solve_ex(batch, b, method=method, preconditioner=preconditioner)
    assert (~info.converged).nonzero().tolist() == [[5, 0], [5, 1]]
    assert info.iterations[0].min() > info.iterations[-1].max() + 1
    for member in (0, 4, 6, 150, 300):
        alone, its_info = tsolve.solve_ex(
            A.with_values(batch.values[member]), b[member], method=method, preconditioner=preconditioner
        )
        assert_near(x[member], alone, 1e-10)
        assert torch.equal(info.iterations[member], its_info.iterations)


@every_loop
@plain_and_jacobi
def test_loops_stop_at_the_same_step(method, jacobi, device):
    A = loop_problem("ragged", method, torch.float64, device)
    (_, info), (_, expected) = both_loops(A, random_like(A, 333, 3), method, jacobi)
    assert info.converged.all() and torch.equal(info.iterations, expected.iterations)


@every_loop
@plain_and_jacobi
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_loop_resumes_where_it_was_suspended(method, jacobi, dtype, device, monkeypatch):
    A = loop_problem("several threads or blocks", method, dtype, device)
    b, options = random_like(A, A.shape[0]), {"rtol": 0, "max_iterations": 7}
    options |= {"method": method, "preconditioner": "jacobi" if jacobi else None}
    whole, kernels = tsolve.solve(A, b, **options), kernels_for(device)
    monkeypatch.setattr(kernels, "LOOPS", kernels.LOOPS._replace(steps_per_launch=lambda *_: 3))
    assert_near(tsolve.solve(A, b, **options), whole, 4 * torch.finfo(dtype).eps)


@every_loop
@pytest.mark.parametrize("systems", [2, 300])
def test_a_batch_gives_what_its_members_give(method, systems, device):
    A = loop_problem("several threads or blocks" if systems == 2 else "part of a slice", method, torch.float64, device)
    shifts = torch.linspace(0, 30, systems, dtype=A.dtype, device=device)[:, None] * (A.pattern.rows == A.pattern.cols)
    batch, b = A.with_values(A.values + shifts), random_like(A, systems, A.shape[0])
    x, info = tsolve.solve_ex(batch, b, method=method)
    for member in (0, systems - 1):
        alone, its_info = tsolve.solve_ex(A.with_values(batch.values[member]), b[member], method=method)
        # A team of another size sums in another order, which BiCGSTAB amplifies up to its tolerance.
        assert_near(x[member], alone)
        assert int(info.iterations[member]) == pytest.approx(int(its_info.iterations), rel=0.15)
    assert info.iterations[0] > info.iterations[-1]


@pytest.mark.cuda
@every_loop
@plain_and_jacobi
def test_loops_on_a_matrix_beyond_the_cache_and_beyond_two_byte_offsets(method, jacobi):
    A = tsolve.gallery.poisson((40, 200, 200), 1 + torch.rand(40, 200, 200, dtype=torch.float64, device="cuda"))
    (x, _), (expected, _) = both_loops(A, random_like(A, A.shape[0]), method, jacobi, rtol=0, max_iterations=4)
    assert_near(x, expected, 1e-10)
