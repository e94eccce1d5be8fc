"""Each kind of pattern gets the storage that suits it, and no kind blows up."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import arrow, assert_near, in_blocks, poisson, power_law, random_like, relative_residual, sparse

import tsolve


def nearly_in_blocks(change):
    """The same number of entries in each row, but one run of them is out of place."""
    matrix = in_blocks(poisson(12), 3).sorted_indices()
    matrix.indices[matrix.indptr[change[0] + 1] - 3 : matrix.indptr[change[0] + 1]] += change[1]
    return matrix


STORAGE = {
    "stencil": (lambda: poisson(40, shift=0.1), "sliced ELL"),
    "full row": (lambda: arrow(20_000), "load-balanced CSR"),
    "power law": (lambda: power_law(20_000), "load-balanced CSR"),
    "blocks of 3": (lambda: in_blocks(poisson(12), 3), "BSR 3×3"),
    "blocks of 8": (lambda: in_blocks(poisson(6), 8), "BSR 4×4"),
    "a run in another block": (lambda: nearly_in_blocks((4, [3, 3, 3])), "sliced ELL"),
    "a run across two blocks": (lambda: nearly_in_blocks((0, [0, 0, 1])), "sliced ELL"),
}


@pytest.mark.parametrize("kind", STORAGE)
def test_the_choice_is_shown_and_gives_right_results(kind, device):
    make, storage = STORAGE[kind]
    matrix = sp.csr_array(make())
    A = sparse(matrix, device=device)
    storage = "load-balanced CSR" if device.type == "cpu" and storage == "sliced ELL" else storage
    assert f"shape={matrix.shape}, nnz={matrix.nnz}" in repr(A) and f"storage='{storage}'" in repr(A)
    b = random_like(A, A.shape[0], 2)
    assert_near((A @ b).cpu(), torch.tensor(matrix @ b.cpu().numpy()), 1e-13)
    assert (relative_residual(A, tsolve.solve(A, b, method="bicgstab"), b) <= 1e-8).all()


@pytest.mark.cuda
@pytest.mark.parametrize("make", [arrow, power_law])
def test_uneven_rows_take_memory_in_proportion_to_the_entries(make):
    A = sparse(make(200_000), device="cuda")
    b = random_like(A, A.shape[0])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tsolve.solve_triangular(A, A @ tsolve.solve(A, b), upper=False)
    assert torch.cuda.max_memory_allocated() - before < 100 * A.pattern.nnz


def test_columns_past_two_to_the_31(device):
    cols = torch.tensor([2**31 + 5, 7, 2**61], device=device)
    A = tsolve.SparseMatrix.from_coo(
        torch.tensor([1, 1, 0], device=device), cols, torch.ones(3, device=device), (8, 2**62)
    )
    assert A.coalesce().pattern.cols.tolist() == [2**61, 7, 2**31 + 5]
    assert A.diagonal(6).tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(A.to_scipy().indices, [2**61, 7, 2**31 + 5])


def test_printing_a_huge_matrix_does_not_analyse_it(device):
    at = torch.tensor([5, 2**39], device=device)
    assert "storage=None" in repr(tsolve.SparseMatrix.from_coo(at, at, torch.ones(2, device=device), (2**40, 2**40)))
    A = tsolve.eye(2**22, device=device)
    A @ A.values
    assert "storage='" in repr(A)


@pytest.mark.cuda
@pytest.mark.parametrize("operation", ["tril", "sampled"])
def test_a_pattern_may_be_dropped_while_another_stream_still_needs_it(operation):
    source = sparse(poisson(150), device="cuda")
    shuffle, u = torch.randperm(source.pattern.nnz).cuda(), random_like(source, 150**2, 16)
    pattern = tsolve.Pattern(source.pattern.rows[shuffle], source.pattern.cols[shuffle], source.shape)

    def run():
        if operation == "tril":
            return tsolve.SparseMatrix(pattern, source.values).tril().values
        return tsolve.sampled_matmul(pattern, u, u.T).values

    expected = run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda._sleep(300_000_000)
        actual = run()
    pattern = None
    overwritten = [torch.zeros(2**16, dtype=torch.int32, device="cuda") for _ in range(200)]
    torch.cuda.synchronize()
    assert overwritten and torch.equal(actual, expected)
