"""Every way of differentiating agrees with dense torch, for every method."""

import pytest
import torch
from modes import assert_trees_close, twins
from problems import METHODS
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

pytestmark = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(method, dtype, device):
    ours, _, theta, b = twins(method, dtype, device)
    inputs = theta.requires_grad_(), b.requires_grad_()
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **batched)


def dual_numbers(f, theta, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            f(forward_ad.make_dual(theta, theta.cos()), forward_ad.make_dual(b, b.sin()))
        ).tangent


def scalar(f):
    return lambda theta, b: f(theta, b).abs().pow(3).sum()


def stacked(tensor):
    return torch.stack((tensor, 0.5 * tensor, tensor.flip(0)), -1)


def vectorised_then_differentiated(f, theta, b):
    theta = theta.clone().requires_grad_()
    jacobian = functional.jacobian(lambda t: f(t, b), theta, create_graph=True, vectorize=True)
    return torch.autograd.grad(jacobian.square().sum(), theta)


BOTH = (0, 1)
ANY_DTYPE = {
    "dual numbers": dual_numbers,
    "functional.jvp": lambda f, *x: functional.jvp(f, x, tuple(t.cos() for t in x)),
    "functional.hvp": lambda f, *x: functional.hvp(scalar(f), x, tuple(t.cos() for t in x)),
    "func.grad": lambda f, *x: func.grad(scalar(f), BOTH)(*x),
    "func.jvp": lambda f, *x: func.jvp(f, x, tuple(t.cos() for t in x)),
    "vmap over values": lambda f, theta, b: func.vmap(f, (1, None))(stacked(theta), b),
    "vmap over b": lambda f, theta, b: func.vmap(f, (None, 2))(theta, stacked(b)),
    "nested vmap": lambda f, *x: func.vmap(func.vmap(f, (1, None)), (None, 2))(*map(stacked, x)),
    "vmap of grad": lambda f, *x: func.vmap(func.grad(scalar(f), BOTH), (1, 2))(*map(stacked, x)),
    "grad of vmap": lambda f, theta, b: func.grad(scalar(func.vmap(f, (None, 2))), BOTH)(theta, stacked(b)),
}
REAL_ONLY = {
    "jacrev": lambda f, *x: func.jacrev(f, BOTH)(*x),
    "jacfwd": lambda f, *x: func.jacfwd(f, BOTH)(*x),
    "hessian": lambda f, *x: func.hessian(scalar(f), BOTH)(*x),
    "forward over forward": lambda f, *x: func.jacfwd(func.jacfwd(f, BOTH), BOTH)(*x),
    "reverse over forward": lambda f, *x: func.jacrev(func.jacfwd(f))(*x),
    "third order": lambda f, *x: func.jacfwd(func.hessian(scalar(f)))(*x),
    "vectorised hessian": lambda f, *x: functional.hessian(scalar(f), x, vectorize=True),
    "vectorised, then differentiated": vectorised_then_differentiated,
}
MODES = [
    *(pytest.param(mode, torch.float64, id=name) for name, mode in (ANY_DTYPE | REAL_ONLY).items()),
    *(pytest.param(mode, torch.complex128, id=f"complex {name}") for name, mode in ANY_DTYPE.items()),
]


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_agreement_with_dense_torch(method, mode, dtype, device):
    ours, theirs, theta, b = twins(method, dtype, device)
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


def test_vmap_over_nothing(method, device):
    ours, _, theta, b = twins(method, torch.float64, device)
    assert func.vmap(ours, (None, 0))(theta, b.expand(0, -1, -1)).shape == (0, *b.shape)
