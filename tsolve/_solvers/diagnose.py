"""Prove the cause of a failure. Nothing here runs for a solve that succeeds quickly."""

import numpy as np
import torch

from .._kernels.interface import RUNNING, Counts, Mask, Status
from .._operators.protocol import Symmetry
from .goal import Goal, Iterate
from .krylov.monitor import dot
from .protocol import LinearSolver

_NULL_IN_EPSILONS = 4


def has_no_solution(goal: Goal, reached: Iterate) -> Mask:
    """Look for a null vector with a component in b. The constant vector is that of every Laplacian without
    a Dirichlet row, and a least-squares residual tends to one for any Hermitian matrix."""
    found, noise = np.zeros(goal.target.shape, bool), _NULL_IN_EPSILONS * torch.finfo(goal.b.dtype).eps
    A, ranks, scaled_b = goal.A, goal.A.ranks, goal.A.residual(goal.b, None).r
    for candidate in (torch.ones_like(goal.b), reached.r / ranks.largest(reached.r)[..., None]):
        # Row by row, or large rows would hide small ones that the vector does not satisfy.
        is_null = ~ranks.any_row(~(A(candidate).abs() <= noise * A.magnitudes(candidate)))
        overlap, squares = ranks.total(torch.stack([dot(candidate, scaled_b), dot(candidate, candidate)])).abs()
        component = (overlap / squares.sqrt()).squeeze(-1).cpu().numpy()
        found |= is_null & (component > np.maximum(goal.target, noise * reached.b_norm))
    return found


def proven_cause(goal: Goal, solver: LinearSolver, reached: Iterate) -> Counts:
    """For each task, what is certain to keep the solver from converging, or RUNNING if nothing is known."""
    cause = np.full(goal.target.shape, RUNNING)
    if solver.requires >= Symmetry.HERMITIAN:
        cause[~goal.A.is_hermitian] = Status.NOT_SYMMETRIC
    cause[has_no_solution(goal, reached)] = Status.SINGULAR
    return cause


def is_hopeless(goal: Goal, solver: LinearSolver, reached: Iterate) -> Mask:
    return reached.is_at_floor | (proven_cause(goal, solver, reached) != RUNNING)
