"""Division by the diagonal."""

from collections.abc import Hashable

from torch import Tensor

from ..._operators.functions import LinearMap, identity
from ..._operators.stored import StoredOperator
from ..protocol import Compiled, Preconditioner


class Jacobi(Preconditioner):
    """Its state is the (systems, n) inverse of the diagonal, or for CG and MINRES of the diagonal's modulus."""

    name, needs_entries, is_always_definite, takes_internal_order = "jacobi", True, True, True

    is_optional = False
    """Whether it leaves alone a matrix with a zero on its diagonal."""

    @property
    def state_key(self) -> Hashable:
        return Jacobi, self.for_hermitian

    def setup(self, symbolic: None, A: StoredOperator) -> Tensor | None:
        if self.is_optional and A.has_zero_diagonal:
            return None
        return (A.packed.diagonal.abs() if self.for_hermitian else A.packed.diagonal).reciprocal()

    def as_map(self, state: Tensor | None, A: StoredOperator) -> LinearMap:
        return identity if state is None else lambda r: state[:, None] * r

    def is_compiled(self, A: StoredOperator) -> bool:
        return True

    def compiled(self, state: Tensor | None, A: StoredOperator) -> Compiled:
        return state, None

    def label(self, state: Tensor | None) -> str | None:
        return None if state is None else self.name
