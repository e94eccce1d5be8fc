"""Prove the cause of a failure, on the equilibrated matrix. Nothing here runs for a solve that succeeds quickly."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import RUNNING, Counts, Mask, Status
from .._kernels.portable import widen
from .._operators.protocol import Symmetry
from .goal import Goal, Iterate
from .krylov.monitor import dot
from .protocol import LinearSolver
from .subspaces import constants_of

_NULL_IN_EPSILONS = 4


def _normalised(goal: Goal, vectors: Tensor) -> Tensor:
    return (vectors / goal.A.ranks.largest(vectors)[..., None]).to(goal.b.dtype)


def has_no_solution(goal: Goal, reached: Iterate) -> Mask:
    """Look for a null vector of Aᴴ with a component in b. A constant is that of each part of a Laplacian without
    a Dirichlet row, and a least-squares residual tends to one for any matrix."""
    found, noise = np.zeros(goal.target.shape, bool), _NULL_IN_EPSILONS * torch.finfo(goal.b.dtype).eps
    A, ranks = goal.scaled, goal.A.ranks
    adjoint = A if A.entries is None or A.is_hermitian.all() else A.adjoint()

    def violated_rows(vectors: Tensor) -> Tensor:
        """Row by row, or large rows would hide small ones that a vector does not satisfy."""
        return ~(adjoint(vectors).abs() <= noise * adjoint.magnitudes(vectors))

    floating, constants = torch.ones_like(goal.b), constants_of(A)
    if A.scaling is not None:
        floating, constants = _normalised(goal, floating / A.scaling.rows[:, None]), constants / A.scaling.rows
    if constants.has_parts:
        is_held = constants.projection(widen(violated_rows(floating).to(goal.b.dtype))) != 0
        floating = _normalised(goal, constants.projection(goal.scaled_side()).masked_fill_(is_held, 0))
    for candidate in (floating, _normalised(goal, reached.r)):
        if (is_null := ~ranks.any_row(violated_rows(candidate))).any():
            # On an uneven matrix, the load of the other rows must not hide that of the candidate's.
            b = _normalised(goal, goal.scaled_side() * (candidate != 0 if goal.A.is_uneven else 1))
            overlap, *squares = ranks.total(torch.stack([dot(candidate, b), dot(candidate, candidate), dot(b, b)]))
            cosine = (overlap / (squares[0] * squares[1]).sqrt()).abs().squeeze(-1).cpu().numpy()
            found |= is_null & (cosine > np.maximum(goal.target / reached.plain.b, noise))
    return found


def has_constant_null_vector(goal: Goal) -> Mask:
    A = goal.scaled
    constants = constants_of(A) if A.scaling is None else constants_of(A) / A.scaling.columns
    return ~constants.is_moved_by(A).cpu().numpy()[:, None] & (goal.nullspace is None)


def is_null_vector(goal: Goal, reached: Iterate) -> Mask:
    """Whether x has grown until xᴴ A x is no more than rounding the entries could make it. A x must be small too, since
    terms of both signs cancel on an indefinite matrix."""
    A, x = goal.scaled, _normalised(goal, goal.scaled_solution(reached.x))
    image, bound, eps = A(x), A.magnitudes(x), reached.plain.eps
    sums = A.ranks.total(torch.stack([dot(x, image), dot(x.abs(), bound), dot(image, image), dot(bound, bound)]))
    energy, most_energy, squares, most_squares = sums.abs().squeeze(-1).cpu().numpy()
    return (energy <= eps * most_energy) & (squares <= eps * most_squares)


def proven_cause(goal: Goal, solver: LinearSolver, reached: Iterate) -> Counts:
    """For each task, what is certain to keep the solver from converging, or RUNNING if nothing is known."""
    cause = np.full(goal.target.shape, RUNNING)
    if solver.requires >= Symmetry.HERMITIAN:
        cause[~goal.scaled.is_hermitian] = Status.NOT_SYMMETRIC
    cause[has_no_solution(goal, reached)] = Status.SINGULAR
    return cause


def is_hopeless(goal: Goal, solver: LinearSolver, reached: Iterate) -> Mask:
    return goal.is_at_floor(reached) | (proven_cause(goal, solver, reached) != RUNNING)
