"""BiCGSTAB (van der Vorst, 1992), for general matrices.

It is preconditioned on the right, so its estimate is of the residual that the contract speaks of.
"""

import torch
from torch import Tensor

from ..._kernels.interface import Pass, Status
from ..._operators.functions import LinearMap
from .fused import Passes, Step
from .method import Krylov
from .monitor import Monitor


class BiCGSTAB(Krylov):
    name = loop = "bicgstab"
    products, has_shadow, has_fused_steps = 2, True, True

    def recurrence(self, A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
        shadow = monitor.shadow
        x, p, rho = torch.zeros_like(r), r.clone(), monitor.dot(shadow, r)
        while monitor.running(x):
            y = M(p)
            v = A(y)
            alpha = (rho / monitor.dot(shadow, v)).to(r.dtype)
            monitor.halt((alpha == 0) | ~alpha.isfinite(), Status.BREAKDOWN)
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
            monitor.halt(omega == 0, Status.BREAKDOWN)

            beta = monitor.coefficient(next_rho / rho * (alpha / omega))
            p, rho = torch.addcmul(r, beta, p.addcmul_(omega, v, value=-1), out=p), next_rho
        return x

    def fused_step(self, A: LinearMap, M: LinearMap, x: Tensor, r: Tensor, shadow: Tensor, run: Passes) -> Step:
        def step(parity: int) -> None:
            y = run.apply(M, p, keep=True)
            run.inner_products(shadow, v := run.apply(A, y, keep=True))
            run.queue(Pass.BICGSTAB_FIRST_HALF, y, v, x, r)
            z = run.apply(M, r, keep=True)
            run.inner_products(t := run.apply(A, z), r)
            run.queue(Pass.BICGSTAB_SECOND_HALF, z, t, shadow, x, r)
            run.reduce()
            run.queue(Pass.BICGSTAB_DIRECTION, r, v, p)

        p = run.new_vector()
        run.inner_products(r, shadow)
        run.queue(Pass.BICGSTAB_DIRECTION, r, r, p)
        return step
