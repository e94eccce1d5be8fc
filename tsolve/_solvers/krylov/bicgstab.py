"""BiCGSTAB (van der Vorst, 1992), for general matrices.

It is preconditioned on the right, so its estimate is of the residual that the contract speaks of.
"""

import functools

import torch
from torch import Tensor

from ..._kernels.interface import Recurrence, Stop
from ..._kernels.probes import probe
from ..protocol import LinearMap, Method, Outcome, Problem
from .method import has_compiled_loop, run_compiled_loop
from .monitor import Monitor, run_recurrence


def bicgstab(A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor, *, shadow: Tensor) -> Tensor:
    x, p, rho = torch.zeros_like(r), r.clone(), monitor.dot(shadow, r)
    while monitor.running(x):
        y = M(p)
        v = A(y)
        alpha = (rho / monitor.dot(shadow, v)).to(r.dtype)
        monitor.halt((alpha == 0) | ~alpha.isfinite(), Stop.BREAKDOWN)
        alpha = monitor.coefficient(alpha)
        s = r.addcmul_(alpha, v, value=-1)

        z = M(s)
        t = A(z)
        t_squares, overlap = monitor.dots((t, t), (t, s))
        omega = monitor.coefficient(torch.where(t_squares.real > 0, overlap / t_squares.real, 0))
        x.addcmul_(alpha, y).addcmul_(omega, z)
        r = s.addcmul_(omega, t, value=-1)
        squares, next_rho = monitor.dots((r, r), (shadow, r))
        monitor.count_step(squares.real.sqrt())
        monitor.halt(omega == 0, Stop.BREAKDOWN)

        beta = monitor.coefficient(next_rho / rho * (alpha / omega))
        p, rho = torch.addcmul(r, beta, p.addcmul_(omega, v, value=-1), out=p), next_rho
    return x


def _run(problem: Problem) -> Outcome:
    # A breakdown means that the shadow vector was orthogonal to something, so a restart takes another.
    r = problem.r
    shadow = probe(r, problem.restarts).expand_as(r).contiguous() if problem.restarts else r
    if has_compiled_loop(problem):
        return run_compiled_loop(Recurrence("bicgstab", shadow), problem)
    return run_recurrence(functools.partial(bicgstab, shadow=shadow), problem)


BICGSTAB = Method("bicgstab", _run, compiled=True)
