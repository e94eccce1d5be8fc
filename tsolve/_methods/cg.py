"""Conjugate gradients (Hestenes and Stiefel, 1952), for Hermitian definite matrices."""

import torch
from torch import Tensor

from .._kernels.interface import Recurrence, Stop
from .compiled import has_compiled_loop, run_compiled_loop
from .interface import LinearMap, Method, Outcome, Problem
from .monitor import Monitor, dot, norm, run_recurrence


def cg(A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
    x, p = torch.zeros_like(r), M(r)
    rho = dot(r, p).real
    last_curvature = torch.zeros_like(rho)
    while monitor.running(x):
        s = A(p)
        curvature = dot(p, s).real
        # A negative definite matrix is as good as a positive one. Only a change of sign is fatal.
        monitor.halt((curvature == 0) | (curvature * last_curvature < 0), Stop.INDEFINITE)
        monitor.halt(~(rho / curvature).to(r.dtype).isfinite(), Stop.BREAKDOWN)
        alpha = monitor.coefficient(rho / curvature)
        x.addcmul_(alpha, p)
        r = r.addcmul(alpha, s, value=-1)
        monitor.count_step(norm(r))

        z = M(r)
        next_rho = dot(r, z).real
        p = z.addcmul(monitor.coefficient(next_rho / rho), p)
        rho, last_curvature = next_rho, curvature
    return x


def _run(problem: Problem) -> Outcome:
    return run_compiled_loop(Recurrence("cg"), problem) if has_compiled_loop(problem) else run_recurrence(cg, problem)


CG = Method("cg", _run, needs_hermitian=True, compiled=True)
