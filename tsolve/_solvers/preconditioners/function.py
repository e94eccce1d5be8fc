"""A function of the user's as a preconditioner."""

from collections.abc import Callable, Hashable
from typing import Any

from ..._operators.functions import LinearMap, OnEachTask, normalised, rescaled, transpose_of
from ..protocol import Preconditioner


class UserPreconditioner(Preconditioner):
    """Its options are the function, and its state the scaled map with its label."""

    name, usage = "callable", "a callable r -> z"
    option_type: Any = Callable
    needs_whole_matrix, is_by_system = True, False
    capture_obstacle = "with a callable preconditioner the host runs each step. Use a built-in one"

    @property
    def state_key(self) -> Hashable:
        return UserPreconditioner, self.for_hermitian

    def setup(self, symbolic: None, A: Any) -> tuple[LinearMap, str]:
        # Mᴴ suits Aᴴ as well as M suits A. Where autograd cannot give it, M itself is still a valid
        # preconditioner: the residual check makes a poor one slow, never wrong.
        transposed = transpose_of(self.options, A.like) if A.is_adjoint and not self.for_hermitian else None
        apply, _ = normalised(OnEachTask(transposed or self.options, "preconditioner"), A.like)
        apply = apply if A.scaling is None else normalised(rescaled(apply, A.scaling), A.like)[0]
        return apply, self.name if transposed is None else f"adjoint of {self.name}"

    def as_map(self, state: tuple[LinearMap, str], A: Any) -> LinearMap:
        return state[0]

    def label(self, state: tuple[LinearMap, str]) -> str:
        return state[1]
