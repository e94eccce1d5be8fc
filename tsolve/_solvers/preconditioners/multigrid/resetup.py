"""When to choose a pattern's aggregates anew.

They are chosen from one set of values and kept, since later values in a training loop are usually similar. A run that
takes too many steps on them is cut short.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...._kernels.interface import ITERATIONS, STATUS, Reals, Status
from ...protocol import Problem, Result
from .hierarchy import Hierarchy

# A run on old aggregates may take this many times the steps that it took when they were new, and a few more.
_SLOWDOWN, _SPARE_STEPS = 1.5, 4

# Steps for a tenfold reduction, if the method never converged on the aggregates when they were new.
_USUAL_RATE = 3.0


def run_watching_the_rate(
    hierarchy: Hierarchy, method: str, problem: Problem, run: Callable[[Problem], Result]
) -> Result:
    """After a rebuild, refinement sends the tasks that were cut short here again."""
    if problem.is_fixed_budget:  # Poor aggregates would cost accuracy, and nothing would show it.
        if hierarchy.is_reused:
            hierarchy.rebuild(problem.A)
        return run(problem)
    decades = np.maximum(-np.log10(problem.tolerance), 1)

    def note_the_rate(x: Tensor, table: Reals) -> None:
        # Only a run that took some steps and converged shows how fast new aggregates are.
        steps = table[..., ITERATIONS]
        rates = (steps / decades)[(table[..., STATUS] == Status.CONVERGED) & (steps > 0)]
        if rates.size:
            hierarchy.rates.setdefault(method, float(rates.max()))

    def rebuild_if_cut_short(x: Tensor, table: Reals) -> Result | None:
        is_cut_short = (table[..., STATUS] != Status.CONVERGED) & (table[..., ITERATIONS] < problem.budget)
        if not is_cut_short.any():
            return None
        hierarchy.rebuild(problem.A)
        # Aggregates from a nonsingular matrix can drive the iterate of a singular one far into its null space, from
        # where no later step would bring it back. So a task starts again, if its budget allows.
        if not (is_dropped := is_cut_short & (2 * table[..., ITERATIONS] <= problem.budget)).any():
            return None
        table = table.copy()
        table[is_dropped, STATUS] = Status.ITERATION_LIMIT
        return Result(x.masked_fill(torch.from_numpy(is_dropped[..., None]).to(x.device), 0), torch.from_numpy(table))

    if not hierarchy.is_reused:
        return run(problem).then(note_the_rate)
    allowed = (_SLOWDOWN * hierarchy.rates.get(method, _USUAL_RATE) * decades).astype(np.int64) + _SPARE_STEPS
    return run(problem._replace(budget=np.minimum(problem.budgets, allowed))).then(rebuild_if_cut_short)
