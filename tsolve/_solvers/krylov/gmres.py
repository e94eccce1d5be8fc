"""Restarted GMRES (Saad and Schultz, 1986), preconditioned on the right."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import STAGNATION, Status
from ..._kernels.portable import widen
from ..._operators.functions import LinearMap
from ..._operators.ranks import Ranks
from ..protocol import Problem, check_count
from .method import Krylov
from .monitor import Monitor, dot


@dataclass(frozen=True)
class GMRES:
    """`method=GMRES(restart=m)` keeps m vectors for each right-hand side. A larger m stagnates less."""

    restart: int = 30

    def __post_init__(self) -> None:
        check_count("restart", self.restart, 1)


def _orthogonalise(w: Tensor, basis: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor, Tensor]:
    """What is left of w, its components in the basis, and the norm of what is left.

    Classical Gram-Schmidt, twice: as stable as the modified kind, in two reductions instead of j. The second pass takes
    away so little that Pythagoras gives the norm.
    """

    def components(w: Tensor) -> Tensor:
        return (w.conj().unsqueeze(-2) @ basis.mT).conj().squeeze(-2)  # Conjugating the basis would copy it.

    def without(w: Tensor, overlap: Tensor) -> Tensor:
        return w.sub_((overlap.to(w.dtype).unsqueeze(-2) @ basis).squeeze(-2))

    first = ranks.total(components(w))
    w = without(w, first)
    sums = ranks.total(torch.cat((widen(components(w)), dot(w, w)), -1))
    second, squares = sums[..., :-1], sums[..., -1:].real
    return without(w, second), first + second, (squares - dot(second, second).real).clamp(min=0).sqrt()


def arnoldi_cycle(AM: LinearMap, r: Tensor, r_norm: Tensor, x: Tensor, basis: Tensor, monitor: Monitor) -> Tensor:
    """Fill the basis V of a Krylov space of A M, and return the (systems, columns, 1, j) weights y that minimise
    ‖r − A M V y‖.

    The Hessenberg matrix H is kept as Q H = R. With the rotations multiplied out into Q, a new column
    takes one product instead of one launch for each earlier rotation, and the projected right-hand side
    is ‖r‖ times Q's first column.
    """
    length = basis.shape[-2]
    identity = torch.eye(length + 1, dtype=torch.promote_types(r.dtype, torch.float64), device=r.device)
    Q, R = identity.repeat(*r.shape[:2], 1, 1), identity.repeat(*r.shape[:2], 1, 1)
    projected, w, w_norm, j = torch.zeros_like(Q[..., 0]), r, r_norm, 0
    while j < length and (j == 0 or monitor.running(x)):
        basis[..., j, :] = monitor.coefficient(1 / w_norm) * w
        w, overlap, w_norm = _orthogonalise(AM(basis[..., j, :]), basis[..., : j + 1, :], monitor.ranks)
        column = (Q[..., : j + 1, : j + 1] * overlap.unsqueeze(-2)).sum(-1)
        radius = torch.hypot(column[..., j:].abs(), w_norm)
        monitor.halt((radius == 0) | ~radius.isfinite(), Status.BREAKDOWN)

        cosine, sine = column[..., j:] / radius, w_norm / radius
        upper, lower = Q[..., j, :], Q[..., j + 1, :]
        Q[..., j, :], Q[..., j + 1, :] = cosine.conj() * upper + sine * lower, cosine * lower - sine * upper
        column[..., j:] = radius
        # A task that has stopped gets identity columns and zeros on the right, so it takes no part.
        R[..., : j + 1, j] = torch.where(monitor.active, column, identity[: j + 1, j])
        projected[..., j : j + 1] = torch.where(monitor.active, r_norm * Q[..., j, :1], 0)
        monitor.count_step(r_norm * Q[..., j + 1, :1].abs())
        j += 1
    weights = torch.linalg.solve_triangular(R[..., :j, :j], projected[..., :j, None], upper=True)
    return weights.mT.to(r.dtype)


class RestartedGMRES(Krylov):
    name = loop = "gmres"
    option_type: type | None = GMRES
    options, usage = GMRES(), "GMRES(restart=...)"
    products, is_robust = 4.0, True
    if_stuck: str | None = "a larger restart, as in GMRES(restart=200)"

    def cycle_length(self, problem: Problem) -> int:
        return max(1, min(int(self.options.restart), problem.A.n, int(np.max(problem.budget))))

    def step(
        self, A: LinearMap, M: LinearMap, r: Tensor, r_norm: Tensor, x: Tensor, basis: Tensor, monitor: Monitor
    ) -> Tensor:
        """The step from x that minimises the residual over one Krylov space."""
        weights = arnoldi_cycle(lambda v: A(M(v)), r, r_norm, x, basis, monitor)
        return M((weights @ basis[..., : weights.shape[-1], :]).squeeze(-2))

    def recurrence(self, A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
        x, r_norm, n = torch.zeros_like(r), monitor.norm(r), int(monitor.ranks.count(r.shape[2]))
        basis = r.new_empty(*r.shape[:2], min(int(self.options.restart), n, monitor.max_steps), r.shape[2])
        while monitor.running(x):
            step, before = self.step(A, M, r, r_norm, x, basis, monitor), r_norm
            x += step
            r_norm = monitor.norm(r.sub_(A(step)))
            monitor.halt(~(r_norm < STAGNATION * before), Status.STAGNATED)
        return x
