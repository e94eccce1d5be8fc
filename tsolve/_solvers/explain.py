"""Put a failure or a loss of precision into words: the cause, how far the solve got, and what to try."""

import math

import numpy as np
import torch

from .._kernels.interface import Status
from .._operators.protocol import Symmetry
from .._operators.ranks import ALONE
from .._sparse.backends import NATIVE
from .._sparse.operands import is_single
from .goal import Goal, Outcome
from .info import Record
from .krylov.method import Krylov
from .messages import CHECK_THE_CODE, REMEDY_FOR_SINGULAR, RIGHT_HAND_SIDES, non_finite_vector, symmetric_in_words
from .protocol import LinearSolver, Task


def _non_finite(goal: Goal, task: Task) -> str:
    A, side = goal.A, RIGHT_HAND_SIDES[goal.problem.role]
    if not A.is_finite[task[0]]:
        return A.non_finite(task[0])
    in_guess = None if goal.x0 is None else non_finite_vector("x0", goal.x0[task], A.ranks)
    return non_finite_vector(side, goal.problem.b[task], A.ranks) or in_guess or f"the norm of {side} overflows"


def _singular(goal: Goal, task: Task) -> tuple[str, str]:
    if (rows := goal.unreachable_rows()) is not None and (row := goal.A.ranks.first_row(rows[task])) is not None:
        line, side = f"{'column' if goal.A.is_adjoint else 'row'} {row}", RIGHT_HAND_SIDES[goal.problem.role]
        cause = f"A is singular: {line} is empty or all zeros, and {side} is not zero there"
        remedy = "Check the assembly, or put a 1 on the diagonal for an unknown that is not used"
        return cause, f"{remedy}, or name that unknown in nullspace="
    cause = "A is singular to working precision"
    precision = ". If A is only ill-conditioned, solve in double precision" if is_single(goal.b.dtype) else ""
    if goal.nullspace is not None:
        remedy = "Add the missing vectors to nullspace=, as columns of one tensor. Each floating part has its own"
        return f"{cause} even outside the null space that was given", remedy + precision
    naming = "name it with nullspace=vectors, or with nullspace='constant' if no part is held"
    if goal.problem.role == "adjoint":
        cause += ", so x is not unique, and the loss depends on its free constant or on another null vector"
        remedy = f"If the null space is intended, {naming}, which makes x unique"
    else:
        remedy = f"If it is meant to have a null space, as with pure Neumann conditions or a floating body, {naming}"
    return cause, f"{remedy}. Otherwise {REMEDY_FOR_SINGULAR.lower()}{precision}"


def _cause_and_remedy(status: Status, goal: Goal, solver: LinearSolver) -> tuple[str, str]:
    if status == Status.OUT_OF_RANGE:
        return f"the solution is outside the range of {goal.b.dtype}", "Rescale A or b"
    if not isinstance(solver, Krylov):
        return "the callable's result does not solve the system", "Check the callable, or tighten its tolerance"

    def named(symmetry: Symmetry, *, robust: bool) -> str:
        """The back end's fastest robust method for such a matrix, after its fastest of all unless it must be robust."""
        suited = sorted((m for m in methods if m.requires <= symmetry), key=lambda method: method.products)
        best = [*([] if robust else suited[:1]), *[method for method in suited if method.is_robust][:1]]
        return "method=" + " or ".join(dict.fromkeys(repr(method.name) for method in best))

    methods = [method for method in goal.options.offered.values() if isinstance(method, Krylov)]
    factorisation = goal.options.factorisation() if goal.A.entries is not None and goal.A.ranks is ALONE else None
    direct = "" if factorisation is None else f", or method={factorisation.name!r}"
    check, suspect = "", "A is"
    if not solver.preconditioner.is_always_definite:
        kind = "symmetric positive definite" if solver.requires >= Symmetry.HERMITIAN else "linear and nonsingular"
        check, suspect = f". Check that the preconditioner is {kind}", "A, or else the preconditioner, is"
    other = solver.if_stuck or named(Symmetry.GENERAL, robust=True)
    return {
        Status.ITERATION_LIMIT: (
            "it reached the iteration limit",
            f"Raise max_iterations, or try a stronger preconditioner{direct}{check}",
        ),
        Status.STAGNATED: ("the residual stagnated", f"Try {other}, another preconditioner{direct}{check}"),
        Status.BREAKDOWN: ("the recurrence broke down", f"Try {other}{direct}{check}"),
        Status.NOT_SYMMETRIC: (
            f"A is not {symmetric_in_words(goal.b.dtype)}",
            f"Use {named(Symmetry.GENERAL, robust=False)}{direct}",
        ),
        Status.NOT_POSITIVE_DEFINITE: (
            f"{suspect} not positive definite",
            f"Use {named(Symmetry.HERMITIAN, robust=True)}{direct}",
        ),
    }[status]


def explanation(goal: Goal, solver: LinearSolver, outcome: Outcome, record: Record, task: Task) -> str:
    status, backend = Status(outcome.status[task]), goal.options.backend
    if status == Status.NON_FINITE:
        return f"{_non_finite(goal, task)}. {CHECK_THE_CODE}"
    cause, remedy = _singular(goal, task) if status == Status.SINGULAR else _cause_and_remedy(status, goal, solver)
    earlier = f" Tried before that: {'; '.join(record.fallbacks)}." if record.fallbacks else ""
    title = record.title if backend == NATIVE else f"{record.title}, on backend={backend!r}"
    reached = f"{outcome.best.plain.relative[task]:.2e} after {outcome.iterations[task]} iterations"
    return f"{cause}. The relative residual is {reached} ({title}).{earlier} {remedy}"


def _digits(error: float, dtype: torch.dtype) -> str:
    """The last digit that the dtype holds comes and goes, and Python would show each new wording again."""
    count = max(1, math.floor(-math.log10(max(error, 10 * torch.finfo(dtype).resolution)) + 0.01))
    return "1 digit" if count == 1 else f"{count} digits"


def floor_warning(goal: Goal, outcome: Outcome) -> str | None:
    """It describes the worst of the tasks at the rounding floor, if there are any."""
    if not (is_at_floor := outcome.status == Status.ROUNDING_FLOOR).any():
        return None
    best, dtype = outcome.best, goal.b.dtype
    remedy = "Raise rtol, or solve in double precision" if is_single(dtype) else "Raise rtol to accept that"
    if (errors := best.error[is_at_floor & ~np.isnan(best.error)]).size:
        finding = f"A is ill-conditioned, so the result is correct to about {_digits(errors.max(), dtype)}"
        remedy = "Solve in double precision" if is_single(dtype) else "For more, use a better conditioned formulation"
    else:
        digits = _digits(best.weighted.relative[is_at_floor].max(), dtype)
        finding = f"The result satisfies the equations to about {digits}"
        if (best.weighted.r <= goal.weighted_target(best))[is_at_floor].all():
            finding += ", each in its own units. Rounding in the largest rows is all that solve_ex's residual shows"
            remedy = "To avoid this warning, scale the rows of A and b to like sizes"
    reached = f"this solve, or the one for its derivative, reached the rounding floor of {dtype} before its tolerance"
    return f"{reached}. {finding}. {remedy}."
