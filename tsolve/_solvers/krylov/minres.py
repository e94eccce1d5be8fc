"""MINRES (Paige and Saunders, 1975), for Hermitian matrices of any inertia.

Lanczos builds u₁ = r, u₂, … with zₖ = M uₖ, βₖ² = uₖᴴ zₖ and vₖ = zₖ / βₖ:

    uₖ₊₁ = A vₖ − (αₖ / βₖ) uₖ − (βₖ / βₖ₋₁) uₖ₋₁,    αₖ = vₖᴴ A vₖ.

One reflection (cosine c, sine s) a step turns column k of the tridiagonal matrix into (ε, δ, γ), and

    wₖ = (vₖ − δ wₖ₋₁ − ε wₖ₋₂) / γ,    xₖ = xₖ₋₁ + c φ̄ wₖ,    φ̄ ← s φ̄.

φ̄ is the residual's norm as M measures it, which can be far from the 2-norm. So the residual itself is
carried along: rₖ = s² rₖ₋₁ − (c φ̄ / γ) uₖ₊₁, with φ̄ from before the step. Its norm follows from the inner products
of those two vectors, which share a reduction with βₖ₊₁.
"""

import torch
from torch import Tensor

from ..._kernels.interface import Pass, Status
from ..._operators.functions import LinearMap
from ..._operators.protocol import Symmetry
from .fused import Passes, Step
from .method import Krylov
from .monitor import Monitor


class MINRES(Krylov):
    name = loop = "minres"
    requires, products, is_robust = Symmetry.HERMITIAN, 1.3, True
    has_fused_steps = True

    def recurrence(self, A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
        live = monitor.coefficient
        x, last_u, w, last_w = (torch.zeros_like(r) for _ in range(4))
        u = r.clone()
        z = M(u)
        beta = last_beta = phi_bar = monitor.dot(u, z).real.sqrt()
        monitor.halt(~(beta > 0), Status.BREAKDOWN)
        cosine = -torch.ones_like(beta)
        sine = delta_bar = epsilon = torch.zeros_like(beta)
        while monitor.running(x):
            v = live(1 / beta) * z
            next_u = A(v).addcmul_(live(beta / last_beta), last_u, value=-1)
            alpha = monitor.dot(v, next_u).real
            next_u.addcmul_(live(alpha / beta), u, value=-1)
            z = M(next_u)
            pairs = (next_u, z), (r, r), (r, next_u), (next_u, next_u)
            uz, rr, ru, uu = (total.real for total in monitor.dots(*pairs))
            next_beta = uz.sqrt()

            delta, gamma_bar = cosine * delta_bar + sine * alpha, sine * delta_bar - cosine * alpha
            gamma = torch.hypot(gamma_bar, next_beta)
            monitor.halt((gamma == 0) | ~gamma.isfinite(), Status.BREAKDOWN)
            v.mul_(live(1 / gamma)).addcmul_(live(delta / gamma), w, value=-1)
            w, last_w = v.addcmul_(live(epsilon / gamma), last_w, value=-1), w
            epsilon, delta_bar = sine * next_beta, -cosine * next_beta
            cosine, sine = gamma_bar / gamma, next_beta / gamma

            x.addcmul_(live(cosine * phi_bar), w)
            of_r, of_u = sine * sine, cosine * phi_bar / gamma
            r.mul_(live(of_r)).addcmul_(live(of_u), next_u, value=-1)
            monitor.count_step((of_r**2 * rr - 2 * of_r * of_u * ru + of_u**2 * uu).abs().sqrt())
            phi_bar, last_beta, beta, last_u, u = sine * phi_bar, beta, next_beta, u, next_u
        return x

    def fused_step(self, A: LinearMap, M: LinearMap, x: Tensor, r: Tensor, shadow: Tensor, run: Passes) -> Step:
        def step(parity: int) -> None:
            u, next_u, w, next_w = us[parity], us[1 - parity], ws[parity], ws[1 - parity]
            run.queue(Pass.MINRES_RECUR, v, run.apply(A, v), next_u)
            run.reduce()
            run.queue(Pass.MINRES_ORTHOGONALISE, u, r, next_u)
            run.inner_products(next_u, z := run.apply(M, next_u), have_squares=True)
            run.queue(Pass.MINRES_REFLECT, next_u, z, v, w, next_w, x, r)

        us, ws = (run.new_vector().copy_(r), run.new_vector()), (run.new_vector(), run.new_vector())
        run.inner_products(r, z := run.apply(M, r))
        run.queue(Pass.MINRES_START, z, v := run.new_vector())
        return step
