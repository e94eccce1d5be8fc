"""Find the cause of a failure. Nothing here runs for a solve that succeeds."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Residual
from .._operators.stored import Operator, StoredOperator
from .krylov.monitor import dot
from .protocol import Method
from .refine import Goal
from .status import PENDING, Status, everywhere

_NULL_IN_EPSILONS = 4


def unreachable_rows(operator: StoredOperator, b: Tensor) -> Tensor:
    """A (systems, columns, n) mask of the equations that read 0 = b with b not zero."""
    return operator.empty_rows()[:, None] & (b != 0)


def screen(operator: Operator, goal: Goal, start: Residual) -> Counts:
    """The status of each task that needs no method: solved already, or beyond any."""
    status = np.where(start.r_norm <= goal.target, 0, PENDING)
    if operator.has_sound_rows and everywhere(np.isfinite(start.r_norm)):
        return status
    if isinstance(operator, StoredOperator) and not operator.has_sound_rows:
        unreachable = operator.ranks.any_row(unreachable_rows(operator, goal.b))
        status[unreachable & (status == PENDING)] = Status.SINGULAR
    status[~(operator.is_finite[:, None] & np.isfinite(start.r_norm))] = int(Status.NON_FINITE)
    return status


def has_no_solution(operator: Operator, goal: Goal, reached: Residual) -> Mask:
    """Look for a null vector with a component in b. The constant vector is that of every Laplacian without
    a Dirichlet row, and a least-squares residual tends to one for any Hermitian matrix."""
    found, noise = np.zeros(goal.target.shape, bool), _NULL_IN_EPSILONS * torch.finfo(goal.b.dtype).eps
    scaled_b, ranks = operator.residual(goal.b, None).r, operator.ranks
    for candidate in (torch.ones_like(goal.b), reached.r / ranks.largest(reached.r)[..., None]):
        # Row by row, or large rows would hide small ones that the vector does not satisfy.
        is_null = ~ranks.any_row(~(operator(candidate).abs() <= noise * operator.magnitudes(candidate)))
        overlap, squares = ranks.total(torch.stack([dot(candidate, scaled_b), dot(candidate, candidate)])).abs()
        component = (overlap / squares.sqrt()).squeeze(-1).cpu().numpy()
        found |= is_null & (component > np.maximum(goal.target, noise * reached.b_norm))
    return found


def proven_cause(operator: Operator, method: Method, goal: Goal, reached: Residual) -> Counts:
    """What is certain to keep the method from converging, for each task, or PENDING if nothing is known."""
    cause = np.full(goal.target.shape, PENDING)
    if method.needs_hermitian:
        cause[~operator.is_hermitian] = Status.NOT_SYMMETRIC
    cause[has_no_solution(operator, goal, reached)] = Status.SINGULAR
    return cause
