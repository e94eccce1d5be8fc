"""The kernels for matrices of dense blocks, and the sweeps over their tiles, against dense torch."""

import pytest
import scipy.sparse as sp
import torch
from problems import assert_near

from tsolve._kernels import kernels_for, portable
from tsolve._kernels.blocks import Lumping, ProductPattern, tile_for, tiled
from tsolve._kernels.indexing import Csr, expand_starts
from tsolve._kernels.interface import GIVEN, RESULT
from tsolve._kernels.sweeps import Gather, Scatter, Update

REAL, COMPLEX = torch.float64, torch.complex128


@pytest.fixture(params=["own", "portable"])
def kernels(request, device):
    return kernels_for(device) if request.param == "own" else portable


def pattern(height, width, seed):
    """With an empty row and a full one."""
    graph = sp.random_array((height, width), density=0.1, rng=seed, format="lil")
    graph[1], graph[2] = 0, 1
    return sp.csr_array(graph).sorted_indices()


def indices(graph, device):
    csr = Csr(*(torch.tensor(array, dtype=torch.int32, device=device) for array in (graph.indptr, graph.indices)))
    return expand_starts(csr.starts, graph.nnz), csr


def dense(graph, values):
    (rows, cols), (systems, _, *block) = graph.tocoo().coords, values.shape
    whole = values.new_zeros(systems, *graph.shape, *block)
    whole[:, rows, cols] = values
    return whole.transpose(2, 3).flatten(3).flatten(1, 2)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((1, 1, 1), REAL), ((6, 3, 6), REAL), ((2, 2, 3), REAL), ((2, 2, 2), COMPLEX)]
)
def test_a_product_of_two(sizes, dtype, kernels, device):
    a, b = pattern(70, 90, 0), pattern(90, 150, 1)
    c = (a @ b).sorted_indices()
    left = torch.randn(2, a.nnz, *sizes[:2], dtype=dtype, device=device)
    right = torch.randn(2, b.nnz, *sizes[1:], dtype=dtype, device=device)
    operands = indices(a, device)[1], left, indices(b, device)[1], right
    product = kernels.multiply_blocks(ProductPattern(*indices(c, device)[::-1], 150, 150), *operands)
    assert_near(dense(c, product), dense(a, left) @ dense(b, right), 1e-14)


@pytest.mark.parametrize(("width", "density"), [(64, 0.1), (5000, 0.002), (100_000, 0.0001)])
def test_the_pattern_of_a_product(width, density):
    a, b = pattern(700, 900, 0), sp.random_array((900, width), density=density, rng=1, format="csr")
    rows, cols = kernels_for(torch.device("cpu")).PRODUCT_PATTERN(indices(a, "cpu")[1], indices(b, "cpu")[1], width)
    expected_rows, (_, expected_cols) = indices((a @ b).sorted_indices(), "cpu")
    assert torch.equal(rows.int(), expected_rows) and torch.equal(cols, expected_cols)


@pytest.mark.parametrize("dtype", [REAL, COMPLEX])
def test_a_product_of_many_short_rows(dtype, device):
    a, b = (sp.random_array((20_000, 20_000), density=2e-4, rng=seed, format="csr").sorted_indices() for seed in (0, 1))
    c, left, right = (a @ b).sorted_indices(), *(torch.randn(2, each.nnz, 1, 1, dtype=dtype) for each in (a, b))
    target = ProductPattern(*indices(c, device)[::-1], 20_000, int(c.count_nonzero(1).max()))
    operands = indices(a, device)[1], left.to(device), indices(b, device)[1], right.to(device)
    found = kernels_for(device).multiply_blocks(target, *operands)
    a.data, b.data = left[1].flatten().numpy(), right[1].flatten().numpy()
    assert_near(found[1].flatten().cpu(), torch.from_numpy((a @ b).sorted_indices().data), 1e-14)


@pytest.mark.parametrize(("size", "dtype"), [(1, REAL), (3, REAL), (2, COMPLEX)])
def test_a_product_with_a_vector(size, dtype, kernels, device):
    a = pattern(70, 90, 0)
    values, csr = torch.randn(2, a.nnz, size, size, dtype=dtype, device=device), indices(a, device)[1]
    x, whole = torch.randn(2, 90 * size, dtype=dtype, device=device), dense(a, values)
    assert_near(kernels.blocks_times(csr, values, x), (whole @ x[..., None])[..., 0], 1e-14)


@pytest.mark.parametrize(
    ("size", "lumps", "dtype"), [(1, False, REAL), (1, True, REAL), (1, True, COMPLEX), (3, False, REAL)]
)
def test_a_step_of_jacobi(size, lumps, dtype, kernels, device):
    """These are rows 5 to 74 of a square matrix."""
    a = (pattern(70, 90, 0) + sp.eye_array(70, 90, k=5)).sorted_indices()
    (rows, csr), own = indices(a, device), slice(5 * size, 75 * size)
    values = torch.randn(2, a.nnz, size, size, dtype=dtype, device=device)
    (diagonal, vector), A = torch.randn(2, 2, 90 * size, dtype=dtype, device=device), dense(a, values)
    diagonal[:, own], F = A[:, :, own].diagonal(0, 1, 2), A
    is_kept = (rows + 5 == csr.cols) | (torch.rand(a.nnz, device=device) < (0.5 if lumps else 1))
    places = (is_kept.cumsum(0) * is_kept - 1).int()
    if lumps:
        F = dense(a, values * is_kept[:, None, None])
        F[:, :, own] += torch.diag_embed(((A - F) @ vector[..., None])[..., 0] / vector[:, own])
    lumping = Lumping(places, int(is_kept.sum()), vector) if lumps else None
    roots, scales, step = kernels.relaxation(csr, values, diagonal, 5, 0.7, lumping)

    sizes = diagonal.abs().sqrt()
    D, of_F = ((M.abs() / sizes[:, None]).sum(-1) * sizes[:, own] for M in (A, F))
    assert_near(roots, D.sqrt(), 1e-14)
    assert_near(scales, D.rsqrt(), 1e-14)
    values[:, is_kept], values[:, ~is_kept] = step, 0
    assert_near(dense(a, values), torch.eye(90 * size, device=device)[own] - 0.7 * F / of_F[..., None], 1e-14)


@pytest.mark.parametrize(
    ("block", "dtype", "scratch"),
    [
        ((1, 1), REAL, torch.float32),
        ((3, 6), REAL, torch.float32),
        ((6, 3), REAL, REAL),
        ((2, 3), REAL, REAL),
        ((4, 2), COMPLEX, torch.complex64),
    ],
)
def test_sweeps_over_scaled_tiles(block, dtype, scratch, kernels, device):
    """The vectors are far outside the range of single precision, and one slot is empty."""
    nodes = 60 // block[0] * 3, 60 // block[1] * 3
    a, n, tile = pattern(*nodes, 0), 180, tile_for(*block)
    values, (rows, csr) = torch.randn(2, a.nnz, *block, dtype=dtype, device=device), indices(a, device)
    left, right, scales = 1 + torch.rand(3, 2, n, dtype=REAL, device=device)
    tiles = kernels.tile_blocks(rows, csr, values, left, right, tile, scratch)
    places = torch.randperm(n, dtype=torch.int32, device=device) - 1
    terms = {"factor": -2.0, "base": 0, "side": 0, "side_factor": 0.5}
    steps = [
        Gather(n, 0, GIVEN, places, scales),
        Update(n, n, 0, tiled(csr, block[0] // tile, block[1] // tile), tiles, tile, **terms),
        Scatter(n, RESULT, n, places, scales),
    ]
    r = 1e-100 * torch.randn(2, 3, n - 1, dtype=dtype, device=device)
    z, room = torch.empty_like(r), r.new_zeros(2, 3, 2 * n, dtype=scratch)
    kernels.run_sweeps(kernels.arrange_sweeps(steps, 2 * n, scratch, dtype), r, z, room)

    M = 1.5 * torch.eye(n, device=device) - 2 * left[:, :, None] * dense(a, values) * right[:, None]
    slots = places.argsort()[1:]
    M = (scales[:, :, None] * M * scales[:, None])[:, slots][:, :, slots]
    assert_near(1e100 * z, 1e100 * r @ M.mT, 20 * torch.finfo(scratch).eps)
