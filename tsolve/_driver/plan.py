"""Which methods to try, and in what order: the choice behind "auto"."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .operators import Operator, StoredOperator
from .options import Options, Preconditioner

# Up to this many entries a factorisation takes seconds on a 2D problem, and is the second resort.
_CHEAP_TO_FACTOR = 2**22
# Beyond this many, "auto" does not risk the memory of one.
_TOO_LARGE_TO_FACTOR = 2**24


class Attempt(NamedTuple):
    method: str
    trial: int | None = None
    """The steps after which to move on to the next attempt, if that is sooner than the iteration limit."""
    preconditioner: Preconditioner = None


def plain_preconditioner(operator: Operator, options: Options) -> Preconditioner:
    if options.preconditioner != "auto":
        return options.preconditioner
    return "jacobi" if isinstance(operator, StoredOperator) and not operator.survey.zero_pivots.any() else None


def default_iteration_limit(n: int) -> int:
    return max(1000, 10 * n)


def _trial_length(n: int) -> int:
    """A second-order problem in 2D takes about 4√n steps. One that needs far more is cheaper to factor."""
    return max(1000, 16 * math.isqrt(n))


def _iterative_methods(operator: Operator, declared_hermitian: bool) -> list[str]:
    """The fastest that may work first, and the most robust last."""
    if not isinstance(operator, StoredOperator):
        return ["cg", "minres"] if declared_hermitian else ["bicgstab", "gmres"]
    survey, n = operator.survey, operator.n
    fields = survey.broken_rows, operator.is_hermitian, survey.positive_pivots, survey.negative_pivots
    usable = [member for broken, *member in zip(*(field.tolist() for field in fields), strict=True) if not broken]
    if not all(hermitian for hermitian, _, _ in usable):
        return ["bicgstab", "gmres"]
    return ["cg", "minres"] if all(n in signs for _, *signs in usable) else ["minres"]


def _among(offered: Sequence[str], methods: list[str]) -> list[str]:
    """GMRES takes any matrix, so it stands in for a method that a back end lacks."""
    found = dict.fromkeys(method if method in offered else "gmres" for method in methods)
    return [method for method in found if method in offered]


def automatic_plan(
    operator: Operator, options: Options, offered: Sequence[str], *, declared_hermitian: bool
) -> list[Attempt]:
    suited = _iterative_methods(operator, declared_hermitian)
    methods, may_factor = _among(offered, suited), isinstance(operator, StoredOperator) and "direct" in offered
    asked_to_iterate = options.has_preconditioner or options.max_iterations is not None
    if not methods and (asked_to_iterate or not may_factor):
        choices = ", ".join(map(repr, offered))
        raise ValueError(
            f"method='auto' finds none of backend={options.backend!r} suited to this: name one of {choices}"
        )
    if not methods:
        return [Attempt("direct")]
    iterative = [Attempt(method, None, plain_preconditioner(operator, options)) for method in methods]
    if options.is_fixed_budget:
        return iterative[:1]
    if not (isinstance(operator, StoredOperator) and may_factor):
        return iterative
    entries = operator.structure.by_rows.sorting.csr.cols.shape[0] // operator.structure.members
    if entries > _CHEAP_TO_FACTOR:
        return iterative if entries > _TOO_LARGE_TO_FACTOR else [*iterative, Attempt("direct")]

    plan = [iterative[0]._replace(trial=_trial_length(operator.n)), Attempt("direct")]
    # Krylov methods seldom converge on a nonsymmetric matrix with zeros on its diagonal.
    unpromising = suited[0] == "bicgstab" and operator.survey.zero_pivots.any()
    return plan[1:] if unpromising and not asked_to_iterate else plan
