"""Every way of differentiating lstsq agrees with dense torch, compiled too."""

import pytest
import torch
from modes import MODES, assert_trees_close
from problems import dense
from rectangular import dense_lstsq, full_rank, with_gradients
from torch.autograd import gradcheck, gradgradcheck

import tsolve

KINDS = ["tall", "wide and damped", "matrix-free"]


def twins(kind, dtype, device):
    """(ours, theirs, theta, b). The pattern is out of order and has duplicates, and damp depends on theta too."""
    rows, cols = torch.tensor([[2, 0, 3, 1, 0, 0, 1], [1, 1, 0, 0, 1, 0, 1]], device=device)
    pattern = tsolve.Pattern(cols, rows, (2, 4)) if "wide" in kind else tsolve.Pattern(rows, cols, (4, 2))

    def values(theta):
        return torch.cat((theta * (1 + 0.1 * theta), torch.full_like(theta[:2], 3)))

    def damp(theta):
        return 1 + theta[0].real if "damped" in kind else 0.0

    def matvec(x, values):
        return dense(pattern, values) @ x

    def ours(theta, b):
        free = kind == "matrix-free"
        A = (
            tsolve.LinearOperator(matvec, (4, 2), (values(theta),))
            if free
            else tsolve.SparseMatrix(pattern, values(theta))
        )
        return tsolve.lstsq(A, b, damp=damp(theta))

    def theirs(theta, b):
        return dense_lstsq(dense(pattern, values(theta)), b, damp(theta))

    theta, b = 0.5 * torch.randn(5, dtype=dtype), torch.randn(pattern.shape[0], 2, dtype=dtype)
    return ours, theirs, theta.to(device), b.to(device)


@pytest.mark.parametrize("kind", [*KINDS, "wide", "tall and damped"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(kind, dtype, device):
    ours, _, theta, b = twins(kind, dtype, device)
    inputs = theta.requires_grad_(), b.requires_grad_()
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_agreement_with_dense_torch(kind, mode, dtype, device):
    ours, theirs, theta, b = twins(kind, dtype, device)
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **{"fullgraph": True, **options})


@pytest.mark.parametrize(
    ("kind", "dtype", "fullgraph"),
    [
        ("tall", torch.float64, True),
        ("wide and damped", torch.complex128, True),
        ("matrix-free", torch.float64, True),
        ("matrix-free", torch.float64, False),
    ],
)
def test_compiled(kind, dtype, fullgraph, device):
    ours, theirs, theta, b = twins(kind, dtype, device)
    ours = compiled(ours, fullgraph=fullgraph)
    for inputs in [(theta, b), (-theta, 2 * b)]:
        assert_trees_close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs))


def test_a_transform_inside_the_graph(device):
    ours, theirs, theta, b = twins("wide and damped", torch.float64, device)

    def gradient(f):
        return torch.func.grad(lambda theta, b: f(theta, b).square().sum())

    assert_trees_close(compiled(gradient(ours))(theta, b), gradient(theirs)(theta, b))


def test_one_compiled_function_serves_many_shapes_and_still_raises(device):
    fit = compiled(lambda A, b, damp: tsolve.lstsq(A, b, damp=damp, max_iterations=20), dynamic=True)
    for shape, damp in [((2, 9, 4), 0.5), ((2, 12, 5), 0.25), ((2, 5, 12), 0.25)]:
        A, b = full_rank(*shape, device=device), torch.randn(*shape[:2], 3, dtype=torch.float64).to(device)
        sparse = tsolve.as_sparse(A.to_sparse())
        assert_trees_close(fit(sparse, b, damp), dense_lstsq(A, b, damp))
    b[1, 0, 2] = torch.nan
    with pytest.raises(tsolve.SolveError, match="system 1, column 2: b has a non-finite"):
        fit(sparse, b, damp)
