"""Run a method's compiled loop, in launches short enough for Ctrl-C to be heard between them."""

import numpy as np
import torch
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

    state = np.zeros((*r.shape[:2], slots.STATE_WIDTH))
    state[..., slots.TOLERANCE], state[..., slots.CEILING] = problem.tolerance, problem.ceiling
    state[..., slots.BUDGET], state[..., slots.STOP] = problem.budget, (problem.budget == 0) * int(Stop.SPENT)
    x, work = torch.zeros_like(r), r.new_empty(*r.shape[:2], slots.WORK_VECTORS[method], r.shape[2])

    watch, taken, running = StallWatch(problem), 0, problem.budget > 0
    while count := int(running.sum()):
        steps = min(loops.steps_per_launch(matrix, count), watch.next_check - taken)
        on_device = torch.from_numpy(state).to(r.device)
        loops.advance(method, matrix, inverse_pivots, r, r if shadow is None else shadow, x, work, on_device, steps)
        state, taken = on_device.cpu().numpy(), taken + steps
        running = state[..., slots.STOP] == int(Stop.RUNNING)
        if taken == watch.next_check:
            abandoned = watch.abandoned(running, state[..., slots.ESTIMATE], x)
            state[abandoned, slots.STOP], running = Stop.STALLED, running & ~abandoned
    return Outcome(x, state[..., slots.ITERATIONS].astype(np.int64), state[..., slots.STOP].astype(np.int64))
