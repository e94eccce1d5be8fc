"""Conjugate gradients (Hestenes and Stiefel, 1952), for Hermitian definite matrices."""

import torch
from torch import Tensor

from ..._kernels.interface import Pass, Status
from ..._operators.functions import LinearMap
from ..._operators.protocol import Symmetry
from .fused import Passes, Step
from .method import Krylov
from .monitor import Monitor


class CG(Krylov):
    name = loop = "cg"
    allows_rounding = has_fused_steps = True
    requires, products = Symmetry.DEFINITE, 1

    def recurrence(self, A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
        x, p = torch.zeros_like(r), M(r).clone()
        rho = monitor.dot(r, p).real
        last_curvature = torch.zeros_like(rho)
        while monitor.running(x):
            s = A(p)
            curvature = monitor.dot(p, s).real
            # A negative definite matrix is as good as a positive one. Only a change of sign is fatal.
            monitor.halt((curvature == 0) | (curvature * last_curvature < 0), Status.NOT_POSITIVE_DEFINITE)
            alpha = rho / curvature
            monitor.halt(~(alpha.abs() <= torch.finfo(r.dtype).max), Status.BREAKDOWN)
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

    def fused_step(self, A: LinearMap, M: LinearMap, x: Tensor, r: Tensor, shadow: Tensor, run: Passes) -> Step:
        def new_direction(*, have_squares: bool) -> None:
            run.inner_products(r, z := run.apply(M, r), have_squares=have_squares)
            run.queue(Pass.CG_DIRECTION, z, p)

        def step(parity: int) -> None:
            run.inner_products(p, s := run.apply(A, p))
            run.queue(Pass.CG_STEP, p, s, x, r)
            del s
            new_direction(have_squares=True)

        p = run.new_vector()
        new_direction(have_squares=False)
        return step
