"""Restarted GMRES (Saad and Schultz, 1986), preconditioned on the right."""

import functools

import torch
from torch import Tensor

from .._kernels.interface import STAGNATION, Recurrence, Stop
from .compiled import has_compiled_loop, run_compiled_loop
from .interface import LinearMap, Method, Outcome, Problem
from .monitor import Monitor, norm, run_recurrence


def _orthogonalise(w: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Classical Gram-Schmidt, twice: as stable as the modified kind, in four products instead of 2j."""
    row, total = w.unsqueeze(-2), w.new_zeros(())
    for _ in range(2):
        overlap = (row.conj() @ basis.mT).conj()  # Conjugating the basis instead would copy it.
        row, total = row - overlap @ basis, total + overlap
    return row.squeeze(-2), total.squeeze(-2)


def _cycle(A: LinearMap, M: LinearMap, r: Tensor, x: Tensor, basis: Tensor, monitor: Monitor) -> Tensor:
    """The step from x that minimises the residual over one Krylov space.

    The Hessenberg matrix H is kept as Q H = R. With the rotations multiplied out into Q, a new column
    takes one product instead of one launch for each earlier rotation, and the projected right-hand side
    is ‖r‖ times Q's first column.
    """
    length, r_norm = basis.shape[-2], norm(r)
    identity = torch.eye(length + 1, dtype=torch.promote_types(r.dtype, torch.float64), device=r.device)
    Q, R = identity.repeat(*r.shape[:2], 1, 1), identity.repeat(*r.shape[:2], 1, 1)
    projected, w, w_norm, j = torch.zeros_like(Q[..., 0]), r, r_norm, 0
    while j < length and (j == 0 or monitor.running(x)):
        basis[..., j, :] = monitor.coefficient(1 / w_norm) * w
        w, overlap = _orthogonalise(A(M(basis[..., j, :])), basis[..., : j + 1, :])
        w_norm = norm(w)
        column = (Q[..., : j + 1, : j + 1] * overlap.unsqueeze(-2)).sum(-1)
        radius = torch.hypot(column[..., j:].abs(), w_norm)
        monitor.halt((radius == 0) | ~radius.isfinite(), Stop.BREAKDOWN)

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
    return M((weights.mT.to(r.dtype) @ basis[..., :j, :]).squeeze(-2))


def gmres(A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor, *, restart: int) -> Tensor:
    x = torch.zeros_like(r)
    basis = r.new_empty(*r.shape[:2], min(restart, r.shape[2], monitor.max_steps), r.shape[2])
    while monitor.running(x):
        step, before = _cycle(A, M, r, x, basis, monitor), norm(r)
        x, r = x + step, r - A(step)
        monitor.halt(~(norm(r) < STAGNATION * before), Stop.STALLED)
    return x


def _run(restart: int, problem: Problem) -> Outcome:
    if not has_compiled_loop(problem):
        return run_recurrence(functools.partial(gmres, restart=restart), problem)
    length = max(1, min(restart, problem.r.shape[2], int(problem.budget.max())))
    return run_compiled_loop(Recurrence("gmres", restart=length), problem)


def restarted_gmres(restart: int) -> Method:
    return Method("gmres", functools.partial(_run, restart), compiled=True)
