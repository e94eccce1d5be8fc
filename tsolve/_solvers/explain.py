"""Put a failure into words: the cause, where it happened, how far the solve got, and what to try."""

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts
from .._operators.ranks import ALONE, Ranks
from .._operators.sharded.operator import ShardedOperator
from .._operators.stored import Operator, StoredOperator
from .._sparse.backends import NATIVE, library_named
from .._sparse.fold import Fold
from .._sparse.indices.structure import Structure
from .attempts import Solution
from .diagnose import unreachable_rows
from .options import METHODS, is_single
from .status import FIRST_FAILURE, Status

_RIGHT_HAND_SIDES = {"forward": "b", "adjoint": "the incoming gradient", "tangent": "the incoming tangent"}
REMEDY_FOR_SINGULAR = "Look for a missing boundary condition or constraint, or add a small multiple of the identity"


def symmetric_in_words(dtype: torch.dtype) -> str:
    return "Hermitian (conjugate symmetric)" if dtype.is_complex else "symmetric"


def floor_message(dtype: torch.dtype) -> str:
    """The same words for every solve in a dtype, so that Python shows them once for each call site."""
    remedy = "solve in double precision" if is_single(dtype) else "rescale the matrix's rows and columns"
    return (
        f"this solve, or the one for its derivative, reached the rounding floor of {dtype} before its tolerance. "
        f"The result is as accurate as that dtype allows, and solve_ex reports the residual. Raise rtol, or {remedy}."
    )


def _non_finite_among(rows: Tensor, cols: Tensor, is_broken: Tensor) -> str | None:
    if (entry := ALONE.first_row(is_broken)) is None:
        return None
    return f"A has a non-finite value (NaN or Inf) in row {int(rows[entry])}, column {int(cols[entry])}"


def non_finite_entry(structure: Structure, values: Tensor, system: int) -> str | None:
    (copy, member), n = divmod(system, structure.members), structure.shape[0] // structure.members
    is_broken = ~values[copy].isfinite() & (structure.rows // n == member)
    return _non_finite_among(structure.rows % n, structure.cols % n, is_broken)


def _non_finite_vector(name: str, vector: Tensor, ranks: Ranks) -> str | None:
    row = ranks.first_row(~vector.isfinite())
    return None if row is None else f"{name} has a non-finite value (NaN or Inf) in row {row}"


def non_finite_side(role: str, b: Tensor, ranks: Ranks = ALONE) -> str | None:
    return _non_finite_vector(_RIGHT_HAND_SIDES[role], b, ranks)


def _non_finite_matrix(operator: Operator, system: int) -> str:
    if not isinstance(operator, StoredOperator):
        return "A is non-finite: its product with a finite vector holds NaN or Inf"
    if isinstance(operator, ShardedOperator):
        own = _non_finite_among(*operator.shard.coordinates(), ~operator.values[system].isfinite())
    else:
        given = operator.structure.transposed() if operator.adjoint else operator.structure
        own = non_finite_entry(given, operator.values, system)
    return operator.ranks.first(own) or "A is non-finite: the sum of a row's entries overflows"


def _non_finite(operator: Operator, b: Tensor, x0: Tensor | None, task: tuple[int, int], role: str) -> str:
    if not operator.is_finite[task[0]]:
        return _non_finite_matrix(operator, task[0])
    in_guess = None if x0 is None else _non_finite_vector("x0", x0[task], operator.ranks)
    in_side = non_finite_side(role, b[task], operator.ranks)
    return in_side or in_guess or f"the norm of {_RIGHT_HAND_SIDES[role]} overflows"


def _singular(operator: Operator, b: Tensor, task: tuple[int, int], role: str) -> tuple[str, str]:
    if isinstance(operator, StoredOperator):
        row = operator.ranks.first_row(unreachable_rows(operator, b)[task])
        if row is not None:
            line = f"{'column' if operator.adjoint else 'row'} {row}"
            cause = f"A is singular: {line} is empty or all zeros, and {_RIGHT_HAND_SIDES[role]} is not zero there"
            return cause, "Check the assembly, or put a 1 on the diagonal for an unknown that is not used"
    remedy = f"{REMEDY_FOR_SINGULAR}. If A is only ill-conditioned, scale its rows and columns to like sizes"
    if is_single(b.dtype):
        remedy += ", or solve in double precision"
    return "A is singular to working precision", remedy


def _cause_and_remedy(status: Status, solution: Solution, operator: Operator, dtype: torch.dtype) -> tuple[str, str]:
    method = solution.record.method
    backend = solution.record.backend
    offered = METHODS if backend == NATIVE else library_named(backend).backend.methods
    may_factor = isinstance(operator, StoredOperator) and operator.ranks is ALONE and "direct" in offered
    direct = ", or method='direct'" if may_factor else ""
    general = "method='bicgstab' or 'gmres'" if "bicgstab" in offered else "method='gmres'"
    any_inertia = "method='minres'" if "minres" in offered else "method='gmres'"
    if method == "callable" and status != Status.OUT_OF_RANGE:
        return "the callable's result does not solve the system", "Check the callable, or tighten its tolerance"
    definite, indefinite = "", "A is"
    if solution.record.preconditioner not in (None, "jacobi"):
        kind = "symmetric positive definite" if method in ("cg", "minres") else "linear and nonsingular"
        definite, indefinite = f". Check that the preconditioner is {kind}", "A, or else the preconditioner, is"
    other = "a larger restart, as in GMRES(restart=200)" if method == "gmres" else "method='gmres'"
    return {
        Status.ITERATION_LIMIT: (
            "it reached the iteration limit",
            f"Raise max_iterations, or try a stronger preconditioner{direct}{definite}",
        ),
        Status.STAGNATED: ("the residual stagnated", f"Try {other}, another preconditioner{direct}{definite}"),
        Status.BREAKDOWN: ("the recurrence broke down", f"Try {other}{direct}{definite}"),
        Status.NOT_SYMMETRIC: (f"A is not {symmetric_in_words(dtype)}", f"Use {general}{direct}"),
        Status.NOT_POSITIVE_DEFINITE: (f"{indefinite} not positive definite", f"Use {any_inertia}{direct}"),
        Status.OUT_OF_RANGE: (f"the solution is outside the range of {dtype}", "Rescale A or b"),
    }[status]


def failure_subject(status: Counts, fold: Fold, role: str) -> tuple[str, tuple[int, int]]:
    """The opening words, and the first task that failed."""
    failures = np.argwhere(status >= FIRST_FAILURE)
    task = int(failures[0, 0]), int(failures[0, 1])
    place = fold.describe(*task)
    subject = ("the solve" if role == "forward" else f"the {role} solve") + " failed" + (place and f" for {place}")
    if len(failures) > 1:
        subject += f" (and for {len(failures) - 1} more of the {status.size} right-hand sides)"
    return subject, task


def failure_message(solution: Solution, operator: Operator, b: Tensor, x0: Tensor | None, fold: Fold, role: str) -> str:
    subject, task = failure_subject(solution.status, fold, role)
    status, record = Status(solution.status[task]), solution.record
    if status == Status.NON_FINITE:
        return f"{subject}: {_non_finite(operator, b, x0, task, role)}. Check the code that computes it."

    if status == Status.SINGULAR:
        cause, remedy = _singular(operator, b, task, role)
    else:
        cause, remedy = _cause_and_remedy(status, solution, operator, b.dtype)
    earlier = f" Tried before that: {'; '.join(record.fallbacks)}." if record.fallbacks else ""
    title = record.title if record.backend == NATIVE else f"{record.title}, on backend={record.backend!r}"
    return (
        f"{subject}: {cause}. The relative residual is {solution.relative_residual[task]:.2e} after "
        f"{solution.iterations[task]} iterations ({title}).{earlier} {remedy}."
    )
