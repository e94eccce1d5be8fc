"""A library's iteration."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import backend
from ..._kernels.interface import STAGNATION, Mask, Status
from ..._kernels.probes import probe
from ..._operators.functions import LinearMap, VectorMap
from ..._operators.protocol import Symmetry
from ..._sparse.backends import Library
from ..._sparse.systems import CsrPatterns
from ..krylov.method import Krylov
from ..krylov.stalls import StallWatch
from ..protocol import LinearSolver, Problem, Result, Task, table_of

# These take the first residual as their shadow vector, so only another start gets them past a breakdown.
_SHADOWED = ("bicgstab", "cgs")
_DISTURBANCE = 0.25

# Up to this many unknowns, a run to the iteration limit is soon over.
_SMALL = 2000


class LibraryKrylov(Krylov):
    """Each system is loaded into the library when it is first needed, and kept with the operator."""

    products = math.inf

    def __init__(self, library: Library, name: str, native: LinearSolver | None) -> None:
        self._library, self.name, self._native = library, name, native
        if isinstance(native, Krylov):
            for trait in ("options", "requires", "products", "is_robust", "is_flexible", "if_stuck"):
                setattr(self, trait, getattr(native, trait))

    def state_for(self, A: Any) -> Any:
        A.reader.confirm(f"{self._library} waits for the device by itself. Use the native back end")
        return super().state_for(A)

    def native_twin(self) -> LinearSolver | None:
        """Other libraries' CG goes on past a change of sign in the curvature, and never says that it met one."""
        if self.requires < Symmetry.DEFINITE or not isinstance(self._native, Krylov):
            return None
        return self._native.with_preconditioner(self.preconditioner)

    def _run(self, state: Any, problem: Problem) -> Result:
        b, budgets, device = problem.b, problem.budgets, self._library.workplace(problem.b.device)
        x, tolerance = torch.zeros_like(b), np.broadcast_to(problem.tolerance, budgets.shape)
        iterations, status = np.zeros(budgets.shape), np.full(budgets.shape, Status.ITERATION_LIMIT)
        wanted, restart = budgets > 0, None if self.options is None else int(self.options.restart)
        is_blind = restart is None and not self._library.backend.shows_iterates
        if is_blind and problem.is_hopeless is not None and not problem.restarts and b.shape[-1] > _SMALL:
            status[hopeless := wanted & problem.is_hopeless(x)] = Status.STAGNATED
            wanted &= ~hopeless
        for system, column in np.argwhere(wanted).tolist():
            task, (A, multiply) = (system, column), self._loaded(problem, system, device)
            run = _Run(multiply, b[task].to(device), _watch_for(problem, task))
            if problem.restarts and self.name in _SHADOWED:
                run.disturb(problem.restarts)
            iterate = functools.partial(self._iterate, A, self._preconditioner_for(state, problem, system, device))
            status[task] = run.finish(iterate, tolerance[task], int(budgets[task]), restart)
            x[task], iterations[task] = run.x, run.steps
        return Result(x, table_of(status, iterations))

    def _iterate(self, A: Any, preconditioner: Tensor | VectorMap | None, **rest: Any) -> Tensor | None:
        task = backend.Task(method=self.name, preconditioner=preconditioner, **rest)
        x = self._library.backend.iterate(A, task)
        return None if x is None else self._library.checked(x, task.b.shape, task.b)

    def _loaded(self, problem: Problem, system: int, device: torch.device) -> tuple[Any, VectorMap]:
        A, library = problem.A, self._library.backend
        if A.entries is None:
            return (function := _on_one_vector(A, problem.b)), function
        if LibraryKrylov not in A.states:
            patterns = CsrPatterns.of(A.structure.by_rows, A.structure.shape[1], device, split=True)
            A.states[LibraryKrylov] = patterns.with_values(A.row_major()), {}
        matrices, loaded = A.states[LibraryKrylov]
        if system not in loaded:
            loaded[system] = library.load(matrices[system])
        return loaded[system], functools.partial(library.multiply, loaded[system])

    def _preconditioner_for(
        self, state: Any, problem: Problem, system: int, device: torch.device
    ) -> Tensor | VectorMap | None:
        preconditioner, A, b = self.preconditioner, problem.A, problem.b
        if preconditioner.is_compiled(A) and (compiled := preconditioner.compiled(state, A))[1] is None:
            return None if compiled[0] is None else compiled[0][system].to(device, b.dtype)
        M = preconditioner.as_map(state, A)
        is_shared = len(b) == 1 or not preconditioner.is_by_system
        return _on_one_vector(M if is_shared else functools.partial(_for_one_system, M, system, len(b)), b)


def _for_one_system(M: LinearMap, system: int, systems: int, r: Tensor) -> Tensor:
    return M(r.expand(systems, -1, -1))[system, None]


def _on_one_vector(apply: LinearMap, like: Tensor) -> VectorMap:
    return lambda x: apply(x.to(like.device, like.dtype)[None, None])[0, 0].to(x.device)


def _watch_for(problem: Problem, task: Task) -> StallWatch:
    if (is_hopeless := problem.is_hopeless) is None:
        return StallWatch(None)

    def is_this_hopeless(x: Tensor) -> Mask:
        correction = torch.zeros_like(problem.b)
        correction[task] = x
        return is_hopeless(correction)[task]

    return StallWatch(is_this_hopeless)


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64)))


class _Abandoned(Exception):
    """Carries a Status out through the library's loop."""


class _Run:
    """One right-hand side. GMRES loses nothing by a pause between cycles, so it takes several calls of the library,
    and is looked at in between. Any other method takes one call, and is looked at when it reports its iterate."""

    def __init__(self, multiply: VectorMap, b: Tensor, watch: StallWatch) -> None:
        self._multiply, self._b, self._b_norm, self._watch = multiply, b, _norm(b), watch
        self.x, self._r, self._r_norm, self.steps = torch.zeros_like(b), b, self._b_norm, 0

    def disturb(self, seed: int) -> None:
        direction = probe(self._b, seed)
        if 0 < (gain := _norm(self._multiply(direction))) < math.inf:
            self._move_to(direction * (_DISTURBANCE * self._b_norm / gain))

    def finish(
        self, iterate: Callable[..., Tensor | None], tolerance: float, budget: int, restart: int | None
    ) -> Status:
        while self.steps < budget:
            length = cycle = budget - self.steps
            if restart is not None:
                cycle = min(restart, len(self._b), length)
                length = cycle * min(length // cycle, math.ceil((self._watch.next_check - self.steps) / cycle))
            try:
                if not self._call(iterate, float(tolerance) * self._b_norm, length, cycle, budget):
                    return Status.CONVERGED
            except _Abandoned as abandoned:
                return abandoned.args[0]
        return Status.ITERATION_LIMIT

    def _call(self, iterate: Callable[..., Tensor | None], target: float, length: int, cycle: int, budget: int) -> bool:
        """Whether the library used all its steps. If not, it believes that it is done, and refinement will check."""
        origin, size, first_step = self.x, self._r_norm, self.steps

        def report(x: Any = None, *, steps: int = 1) -> None:
            self.steps += steps
            if x is not None and self.steps >= self._watch.next_check:
                self._look(origin + size * torch.from_dlpack(x).to(origin.dtype))

        step = iterate(b=self._r / size, rtol=target / size, max_iterations=length, restart=cycle, report=report)
        self.steps = max(self.steps, first_step + 1)  # Libraries do not report a step that they leave halfway.
        if step is None or not math.isfinite(_norm(x := origin.add(step, alpha=size))):
            raise _Abandoned(Status.BREAKDOWN)
        if self.steps < first_step + length or self.steps >= budget:
            self.x = x
            return self.steps >= budget
        self._look(x)
        if not self._r_norm < STAGNATION * size:
            raise _Abandoned(Status.STAGNATED)
        return self._r_norm > target

    def _look(self, x: Tensor) -> None:
        last = self.x
        self._move_to(x)
        estimate = self._r_norm / self._b_norm
        if not estimate * torch.finfo(x.dtype).eps < 1:  # Beyond recovery, or NaN.
            self.x = last
            raise _Abandoned(Status.BREAKDOWN)
        if self.steps >= self._watch.next_check and self._watch.abandoned(np.array(True), np.array(estimate), x):
            raise _Abandoned(Status.STAGNATED)

    def _move_to(self, x: Tensor) -> None:
        self.x, self._r = x, self._b - self._multiply(x)
        self._r_norm = _norm(self._r)
