"""Finite-element assembly and Dirichlet conditions."""

import pytest
import torch
from modes import assert_trees_close
from problems import DTYPES, assert_near, dense, random_like
from scattered import scattered
from test_derivative_modes import MODES
from torch.autograd import gradcheck, gradgradcheck

import tsolve


def system(shape=(6, 6), outer=(), dtype=torch.float64, device="cpu", index_dtype=torch.int64):
    """Well conditioned and nonsymmetric, with duplicates."""
    A, _ = scattered(shape, outer, dtype, device, index_dtype)
    n, count = shape[-1], A.pattern._count
    steps = torch.arange(count * n, dtype=index_dtype, device=device)
    members = torch.cat((A.pattern.members, steps // n)) if len(shape) > 2 else None
    rows, cols = (torch.cat((indices, steps % n)) for indices in (A.pattern.rows, A.pattern.cols))
    values = torch.cat((A.values, A.values.new_full((*outer, count * n), 9)), -1)
    return tsolve.SparseMatrix(tsolve.Pattern(rows, cols, shape, members), values)


def by_replacing_rows(a, b, mask, g):
    """The textbook way, which loses symmetry. b and g are columns."""
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return torch.linalg.inv(torch.where(mask[..., None], identity, a)) @ torch.where(mask[..., None], g, b)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_element_matrices_add_up(index_dtype, device):
    dofs = torch.tensor([[0, 2], [2, 1]], dtype=index_dtype, device=device)
    elements = torch.arange(1.0, 9, device=device).view(2, 2, 2)
    A = tsolve.SparseMatrix(tsolve.Pattern.from_elements(dofs, 3), elements.flatten())
    assert A.to_dense().tolist() == [[1, 0, 2], [0, 8, 7], [3, 6, 9]] and A.pattern.rows.dtype == index_dtype
    dofs.data[0, 0] = 1
    assert tsolve.Pattern.from_elements(dofs, 3).rows.tolist() == [1, 1, 2, 2, 2, 2, 1, 1]
    assert tsolve.Pattern.from_elements(dofs[:0], 3).nnz == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_the_solution_and_its_gradients(layout, index_dtype, dtype, device):
    A = system(dtype=dtype, device=device, index_dtype=index_dtype)
    leaves = A.values.requires_grad_(), random_like(A, 6, 2).requires_grad_(), random_like(A, 3, 2).requires_grad_()
    fixed, (_, b, values) = torch.tensor([4, 1, 4], dtype=index_dtype, device=device), leaves
    M, rhs = tsolve.dirichlet(A if layout == "coo" else A.to_torch(), b, fixed, values)
    g = torch.zeros_like(b).index_copy(0, fixed[1:].long(), values[1:])
    x, expected = tsolve.solve(M, rhs), by_replacing_rows(dense(A.pattern, A.values), b, g[:, 0] != 0, g)
    assert_near(x, expected, 1e-4)
    assert M.pattern.rows.dtype == index_dtype
    for pair in zip(*(torch.autograd.grad(y, leaves, b.detach()) for y in (x, expected)), strict=True):
        assert_near(*pair, 1e-4)


def test_every_way_to_give_the_conditions(device):
    A, mask = system(device=device), torch.tensor([0, 1, 0, 0, 1, 0], dtype=torch.bool, device=device)
    b, field = random_like(A, 6), torch.where(mask, 2.0, torch.nan).double()
    expected = by_replacing_rows(A.to_dense(), b[:, None], mask, 2)[:, 0]
    for fixed in (mask, mask.tolist(), mask.cpu().numpy(), [1, 4], range(1, 6, 3), mask.nonzero()[:, 0]):
        for values in (2, field[1], field[mask]):
            M, rhs = tsolve.dirichlet(A, b, fixed, values)
            assert_near(torch.linalg.solve(M.to_dense(), rhs), expected)
    assert_near(tsolve.solve(*tsolve.dirichlet(A, b, mask, field)), expected)
    assert_near(tsolve.solve(*tsolve.dirichlet(A, b, mask, 2j))[mask], 1j * field[mask])
    M, rhs = tsolve.dirichlet(A, b, [])
    assert_trees_close((M.to_dense(), rhs), (A.to_dense(), b))
    M, rhs = tsolve.dirichlet(tsolve.eye(0, dtype=b.dtype, device=device), b[:0], [])
    assert M.shape == (0, 0) and rhs.shape == (0,)


@pytest.mark.parametrize(
    ("outer", "batch", "of_b", "of_mask", "of_values"),
    [
        ((3,), (), (6,), (), (6,)),
        ((3,), (), (3, 6), (3,), (3, 6)),
        ((), (), (3, 6, 2), (3,), (6,)),
        ((), (3,), (6, 2), (), (3, 6, 2)),
        ((2,), (3,), (2, 3, 6), (2, 1), (3, 6)),
        ((), (3, 1), (4, 6, 2), (4,), (6, 1)),
    ],
)
def test_batches(outer, batch, of_b, of_mask, of_values, device):
    A = system((*batch, 6, 6), outer, device=device)
    b, values, mask = random_like(A, *of_b), random_like(A, *of_values), random_like(A, *of_mask, 6) > 0.3
    is_vector = b.ndim == 1 or b.shape == A.shape[:-1]
    columns = [t.unsqueeze(-1) if is_vector or t.ndim == 1 else t for t in (b, values)]
    expected = by_replacing_rows(A.to_dense(), columns[0], mask, columns[1])
    M, rhs = tsolve.dirichlet(A, b, mask, values)
    assert_near(torch.linalg.solve(M.to_dense(), rhs), expected.squeeze(-1) if is_vector else expected)


@pytest.mark.parametrize("scale", [1, -1, 1e-30, 1e30])
def test_symmetry_definiteness_and_scale_survive_a_missing_diagonal_entry(scale, device):
    spring = scale * torch.tensor([[3.0, -1], [-1, 2]], device=device)
    A = tsolve.SparseMatrix(tsolve.Pattern.from_elements(torch.tensor([[0, 1]], device=device), 3), spring.flatten())
    M, rhs = tsolve.dirichlet(A, torch.zeros(3, device=device), [0, 2], 4.0)
    scaled = M.to_dense() / scale
    assert torch.equal(scaled, scaled.diag().diag()) and scaled.diag()[:2].tolist() == pytest.approx([3, 2])
    assert 2 <= scaled[2, 2] <= 4 and tsolve.solve(M, rhs).tolist() == pytest.approx([4, 2, 4])


def test_a_matrix_without_entries(device):
    nothing = tsolve.as_sparse(torch.zeros(2, 2, device=device))
    assert tsolve.solve(*tsolve.dirichlet(nothing, nothing.values.new_ones(2), [0, 1], 3)).tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(dtype, device):
    A, _ = scattered((2, 4, 4), dtype=dtype, device=device)
    assert (A.diagonal()[:, [0, 2]] == 0).any(), "a fixed row should lack its diagonal entry"

    def function(entries, b, values):
        M, rhs = tsolve.dirichlet(A.with_values(entries), b, [2, 0, 2], values)
        return M.values, rhs

    inputs = [t.requires_grad_() for t in (A.values, random_like(A, 4, 3), random_like(A, 3))]
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode(mode, dtype, device):
    A, fixed = system((3, 3), dtype=dtype, device=device), torch.tensor([1], device=device)

    def ours(theta, b):
        return tsolve.solve(*tsolve.dirichlet(A.with_values(A.values + theta), b, fixed, theta[:1] ** 2), rtol=1e-13)

    def theirs(theta, b):
        mask = torch.arange(3, device=device) == 1
        return by_replacing_rows(dense(A.pattern, A.values + theta), b, mask, theta[:1] ** 2)

    inputs = random_like(A, A.pattern.nnz) / 2, random_like(A, 3, 2)
    assert_trees_close(mode(ours, *inputs), mode(theirs, *inputs))


def test_values_may_be_a_list(device):
    A, b = 2 * tsolve.eye(3, device=device), torch.ones(3, device=device)
    assert tsolve.dirichlet(A, b, [0, 2], [1.5, 4])[1].tolist() == [3, 1, 8]
