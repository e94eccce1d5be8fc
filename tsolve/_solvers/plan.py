"""A plan: the attempts at a solve, in order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._operators.stored import Operator, StoredOperator
from .options import Options, Preconditioner


class Attempt(NamedTuple):
    method: str
    preconditioner: Preconditioner = None
    trial: int | None = None
    """The steps after which to move on to the next attempt, if that is sooner than the iteration limit."""


class Plan:
    """What follows the first attempt may take an analysis of the pattern to decide, so it waits until that fails."""

    def __init__(
        self,
        first: Attempt,
        decide: Callable[[bool], Sequence[Attempt]] = lambda _: (),
        if_singular: Attempt | None = None,
    ) -> None:
        """`if_singular` is for what the factors call singular, after an iteration was cut short in their favour."""
        self.first, self._decide, self.if_singular = first, decide, if_singular
        self._rest: Sequence[Attempt] | None = None

    def rest(self, *, ran_out: bool) -> Sequence[Attempt]:
        """`ran_out` says that the first had no fault but too few steps. The first answer stands for later solves."""
        if self._rest is None:
            self._rest = self._decide(ran_out)
        return self._rest


def default_iteration_limit(n: int) -> int:
    return max(1000, 10 * n)


def plain_preconditioner(operator: Operator, options: Options) -> Preconditioner:
    """The user's, or else Jacobi if the diagonal allows it."""
    if options.preconditioner != "auto":
        return options.preconditioner
    return "jacobi" if isinstance(operator, StoredOperator) and not operator.survey.zero_pivots.any() else None
