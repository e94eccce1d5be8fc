"""Matrix-free operators."""

import pytest
import torch
from modes import assert_trees_close
from problems import HERMITIAN_ONLY, KRYLOV, assert_near
from torch import func
from torch.autograd import functional, gradcheck, gradgradcheck

import tsolve

N = 5
every_method = pytest.mark.parametrize("method", [*KRYLOV, "auto"])


def general(x, diagonal, coupling):
    return (4 + diagonal.square()) * x + coupling * x.roll(1)


def hermitian(x, diagonal, coupling):
    return (4 + diagonal.abs().square()) * x + coupling * x.roll(1) + coupling.conj_physical() * x.roll(-1)


def twins(method, dtype, device):
    matvec = hermitian if method in HERMITIAN_ONLY else general

    def ours(diagonal, coupling, b):
        A = tsolve.LinearOperator(matvec, (N, N), (diagonal, coupling), hermitian=matvec is hermitian)
        return tsolve.solve(A, b, method=method, rtol=1e-13)

    def theirs(diagonal, coupling, b):
        columns = [matvec(unit, diagonal, coupling) for unit in torch.eye(N, dtype=dtype, device=device)]
        return torch.linalg.inv(torch.stack(columns, 1)) @ b

    return ours, theirs, tuple(0.5 * torch.randn(shape, dtype=dtype).to(device) for shape in [(N,), (), (N, 2)])


@every_method
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(method, dtype, device):
    ours, theirs, inputs = twins(method, dtype, device)
    assert_trees_close(ours(*inputs), theirs(*inputs))
    inputs = tuple(tensor.requires_grad_() for tensor in inputs)
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("method", ["cg", "auto"])
@pytest.mark.parametrize(
    "mode",
    [
        lambda f, *x: func.hessian(lambda *y: f(*y).square().sum(), (0, 1, 2))(*x),
        lambda f, *x: func.jacfwd(func.jacfwd(f, 1), 0)(*x),
        lambda f, d, c, b: func.vmap(func.grad(lambda *y: f(*y).sum()), (0, None, None))(torch.stack((d, 2 * d)), c, b),
        lambda f, *x: functional.hessian(lambda *y: f(*y).square().sum(), x, vectorize=True),
    ],
    ids=["hessian", "forward over forward", "vmap of grad", "vectorised hessian"],
)
def test_transforms(method, mode, device):
    ours, theirs, inputs = twins(method, torch.float64, device)
    assert_trees_close(mode(ours, *inputs), mode(theirs, *inputs))


def test_rmatvec_serves_a_matvec_that_autograd_cannot_see_through():
    matrix, b = torch.randn(N, N, dtype=torch.float64) + 5 * torch.eye(N), torch.randn(N, dtype=torch.float64)

    def through_numpy(matrix):
        return lambda x: torch.from_numpy(matrix.numpy() @ x.numpy())

    x = tsolve.solve(tsolve.LinearOperator(through_numpy(matrix), (N, N)), b.requires_grad_())
    with pytest.raises(ValueError, match="give the LinearOperator an rmatvec"):
        x.sum().backward()
    tsolve.solve(
        tsolve.LinearOperator(through_numpy(matrix), (N, N), rmatvec=through_numpy(matrix.T)), b
    ).sum().backward()
    assert_near(b.grad, matrix.inverse().sum(0))


@pytest.mark.parametrize("claim", [{"hermitian": True}, {"rmatvec": general}], ids=["hermitian", "rmatvec"])
def test_a_false_adjoint_is_caught(claim, device):
    diagonal, b = torch.rand(2, N, dtype=torch.float64, device=device)
    A = tsolve.LinearOperator(general, (N, N), (diagonal, diagonal[0] * 0.01), **claim)
    x = tsolve.solve(A, b.requires_grad_(), method="gmres")
    with pytest.raises(ValueError, match=next(iter(claim))):
        x.sum().backward()


def test_a_parameter_hidden_in_a_closure_is_refused(device):
    def solve(hidden):
        return tsolve.solve(tsolve.LinearOperator(lambda x: hidden * x, (N, N)), torch.ones(N, device=device))

    scale = torch.tensor(2.0, device=device)
    with pytest.raises(ValueError, match="gradient would be lost"):
        solve(scale.clone().requires_grad_())
    with pytest.raises(ValueError, match="gradient would be lost"):
        func.jvp(solve, (scale,), (scale,))


@every_method
@pytest.mark.parametrize(("of_a", "of_b"), [(1e-30, 1), (1e30, 1), (1, 1e-30), (1e30, 1e30)])
def test_scale_does_not_matter(method, of_a, of_b, device):
    diagonal, b = torch.rand(2, N).to(device)
    A = tsolve.LinearOperator(lambda x: of_a * hermitian(x, diagonal, diagonal[0]), (N, N), hermitian=True)
    b = (b * of_b).requires_grad_()
    x = tsolve.solve(A, b, method=method)
    assert_near(A @ x, b, 1e-4)
    assert_near(A @ torch.autograd.grad(x.sum(), b)[0], torch.ones_like(b), 1e-4)


def test_failures_are_diagnosed(device):
    b = torch.ones(40, device=device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(tsolve.LinearOperator(lambda x: 2 * x - x.roll(1) - x.roll(-1), (40, 40)), b)
    with pytest.raises(tsolve.SolveError, match="non-finite"):
        tsolve.solve(tsolve.LinearOperator(lambda x: x * torch.nan, (40, 40)), b)
    with pytest.raises(tsolve.SolveError, match="not symmetric"):
        tsolve.solve(tsolve.LinearOperator(lambda x: x + 3 * x.roll(1), (40, 40)), b.cumsum(0), method="cg")


def test_the_rounding_floor(device):
    def second_difference(x):
        return torch.nn.functional.pad(x, (1, 1)).diff(n=2).neg()

    with pytest.warns(tsolve.PrecisionWarning):
        tsolve.solve(tsolve.LinearOperator(second_difference, (300, 300), hermitian=True), torch.rand(300).to(device))


def test_a_complex_operator_promotes_a_real_b(device):
    b = torch.ones(2, N, 3, device=device)
    assert_near(tsolve.solve(tsolve.LinearOperator(lambda x: 2j * x, (N, N)), b), -0.5j * b)


def test_a_matvec_that_changes_before_backward_is_caught(device):
    diagonal = torch.ones(N, device=device, requires_grad=True)
    u = torch.ones(N, device=device)
    for step in (0.1, 0.5):
        u = tsolve.solve(tsolve.LinearOperator(lambda x, d: x + step * d * x, (N, N), (diagonal,)), u)  # noqa: B023
    with pytest.raises(RuntimeError, match="has changed since the solve"):
        u.sum().backward()


def test_a_matvec_that_autograd_sees_only_in_part_is_caught(device):
    b = torch.randn(N, device=device, requires_grad=True)
    x = tsolve.solve(tsolve.LinearOperator(lambda x: 3 * x + x.detach().roll(1), (N, N)), b)
    with pytest.raises(ValueError, match="only part of matvec"):
        x.sum().backward()


def test_penalty_rows_do_not_hide_a_false_adjoint(device):
    diagonal = torch.where(torch.arange(50) < 10, 1e12, 3.0).double().to(device)
    b = (diagonal < 4).double().requires_grad_()
    A = tsolve.LinearOperator(lambda x: diagonal * x + x.roll(1), (50, 50), hermitian=True)
    x = tsolve.solve(A, b, method="gmres", preconditioner=lambda r: r / diagonal)
    with pytest.raises(ValueError, match="hermitian=True"):
        x.sum().backward()


def test_a_closure_is_refused_when_an_outer_transform_differentiates_it():
    def inner(hidden):
        return func.grad(lambda b: tsolve.solve(tsolve.LinearOperator(lambda x: hidden * x, (N, N)), b).sum())

    with pytest.raises(ValueError, match="gradient would be lost"):
        func.grad(lambda hidden: inner(hidden)(torch.ones(N)).sum())(torch.ones(N))


def test_a_matvec_with_a_torch_sparse_matrix_in_a_solver_first_used_for_inference(device):
    coupling = torch.eye(N, device=device).roll(1, 0)
    stored, diagonal = coupling.to_sparse_csr(), torch.full((N,), 3.0, device=device, requires_grad=True)
    solver = tsolve.Solver(tsolve.LinearOperator(lambda x, d: stored @ x + d * x, (N, N), (diagonal,)))
    b = torch.randn(N, device=device)
    with torch.inference_mode():
        solver.solve(b)
    (actual,) = torch.autograd.grad(solver.solve(b).sum(), diagonal)
    assert_near(actual, torch.autograd.grad(torch.linalg.solve(coupling + diagonal.diag(), b).sum(), diagonal)[0], 1e-4)
