"""LOBPCG (Knyazev, 2001) for the smallest pairs, with an orthonormal basis (Duersch, Shao, Yang and Gu, 2018).

Each step takes the best vectors in the span of the present ones X, their last changes P, and their preconditioned
residuals W. A few spare vectors speed up the last wanted ones, and show where the spectrum goes on. A pair
converges at a rate that is set by its gap to the first eigenvalue outside the block, so the block grows if a cluster
reaches past it.
"""

import functools
import math

import torch
from torch import Tensor

from ..._kernels.interface import Status
from . import complement
from .basis import orthonormalised, rayleigh_ritz, whole_space
from .dense import eigh
from .goal import Goal, Pairs, count_up_to_gap
from .pencil import Pencil, column_norms, unit_columns

# Within this many roundings of its terms, a residual that does not halve in that many steps is at its floor.
_NOISE, _PATIENCE = 200, 30

# A X is updated like X, and drifts from the product.
_STEPS_BETWEEN_PRODUCTS = 20

# The block may grow if the error falls by less than this factor between two such products, up to so many spare vectors.
_SLOW, _MOST_SPARE = 10, 128


def lobpcg(pencil: Pencil, goal: Goal, precondition: complement.BlockMap, guess: Tensor | None) -> Pairs:
    width = min(goal.k + max(4, goal.k // 4), pencil.n)
    # The spare vectors must be new: if they began as eigenvectors, nothing would search for a smaller eigenvalue.
    guess = None if guess is None else guess[:, : goal.k]
    values, X = _widened(pencil, pencil.like.new_empty(pencil.n, 0), width, precondition, guess)
    AX, P, AP = pencil.A @ X, X[:, :0], X[:, :0]
    budget = max(1000, 10 * pencil.n) if goal.max_iterations is None else goal.max_iterations
    best, earlier_best, best_step, step, is_fresh = math.inf, math.inf, 0, 0, True
    while True:
        MX, width = pencil.mass(X), len(values)
        R, is_whole = AX - MX * values, width == pencil.n
        count, errors, allowed = _errors(pencil, goal, values, R, MX, step)
        if (excess := float((errors / allowed)[: count + 1].max())) < best / 2:
            best, best_step = excess, step
        is_stuck, is_due = is_whole or step - best_step >= _PATIENCE, step % _STEPS_BETWEEN_PRODUCTS == 0
        if not is_fresh and (excess <= 1 or is_stuck or step >= budget or is_due):
            is_slow = excess > 1 and step < budget and (is_stuck or (is_due and _SLOW * best > earlier_best))
            earlier_best, is_fresh = best if is_due else earlier_best, True
            if is_slow and _ends_in_cluster(pencil, goal, values, step):
                values, X = _widened(pencil, X, goal.k + min(2 * (width - goal.k), _MOST_SPARE), precondition)
                P, best, earlier_best = X[:, :0], math.inf, math.inf
            else:
                values, X = rayleigh_ritz(pencil, X)
            AX, AP = pencil.A @ X, pencil.A @ P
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


def _widened(
    pencil: Pencil, X: Tensor, width: int, precondition: complement.BlockMap, guess: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best pairs in the span of X and new vectors. The preconditioner takes a penalty's rows out of those."""
    if 4 * width > pencil.n:
        return rayleigh_ritz(pencil, whole_space(pencil))
    new = unit_columns(precondition(pencil.random(width - X.shape[1])))
    if guess is not None:
        new[:, : guess.shape[1]] = guess
    return rayleigh_ritz(pencil, torch.cat((X, orthonormalised(pencil, new, X)[0]), 1))


def _resolved_gap(pencil: Pencil, steps: int) -> float:
    """The least gap over which a polynomial of this degree damps an error by a few digits."""
    return pencil.scale * (8 / max(steps, 8)) ** 2


def _ends_in_cluster(pencil: Pencil, goal: Goal, values: Tensor, steps: int) -> bool:
    """Whether the spare values are far closer together than these steps could have brought them in an even spectrum."""
    spread = float(values[-1] - values[goal.k - 1])
    return len(values) < goal.k + _MOST_SPARE and spread < _resolved_gap(pencil, steps) / 30


def _errors(
    pencil: Pencil, goal: Goal, values: Tensor, R: Tensor, MX: Tensor, steps: int
) -> tuple[int, Tensor, Tensor]:
    """How many pairs to keep, and for all the error and its tolerance. A residual over a distance between eigenvalues
    is an angle, and the distance is that from the first pair to the first that is not kept."""
    values = values.cpu()
    distances, resolution = values - values[0], 64 * pencil.eps * pencil.scale + 1e-9 * abs(float(values[0]))
    most = len(values) - (len(values) < pencil.n)
    # A gap counts only if it is wide beside the whole block, so that a cluster is kept as one.
    count = count_up_to_gap(distances + distances[-1] + resolution, goal.k, most, resolution) or goal.k
    reach = float(distances[min(count, len(values) - 1)])
    reach = reach if reach > resolution else _resolved_gap(pencil, steps)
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
    values, C = eigh((S.mH @ AS).cpu())
    others = C[:, width:]
    combinations = torch.cat((C[:, :width], others @ torch.linalg.qr(others[:width].mH).Q), 1).to(S.device)
    (X, P), (AX, AP) = ((each @ combinations).tensor_split([width], 1) for each in (S, AS))
    return values[:width].to(S.device), X, AX, P, AP
