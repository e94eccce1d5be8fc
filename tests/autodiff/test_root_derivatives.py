"""The derivatives of `root` in every mode, against autograd through a fixed-point iteration."""

import pytest
import torch
from modes import MODES, N, assert_trees_close
from torch.utils.checkpoint import checkpoint

import tsolve


def contraction(x, theta, b):
    """Its Jacobian is not symmetric, and depends on x and on theta."""
    return 0.1 * (theta[:N] * x.roll(1) + theta[N] * x * b[:, 1]).sin() + 0.5 * b[:, 0]


def f(x, theta, b):
    return x - contraction(x, theta, b)


def iterated(theta, b):
    x = torch.zeros_like(b[:, 0])
    for _ in range(20):
        x = contraction(x, theta, b)
    return x


def problem(dtype, device, *, has_pattern=True):
    rows = torch.arange(N, device=device)
    pattern = tsolve.Pattern(rows.repeat(2), torch.cat((rows, rows.roll(1))), (N, N)) if has_pattern else None

    def ours(theta, b):
        return tsolve.root(f, torch.zeros(N, dtype=dtype, device=device), (theta, b), jacobian=pattern, rtol=1e-12)

    return ours, (0.5 * torch.randn(5, dtype=dtype)).to(device), torch.randn(N, 2, dtype=dtype).to(device)


@pytest.mark.parametrize("has_pattern", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_mode(mode, dtype, has_pattern, device):
    ours, theta, b = problem(dtype, device, has_pattern=has_pattern)
    assert_trees_close(mode(ours, theta, b), mode(iterated, theta, b))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_matrix_free_second_derivatives_match_finite_differences(dtype):
    ours, *inputs = problem(dtype, "cpu", has_pattern=False)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "wrapped",
    [
        pytest.param(lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False), id="checkpoint"),
        pytest.param(lambda f: torch.compile(f, backend="aot_eager"), id="compile"),
    ],
)
def test_under_a_wrapper(wrapped):
    ours, theta, b = problem(torch.float64, "cpu")
    theta.requires_grad_()
    assert_trees_close(*(torch.autograd.grad(g(theta, b).square().sum(), theta) for g in (wrapped(ours), iterated)))


def test_forward_mode_over_vmap(device):
    ours, theta, b = problem(torch.float64, device)
    thetas = (torch.stack((theta, -theta)),)
    assert_trees_close(*(torch.func.jvp(torch.vmap(lambda t, g=g: g(t, b)), thetas, thetas) for g in (ours, iterated)))


@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize(
    "solved",
    [
        pytest.param(lambda a, b: tsolve.root(lambda x, b: a * x - b, b, (b,)), id="root"),
        pytest.param(lambda a, b: tsolve.solve(tsolve.LinearOperator(lambda x: a * x, (3, 3)), b), id="operator"),
    ],
)
def test_a_captured_tensor_with_an_outer_tangent_is_refused(solved, inner, device):
    a, b = 1 + torch.rand(2, 3, device=device)
    with pytest.raises(ValueError, match="gradient would be lost"):
        torch.func.jacfwd(inner(solved, 1))(a, b)


def test_a_captured_tensor_that_only_the_root_s_branch_reads_is_refused(device):
    stiffness = torch.ones(1, device=device, requires_grad=True)

    def with_contact(x, load):
        return x - load + (stiffness * (x - 1) if x > 1 else 0)

    with pytest.raises(ValueError, match="gradient would be lost"):
        tsolve.root(with_contact, stiffness.new_zeros(1), (stiffness.new_full((1,), 3),))


def test_the_graph_holds_only_the_root_and_the_params():
    ours, theta, b = problem(torch.float64, "cpu")
    x = ours(theta.requires_grad_(), b)
    (node, _), *_ = x.grad_fn.next_functions
    assert [saved.numel() for saved in node.saved_tensors] == [x.numel(), theta.numel(), b.numel()]


@pytest.mark.parametrize(("dtype", "unit", "tolerance"), [(torch.float64, 1e-8, 1e-6), (torch.float32, 1e-4, 1e-4)])
def test_a_matrix_free_gradient_is_accurate_in_mixed_units(dtype, unit, tolerance, device):
    A = tsolve.gallery.poisson((8, 8), dtype=dtype, device=device)
    units, load = torch.ones(2, 64, dtype=dtype, device=device)
    units[32:] = unit

    def f(x, load):
        return units * (A @ (units * x) + 0.1 * (units * x) ** 3 - load)

    x = tsolve.root(f, torch.zeros_like(load), (load,), jacobian=A.pattern)
    expected = torch.linalg.solve((A.to_dense() + torch.diag(0.3 * (units * x) ** 2)).double(), load.double())
    load = load.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((units * tsolve.root(f, x, (load,))).sum(), load)
    assert (gradient - expected).norm() <= tolerance * expected.norm()


@pytest.mark.filterwarnings("ignore:this solve")
def test_a_matrix_free_gradient_that_rounding_spoils_warns(device):
    basis = torch.linalg.qr(torch.randn(20, 20, device=device)).Q
    spectrum = torch.cat((basis.new_ones(19), basis.new_tensor([2e-7])))
    J, load = (basis * spectrum) @ basis.mT, basis.new_zeros(20, requires_grad=True)
    x = tsolve.root(lambda x, load: J @ x - load, basis.new_zeros(20), (load,))
    with pytest.warns(tsolve.PrecisionWarning, match="a derivative of root has"):
        x.backward(basis[:, 0])
