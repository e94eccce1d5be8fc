"""LSMR (Fong and Saunders, 2011), for min ‖b − Ax‖ with A of any shape and rank.

Golub and Kahan's process starts from β₁u₁ = b and α₁v₁ = Aᴴu₁, and goes on by

    βₖ₊₁uₖ₊₁ = A vₖ − αₖuₖ,    αₖ₊₁vₖ₊₁ = Aᴴuₖ₊₁ − βₖ₊₁vₖ.

One rotation a step makes its bidiagonal matrix an upper one, R, with ρ on the diagonal and θ above it. That gives
LSQR's iterate y, whose residual has the norm |φ̄|:

    wₖ = (vₖ − θₖwₖ₋₁) / ρₖ,    yₖ = yₖ₋₁ + φₖwₖ.

The vectors Aᴴ(b − Ayₖ) are orthogonal, with norms θₖ₊₁|φₖ|. So the x with the least ‖Aᴴr‖, which is LSMR's, is a
running mean of the yₖ, weighted by the inverse squares of those norms.

A stored matrix takes the compiled loop, where the device has one. Otherwise the device runs the process, which depends
on none of the rest, for several steps at a time. The host then takes those steps on the α and β alone, and one matrix
product brings w, y and x up to date.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._kernels import kernels_for, resolved
from ..._kernels.interface import SHORTEST_VECTOR, Counts, DampedMatrix, Lsmr, Mask, Reals, Status
from ..._operators.functions import LinearMap
from ..protocol import LinearSolver, Problem, Result, table_of

_STEPS_AT_A_TIME = 8

# The places of w, y and x in the basis. The v of each step follow.
_W, _Y, _X, _FIRST_V = range(4)


class Spectrum(NamedTuple):
    """Estimates of the extreme singular values, among those that the process has met."""

    smallest: Reals
    largest: Reals


class Progress(NamedTuple):
    residual: Reals
    """‖r‖"""
    normal: Reals
    """‖Aᴴr‖"""
    spectrum: Spectrum


class StoppingRule(NamedTuple):
    """When a run may stop. Each field is a number, or has one for each task."""

    x_norm: Reals
    b_norm: Reals
    tolerance: float
    """For the bound on the error."""
    depth: Reals
    """The backward error that must be reached too."""
    eps: float
    """The backward error beyond which steps are of no use."""
    negligible: Reals
    """A singular value below this share of the largest ends the run."""

    def is_met(self, progress: Progress) -> Mask:
        residual, normal, (smallest, largest) = progress
        size = size_of(self.x_norm, self.b_norm, progress.spectrum)
        error = np.minimum(residual, normal / smallest) / smallest
        backward_error = np.fmin(residual / size, normal / residual) / largest
        is_accurate = (error <= self.tolerance * size) & (backward_error <= self.depth)
        return is_accurate | ~(backward_error > self.eps) | (smallest < self.negligible * largest)


def size_of(x_norm: Reals, b_norm: Reals, spectrum: Spectrum) -> Reals:
    """What errors are relative to. Where b is all but orthogonal to the range, x has no digits to get right."""
    return np.maximum(x_norm, np.where(spectrum.largest > 0, b_norm / spectrum.largest, 0))


def _bidiagonalise(A: LinearMap, AH: LinearMap, b: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """β, α and v for each step."""

    def normalised(vector: Tensor) -> tuple[Tensor, Tensor]:
        length = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
        return length, vector / length.clamp(min=SHORTEST_VECTOR)

    beta, u = normalised(b)
    alpha, v = normalised(AH(u))
    while True:
        yield beta, alpha, v
        beta, u = normalised(A(v).addcmul_(alpha, u, value=-1))
        alpha, v = normalised(AH(u).addcmul_(beta, v, value=-1))


class _InverseNorm:
    """‖R⁻¹‖², estimated from below as R gains columns (Duff and Vömel, 2002).

    It is ‖z‖² for a combination z of the columns of R⁻¹ with weights of norm 1. Each step takes the best such
    combination of z and the new column d, which is a 2 × 2 eigenproblem.
    """

    def __init__(self, zero: Reals) -> None:
        self.zz = self._zd = self._dd = zero

    def extend(self, theta: Reals, rho: Reals) -> None:
        zd, self._dd = self._zd * theta / rho, (1 + theta**2 * self._dd) / rho**2
        half_gap = (self.zz - self._dd) / 2
        self.zz = self._dd + half_gap + np.hypot(half_gap, zd)
        self._zd = self.zz * np.sin(np.arctan2(zd, half_gap) / 2)


class _Scalars:
    """The host's part of the recurrence, for all tasks at once."""

    def __init__(self, beta: Reals, alpha: Reals, known: Spectrum) -> None:
        self.progress = Progress(beta, alpha * beta, known)
        self._rho_bar, self._phi_bar = alpha, beta
        self._theta = self._excess = np.zeros_like(beta)
        self._inverse_norm = _InverseNorm(self._theta)

    def step(self, beta: Reals, alpha: Reals, weights: Reals, place: int, running: Mask) -> None:
        """Move w, y and x, which `weights` holds as combinations of the basis. This step's v is at `place`."""
        theta, rho = self._theta, np.hypot(self._rho_bar, beta)
        cosine, sine = self._rho_bar / rho, beta / rho
        phi, self._phi_bar = cosine * self._phi_bar, sine * self._phi_bar
        self._theta, self._rho_bar = sine * alpha, -cosine * alpha

        _, last_normal, known = self.progress
        lsqr_normal = self._theta * np.abs(phi)
        kept = lsqr_normal / np.hypot(lsqr_normal, last_normal)
        w = -theta * weights[_W]
        w[place] = 1
        w /= rho
        y = weights[_Y] + phi * w
        np.copyto(weights, (w, y, y + kept**2 * (weights[_X] - y)), where=running)

        # LSQR's residual is orthogonal to A(x − y), so ‖r‖² exceeds φ̄² by the square of that.
        self._excess = kept**4 * (self._excess + phi**2)
        self._inverse_norm.extend(theta, rho)
        spectrum = Spectrum(
            np.where(running, np.fmin(known.smallest, self._inverse_norm.zz**-0.5), known.smallest),
            np.where(running, np.fmax(known.largest, np.hypot(rho, self._theta)), known.largest),
        )
        self.progress = Progress(np.sqrt(self._phi_bar**2 + self._excess), kept * last_normal, spectrum)


def _to_host(scalars: list[Tensor]) -> Reals:
    """Pairs of β and α, as (steps, 2, systems, columns)."""
    return torch.stack(scalars).squeeze(-1).unflatten(0, (-1, 2)).cpu().numpy()


def _lsmr(
    A: LinearMap, AH: LinearMap, b: Tensor, budget: Counts, known: Spectrum, rule_near: Callable[[Tensor], StoppingRule]
) -> tuple[Tensor, Counts, Spectrum]:
    """x, the steps that each task took, and `known` widened by what they found. All is in double precision.

    `rule_near` is given a recent x, and says when to stop in the next few steps.
    """
    process = _bidiagonalise(A, AH, b)
    beta, alpha, v = next(process)
    ((first_beta, first_alpha),) = _to_host([beta, alpha])
    scalars, steps = _Scalars(first_beta, first_alpha, known), np.zeros_like(budget)
    basis = v.new_zeros(_FIRST_V + _STEPS_AT_A_TIME, *v.shape)
    should_stop = rule_near(basis[_X]).is_met
    running = (budget > 0) & ~should_stop(scalars.progress)
    while running.any():
        lengths, ahead = [], min(_STEPS_AT_A_TIME, int((budget - steps)[running].max()))
        for place in range(_FIRST_V, _FIRST_V + ahead):
            basis[place] = v
            beta, alpha, v = next(process)
            lengths += [beta, alpha]

        weights = np.multiply.outer(np.eye(_FIRST_V, len(basis)), np.ones(budget.shape))
        for place, (next_beta, next_alpha) in enumerate(_to_host(lengths), _FIRST_V):
            scalars.step(next_beta, next_alpha, weights, place, running)
            steps += running
            running &= (steps < budget) & ~should_stop(scalars.progress)
        basis[:_FIRST_V] = torch.einsum("ijsc,jscn->iscn", torch.from_numpy(weights).to(basis), basis)
        should_stop = rule_near(basis[_X]).is_met
    return basis[_X].clone(), steps, scalars.progress.spectrum


def _compiled(
    lsmr: Lsmr, M: DampedMatrix, b: Tensor, budget: Counts, known: Spectrum, rule_near: Callable[[Tensor], StoppingRule]
) -> tuple[Tensor, Counts, Spectrum]:
    """The same in a compiled loop. x changes ever more slowly, so the rule is renewed each time the steps quadruple."""
    kernels = kernels_for(b.device)
    table = kernels.upload(np.stack(np.broadcast_arrays(budget, *known, budget == 0), -1, dtype=np.float64), b.device)
    loop, steps = lsmr.start(M, resolved(b), table), _STEPS_AT_A_TIME
    while True:
        loop.advance(steps, np.stack(np.broadcast_arrays(*rule_near(loop.x)), -1))
        left, smallest, largest, is_stopped = np.moveaxis(kernels.read(table)[0], -1, 0)
        taken = budget - left.astype(np.int64)
        if is_stopped.all():
            return loop.x, taken, Spectrum(smallest, largest)
        steps = 3 * int(taken.max())


class RunsSoFar(Protocol):
    """What the runs of LSMR on one right-hand side hand on to each other."""

    spectrum: Spectrum

    def rule_near(self, x: Tensor) -> StoppingRule: ...


class LSMR(LinearSolver):
    """For min ‖b − Mx‖, or with Mᴴ in place of M."""

    name, is_iterative = "lsmr", True

    def __init__(self, *, adjoint: bool) -> None:
        self._adjoint = adjoint

    def solve(self, state: RunsSoFar, problem: Problem) -> Result:
        M, b, stopping = problem.A, problem.b, (problem.budgets, state.spectrum, state.rule_near)
        if M.has_entries and (lsmr := kernels_for(b.device).LSMR) is not None:
            x, steps, state.spectrum = _compiled(lsmr, M.as_stored(lsmr, adjoint=self._adjoint), b, *stopping)
        else:
            forward, backward = (M.adjoint_product, M) if self._adjoint else (M, M.adjoint_product)
            x, steps, state.spectrum = _lsmr(forward, backward, b, *stopping)
        return Result(x, table_of(np.where(steps < problem.budget, Status.CONVERGED, Status.ITERATION_LIMIT), steps))
