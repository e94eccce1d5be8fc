"""LOBPCG (Knyazev, 2001) for the smallest pairs, with an orthonormal basis (Duersch, Shao, Yang and Gu, 2018).

Each step takes the best vectors in the span of the present ones X, their last changes P, and their preconditioned
residuals W. A few spare vectors speed up the last wanted ones, and show where the spectrum goes on.
"""

import functools
import math

import torch
from torch import Tensor

from ..._kernels.interface import Status
from . import complement
from .basis import orthonormalised, rayleigh_ritz, whole_space
from .goal import Goal, Pairs, count_up_to_gap
from .pencil import Pencil, column_norms, unit_columns

# Within this many roundings of its terms, a residual that does not halve in that many steps is at its floor.
_NOISE, _PATIENCE = 200, 30

# A X is updated like X, and drifts from the product.
_STEPS_BETWEEN_PRODUCTS = 20


def lobpcg(pencil: Pencil, goal: Goal, precondition: complement.BlockMap, guess: Tensor | None) -> Pairs:
    width = min(goal.k + max(4, goal.k // 4), pencil.n)
    if is_whole := 4 * width > pencil.n:
        X = whole_space(pencil)
    else:
        start = pencil.random(width)
        if guess is not None:
            start[:, : guess.shape[1]] = guess[:, :width]
        X = orthonormalised(pencil, start, start[:, :0])[0]
    values, X = rayleigh_ritz(pencil, X)
    AX, P, AP = pencil.A @ X, X[:, :0], X[:, :0]
    budget = max(1000, 10 * pencil.n) if goal.max_iterations is None else goal.max_iterations
    best, best_step, step, is_fresh = math.inf, 0, 0, True
    while True:
        MX = pencil.mass(X)
        R = AX - MX * values
        count, errors, allowed = _errors(pencil, goal, values, R, MX)
        if (excess := float((errors / allowed)[: count + 1].max())) < best / 2:
            best, best_step = excess, step
        is_stuck = is_whole or step - best_step >= _PATIENCE
        if not is_fresh and (excess <= 1 or is_stuck or step >= budget or step % _STEPS_BETWEEN_PRODUCTS == 0):
            values, X = rayleigh_ritz(pencil, X)
            AX, AP, is_fresh = pencil.A @ X, pencil.A @ P, True
            continue
        if excess <= 1 or is_stuck or step >= budget:
            residuals = pencil.backward_errors(values[:count], X[:, :count])
            if (status := _verdict(pencil, goal, excess, residuals)) != Status.RUNNING or is_whole or step >= budget:
                break
            best_step = step
        is_active = (errors > allowed) | ~(errors > allowed).any()
        W = orthonormalised(pencil, unit_columns(precondition(R[:, is_active])), torch.cat((X, P), 1))[0]
        values, X, AX, P, AP = _best_in(torch.cat((X, P, W), 1), torch.cat((AX, AP, pencil.A @ W), 1), width)
        step, is_fresh = step + 1, False

    status = Status.ITERATION_LIMIT if status == Status.RUNNING else status
    solve_outside = functools.partial(complement.with_preconditioner, pencil, precondition)
    error = float(errors[:count].max())
    return Pairs(values[:count], X[:, :count], residuals, status, step, error, values[count:][:1], solve_outside)


def _errors(pencil: Pencil, goal: Goal, values: Tensor, R: Tensor, MX: Tensor) -> tuple[int, Tensor, Tensor]:
    """How many pairs to keep, and for all the error and its tolerance. A residual over a distance between eigenvalues
    is an angle, and the distance is that from the first pair to the first that is not kept."""
    distances, resolution = (values - values[0]).cpu(), 64 * pencil.eps * pencil.scale
    most = len(values) - (len(values) < pencil.n)
    count = count_up_to_gap(distances + resolution, goal.k, most, resolution) or goal.k
    reach = float(distances[min(count, len(values) - 1)])
    reach = reach if reach > resolution else pencil.scale
    errors = column_norms(pencil.weights * R) / column_norms(pencil.weights * MX) / reach
    allowed = torch.full_like(errors, max(goal.rtol, pencil.eps))
    allowed[count:] = max(goal.rtol, 1e-3)
    return count, errors, allowed


def _verdict(pencil: Pencil, goal: Goal, excess: float, residuals: Tensor) -> Status:
    is_noise = float(residuals.max()) <= _NOISE * pencil.eps
    if excess <= 1 and (is_noise or float(residuals.max()) <= goal.rtol):
        return Status.CONVERGED
    if not is_noise:
        return Status.RUNNING
    return Status.ROUNDING_FLOOR if excess * max(goal.rtol, pencil.eps) <= 0.1 else Status.BREAKDOWN


def _best_in(S: Tensor, AS: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """λ, X, A X, P and A P. P spans what the new X lacks of the old, which is S's first columns."""
    values, C = torch.linalg.eigh((S.mH @ AS).cpu())
    others = C[:, width:]
    combinations = torch.cat((C[:, :width], others @ torch.linalg.qr(others[:width].mH).Q), 1).to(S.device)
    (X, P), (AX, AP) = ((each @ combinations).tensor_split([width], 1) for each in (S, AS))
    return values[:width].to(S.device), X, AX, P, AP
