"""Repeat a small solve without deciding anything again.

On a few dozen unknowns, choosing a method and preparing its launches takes longer than the solve. So a small solve that
succeeded at once leaves behind what it ran. The next call with the same pattern, shapes and options runs that, and
then checks that the new values would have led to the same choices. If they would not, or if the tolerance is not met,
the call starts again in the usual way. The result has the same bits either way.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.interface import ITERATIONS, RUNNING, SUSPECT_GROWTH, Execution, SmallSolve
from .._operators.protocol import Symmetry
from .._operators.stored import ANY_UNEVENNESS, NEGATIVE_DIAGONAL, UNEVEN, StoredForm, symmetry_of, traits_of
from .info import Record

LEEWAY = 4
"""If a method works on an uneven matrix as it is, it does not see the weighted residual. That ends near the plain one,
on either side, so it passes within this factor of the tolerance."""

MOST_WORK, MOST_TASKS = 32_768, 64
"""For each system, and in all. Beyond these, the host's time no longer matters."""

Quick = tuple[Tensor, list[Any], tuple[Any, ...]]
"""A success: x in the shape of b, each task's status, steps and residual, and the first fields of a Record."""


class Repeat:
    """A solve and its adjoint, kept with the pattern until one of them fails."""

    symmetry: Symmetry | None = None
    """That for which "auto" chose the method, or None if the user did."""

    def __init__(self, solve: SmallSolve, rtol: float, fixed_budget: int | None, record: Record) -> None:
        self._solve, self._rtol, self._fixed_budget = solve, rtol, fixed_budget
        self._most_growth = SUSPECT_GROWTH / torch.finfo(solve.dtype).eps
        self._names, self._executions = (record.method, record.preconditioner), dict[bool, Execution | None]()

    def run(self, form: StoredForm, values: Tensor, b: Tensor, adjoint: bool) -> Quick | None:
        structure = form.structure
        orientation, symmetry = structure.by_cols if adjoint else structure.by_rows, None if adjoint else self.symmetry
        if adjoint not in self._executions:
            assert orientation.kernels.LOOPS is not None
            solve = self._solve._replace(test_symmetry=symmetry is not None)
            self._executions[adjoint] = orientation.kernels.LOOPS.plan(orientation.layout, solve)
        if (execute := self._executions[adjoint]) is None:
            return None
        tasks = plain(b if b.ndim == 1 else form.to_tasks(b, "forward"))
        x, (statistics, state, norms) = execute(orientation.gather(values), tasks)
        n, progress, rows = tasks.shape[-1], state[:, : ITERATIONS + 1].tolist(), []
        for (status, steps), (_, size, r, product, *weighted) in zip(progress, norms.T.tolist(), strict=True):
            weighted_b, weighted_r, product = weighted[:3] or (size, r, product)
            is_met = r <= self._rtol * size and weighted_r <= LEEWAY * self._rtol * weighted_b
            is_met = is_met and (self._fixed_budget is not None or product <= self._most_growth * weighted_b)
            if status != RUNNING and r + size < math.inf and (is_met or steps == self._fixed_budget):
                rows.append((not is_met, steps, r / (size or 1)))  # CONVERGED or BUDGET_SPENT.
        harmless = NEGATIVE_DIAGONAL if self._fixed_budget is None else NEGATIVE_DIAGONAL | ANY_UNEVENNESS
        traits = traits_of(n, self._solve.dtype, statistics)
        is_usual = len(rows) == len(state) and traits & ~harmless == UNEVEN * self._solve.is_uneven
        if is_usual and (symmetry is None or symmetry_of(n, statistics) == symmetry):
            return x if b.ndim == 1 else form.from_tasks(x, b.shape).detach(), rows, self._names
        self._executions[adjoint] = None
        return None
