"""A library's iteration, as a method."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask, Stop
from ..._kernels.probes import probe
from ..._sparse.backends import Library
from ..._sparse.systems import Systems
from ...backend import Task
from ..krylov.gmres import STAGNATION
from ..krylov.stalls import StallWatch
from ..preconditioners.jacobi import Jacobi
from ..preconditioners.swept import Swept
from ..protocol import LinearMap, Method, Outcome, Problem, VectorMap

_HERMITIAN_ONLY = ("cg", "minres")

# These take the first residual as their shadow vector, so only another start gets them past a breakdown.
_SHADOWED = ("bicgstab", "cgs")
_DISTURBANCE = 0.25

# Up to this many unknowns, a run to the iteration limit is soon over.
_SMALL = 2000


class Krylov:
    """One operator in a library's hands. Each of its systems is loaded when first needed, and then kept."""

    def __init__(self, library: Library, systems: Systems | None, device: torch.device) -> None:
        """Without systems, the operator is a function."""
        self._library, self._systems, self._device = library, systems, device
        self._loaded: dict[int, Any] = {}

    def method(self, name: str, restart: int) -> Method:
        return Method(name, functools.partial(self._run, name, restart), needs_hermitian=name in _HERMITIAN_ONLY)

    def _run(self, name: str, restart: int, problem: Problem) -> Outcome:
        correction, tolerance = torch.zeros_like(problem.r), np.broadcast_to(problem.tolerance, problem.budget.shape)
        iterations, stop = np.zeros_like(problem.budget), np.full_like(problem.budget, Stop.SPENT)
        wanted, is_blind = problem.budget > 0, name != "gmres" and not self._library.backend.shows_iterates
        if is_blind and problem.is_hopeless is not None and not problem.restarts and correction.shape[-1] > _SMALL:
            stop[hopeless := wanted & problem.is_hopeless(correction)] = Stop.STALLED
            wanted &= ~hopeless
        for system, column in np.argwhere(wanted).tolist():
            at, (A, multiply) = (system, column), self._operator(problem, system)
            run = _Run(multiply, problem.r[at].to(self._device), StallWatch(_one_task(problem, at)))
            if problem.restarts and name in _SHADOWED:
                run.disturb(problem.restarts)
            iterate = functools.partial(self._iterate, A, name, self._preconditioner(problem, system))
            stop[at] = run.finish(iterate, tolerance[at], int(problem.budget[at]), restart if name == "gmres" else None)
            correction[at], iterations[at] = run.x, run.steps
        return Outcome(correction, iterations, stop)

    def _iterate(self, A: Any, name: str, preconditioner: Tensor | VectorMap | None, **rest: Any) -> Tensor | None:
        task = Task(method=name, preconditioner=preconditioner, **rest)
        x = self._library.backend.iterate(A, task)
        return None if x is None else self._library.checked(x, task.b.shape, task.b)

    def _operator(self, problem: Problem, system: int) -> tuple[Any, VectorMap]:
        backend = self._library.backend
        if self._systems is None:
            return (function := _on_one_vector(problem.operator, problem.r)), function
        if system not in self._loaded:
            self._loaded[system] = backend.load(self._systems[system])
        return self._loaded[system], functools.partial(backend.multiply, self._loaded[system])

    def _preconditioner(self, problem: Problem, system: int) -> Tensor | VectorMap | None:
        M = problem.preconditioner
        if isinstance(M, Jacobi):
            return M.inverse_pivots[system].to(self._device, problem.r.dtype)
        if isinstance(M, Swept) and len(problem.r) > 1:
            return _on_one_vector(functools.partial(_for_one_system, M, system, len(problem.r)), problem.r)
        return None if M is None else _on_one_vector(M, problem.r)


def _for_one_system(M: LinearMap, system: int, systems: int, r: Tensor) -> Tensor:
    return M(r.expand(systems, -1, -1))[system, None]


def _on_one_vector(apply: LinearMap, like: Tensor) -> VectorMap:
    return lambda x: apply(x.to(like.device, like.dtype)[None, None])[0, 0].to(x.device)


def _one_task(problem: Problem, at: tuple[int, int]) -> Problem:
    if (is_hopeless := problem.is_hopeless) is None:
        return problem

    def is_this_hopeless(x: Tensor) -> Mask:
        correction = torch.zeros_like(problem.r)
        correction[at] = x
        return is_hopeless(correction)[at]

    return problem._replace(is_hopeless=is_this_hopeless)


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64)))


class _Abandoned(Exception):
    """Carries a Stop out through the library's loop."""


class _Run:
    """One right-hand side. GMRES loses nothing by a pause between cycles, so it goes in legs, and is looked at in
    between. Any other method runs in one leg, and is looked at when it reports its iterate."""

    def __init__(self, multiply: VectorMap, b: Tensor, watch: StallWatch) -> None:
        self._multiply, self._b, self._b_norm, self._watch = multiply, b, _norm(b), watch
        self.x, self._r, self._r_norm, self.steps = torch.zeros_like(b), b, self._b_norm, 0

    def disturb(self, seed: int) -> None:
        direction = probe(self._b, seed)
        if 0 < (gain := _norm(self._multiply(direction))) < math.inf:
            self._move_to(direction * (_DISTURBANCE * self._b_norm / gain))

    def finish(self, iterate: Callable[..., Tensor | None], tolerance: float, budget: int, restart: int | None) -> Stop:
        while self.steps < budget:
            length = cycle = budget - self.steps
            if restart is not None:
                cycle = min(restart, len(self._b), length)
                length = cycle * min(length // cycle, math.ceil((self._watch.next_check - self.steps) / cycle))
            try:
                if not self._leg(iterate, float(tolerance) * self._b_norm, length, cycle, budget):
                    return Stop.MET
            except _Abandoned as abandoned:
                return abandoned.args[0]
        return Stop.SPENT

    def _leg(self, iterate: Callable[..., Tensor | None], target: float, length: int, cycle: int, budget: int) -> bool:
        """Whether the library used all its steps. If not, it believes that it is done, and the driver will see."""
        origin, size, first_step = self.x, self._r_norm, self.steps

        def report(x: Any = None, *, steps: int = 1) -> None:
            self.steps += steps
            if x is not None and self.steps >= self._watch.next_check:
                self._look(origin + size * torch.from_dlpack(x).to(origin.dtype))

        step = iterate(b=self._r / size, rtol=target / size, max_iterations=length, restart=cycle, report=report)
        self.steps = max(self.steps, first_step + 1)  # Libraries do not report a step that they leave halfway.
        if step is None or not math.isfinite(_norm(x := origin.add(step, alpha=size))):
            raise _Abandoned(Stop.BREAKDOWN)
        if self.steps < first_step + length or self.steps >= budget:
            self.x = x
            return self.steps >= budget
        self._look(x)
        if not self._r_norm < STAGNATION * size:
            raise _Abandoned(Stop.STALLED)
        return self._r_norm > target

    def _look(self, x: Tensor) -> None:
        last = self.x
        self._move_to(x)
        estimate = self._r_norm / self._b_norm
        if not estimate * torch.finfo(x.dtype).eps < 1:  # Beyond recovery, or NaN.
            self.x = last
            raise _Abandoned(Stop.BREAKDOWN)
        if self.steps >= self._watch.next_check and self._watch.abandoned(np.array(True), np.array(estimate), x):
            raise _Abandoned(Stop.STALLED)

    def _move_to(self, x: Tensor) -> None:
        self.x, self._r = x, self._b - self._multiply(x)
        self._r_norm = _norm(self._r)
