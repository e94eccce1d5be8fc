"""A triangular solve. Substitution is backward stable, so the only check is that its result is finite."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.interface import Reals, Status
from .._operators.protocol import Form
from .._operators.stored import StoredForm, StoredOperator
from .._sparse.indices.structure import Structure
from .info import Record
from .messages import CHECK_THE_CODE, RIGHT_HAND_SIDES, non_finite_vector
from .options import Options
from .protocol import LinearSolver, Problem, Result, Task
from .repeat import Quick


class Substitution(LinearSolver):
    """It takes values that are zero outside the triangle. Its state is the schedule, with the values that it reads."""

    name, needs_entries = "triangular", True

    def __init__(self, form: Form, options: Options, upper: bool, unit: bool) -> None:
        """`upper` is said of A, so Aᴴ has the other triangle."""
        self._upper, self._unit = upper, unit

    def shortcut(self, form: StoredForm, values: Tensor, b: Tensor, adjoint: bool) -> Quick | None:
        rows = form.structure.by_cols if adjoint else form.structure.by_rows
        schedule = rows.schedule(upper=self._upper != adjoint, unit=self._unit)
        x, status = rows.kernels.substitute(schedule, rows.distinct(values.conj() if adjoint else values)[0], plain(b))
        return None if rows.kernels.read(status)[0].item() else (x, [], ())

    def state_for(self, A: StoredOperator) -> Any:
        # Each orientation of a pattern keeps its own schedules, since incomplete factors use them too.
        return self.setup(self.analyse_triangle(A.structure, self._upper != A.is_adjoint), A)

    def analyse_triangle(self, structure: Structure, upper: bool) -> Any:
        return structure.by_rows.schedule(upper=upper, unit=self._unit)

    def setup(self, symbolic: Any, A: StoredOperator) -> Any:
        return symbolic, A.structure.by_rows.distinct(A.values)[0]

    def _substitute(self, state: Any, A: StoredOperator, b: Tensor) -> tuple[Tensor, Tensor]:
        return A.kernels.substitute(state[0], state[1], b)

    def solve(self, state: Any, problem: Problem) -> Result:
        A, (systems, columns, n) = problem.A, problem.b.shape
        x, status = self._substitute(state, A, plain(problem.b.mT).view(len(A.values), -1, columns))
        x = x.view(systems, n, columns).mT
        return Result(x, status, functools.partial(self._conclude, problem, x))

    def _conclude(self, problem: Problem, x: Tensor, status: Reals) -> Result | None:
        """The kernels give one status for all tasks. If that is a failure, find each task's."""
        if status.item() == Status.CONVERGED:
            return None
        A, b = problem.A, plain(problem.b)
        structure, ones = A.structure, A.values.new_ones(len(A.values), A.structure.shape[1], 1)
        diagonal = ones if self._unit else structure.product(A.values.where(structure.rows == structure.cols, 0), ones)
        diagonal = diagonal.view(len(b), -1)
        broken = structure.product((~A.values.isfinite()).float(), ones.real.float())
        codes = torch.where(x.isfinite().all(2) & diagonal.isfinite().all(1, keepdim=True), 0, int(Status.OUT_OF_RANGE))
        codes.masked_fill_((diagonal == 0).any(1, keepdim=True), Status.SINGULAR)
        codes.masked_fill_((broken.view(len(b), -1) > 0).any(1, keepdim=True) | ~b.isfinite().all(2), Status.NON_FINITE)

        def explain(task: Task) -> str:
            if codes[task] == Status.NON_FINITE:
                cause = A.non_finite_entry(task[0]) or non_finite_vector(RIGHT_HAND_SIDES[problem.role], b[task])
                return f"{cause}. {CHECK_THE_CODE}"
            if codes[task] == Status.SINGULAR:
                return (
                    f"A is singular: the diagonal entry in row {int((diagonal[task[0]] == 0).nonzero()[0])} is zero or "
                    "missing. Check the assembly, or pass unitriangular=True if the diagonal stands for ones"
                )
            return f"the solution is outside the range of {x.dtype}. Rescale A or b"

        table = torch.stack((codes, torch.ones_like(codes), torch.full_like(x[..., 0].real, torch.nan)), -1)
        return Result(x, table.double().cpu(), record=Record(self.name), explain=explain)
