"""What all Krylov methods share: their description, and the choice between a compiled loop, fused passes and
torch operations."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..._kernels import kernels_for, resolved
from ..._kernels.interface import (
    BUDGET,
    ESTIMATE,
    ITERATIONS,
    RUNNING,
    STATE_WIDTH,
    STATUS,
    TOLERANCE,
    Loop,
    Reals,
    Recurrence,
    SmallSolve,
    Status,
)
from ..._kernels.probes import probe
from ..._operators.functions import LinearMap
from ..._operators.protocol import Symmetry
from ..._operators.ranks import ALONE
from ..._torch.shortcuts import is_deterministic
from ..info import Record
from ..protocol import IDENTITY, Compiled, LinearSolver, Listener, Preconditioner, Problem, Result, Workload
from ..repeat import MOST_TASKS, MOST_WORK
from .fused import Passes, Step
from .monitor import Monitor
from .reordered import loop_in_order
from .stalls import FIRST_CHECK, StallWatch
from .stepper import Stepper

# The kernels count the steps of a launch in 32 bits.
_MOST_STEPS = 2**31 - 1


class Krylov(LinearSolver):
    """A method and its preconditioner, whose state is the method's too. A subclass gives the `recurrence`."""

    is_iterative = True
    preconditioner: Preconditioner = IDENTITY

    products: float
    """The time of a step, in plain products. "auto" prefers the least."""

    is_robust = False
    """Whether it minimises the residual, and so does not break down."""

    is_flexible = False
    """Whether it allows for a preconditioner that varies."""

    allows_rounding = False
    """Whether it converges as fast if the preconditioner is applied in single precision, and so is not quite linear.
    CG does. The other short recurrences slow down or fail in a long run, and GMRES applies M to a sum."""

    loop: str | None = None
    """The name of its compiled loop, if the kernels have one."""

    has_fused_steps = False
    """Whether it gives `fused_step`."""

    has_shadow = False
    """Whether it takes inner products with a fixed shadow vector."""

    if_stuck: str | None = None
    """What the user should try then, other than a robust method."""

    def recurrence(self, A: LinearMap, M: LinearMap, r: Tensor, monitor: Monitor) -> Tensor:
        """The x with A x = r, in torch operations. It may overwrite r."""
        raise NotImplementedError

    def fused_step(self, A: LinearMap, M: LinearMap, x: Tensor, r: Tensor, shadow: Tensor, run: Passes) -> Step:
        """The same in the kernels' passes. It starts the method at x = 0, and its steps update x and r in place."""
        raise NotImplementedError

    def cycle_length(self, problem: Problem) -> int:
        """The steps after which a compiled loop restarts, or 0 if it never does."""
        return 0

    def with_preconditioner(self, preconditioner: Preconditioner) -> Self:
        for_hermitian = self.requires >= Symmetry.HERMITIAN
        if (for_hermitian, self.allows_rounding) != (preconditioner.for_hermitian, preconditioner.may_round):
            preconditioner = preconditioner.configured(for_hermitian=for_hermitian, may_round=self.allows_rounding)
        return self.configured(preconditioner=preconditioner)

    def step_time(self, workload: Workload) -> float:
        return workload.product_time() * self.products * self.preconditioner.slowdown

    def state_for(self, A: Any) -> Any:
        return self.preconditioner.state_for(A)

    def record_for(self, A: Any) -> Record:
        return Record(self.name, self.preconditioner.label(self.state_for(A)))

    def is_compiled(self, A: Any) -> bool:
        has_loop = self.loop is not None and A.entries is not None and A.ranks is ALONE and A.kernels.LOOPS is not None
        return has_loop and self.preconditioner.is_compiled(A)

    def solve(self, state: Any, problem: Problem) -> Result:
        return self.preconditioner.supervise(state, self.name, problem, partial(self._run, state))

    def _run(self, state: Any, problem: Problem) -> Result:
        A = problem.A
        if self.is_compiled(A):
            return self._run_compiled(self.preconditioner.compiled(state, A), problem)
        A.reader.confirm(f"{self.name} has no compiled loop for this matrix and preconditioner, so the host runs it")
        M = self.preconditioner.as_map(state, A)
        if self.has_fused_steps and kernels_for(problem.b.device).FUSED_PASSES is not None:
            return self._run_fused(M, problem)
        monitor = Monitor(problem, self._shadow(problem))
        return monitor.result(self.recurrence(A, M, monitor.first_residual, monitor))

    def _run_fused(self, M: LinearMap, problem: Problem) -> Result:
        A, b, state, is_idle = problem.A, problem.b, _first_state(problem), problem.budgets == 0
        state[is_idle, STATUS], kernels = Status.ITERATION_LIMIT, kernels_for(b.device)
        table, x = kernels.upload(state.copy(), b.device), b.new_zeros(b.shape)
        r = resolved(b.masked_fill(kernels.upload(is_idle[..., None], b.device), 0))
        run, at_a_time = Passes(table, x, r, A.ranks), FIRST_CHECK if problem.listener is None else 1
        step = self.fused_step(A.as_map(), M, x, r, resolved(self._shadow(problem)), run)
        loop = Loop(x, Stepper(run, step, int(problem.budgets.max())).advance)
        final = _carry_on(problem, loop, table, lambda _: at_a_time, 0, FIRST_CHECK, state, state)
        return final or Result(x, torch.from_numpy(state))

    def as_small_solve(self, state: Any, problem: Problem) -> SmallSolve | None:
        (inverse_diagonal, sweeps), A, b = self.preconditioner.compiled(state, problem.A), problem.A, problem.b
        tasks, steps = b.shape[0] * b.shape[1], min(FIRST_CHECK, int(problem.budget))
        is_small = A.packed.layout.work <= MOST_WORK and tasks <= MOST_TASKS and not b.is_complex()
        is_one_launch = A.kernels.LOOPS.steps_per_launch(A.packed, tasks) >= steps
        if not (is_small and is_one_launch) or sweeps or self.cycle_length(problem):
            return None
        jacobi = inverse_diagonal is not None, self.preconditioner.for_hermitian
        return SmallSolve(Recurrence(str(self.loop)), b.dtype, _first_state(problem), steps, *jacobi)

    def _shadow(self, problem: Problem) -> Tensor:
        """A breakdown means that the shadow vector was orthogonal to something, so a restart takes another."""
        r = problem.b
        return probe(r, problem.restarts).expand_as(r).contiguous() if self.has_shadow and problem.restarts else r

    def _loop(self, recurrence: Recurrence, A: Any, compiled: Compiled, r: Tensor, table: Tensor) -> Loop:
        if self.preconditioner.takes_internal_order and (order := A.structure.internal_order) is not None:
            return loop_in_order(order, recurrence, A, compiled, r, table)
        return A.kernels.LOOPS.prepare(recurrence, A.packed, *compiled, r, table)

    def _run_compiled(self, compiled: Compiled, problem: Problem) -> Result:
        A, r, budget, sweeps = problem.A, problem.b, problem.budget, compiled[1]
        assert self.loop is not None
        recurrence, loops = Recurrence(self.loop, self._shadow(problem), self.cycle_length(problem)), A.kernels.LOOPS
        if (table := problem.loop_state) is not None:
            loop = self._loop(recurrence, A, compiled, r, table)
            loop.advance(min(int(budget), _MOST_STEPS), None)
            return Result(loop.x, table)

        state, running, most = _first_state(problem), r.shape[0] * r.shape[1], budget
        if not isinstance(budget, int):
            state[budget == 0, STATUS] = Status.ITERATION_LIMIT
            running, most = int(np.count_nonzero(budget)), budget.max()
        table = A.kernels.upload(state.copy() if problem.listener else state, r.device)
        loop = self._loop(recurrence, A, compiled, r, table)
        passes = 1 + recurrence.restart // 4 + (0 if sweeps is None else sweeps.work // A.packed.layout.work)

        def steps_for(running: int) -> int:
            """So many that Python still hears Ctrl-C soon."""
            if problem.listener is not None and problem.listener.every_step:
                return recurrence.restart or 1
            return max(1, loops.steps_per_launch(A.packed, min(running, loop.at_once or running)) // passes)

        # A check for stalls leaves a GPU idle, so there is none within the steps that the last run needed.
        (expected,), first_check = A.reader.recall(_steps_key(problem))[-1:] or (0,), FIRST_CHECK
        while first_check < 1.1 * expected and A.kernels.IS_ASYNCHRONOUS and not is_deterministic():
            first_check *= 2
        loop.advance(steps := min(steps_for(running), first_check), None)
        conclude = partial(_carry_on, problem, loop, table, steps_for, steps, first_check, state)
        # If that launch is likely to be the last, the caller need not wait for it.
        if steps >= most or abs(expected) <= steps == first_check:
            return Result(loop.x, table, conclude)
        (state,) = A.reader.read(table)
        return conclude(state) or Result(loop.x, torch.from_numpy(state))


def _steps_key(problem: Problem) -> Hashable:
    """A refinement's later runs are far shorter than its first, so they are remembered apart."""
    return "the steps of a long run, negated if it did not converge", problem.restarts > 0


def _first_state(problem: Problem) -> Reals:
    state = np.zeros((*problem.b.shape[:2], STATE_WIDTH))
    state[..., TOLERANCE], state[..., BUDGET], state[..., STATUS] = problem.tolerance**2, problem.budget, RUNNING
    return state


def _carry_on(
    problem: Problem,
    loop: Loop,
    table: Tensor,
    steps_for: Callable[[int], int],
    taken: int,
    first_check: int,
    before: Reals,
    state: Reals,
) -> Result | None:
    """Launch the loop again until every task has stopped. None if all had."""
    watch = None
    while True:
        if problem.listener is not None:
            _tell(problem.listener, before, state, loop.projections)
            before = state.copy()
        has_converged = not np.count_nonzero(state[..., STATUS])
        if has_converged or not np.count_nonzero(running := state[..., STATUS] == RUNNING):
            steps = int(state[..., ITERATIONS].max()) if taken > FIRST_CHECK else 0
            problem.A.reader.remember(_steps_key(problem), steps if has_converged else -steps)
            return None if watch is None else Result(loop.x, torch.from_numpy(state))
        watch = watch or StallWatch(problem.is_hopeless, first_check)
        if taken >= watch.next_check:
            abandoned = watch.abandoned(running, np.sqrt(state[..., ESTIMATE]), loop.x)
            if abandoned.any():
                table[..., STATUS].masked_fill_(torch.from_numpy(abandoned).to(table.device), Status.STAGNATED)
                running &= ~abandoned
        if running.any():
            loop.advance(steps := min(steps_for(int(running.sum())), watch.next_check - taken), ~running)
            taken += steps
        (state,) = problem.A.reader.read(table)


def _tell(listener: Listener, before: Reals, after: Reals, projections: Tensor | None) -> None:
    """GMRES takes a whole cycle at once. Each of its steps has multiplied the residual by the sine of a rotation."""
    first, last = (state[..., ITERATIONS].astype(np.int64) for state in (before, after))
    if projections is not None and listener.every_step:
        sines = projections[:, -2].abs().cpu().numpy().reshape(*first.shape, -1)
        estimate = np.where(first > 0, np.sqrt(before[..., ESTIMATE]), 1)
        for step in range(1, int((last - first).max())):
            estimate = estimate * sines[..., step - 1]
            listener.note(np.where(first + step < last, first + step, first), estimate)
    listener.note(last, np.sqrt(after[..., ESTIMATE]))
