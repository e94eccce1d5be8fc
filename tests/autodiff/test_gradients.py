"""Gradients that other libraries get wrong, each against a value worked out by hand or by dense autograd."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import GENERAL, METHODS, assert_near, dense, dominant, random_like, sparse, suited_to, tridiagonal
from torch.utils.checkpoint import checkpoint

import tsolve
from tsolve._sparse.indices.structure import Structure

every_method = pytest.mark.parametrize("method", METHODS)
every_general_method = pytest.mark.parametrize("method", GENERAL)


def leaf(data, device):
    return torch.tensor(data, dtype=torch.float64, device=device, requires_grad=True)


def backward_through_sum(A, method, device):
    b = leaf([1.0, 1.0], device)
    x = tsolve.solve(A, b, method=method)
    x.sum().backward()
    assert x.tolist() == pytest.approx([3 / 8, 1 / 4]) and b.grad.tolist() == pytest.approx([1 / 2, 1 / 8])


@every_general_method
@pytest.mark.parametrize(
    ("rows", "cols", "values", "expected"),
    [
        ([0, 0, 1], [0, 1, 1], [2.0, 1, 4], [-3 / 16, -1 / 8, -1 / 32]),
        ([0, 0, 1, 0], [0, 1, 1, 0], [1.5, 1, 4, 0.5], [-3 / 16, -1 / 8, -1 / 32, -3 / 16]),
        ([0, 1, 0, 1], [0, 0, 1, 1], [2.0, 0, 1, 4], [-3 / 16, -3 / 64, -1 / 8, -1 / 32]),
    ],
    ids=["nonsymmetric", "duplicate", "stored zero"],
)
@pytest.mark.parametrize("through_torch", [False, True])
def test_gradients_of_coordinates(method, rows, cols, values, expected, through_torch, device):
    indices, values = torch.tensor([rows, cols], device=device), leaf(values, device)
    if through_torch:
        backward_through_sum(torch.sparse_coo_tensor(indices, values, (2, 2)), method, device)
    else:
        backward_through_sum(tsolve.SparseMatrix.from_coo(*indices, values, (2, 2)), method, device)
    assert values.grad.tolist() == pytest.approx(expected)


@every_general_method
@pytest.mark.parametrize("route", ["from_csr", "torch leaf", "torch constructor"])
def test_unsorted_csr_keeps_its_order(method, route, device):
    crow, cols = (torch.tensor(indices, dtype=torch.int32, device=device) for indices in ([0, 2, 3], [1, 0, 1]))
    values = leaf([1.0, 2, 4], device)
    if route == "from_csr":
        A = tsolve.SparseMatrix.from_csr(crow, cols, values, (2, 2))
    elif route == "torch leaf":
        A = torch.sparse_csr_tensor(crow, cols, values.detach(), (2, 2), requires_grad=True)
    else:
        A = torch.sparse_csr_tensor(crow, cols, values, (2, 2))
    backward_through_sum(A, method, device)
    gradient = A.grad.values() if route == "torch leaf" else values.grad
    assert gradient.tolist() == pytest.approx([-1 / 8, -3 / 16, -1 / 32])


def complex_matrix(kind):
    general = dominant(12, hermitian=kind == "hermitian", complex_=True)
    return general + general.T if kind == "symmetric" else general


@pytest.mark.parametrize(
    ("method", "kind"),
    [(m, "hermitian") for m in METHODS] + [(m, k) for m in GENERAL for k in ("symmetric", "general")],
)
@pytest.mark.parametrize("lazy", [False, True], ids=["plain", "lazily conjugated"])
def test_complex_gradients_equal_dense_autograd(method, kind, lazy, device):
    A = sparse(complex_matrix(kind), torch.complex128, device)
    leaves = A.values.requires_grad_(), random_like(A, 12, 2).requires_grad_()
    (values, b), weights = (t.conj() if lazy else t for t in leaves), random_like(A, 12, 2).conj()
    actual = torch.autograd.grad(tsolve.solve(A.with_values(values), b, method=method), leaves, weights)
    expected = torch.autograd.grad(torch.linalg.solve(dense(A.pattern, values), b), leaves, weights)
    assert_near(actual[0], expected[0]), assert_near(actual[1], expected[1])


@every_method
def test_the_second_derivative_of_one_over_t_squared(method, device):
    t, zero = leaf([1.0], device), torch.zeros(1, dtype=torch.int64, device=device)
    x = tsolve.solve(tsolve.SparseMatrix.from_coo(zero, zero, t**2, (1, 1)), torch.ones_like(t), method=method)
    (first,) = torch.autograd.grad(x, t, create_graph=True)
    (second,) = torch.autograd.grad(first, t)
    assert first.item() == pytest.approx(-2) and second.item() == pytest.approx(6)


@every_method
@pytest.mark.parametrize(("of_a", "of_loss"), [(1e6, 1e-16), (1, 1e-30), (1, 1e30), (1e15, 1e30)])
def test_the_scale_of_the_loss_does_not_matter(method, of_a, of_loss, device):
    A = suited_to(method, 20, torch.float32, device)
    values, b = (A.values * of_a).requires_grad_(), random_like(A, 20)
    (actual,) = torch.autograd.grad(tsolve.solve(A.with_values(values), b, method=method).sum() * of_loss, values)
    exact = values.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(torch.linalg.solve(dense(A.pattern, exact), b.double()).sum() * of_loss, exact)
    assert_near(actual.double(), expected, 1e-4)


@every_method
@pytest.mark.parametrize("wanted", ["values", "b"])
def test_one_operand_alone_with_a_strided_b_and_a_summed_loss(method, wanted, device):
    A = suited_to(method, 10, device=device)
    storage = random_like(A, 10, 3)
    variable = (A.values if wanted == "values" else storage).requires_grad_()
    (actual,) = torch.autograd.grad(tsolve.solve(A, storage[:, 1], method=method).sum(), variable)
    (expected,) = torch.autograd.grad(torch.linalg.solve(dense(A.pattern, A.values), storage[:, 1]).sum(), variable)
    assert_near(actual, expected)


@pytest.mark.parametrize("operation", [tsolve.solve, tsolve.matmul])
def test_an_unneeded_product_is_skipped(operation, monkeypatch):
    A, calls, sampled_product = suited_to("auto", 10), [], Structure.sampled_product
    monkeypatch.setattr(Structure, "sampled_product", lambda *args: calls.append(args) or sampled_product(*args))
    b = random_like(A, 10).requires_grad_()
    operation(A, b).sum().backward()
    assert not calls
    operation(A.with_values(A.values.requires_grad_()), b).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("operation", [tsolve.solve, tsolve.matmul])
@pytest.mark.parametrize("route", ["SparseMatrix", "torch leaf", "torch constructor", "to_torch"])
def test_backward_on_a_large_matrix_makes_nothing_dense(operation, route, device):
    n, columns = 200_000, 8
    matrix = sparse(tridiagonal(n, 4.0), torch.float32, device)
    values, b = matrix.values.requires_grad_(), random_like(matrix, n, columns)
    crow, cols = (torch.as_tensor(i, device=device) for i in (tridiagonal(n).indptr, tridiagonal(n).indices))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        A = {
            "SparseMatrix": lambda: matrix,
            "torch leaf": lambda: torch.sparse_csr_tensor(crow, cols, values.detach(), (n, n), requires_grad=True),
            "torch constructor": lambda: torch.sparse_csr_tensor(crow, cols, values, (n, n)),
            "to_torch": matrix.to_torch,
        }[route]()
        x = operation(A, b)
        x.sum().backward()
    gradient = A.grad.values() if route == "torch leaf" else values.grad
    other = b if operation is tsolve.matmul else -0.5 * x  # Away from the ends, A⁻ᵀ 1 = 1/2.
    assert_near(gradient[100:-100], other.detach().sum(1)[cols[100:-100]], 1e-4)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest <= 3 * b.nbytes * 2, "the work vectors of CG are the largest allocation"


@every_method
def test_adam_trains_the_values(method, device):
    A = sparse(tridiagonal(8, 4.0), device=device)
    b, raw = random_like(A, 8, 8), torch.nn.Parameter(A.values.clone())
    target = torch.linalg.solve(1.2 * A.to_dense(), b)
    symmetric = tsolve.Pattern(
        torch.cat((A.pattern.rows, A.pattern.cols)), torch.cat((A.pattern.cols, A.pattern.rows)), (8, 8)
    )
    optimiser, losses = torch.optim.Adam([raw], lr=0.1), []
    for _ in range(25):
        optimiser.zero_grad()
        loss = (
            (tsolve.solve(tsolve.SparseMatrix(symmetric, raw.repeat(2) / 2), b, method=method) - target).square().sum()
        )
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize("operation", [tsolve.solve, tsolve.matmul])
def test_values_changed_before_backward_give_the_usual_error(operation, device):
    A = suited_to("auto", 5, device=device)
    x = operation(A, random_like(A, 5).requires_grad_())
    A.values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_editing_the_values_behind_a_torch_sparse_tensor_cannot_corrupt_the_gradient(device):
    indices, values = torch.tensor([[0, 1], [0, 1]], device=device), torch.tensor([2.0, 4.0], device=device)
    b = torch.ones(2, device=device, requires_grad=True)
    x = tsolve.solve(torch.sparse_coo_tensor(indices, values, (2, 2)), b)
    values.mul_(10)
    x.sum().backward()
    assert b.grad.tolist() == [0.5, 0.25]


def test_a_second_derivative_through_a_torch_constructor_warns(device):
    values = leaf([2.0, 4.0], device)
    A = torch.sparse_coo_tensor(torch.tensor([[0, 1], [0, 1]], device=device), values, (2, 2))
    with pytest.warns(RuntimeWarning, match="SparseMatrix"):
        torch.autograd.grad(tsolve.solve(A, torch.ones_like(values)).sum(), values, create_graph=True)


@every_method
def test_backward_twice_and_under_checkpointing(method, device):
    A = suited_to(method, 10, device=device)
    values, b = A.values.requires_grad_(), random_like(A, 10)

    def loss(values):
        return tsolve.solve(A.with_values(2 * values), b, method=method).square().sum()

    kept = loss(values)
    (first,) = torch.autograd.grad(kept, values, retain_graph=True)
    assert torch.equal(torch.autograd.grad(kept, values)[0], first)
    assert torch.equal(torch.autograd.grad(checkpoint(loss, values, use_reentrant=False), values)[0], first)


@pytest.mark.parametrize("method", ["bicgstab", "gmres"])
@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_nonsymmetric_preconditioner_never_changes_the_gradient(method, kind, device):
    matrix = dominant(30, hermitian=False)
    A, inverse = sparse(matrix, device=device), np.linalg.inv(sp.csr_array(matrix).toarray())
    on_device, b = torch.tensor(inverse, device=device), random_like(A, 30).requires_grad_()

    def preconditioner(r):
        return on_device @ r if kind == "torch" else torch.tensor(inverse @ r.cpu().numpy(), device=device)

    x, info = tsolve.solve_ex(A, b, method=method, preconditioner=preconditioner)
    x.sum().backward()
    assert_near(b.grad, on_device.sum(0))
    assert info.adjoint.preconditioner == ("adjoint of callable" if kind == "torch" else "callable")
    assert (info.adjoint.iterations == 1) == (kind == "torch")
