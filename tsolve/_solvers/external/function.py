"""A function of the user's as a method."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..._kernels.portable import widen
from ..._operators.functions import checked
from ..protocol import LinearSolver, Problem, Result, table_of


class UserMethod(LinearSolver):
    """Its options are the function (A, b) -> x, which gets one system at a time, in the user's own units."""

    name, usage, needs_whole_matrix = "callable", "a callable (A, b) -> x", True
    option_type: Any = Callable
    takes_users_units = True
    capture_obstacle = "the host checks the result of a callable method, and calls it again. Name a Krylov method"

    def solve(self, state: None, problem: Problem) -> Result:
        A, b, wanted = problem.A, problem.b, problem.budgets > 0
        unit = np.ones(wanted.shape) if problem.unit is None else problem.unit
        b_unit = torch.from_numpy(unit[..., None]).to(b.device)
        x_unit, x = b_unit if A.scale is None else b_unit / A.scale[:, None, None], torch.zeros_like(b)
        for system in np.flatnonzero(wanted.any(1)).tolist():
            at = system, np.flatnonzero(wanted[system]).tolist()
            r = (widen(b[at]) / b_unit[at]).to(b.dtype)
            sides = list(r) if problem.is_vector else [r.mT.contiguous()]
            xs = [checked(self.options(A.as_given(system), y), y.shape, y, "method").detach() for y in sides]
            x[at] = (widen(torch.stack(xs) if problem.is_vector else xs[0].mT) * x_unit[at]).to(b.dtype)
        return Result(x, table_of(np.zeros(wanted.shape), wanted))
