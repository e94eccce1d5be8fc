"""BiCGSTAB (van der Vorst, 1992), for general matrices.

It is preconditioned on the right, so its estimate is of the residual that the contract speaks of.
"""

import functools

import torch
from torch import Tensor

from .._kernels.interface import Recurrence, Stop
from .compiled import has_compiled_loop, run_compiled_loop
from .interface import LinearMap, Method, Outcome, Problem
from .monitor import Monitor, dot, norm, run_recurrence
from .probes import probe


def bicgstab(A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor, *, shadow: Tensor) -> Tensor:
    x, p, rho = torch.zeros_like(r), r, dot(shadow, r)
    while monitor.running(x):
        y = M(p)
        v = A(y)
        alpha = (rho / dot(shadow, v)).to(r.dtype)
        monitor.halt((alpha == 0) | ~alpha.isfinite(), Stop.BREAKDOWN)
        alpha = monitor.coefficient(alpha)
        s = r.addcmul(alpha, v, value=-1)

        z = M(s)
        t = A(z)
        t_squares = dot(t, t).real
        omega = monitor.coefficient(torch.where(t_squares > 0, dot(t, s) / t_squares, 0))
        x.addcmul_(alpha, y).addcmul_(omega, z)
        r = s.addcmul(omega, t, value=-1)
        monitor.count_step(norm(r))
        monitor.halt(omega == 0, Stop.BREAKDOWN)

        next_rho = dot(shadow, r)
        beta = monitor.coefficient(next_rho / rho * (alpha / omega))
        p, rho = r.addcmul(beta, p.addcmul(omega, v, value=-1)), next_rho
    return x


def _run(problem: Problem) -> Outcome:
    # A breakdown means that the shadow vector was orthogonal to something, so a restart takes another.
    r = problem.r
    shadow = probe(r, problem.restarts).expand_as(r).contiguous() if problem.restarts else r
    if has_compiled_loop(problem):
        return run_compiled_loop(Recurrence("bicgstab", shadow), problem)
    return run_recurrence(functools.partial(bicgstab, shadow=shadow), problem)


BICGSTAB = Method("bicgstab", _run, compiled=True)
