"""A solver of the user's, as a method."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Stop
from ..._kernels.portable import widen
from ..protocol import Method, Outcome, Problem


def user_method(solve_system: Callable[[int, Tensor], Tensor]) -> Method:
    """solve_system(system, r) takes and returns (columns, n), in the user's own units."""

    def run(problem: Problem) -> Outcome:
        wanted, dtype = problem.budget > 0, problem.r.dtype
        r_scale = torch.from_numpy(np.ones(wanted.shape) if problem.r_scale is None else problem.r_scale)[..., None].to(
            problem.r.device
        )
        x_scale = r_scale if problem.operator_scale is None else r_scale / problem.operator_scale[:, None, None]
        correction = torch.zeros_like(problem.r)
        for system in np.flatnonzero(wanted.any(1)).tolist():
            columns = np.flatnonzero(wanted[system]).tolist()
            x = solve_system(system, (widen(problem.r[system, columns]) / r_scale[system, columns]).to(dtype))
            correction[system, columns] = (widen(x) * x_scale[system, columns]).to(dtype)
        return Outcome(correction, wanted.astype(np.int64), np.full(wanted.shape, Stop.MET))

    return Method("callable", run, iterative=False)
