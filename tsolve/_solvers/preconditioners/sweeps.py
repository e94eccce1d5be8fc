"""What the built-in preconditioners other than Jacobi share: each is set up once, and applied as a list of sweeps."""

import functools
from abc import ABC, abstractmethod
from typing import Any

from ..._kernels.interface import Sweeps
from ..._kernels.sweeps import Sweep
from ..._operators.functions import LinearMap
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import on_each_system
from ..._sparse.indices.structure import Structure
from ..protocol import Compiled, Preconditioner
from .completion import check_narrow


class SweepState(ABC):
    """An approximate inverse M of the operator that it was set up from, which is A or Aᴴ. The same numbers serve the
    other one, as Mᴴ. A batch with different patterns has one M, which is block diagonal."""

    def __init__(self, A: StoredOperator) -> None:
        self.kernels, self.is_of_adjoint = A.kernels, A.is_adjoint
        self._arranged: dict[bool, Sweeps] = {}

    @abstractmethod
    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        """The sweeps of M or Mᴴ, and the length of their scratch space."""

    def arranged(self, *, adjoint: bool) -> Sweeps:
        if (arranged := self._arranged.get(adjoint)) is None:
            arranged = self._arranged[adjoint] = self.kernels.arrange_sweeps(*self.sweeps(adjoint=adjoint))
        return arranged

    @property
    def nbytes(self) -> int:
        """Of the values in the sweeps that have been arranged. Their patterns belong to the matrix's."""
        values = [sweep.values for arranged in list(self._arranged.values()) for sweep in arranged.steps]
        return sum({id(tensor): tensor.nbytes for tensor in values if tensor is not None}.values())


class SweepPreconditioner(Preconditioner):
    """Its state is a SweepState. Each rank of a sharded matrix has one for its diagonal block, or None if empty."""

    needs_entries = serves_adjoint = is_shared = True

    def state_for(self, A: StoredOperator) -> Any:
        with A.ranks.together():
            return super().state_for(A) if A.structure.shape[0] else None

    def bytes_of(self, state: SweepState, structure: Structure) -> int:
        return state.nbytes

    def _analysed(self, A: StoredOperator) -> Structure:
        return check_narrow(A.structure)

    def _sweeps(self, state: SweepState, A: StoredOperator) -> Sweeps:
        return state.arranged(adjoint=not self.for_hermitian and A.is_adjoint != state.is_of_adjoint)

    def as_map(self, state: SweepState | None, A: StoredOperator) -> LinearMap:
        if state is None:
            return lambda r: r
        apply = functools.partial(state.kernels.apply_sweeps, self._sweeps(state, A))
        if self.is_compiled(A):
            return lambda r: apply(r.contiguous())
        return functools.partial(on_each_system, apply, A.structure.members)

    def is_compiled(self, A: StoredOperator) -> bool:
        return A.structure.n == A.structure.shape[0]

    def compiled(self, state: SweepState, A: StoredOperator) -> Compiled:
        return None, self._sweeps(state, A)
