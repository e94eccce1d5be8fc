"""A function of parameters through tsolve, beside the same function in dense torch, and ways to differentiate it."""

import pytest
import torch
from problems import HERMITIAN_ONLY, dense
from torch import func
from torch.autograd import forward_ad, functional

import tsolve

N = 4


def twins(method, dtype, device, by=None, **options):
    """(ours, theirs, theta, b). The pattern is out of order and has duplicates. For CG and MINRES every theta
    gives a Hermitian matrix, as finite differences need. The method "lower" is the triangular solve. `by` names
    another method to solve the same matrix with."""
    rows, cols = torch.tensor([[2, 0, 3, 1, 0], [1, 3, 0, 1, 3]], device=device)
    diagonal = torch.arange(N, device=device)
    mirrored = (cols, rows) if method in HERMITIAN_ONLY else (rows, cols.flip(0))
    pattern = tsolve.Pattern(torch.cat((rows, mirrored[0], diagonal)), torch.cat((cols, mirrored[1], diagonal)), (N, N))

    def values(theta):
        entries = theta * (1 + 0.1 * theta)
        return torch.cat((entries, entries.conj_physical(), torch.full_like(theta[:N], 6)))

    options = {"rtol": 1e-13, **options}

    def ours(theta, b):
        A = tsolve.SparseMatrix(pattern, values(theta))
        return (
            tsolve.solve_triangular(A, b, upper=False)
            if method == "lower"
            else tsolve.solve(A, b, method=by or method, **options)
        )

    def theirs(theta, b):
        # Not linalg.solve, whose own nested forward mode is not to be trusted.
        A = dense(pattern, values(theta))
        return torch.linalg.inv(A.tril() if method == "lower" else A) @ b

    return ours, theirs, (0.5 * torch.randn(5, dtype=dtype)).to(device), torch.randn(N, 2, dtype=dtype).to(device)


def assert_trees_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)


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


def mapped_backward(f, theta, b):
    """The forward pass knows nothing of vmap."""
    leaves = theta.clone().requires_grad_(), b.clone().requires_grad_()
    x = f(*leaves)
    return func.vmap(lambda x_bar: torch.autograd.grad(x, leaves, x_bar), -1)(stacked(x.detach()))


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
    "vmap of a backward pass": mapped_backward,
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
