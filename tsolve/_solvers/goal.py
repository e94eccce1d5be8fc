"""What a solve must reach, where it starts, and the iterates on the way, with their norms on the host."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import kernels_for, plain
from .._kernels.interface import (
    ALL_NORMS,
    B_NORM,
    DEEPEST_AIM_IN_EPSILONS,
    EVEN_SPREAD,
    FLOOR_IN_EPSILONS,
    LEAST_NORM,
    MANY_STEPS,
    PRODUCT_NORM,
    R_NORM,
    R_UNIT,
    REMAINDER,
    RUNNING,
    SUSPECT_GROWTH,
    UNIT,
    WEIGHTED_B_NORM,
    Counts,
    Mask,
    Reals,
    Residual,
    Scaling,
    Status,
    Step,
)
from .._kernels.portable import widen
from .._operators.protocol import SquareOperator
from .._sparse.operands import is_single
from .history import History
from .nullspace import NullSpace
from .options import Options
from .progress import ProgressBar
from .protocol import Problem
from .repeat import LEEWAY

# On an even matrix the weighted norms are the plain ones.
_FROM_PLAIN_NORMS = [UNIT, *[B_NORM, R_NORM, PRODUCT_NORM] * 2, R_NORM, UNIT]

_SPREAD = "the spread that the residual test allows for"


def highest_floor(dtype: torch.dtype) -> float:
    """At the rounding floor, a larger relative residual no longer shows that x has any correct digits."""
    return 0.1 if is_single(dtype) else 1e-4


class Norms(NamedTuple):
    """Those of b, of the residual and of |A||x|, for each task."""

    b: Reals
    r: Reals
    product: Reals
    eps: float

    @property
    def relative(self) -> Reals:
        return self.r / (self.b + (self.b == 0))

    @property
    def is_at_floor(self) -> Mask:
        size = self.product + self.b
        return np.isfinite(size) & (self.r <= FLOOR_IN_EPSILONS * self.eps * size)

    @property
    def has_grown(self) -> Mask:
        return self.eps * self.product > SUSPECT_GROWTH * self.b

    def reduction_for(self, target: Reals) -> Reals:
        return np.maximum(target, DEEPEST_AIM_IN_EPSILONS * self.eps * self.product) / self.r


class Iterate(NamedTuple):
    """A `Residual` whose norms have been read."""

    x: Tensor
    r: Tensor
    norms: Reals
    error: Reals
    """An estimate of the relative error of x, or NaN where none was made."""

    @classmethod
    def of(cls, residual: Residual, norms: Reals) -> "Iterate":
        if len(norms) < ALL_NORMS:
            norms = norms[_FROM_PLAIN_NORMS]
            norms[REMAINDER] /= norms[B_NORM] + (norms[B_NORM] == 0)
        return cls(residual.x, residual.r, norms, np.full(norms.shape[1:], np.nan))

    def _three_norms(self, first: int) -> Norms:
        return Norms(self.norms[first], self.norms[first + 1], self.norms[first + 2], torch.finfo(self.x.dtype).eps)

    @property
    def plain(self) -> Norms:
        return self._three_norms(B_NORM)

    @property
    def weighted(self) -> Norms:
        return self._three_norms(WEIGHTED_B_NORM)

    @property
    def remainder(self) -> Reals:
        return self.norms[REMAINDER]

    def where(self, mask: Mask, other: "Iterate") -> "Iterate":
        if mask.all():
            return self
        tasks = torch.from_numpy(mask[..., None]).to(self.x.device)
        norms = (np.where(mask, a, b) for a, b in zip(self[2:], other[2:], strict=True))
        return Iterate(self.x.where(tasks, other.x), self.r.where(tasks, other.r), *norms)


class Outcome(NamedTuple):
    """What one or more attempts have reached."""

    best: Iterate
    status: Counts
    iterations: Counts


class Goal:
    """One solve with A or Aᴴ. All attempts at it share this, and it is dropped with their result.

    An iterate's x and norms belong to `A`, which is the user's. Its r, and the corrections for it, belong to `scaled`,
    on which the solvers work. If A is uneven, an iterate must pass the residual test twice: plain and weighted.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options, self.is_fixed_budget = problem, options, options.is_fixed_budget
        self.A: Any = problem.A
        self.scaled: SquareOperator = options.working_operator(self.A)
        self.scaling = self._scaling_of_the_test()
        self.leeway = LEEWAY if self.scaled is self.A else 1
        self.b, self.x0 = plain(problem.b), None if problem.x0 is None else plain(problem.x0)
        self.nullspace: NullSpace | None = self.scaled.nullspace
        if self.nullspace is not None:
            self.b, self.x0 = self.nullspace.reduced(self.b, self.x0)
        self.rtol, self.atol = options.tolerances(self.b.dtype, derivative=problem.role != "forward")
        self.history = self._new_history() if options.history or options.progress else None

    def _scaling_of_the_test(self) -> Scaling | None:
        if (scaling := self.scaled.scaling) is not None:
            if (spread := self.A.shared_states.get(_SPREAD)) is None:  # A and Aᴴ have the same.
                # Where unknowns are barely coupled, the entries leave their units open, and b may be in any of them.
                wider = (scaling.spread / torch.finfo(self.problem.b.dtype).eps).sqrt_()
                spread = self.A.shared_states[_SPREAD] = scaling.spread.where(scaling.spread <= EVEN_SPREAD, wider)
            return scaling._replace(spread=spread)
        if self.A.reader.is_capturing:  # A replay may meet an uneven matrix where its warm-up did not.
            own = self.A.own_scaling
            return own._replace(spread=0 * own.spread) if self.is_fixed_budget else own
        return self.A.own_scaling if self.A.is_uneven and not self.is_fixed_budget else None

    def _new_history(self) -> History:
        self.A.reader.confirm("history=True and progress=True read the residual as the solve goes on")
        options, first, bar = self.options, self.start.plain, None
        if options.progress and self.A.ranks.rank == 0:
            budget = options.max_iterations if self.is_fixed_budget else None
            bar = ProgressBar(self.problem.role, first.relative, first._replace(r=self.target).relative, budget)
        return History(first.relative, bar, every_step=bool(options.history))

    @property
    def least_reduction(self) -> float:
        """One run gains no more than the precision, but on a fixed budget it stops only short of underflow. On a
        singular matrix rounding feeds the null space, and a recurrence that tries to reduce that residual diverges."""
        eps = torch.finfo(self.b.dtype).eps
        return 2048 * eps if self.nullspace is not None else eps * eps if self.is_fixed_budget else eps

    def correction_problem(self, r: Tensor, **settings: Any) -> Problem:
        r = r if self.nullspace is None else self.nullspace.in_range(r)
        return self.problem._replace(A=self.scaled, b=r, x0=None, **settings)

    def scaled_side(self) -> Tensor:
        """R b, in double precision."""
        scaling = self.scaled.scaling
        return widen(self.b) if scaling is None else widen(self.b) * scaling.rows[:, None]

    def scaled_solution(self, x: Tensor) -> Tensor:
        """C⁻¹ x, in double precision."""
        scaling = self.scaled.scaling
        return widen(x) if scaling is None else widen(x) / scaling.columns[:, None]

    def residual(self, step: Step) -> Residual:
        if self.nullspace is not None and step.correction is not None:
            step = step._replace(correction=self.nullspace.shortest(step.correction))
        if self.scaling is None:
            return self.A.residual(self.b, step.x, step.correction)
        return self.A.equilibrated_residual(self.scaling, self.b, step)

    def step_from(self, start: Iterate, correction: Tensor) -> Step:
        unit, device = np.ascontiguousarray(start.norms[R_UNIT]), self.b.device
        x = None if self.x0 is None and start is self.start else start.x
        return Step(x, correction, None if self.scaling is None else kernels_for(device).upload(unit, device))

    def measure(self, step: Step) -> Iterate:
        return self._read(self.residual(step))

    def _read(self, residual: Residual) -> Iterate:
        return Iterate.of(residual, self.A.reader.read(residual.norms)[0])

    def first_residual(self) -> Residual:
        """A guess is dropped if it is worse than zero by more than one run could make up, as any is for b = 0."""
        if self.x0 is None:
            return self.residual(Step())
        guess = self.residual(Step(self.x0.clone()))
        is_kept = guess.norms[R_NORM] * torch.finfo(self.b.dtype).eps < guess.norms[B_NORM]
        if not self.A.reader.is_capturing and is_kept.all():
            return guess
        is_kept |= self.A.ranks.total((~self.x0.isfinite()).sum(-1)) > 0  # So that the fault is reported.
        zero, rows = self.residual(Step()), is_kept[..., None]
        return Residual(*map(torch.where, (rows, rows, is_kept), guess, zero))

    @cached_property
    def start(self) -> Iterate:
        return self._read(self.first_residual())

    @cached_property
    def target(self) -> Reals:
        """The plain norm of the residual to reach, in an iterate's units."""
        return np.maximum(self.rtol * self.start.plain.b, self.atol * self.start.norms[UNIT])

    def weighted_target(self, reached: Iterate) -> Reals:
        """atol is in the user's units, so it is enough by itself."""
        plain, weighted = reached.plain, reached.weighted
        meets_atol = np.maximum(plain.r, LEAST_NORM) <= self.atol * reached.norms[UNIT]
        return np.where(meets_atol | (weighted.r == 0), weighted.r, self.target * (weighted.b / plain.b))

    def is_met(self, reached: Iterate, steps: Counts | int = 0) -> Mask:
        """If ‖R r‖ passes, the weighted residual may miss in two cases, as long as it keeps half the digits.

        At its rounding floor, every equation holds as well as it can. And after many steps, a restart would lose much,
        while the error of x exceeds any residual by a condition number of about their square.
        """
        rtol, excuse = self.target / reached.plain.b, (steps / MANY_STEPS) ** 2
        excuse = np.fmin(np.where(reached.weighted.is_at_floor, np.inf, excuse), rtol**-0.5)
        allowance = np.fmax(self.leeway, excuse * (reached.remainder <= rtol))
        return (reached.plain.r <= self.target) & (reached.weighted.r / allowance <= self.weighted_target(reached))

    def is_at_floor(self, reached: Iterate) -> Mask:
        """Whether rounding is all that keeps it from passing."""
        plain, weighted = reached.plain, reached.weighted
        is_done = (weighted.r <= self.weighted_target(reached)) | weighted.is_at_floor
        return is_done & ((plain.r <= self.target) | plain.is_at_floor)

    def unreachable_rows(self) -> Tensor | None:
        """A (systems, columns, n) mask of the equations that read 0 = b with b not zero, if there may be any."""
        entries = self.A.entries
        return None if entries is None or entries.has_sound_rows else entries.empty_rows()[:, None] & (self.b != 0)

    @cached_property
    def screened(self) -> Counts:
        """The status of each task that needs no method, since it is solved already or beyond any. Otherwise RUNNING."""
        A, r_norm = self.A, self.start.plain.r
        status = np.where(self.is_met(self.start), 0, RUNNING)
        if A.has_sound_rows and np.isfinite(r_norm).all():
            return status
        if (rows := self.unreachable_rows()) is not None:
            status[A.ranks.any_row(rows) & (status == RUNNING)] = Status.SINGULAR
        status[~(A.is_finite[:, None] & np.isfinite(r_norm))] = Status.NON_FINITE
        return status
