"""Least-squares problems for the tests, and their solutions by dense torch."""

import pytest
import torch
from problems import assert_near

import tsolve

shapes = pytest.mark.parametrize("shape", [(14, 6), (6, 14)], ids=["tall", "wide"])


def full_rank(*shape, dtype=torch.float64, device="cpu"):
    """Dense but mostly zeros, and well conditioned. The members of a batch have different patterns."""
    entries = 0.5 * torch.randn(shape, dtype=dtype) * (torch.rand(shape) < 0.3)
    return (entries + 3 * torch.eye(*shape[-2:])).to(device)


def with_singular_values(values, height, width, dtype=torch.float64):
    left, right = (torch.linalg.qr(torch.randn(size, len(values), dtype=dtype)).Q for size in (height, width))
    return (left * values.to(dtype)) @ right.mH


def dense_lstsq(A, b, damp=0.0):
    """By the normal equations, which every mode differentiates. For well-conditioned matrices of full rank."""
    height, width = A.shape[-2:]
    shift = torch.as_tensor(damp, dtype=A.real.dtype, device=A.device)[..., None, None] ** 2
    shift = shift * torch.eye(min(height, width), device=A.device)
    inverse = A.mH @ torch.linalg.inv(A @ A.mH + shift) if height < width else torch.linalg.inv(A.mH @ A + shift) @ A.mH
    return inverse @ b


def with_gradients(function, *inputs):
    """The result, and the gradients of a loss that depends on its shape alone."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    x = function(*inputs)
    weights = torch.arange(x.numel(), dtype=torch.float64, device=x.device).cos().view(x.shape).to(x.dtype)
    return x.detach(), *torch.autograd.grad(x, inputs, weights)


def assert_as_dense(A, b, *damp, reference=dense_lstsq, tolerance=1e-8):
    """x and all gradients, against a reference in double precision."""
    A = tsolve.as_sparse(A)

    def ours(values, b, damp=0.0):
        return tsolve.lstsq(A.with_values(values), b, damp=damp)

    def theirs(values, b, *damp):
        wide = torch.complex128 if values.is_complex() or b.is_complex() else torch.float64
        return reference(A.with_values(values.to(wide)).to_dense(), b.to(wide), *damp)

    inputs = A.values, b, *damp
    for actual, expected in zip(with_gradients(ours, *inputs), with_gradients(theirs, *inputs), strict=True):
        assert_near(actual, expected.to(actual.dtype), tolerance)
