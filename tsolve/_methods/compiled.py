"""Run a method's compiled loop, in launches short enough for Ctrl-C to be heard between them."""

import numpy as np
from torch import Tensor

from .._kernels import interface as slots
from .._kernels import kernels_for
from .._kernels.interface import Stop
from .._preconditioners.jacobi import Jacobi
from .interface import Outcome, Problem
from .stalls import StallWatch


def has_compiled_loop(problem: Problem) -> bool:
    plain_or_jacobi = problem.preconditioner is None or isinstance(problem.preconditioner, Jacobi)
    return problem.packed is not None and plain_or_jacobi and kernels_for(problem.r.device).LOOPS is not None


def run_compiled_loop(method: str, problem: Problem, shadow: Tensor | None = None) -> Outcome:
    r, matrix, loops = problem.r, problem.packed, kernels_for(problem.r.device).LOOPS
    assert matrix is not None and loops is not None
    inverse_pivots = problem.preconditioner.inverse_pivots if isinstance(problem.preconditioner, Jacobi) else None

    loop = loops.prepare(method, matrix, inverse_pivots, r, r if shadow is None else shadow)
    state = np.zeros((*problem.budget.shape, slots.STATE_WIDTH))
    state[..., slots.TOLERANCE], state[..., slots.BUDGET] = problem.tolerance**2, problem.budget
    stop = state[..., slots.STOP]
    if (running := int(np.count_nonzero(problem.budget))) < stop.size:
        stop[problem.budget == 0] = Stop.SPENT

    watch, taken, checks = StallWatch(problem), 0, []

    def check_early() -> None:
        if problem.check is not None:
            checks.append(problem.check(loop.x))

    while running:
        steps = min(loops.steps_per_launch(matrix, running), watch.next_check - taken)
        checks.clear()
        # The first launch on a problem of modest size is likely to be the last.
        loop.advance(state, steps, check_early if steps == watch.next_check else None)
        taken += steps
        running = stop.size - int(np.count_nonzero(stop))
        if running and taken == watch.next_check:
            abandoned = watch.abandoned(stop == Stop.RUNNING, np.sqrt(state[..., slots.ESTIMATE]), loop.x)
            stop[abandoned], running = Stop.STALLED, running - int(abandoned.sum())
    return Outcome(loop.x, state[..., slots.ITERATIONS].astype(np.int64), stop, *checks)
