"""What a solve must reach, where it starts, and the iterates on the way, with their norms on the host."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.interface import B_NORM, FLOOR_IN_EPSILONS, R_NORM, RUNNING, Counts, Mask, Reals, Residual, Status
from .._operators.protocol import SquareOperator
from .._sparse.operands import is_single
from .history import History
from .options import Options
from .progress import ProgressBar
from .protocol import Problem


def highest_floor(dtype: torch.dtype) -> float:
    """At the rounding floor, a larger relative residual means that the matrix is singular to working precision."""
    return 0.1 if is_single(dtype) else 1e-4


class Iterate(NamedTuple):
    """A `Residual` whose norms have been read."""

    x: Tensor
    r: Tensor
    unit: Reals
    b_norm: Reals
    r_norm: Reals
    product_norm: Reals

    @property
    def relative_residual(self) -> Reals:
        return self.r_norm / (self.b_norm + (self.b_norm == 0))

    @property
    def is_at_floor(self) -> Mask:
        size = self.product_norm + self.b_norm
        return np.isfinite(size) & (self.r_norm <= FLOOR_IN_EPSILONS * torch.finfo(self.x.dtype).eps * size)

    @property
    def is_meaningful(self) -> Mask:
        return self.r_norm < highest_floor(self.x.dtype) * self.b_norm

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
    """One solve with A or Aᴴ. All attempts at it share this, and it is dropped with their result."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options, self.is_fixed_budget = problem, options, options.is_fixed_budget
        self.A: SquareOperator = problem.A
        self.b, self.x0 = plain(problem.b), None if problem.x0 is None else plain(problem.x0)
        self.rtol, self.atol = options.tolerances(self.b.dtype, derivative=problem.role != "forward")
        self.history = self._new_history() if options.history or options.progress else None

    def _new_history(self) -> History:
        self.A.reader.confirm("history=True and progress=True read the residual as the solve goes on")
        options, first, bar = self.options, self.start.relative_residual, None
        if options.progress and self.A.ranks.rank == 0:
            target = self.start._replace(r_norm=self.target).relative_residual
            budget = options.max_iterations if self.is_fixed_budget else None
            bar = ProgressBar(self.problem.role, first, target, budget)
        return History(first, bar, every_step=bool(options.history))

    def measure(self, x: Tensor | None, correction: Tensor | None = None) -> Iterate:
        return self._read(self.A.residual(self.b, x, correction))

    def _read(self, residual: Residual) -> Iterate:
        return Iterate(residual.x, residual.r, *self.A.reader.read(residual.norms)[0])

    def first_residual(self) -> Residual:
        """A guess is dropped if it is worse than zero by more than one run could make up, as any is for b = 0."""
        if self.x0 is None:
            return self.A.residual(self.b, None)
        guess = self.A.residual(self.b, self.x0.clone())
        is_kept = guess.norms[R_NORM] * torch.finfo(self.b.dtype).eps < guess.norms[B_NORM]
        if not self.A.reader.is_capturing and is_kept.all():
            return guess
        is_kept |= self.A.ranks.total((~self.x0.isfinite()).sum(-1)) > 0  # So that the fault is reported.
        zero, rows = self.A.residual(self.b, None), is_kept[..., None]
        return Residual(*map(torch.where, (rows, rows, is_kept), guess, zero))

    @cached_property
    def start(self) -> Iterate:
        return self._read(self.first_residual())

    @cached_property
    def target(self) -> Reals:
        """The residual norm to reach, in an iterate's units."""
        return np.maximum(self.rtol * self.start.b_norm, self.atol * self.start.unit)

    def unreachable_rows(self) -> Tensor | None:
        """A (systems, columns, n) mask of the equations that read 0 = b with b not zero, if there may be any."""
        entries = self.A.entries
        return None if entries is None or entries.has_sound_rows else entries.empty_rows()[:, None] & (self.b != 0)

    @cached_property
    def screened(self) -> Counts:
        """The status of each task that needs no method, since it is solved already or beyond any. Otherwise RUNNING."""
        A, r_norm = self.A, self.start.r_norm
        status = np.where(r_norm <= self.target, 0, RUNNING)
        if A.has_sound_rows and np.isfinite(r_norm).all():
            return status
        if (rows := self.unreachable_rows()) is not None:
            status[A.ranks.any_row(rows) & (status == RUNNING)] = Status.SINGULAR
        status[~(A.is_finite[:, None] & np.isfinite(r_norm))] = Status.NON_FINITE
        return status
