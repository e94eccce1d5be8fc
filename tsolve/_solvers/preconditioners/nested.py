"""A `Solver` of the user's as a preconditioner, with whatever method, tolerance and precision it was given."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from ..._operators.functions import LinearMap, rescaled
from ..protocol import Preconditioner


class InnerSolver(ABC):
    """The side of the public Solver that is needed here."""

    @abstractmethod
    def _check_preconditions(self, A: Any) -> None:
        """Raise unless it can serve this public matrix."""

    @abstractmethod
    def _precondition(self, r: Tensor, *, adjoint: bool) -> Tensor:
        """Its best solution for (systems, columns, n) residuals, whether or not that meets its tolerance."""


class NestedSolver(Preconditioner):
    """It has no state, since the Solver keeps its own set-up."""

    name, option_type, usage, is_variable = "solver", InnerSolver, "a Solver", True
    capture_obstacle = "with a Solver as the preconditioner the host runs each step. Use a built-in one"

    def check_fit(self, options: InnerSolver, A: Any, rows: int) -> None:
        options._check_preconditions(A)

    def as_map(self, state: None, A: Any) -> LinearMap:
        inner, adjoint = self.options, A.is_adjoint and not self.for_hermitian
        if A.scale is None:
            return rescaled(lambda r: inner._precondition(r, adjoint=adjoint), A.scaling)
        # A is scaled and the Solver's matrix is not. Half goes before and half after, so that nothing leaves the range.
        half = A.scale.rsqrt().to(A.like.real.dtype)[:, None, None]
        return lambda r: half * inner._precondition(half * r, adjoint=adjoint)
