"""Conjugate gradients (Hestenes and Stiefel, 1952), for Hermitian definite matrices."""

import torch
from torch import Tensor

from ..._kernels.interface import Recurrence, Stop
from ..protocol import LinearMap, Method, Outcome, Problem
from .method import has_compiled_loop, run_compiled_loop
from .monitor import Monitor, run_recurrence


def cg(A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
    x, p = torch.zeros_like(r), M(r).clone()
    rho = monitor.dot(r, p).real
    last_curvature = torch.zeros_like(rho)
    while monitor.running(x):
        s = A(p)
        curvature = monitor.dot(p, s).real
        # A negative definite matrix is as good as a positive one. Only a change of sign is fatal.
        monitor.halt((curvature == 0) | (curvature * last_curvature < 0), Stop.INDEFINITE)
        alpha = rho / curvature
        monitor.halt(~(alpha.abs() <= torch.finfo(r.dtype).max), Stop.BREAKDOWN)
        alpha = monitor.coefficient(alpha)
        x.addcmul_(alpha, p)
        r.addcmul_(alpha, s, value=-1)
        del s

        z = M(r)
        squares, next_rho = (total.real for total in monitor.dots((r, r), (r, z)))
        monitor.count_step(squares.sqrt())
        torch.addcmul(z, monitor.coefficient(next_rho / rho), p, out=p)
        del z
        rho, last_curvature = next_rho, curvature
    return x


def _run(problem: Problem) -> Outcome:
    return run_compiled_loop(Recurrence("cg"), problem) if has_compiled_loop(problem) else run_recurrence(cg, problem)


CG = Method("cg", _run, needs_hermitian=True, compiled=True)
