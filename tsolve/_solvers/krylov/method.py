"""Run a method's compiled loop, in launches short enough for Ctrl-C to be heard between them."""

import numpy as np
from torch import Tensor

from ..._kernels import interface as slots
from ..._kernels import kernels_for
from ..._kernels.interface import Reals, Recurrence, Stop
from ..._operators.ranks import ALONE
from ..preconditioners.jacobi import Jacobi
from ..preconditioners.swept import Swept
from ..protocol import Listener, Outcome, Problem
from .stalls import StallWatch


def is_compiled(preconditioner: object) -> bool:
    if isinstance(preconditioner, Swept):
        return preconditioner.is_by_system
    return preconditioner is None or isinstance(preconditioner, Jacobi)


def has_compiled_loop(problem: Problem) -> bool:
    has_loops = kernels_for(problem.r.device).LOOPS is not None
    is_whole = problem.packed is not None and problem.ranks is ALONE
    return is_whole and is_compiled(problem.preconditioner) and has_loops


def _tell(listener: Listener, before: Reals, after: Reals, projections: Tensor | None) -> None:
    """GMRES takes a whole cycle at once. Each of its steps has multiplied the residual by the sine of a rotation."""
    first, last = (state[..., slots.ITERATIONS].astype(np.int64) for state in (before, after))
    if projections is not None and listener.every_step:
        sines = projections[:, -2].abs().cpu().numpy().reshape(*first.shape, -1)
        estimate = np.where(first > 0, np.sqrt(before[..., slots.ESTIMATE]), 1)
        for step in range(1, int((last - first).max())):
            estimate = estimate * sines[..., step - 1]
            listener.note(np.where(first + step < last, first + step, first), estimate)
    listener.note(last, np.sqrt(after[..., slots.ESTIMATE]))


def run_compiled_loop(method: Recurrence, problem: Problem) -> Outcome:
    r, matrix, M, loops = problem.r, problem.packed, problem.preconditioner, kernels_for(problem.r.device).LOOPS
    assert matrix is not None and loops is not None
    sweeps = M.sweeps if isinstance(M, Swept) else None
    loop = loops.prepare(method, matrix, M.inverse_pivots if isinstance(M, Jacobi) else None, sweeps, r)
    passes = 1 + method.restart // 4 + (0 if sweeps is None else sweeps.work // matrix.layout.work)

    state = np.zeros((*problem.budget.shape, slots.STATE_WIDTH))
    state[..., slots.TOLERANCE], state[..., slots.BUDGET] = problem.tolerance**2, problem.budget
    stop = state[..., slots.STOP]
    if (running := int(np.count_nonzero(problem.budget))) < stop.size:
        stop[problem.budget == 0] = Stop.SPENT

    watch, taken, checks, listener = StallWatch(problem), 0, [], problem.listener

    def check_early() -> None:
        if problem.check is not None:
            checks.append(problem.check(loop.x))

    while running:
        together = min(running, loop.at_once or running)
        steps = min(max(1, loops.steps_per_launch(matrix, together) // passes), watch.next_check - taken)
        checks.clear()
        if listener is not None:
            steps, before = min(steps, method.restart or 1) if listener.every_step else steps, state.copy()
        # The first launch on a problem of modest size is likely to be the last.
        is_modest = steps == watch.next_check and together == running
        loop.advance(state, steps, check_early if is_modest else None)
        if listener is not None:
            _tell(listener, before, state, loop.projections)
        taken += steps
        running = stop.size - int(np.count_nonzero(stop))
        if running and taken == watch.next_check:
            abandoned = watch.abandoned(stop == Stop.RUNNING, np.sqrt(state[..., slots.ESTIMATE]), loop.x)
            stop[abandoned], running = Stop.STALLED, running - int(abandoned.sum())
    return Outcome(loop.x, state[..., slots.ITERATIONS].astype(np.int64), stop, *checks)
