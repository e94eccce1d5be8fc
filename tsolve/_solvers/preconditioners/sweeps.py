"""What the built-in preconditioners other than Jacobi share: each is set up once, and applied as a list of sweeps."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._kernels.interface import Sweeps
from ..._kernels.sweeps import Sweep
from ..._operators.functions import LinearMap, identity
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
        self.dtype = self.scratch_dtype = A.values.dtype
        self._arranged: dict[bool, Sweeps] = {}

    @abstractmethod
    def sweeps(self, A: StoredOperator, *, adjoint: bool) -> tuple[list[Sweep], int]:
        """The sweeps of M or Mᴴ, and the length of their scratch space. A is the operator that they are to serve."""

    def arranged(self, A: StoredOperator, *, adjoint: bool) -> Sweeps:
        if (arranged := self._arranged.get(adjoint)) is None:
            sweeps, scratch = self.sweeps(A, adjoint=adjoint)
            arranged = self.kernels.arrange_sweeps(sweeps, scratch, self.scratch_dtype, self.dtype)
            self._arranged[adjoint] = arranged
        return arranged

    def as_map(self, A: StoredOperator, *, adjoint: bool) -> Callable[[Tensor], Tensor]:
        """On contiguous vectors of the whole pattern."""
        sweeps = self.arranged(A, adjoint=adjoint)

        @functools.cache
        def scratch_for(tasks: torch.Size) -> Tensor:
            return A.values.new_empty(*tasks, sweeps.scratch, dtype=sweeps.dtype)

        def apply(r: Tensor) -> Tensor:
            z = torch.empty_like(r)
            self.kernels.run_sweeps(sweeps, r, z, scratch_for(r.shape[:2]))
            return z

        return apply

    @property
    def nbytes(self) -> int:
        """Of the values in the sweeps that have been arranged. Their patterns belong to the matrix's."""
        values = [sweep.values for arranged in list(self._arranged.values()) for sweep in arranged.steps]
        return sum({id(tensor): tensor.nbytes for tensor in values}.values())


class SweepPreconditioner(Preconditioner):
    """Its state is a SweepState."""

    needs_entries = serves_adjoint = is_shared = True

    is_collective = False
    """If not, each rank of a sharded matrix has a state for its diagonal block, or None if that is empty."""

    def state_for(self, A: StoredOperator) -> Any:
        if self.is_collective:
            return super().state_for(A)
        with A.ranks.together():
            return super().state_for(A) if A.structure.shape[0] else None

    def bytes_of(self, state: SweepState, structure: Structure) -> int:
        return state.nbytes

    def _analysed(self, A: StoredOperator) -> Structure:
        return check_narrow(A.structure)

    def _is_mirrored(self, state: SweepState, A: StoredOperator) -> bool:
        return not self.for_hermitian and A.is_adjoint != state.is_of_adjoint

    def as_map(self, state: SweepState | None, A: StoredOperator) -> LinearMap:
        if state is None:
            return identity
        apply = state.as_map(A, adjoint=self._is_mirrored(state, A))
        if self.is_compiled(A):
            return lambda r: apply(r.contiguous())
        return functools.partial(on_each_system, apply, A.structure.members)

    def is_compiled(self, A: StoredOperator) -> bool:
        return A.structure.n == A.structure.shape[0]

    def compiled(self, state: SweepState, A: StoredOperator) -> Compiled:
        return None, state.arranged(A, adjoint=self._is_mirrored(state, A))
