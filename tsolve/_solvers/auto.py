"""The choice behind "auto". docs/solving.md has it as a table, and the gradient benchmark measures it.

How many steps a Krylov method needs cannot be told beforehand, but what a factorisation costs can. So a method gets
about the time that the factors would take, and then gives way to them. Whichever of the two was the right choice, that
takes at most about twice as long. All that is known here of a solver is what it says about itself.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._kernels.interface import FIRST_FAILURE, ITERATIONS, STATUS, Status
from .._operators.protocol import SquareOperator, Symmetry
from .._operators.ranks import ALONE
from .._sparse.backends import NATIVE
from .._torch.capture import NOT_WARMED_UP, refuse_capture
from .._torch.shortcuts import is_deterministic
from . import registry
from .fallback import Plan, Route, follow
from .goal import Goal
from .krylov.method import Krylov
from .options import Options
from .protocol import (
    Advice,
    Factorisation,
    LinearSolver,
    Preconditioner,
    Problem,
    Result,
    Workload,
    default_iteration_limit,
)
from .refine import Begun, Refined
from .sharing import SHARING

# A first attempt gets at least this many nanoseconds, which nobody notices.
_MOMENT = 15e6

# With fewer elements in b, an attempt that fails before its steps run out costs next to nothing. Such a solve is better
# left independent of the earlier ones.
_WORTH_REMEMBERING = 500

# Hardly any iteration ends sooner, so factors that take no longer, as with many columns, come first.
_FEW_STEPS = 20

_SPENT = "the time spent iterating"


@functools.cache
def _suited(native: Sequence[LinearSolver], symmetry: Symmetry, flexible: bool) -> tuple[Krylov, ...]:
    """The fastest method for such a matrix, and then the fastest that cannot break down, unless that is the same."""
    methods = [method for method in native if isinstance(method, Krylov) and method.requires <= symmetry]
    methods = [method for method in methods if method.is_flexible or not flexible]
    methods.sort(key=lambda method: method.products)
    return tuple(dict.fromkeys((methods[0], next(method for method in methods if method.is_robust))))


def _patience(n: int) -> int:
    """A second-order problem in 2D takes about 4√n steps."""
    return max(1000, 16 * math.isqrt(n))


def _workload_of(problem: Problem) -> Workload:
    structure, (systems, columns, n) = problem.A.structure, problem.b.shape
    entries = structure.by_rows.sorting.csr.cols.shape[0] // structure.members
    return Workload(n, entries, systems, columns, problem.b.is_complex(), problem.b.is_cpu)


class Auto(LinearSolver):
    """Tries refined solvers in turn. Its state is the plan, which the adjoint and a `Solver`'s later solves follow."""

    name, serves_adjoint = "auto", True

    def __init__(self, options: Options) -> None:
        self._options = options

    @property
    def _factorisation(self) -> Factorisation | None:
        return self._options.factorisation()

    def setup(self, symbolic: None, A: SquareOperator) -> list[Plan]:
        return []  # The plan depends on the number of columns too, so the first solve makes it.

    def solve(self, state: list[Plan], problem: Problem) -> Result:
        A, options, factorisation = problem.A, self._options, self._factorisation
        A.prepare(test_symmetry=not state and not A.reader.is_capturing)
        preconditioning = options.preconditioner is None, options.has_preconditioner
        key = Auto, problem.b.dtype, problem.b.shape, options.backend, preconditioning
        if A.reader.is_capturing:
            known = *A.reader.recall((key, "most general"))[-1:], *A.reader.recall(key)
            return Refined(self._settled(problem, known), options).captured(problem)

        scaled = options.working_operator(A)
        if factorisation and factorisation.state_key in A.shared_states and self._has_factors(scaled, state):
            plan = Plan(Refined(factorisation, options))
            result, last = self._follow(plan, problem)
        elif state:
            state[0] = plan = self._for_repeated_solves(state[0], problem)
            result, last = self._follow(plan, problem)
        else:
            plan, result, last = self._learning(problem, scaled.symmetry(), key)
            state.append(plan)
        if isinstance(last, Krylov) and self._may_change_to_factors(A):
            steps = float(result.status[..., ITERATIONS].max())
            plan.solves += 1
            plan.time_spent += steps * last.step_time(_workload_of(problem))
        if plan.step_time and plan.start is None:
            time = plan.step_time * float(result.status[..., ITERATIONS].max())
            A.reader.remember((_SPENT, key), time + sum(A.reader.recall((_SPENT, key))[-1:]))
        # The pattern must not keep the user's own preconditioner alive.
        is_own = options.has_preconditioner and isinstance(last, Krylov)
        A.reader.remember(key, last := options.offered[last.name] if is_own else last)
        # A training step may have more solves than a Reader remembers, so the most general method is kept apart.
        widest = A.reader.recall((key, "most general"))[-1:]
        is_wider = last.is_iterative and all(last.requires < other.requires for other in widest)
        if is_wider and (result.status[..., STATUS] < FIRST_FAILURE).any():
            A.reader.remember((key, "most general"), last)
        if result.repeat is None:
            return result
        # A repeated solve is not remembered, and asks no preconditioner for advice.
        is_settled = all(solver.name == last.name for solver in A.reader.recall(key))
        result.repeat.symmetry = plan.symmetry
        is_small = A.n < min(each.advises_from for each in registry.PRECONDITIONERS)
        return result if is_settled and is_small else result._replace(repeat=None)

    def _follow(self, plan: Plan, problem: Problem) -> tuple[Result, LinearSolver]:
        begun = plan.first.at_once(problem) if plan.start is None else Begun(Goal(problem, self._options))
        return follow(plan, *begun) if isinstance(begun, Begun) else (begun, plan.first.inner)

    def _learning(self, problem: Problem, symmetry: Symmetry, key: Hashable) -> tuple[Plan, Result, LinearSolver]:
        """Solve by a new plan, which skips the attempts that failed on the pattern's last matrix of this kind."""
        options, A, reader = self._options, problem.A, problem.A.reader
        learns = not (options.asks_to_iterate or is_deterministic())
        route_key = Route, key, symmetry, options.rtol, options.atol, options.nullspace is None
        route: Route | None = (None, *reader.recall(route_key))[-1] if learns else None
        if route is not None and route.factors_all:  # No estimate is needed, and making them takes milliseconds.
            default = options.chosen_preconditioner(has_entries=True)
            plan = self._factoring(self._methods(symmetry, default)[0].with_preconditioner(default), _patience(A.n))
        else:
            plan = self._plan(problem, symmetry, sum(reader.recall((_SPENT, key))[-1:]) if learns else None)
            if route is not None:
                plan.follow_route(route, A)
        plan.symmetry = symmetry
        if route is not None and (route.factors_all or plan.start is not None):
            with contextlib.suppress(MemoryError):  # A new plan allows for the memory that there is now.
                result, last = self._follow(plan, problem)
                codes = result.status.numpy()[..., STATUS]
                if not ((codes >= FIRST_FAILURE) & (codes <= Status.SINGULAR)).any():  # Others fail on any route.
                    reader.remember(route_key, route if route.factors_all else plan.route())
                    return plan, result, last
            reader.remember(route_key, None)
            return self._learning(problem, symmetry, key)
        result, last = self._follow(plan, problem)
        if learns and plan.start is not None and (plan.ran_out or problem.b.numel() >= _WORTH_REMEMBERING):
            reader.remember(route_key, plan.route())
        elif learns and isinstance(plan.first.inner, Factorisation) and problem.b.numel() >= _WORTH_REMEMBERING:
            reader.remember(route_key, Route(np.zeros((len(problem.b), 1), np.int64), False, factors_all=True))
        return plan, result, last

    def _may_change_to_factors(self, A: SquareOperator) -> bool:
        """Only a Solver's set-up, which is not shared, can count on further solves."""
        is_free = self._options.backend == NATIVE and not (self._options.asks_to_iterate or is_deterministic())
        return is_free and SHARING not in A.shared_states and A.entries is not None and A.ranks is ALONE

    def _for_repeated_solves(self, plan: Plan, problem: Problem) -> Plan:
        """Change to factors once they would have been faster for all the solves so far, their analysis included."""
        factorisation, method = self._factorisation, plan.first.inner
        if plan.time_spent < _MOMENT or factorisation is None or not isinstance(method, Krylov):
            return plan
        workload, symmetry = _workload_of(problem)._replace(solves=plan.solves), plan.symmetry or Symmetry.GENERAL
        spare = plan.time_spent - factorisation.time_to_analyse(workload)
        if spare < factorisation.least_time(workload) or spare < factorisation.time(problem.A, workload, symmetry):
            return plan
        factoring = self._factoring(method, _patience(problem.A.n))
        factoring.symmetry = plan.symmetry
        return factoring

    def _has_factors(self, A: SquareOperator, state: list[Plan]) -> bool:
        """From a log-determinant."""
        factorisation, is_untried = self._factorisation, not state or state[0].start is None
        assert factorisation is not None
        is_allowed = is_untried and not self._options.asks_to_iterate
        return is_allowed and factorisation.is_factored(factorisation.state_for(A))

    def _settled(self, problem: Problem, recent: Sequence[LinearSolver]) -> LinearSolver:
        """What a captured graph runs. Earlier solves on the pattern may have had different matrices, so it is the most
        general of the solvers that they ended with."""
        if (library := self._options.library) is not None:
            library.refuse_capture(problem.b.device)
        if not recent:
            refuse_capture(problem.b.device, NOT_WARMED_UP)
        solver = min(reversed(recent), key=lambda solver: (solver.is_iterative, solver.requires))
        if solver.capture_obstacle is not None:
            reason = f"'auto' ended the warm-up with {solver.name!r}, and {solver.capture_obstacle}"
            refuse_capture(problem.b.device, reason)
        if isinstance(solver, Krylov) and self._options.has_preconditioner:
            return solver.with_preconditioner(self._options.chosen_preconditioner(has_entries=True))
        return solver

    def _methods(self, symmetry: Symmetry, default: Preconditioner) -> list[Any]:
        suited = _suited(registry.METHODS, symmetry, default.is_variable and self._options.backend == NATIVE)
        if self._options.backend == NATIVE:
            return list(suited)
        # The robust method for general matrices stands in for one that a back end lacks.
        offered, stand_in = self._options.offered, _suited(registry.METHODS, Symmetry.GENERAL, False)[-1].name
        names = dict.fromkeys(method.name if method.name in offered else stand_in for method in suited)
        return [offered[name] for name in names if name in offered]

    def _plan(self, problem: Problem, symmetry: Symmetry, spent: float | None) -> Plan:
        """`spent` is the time that first attempts on the pattern have taken so far, unless nothing is remembered."""
        A, options = problem.A, self._options
        default = options.chosen_preconditioner(has_entries=A.entries is not None)
        methods = self._methods(symmetry, default)
        factorisation = None if A.entries is None else self._factorisation
        if not methods and (options.asks_to_iterate or factorisation is None):
            choices = ", ".join(map(repr, options.offered))
            raise ValueError(f"method='auto' finds none of {options.library} suited to this: name one of {choices}")
        if not methods:
            return self._factoring()

        method = methods[0].with_preconditioner(default)
        if options.is_fixed_budget:
            return Plan(Refined(method, options))
        if factorisation is None:
            return Plan(Refined(method, options), self._in_turn(methods[1:], default))

        workload = _workload_of(problem)
        is_free = options.backend == NATIVE and options.preconditioner == "auto" and not A.has_zero_diagonal
        is_free = is_free and symmetry != Symmetry.HERMITIAN
        if A.ranks is not ALONE:  # There are no factors, and a step takes another time on each rank.
            if is_free and (advice := self._advice(A, workload, method)) is not None:
                first = Refined(method.with_preconditioner(advice.preconditioner), options, _patience(A.n))
                return Plan(first, self._in_turn(methods, default))
            return Plan(Refined(method, options), self._in_turn(methods[1:], default))

        # Krylov methods seldom converge on a nonsymmetric matrix with zeros on its diagonal.
        is_unpromising = symmetry == Symmetry.GENERAL and A.has_zero_diagonal and not options.asks_to_iterate
        if is_unpromising and factorisation.time(A, workload, symmetry) < math.inf:
            return self._factoring()

        patient, advice = _patience(A.n), self._advice(A, workload, method) if is_free else None
        step_time, is_cost_known = 0.0, options.backend == NATIVE and not options.asks_to_iterate
        few_steps = _FEW_STEPS * method.step_time(workload)
        least = max(_MOMENT, factorisation.time_to_analyse(workload), factorisation.least_time(workload))
        if is_cost_known and least < few_steps and factorisation.time(A, workload, symmetry) < few_steps:
            return self._factoring(method, patient)
        advised = method if advice is None else method.with_preconditioner(advice.preconditioner)
        if advice is not None and advice.expected_time is not None:
            may_factor = not options.asks_to_iterate and factorisation.may_be_fastest(A, workload)
            if may_factor and factorisation.time(A, workload, symmetry) < advice.expected_time:
                return self._factoring(method, patient)
            first = Refined(advised, options, advice.trial)
        else:
            # A pattern is analysed once iterating on it has taken about as long as that would.
            debt = factorisation.time_to_analyse(workload) - (spent or 0)
            trial = _steps_in(max(_MOMENT, factorisation.least_time(workload), debt), advised, workload)
            trial = trial if advice is None else max(trial, advice.trial)
            step_time = advised.step_time(workload) * (is_cost_known and spent is not None and debt > _MOMENT)
            first = Refined(advised, options, trial if is_cost_known else max(trial, patient))
        if_singular = functools.partial(self._if_singular, method, patient if (first.trial or 0) < patient else 0)
        after = functools.partial(self._after, first, methods, default, workload, is_free)
        return Plan(first, after, if_singular, step_time=step_time)

    def _factoring(self, method: Krylov | None = None, steps: int = 0) -> Plan:
        assert self._factorisation is not None
        first = Refined(self._factorisation, self._options)
        return Plan(first, if_singular=functools.partial(self._if_singular, method, steps))

    def _if_singular(self, method: Krylov | None, steps: int) -> list[Refined]:
        """Factors blow up the rounding errors that b has in a null space. A plain iteration leaves them alone, and
        the factors of a shifted matrix do little harm."""
        assert self._factorisation is not None
        shifted = Refined(self._factorisation.configured(is_shifted=True, is_last_resort=True), self._options)
        return [Refined(method, self._options, steps), shifted] if method is not None and steps else [shifted]

    def _in_turn(self, methods: Sequence[Krylov], preconditioner: Preconditioner) -> Any:
        return lambda *_: [Refined(method.with_preconditioner(preconditioner), self._options) for method in methods]

    def _advice(self, A: SquareOperator, workload: Workload, method: Krylov) -> Advice | None:
        for preconditioner in registry.PRECONDITIONERS:
            if A.n >= preconditioner.advises_from and (advice := preconditioner.first_advice(A, workload, method)):
                return advice
        return None

    def _after(
        self,
        first: Refined,
        methods: Sequence[Krylov],
        default: Preconditioner,
        workload: Workload,
        is_free: bool,
        A: SquareOperator,
        ran_out: bool,
    ) -> list[Refined]:
        """What follows a first attempt that failed. `ran_out` says that it had no fault but too few steps."""
        options, factorisation, tried = self._options, self._factorisation, first.inner
        assert factorisation is not None and isinstance(tried, Krylov)
        offers = (each.second_advice(A, workload, tried) for each in registry.PRECONDITIONERS if is_free)
        strong, is_definite = next(filter(None, offers), default), tried.requires == Symmetry.DEFINITE
        again = tried.with_preconditioner(strong)
        robust = methods[-1].with_preconditioner(default if is_definite else strong)
        # A method that failed in another way would do so again, unless its preconditioner was to blame.
        is_new = type(strong) is not type(tried.preconditioner)
        second = again if ran_out or (is_new and not is_definite) else robust

        symmetry = min(tried.requires, Symmetry.DEFINITE if ran_out else Symmetry.HERMITIAN)
        time = factorisation.time(A, workload, symmetry)
        if time == math.inf:
            is_same = (second.name, type(second.preconditioner)) == (robust.name, type(robust.preconditioner))
            return [Refined(method, options) for method in ([second] if is_same else [second, robust])]
        if time / 2 < (1.5 * (first.trial or 0) * tried.step_time(workload) if ran_out else _MOMENT):
            return [Refined(factorisation, options)]
        return [Refined(second, options, _steps_in(time / 2, second, workload)), Refined(factorisation, options)]


def _steps_in(time: float, method: Krylov, workload: Workload) -> int:
    """Or the iteration limit, if that comes first."""
    return math.ceil(min(time / method.step_time(workload), default_iteration_limit(workload.rows)))
