"""Repeat a small solve without deciding anything again.

On a few dozen unknowns, choosing a method and preparing its launches takes longer than the solve. So a small solve that
succeeded at once leaves behind what it ran. The next call with the same pattern, shapes and options runs that, and
then checks that the new values would have led to the same choices. If they would not, or if the tolerance is not met,
the call starts again in the usual way. The result has the same bits either way.
"""

import math
from typing import Any

from torch import Tensor

from .._kernels import plain
from .._kernels.interface import ITERATIONS, RUNNING, STATUS, Execution, SmallSolve
from .._operators.protocol import Symmetry
from .._operators.stored import NEGATIVE_DIAGONAL, symmetry_of, traits_of
from .._sparse.indices.structure import Structure
from .info import Record

MOST_WORK, MOST_TASKS = 32_768, 64
"""For each system, and in all. Beyond these, the host's time no longer matters."""


class Repeat:
    """A solve and its adjoint, kept with the pattern until one of them fails."""

    symmetry: Symmetry | None = None
    """That for which "auto" chose the method, or None if the user did."""

    def __init__(self, solve: SmallSolve, rtol: float, record: Record) -> None:
        self._solve, self._rtol, self.names = solve, rtol, (record.method, record.preconditioner)
        self._executions: dict[bool, Execution | None] = {}

    def run(self, structure: Structure, values: Tensor, b: Tensor, adjoint: bool) -> tuple[Tensor, list[Any]] | None:
        """x in the shape of b, and each task's status, steps and residual. None if the usual way is needed."""
        orientation, symmetry = structure.by_cols if adjoint else structure.by_rows, None if adjoint else self.symmetry
        if adjoint not in self._executions:
            assert orientation.kernels.LOOPS is not None
            solve = self._solve._replace(test_symmetry=symmetry is not None)
            self._executions[adjoint] = orientation.kernels.LOOPS.plan(orientation.layout, solve)
        if (execute := self._executions[adjoint]) is None:
            return None
        x, (statistics, state, norms) = execute(orientation.gather(values), plain(b))
        n, (_, b_norms, r_norms, _) = b.shape[-1], norms.tolist()
        tasks = list(zip(state[:, STATUS].tolist(), state[:, ITERATIONS].tolist(), r_norms, b_norms, strict=True))
        is_usual = not traits_of(n, statistics) & ~NEGATIVE_DIAGONAL and (
            symmetry is None or symmetry_of(n, statistics) == symmetry
        )
        if is_usual and all(status != RUNNING and r <= self._rtol * b < math.inf for status, _, r, b in tasks):
            return x, [(0, steps, r / (b or 1)) for _, steps, r, b in tasks]
        self._executions[adjoint] = None
        return None
