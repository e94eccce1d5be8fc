"""Capture a step in a CUDA graph, and compare its replays with dense torch."""

import torch
from problems import assert_near

import tsolve


def captured(step):
    """A function that replays the step and returns its results."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return lambda: (graph.replay(), results)[1]


def on_own_pattern(A):
    """One that no other test has solved with."""
    pattern = tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.pattern.shape, A.pattern.members)
    return tsolve.SparseMatrix(pattern, A.values.detach().clone())


def diffusion(side, dtype=torch.float64, drift=0.0, batch=()):
    kappa = torch.randn(*batch, side, side, dtype=torch.float64).mul(0.5).exp()
    return on_own_pattern(tsolve.gallery.convection_diffusion((side, side), (drift, 0.0), kappa).to("cuda", dtype))


def with_gradients(solve, A, b):
    """x, and the gradients of a loss that is linear in it."""
    values, b = A.values.detach().requires_grad_(), b.detach().requires_grad_()
    x = solve(A.with_values(values), b)
    return x.detach(), *torch.autograd.grad(x, (values, b), torch.ones_like(x))


def dense_solve(A, b):
    wide = torch.promote_types(b.dtype, torch.float64)
    return torch.linalg.solve(A.to_dense().to(wide), b.to(wide)).to(b.dtype)


def assert_like_dense(results, A, b, tolerance, reference=dense_solve):
    for pair in zip(results, with_gradients(reference, A, b), strict=True):
        assert_near(*pair, tolerance)


def replay_of(A, b, **options):
    return captured(lambda: with_gradients(lambda A, b: tsolve.solve(A, b, **options), A, b))
