"""A library's factorisation."""

from collections.abc import Hashable

from ..._kernels.interface import Mask
from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.backends import Library
from ..._sparse.indices.structure import Structure
from ..._sparse.systems import CsrPatterns
from ..direct.cost import superlu_time
from ..direct.separate import SeparateFactors
from ..direct.solver import Direct
from ..info import Record
from ..protocol import Workload


class LibraryDirect(Direct):
    capture_obstacle = "another library's factorisation waits for the device"

    def __init__(self, library: Library) -> None:
        self._library = library

    @property
    def analysis_settings(self) -> Hashable:
        return self._library

    def _analysed(self, A: StoredOperator) -> Structure:
        return A.given

    def analyse(self, structure: Structure) -> CsrPatterns:
        device = self._library.workplace(structure.rows.device)
        return CsrPatterns.of(structure.by_rows, structure.shape[1], device, split=True)

    def setup(self, symbolic: CsrPatterns, A: StoredOperator) -> SeparateFactors:
        matrices = symbolic.with_values(widen(A.given.by_rows.gather(A.given_values)))
        device = self._library.workplace(A.values.device)
        return SeparateFactors(self, matrices, self._library.backend.factor, device, A.values.dtype)

    def start(self, state: SeparateFactors, columns: int) -> None:
        return None

    def strengthen(self, state: SeparateFactors, failed: Mask) -> bool:
        return False

    def record_for(self, A: StoredOperator) -> Record:
        return Record(self.name)

    def bytes_of(self, state: SeparateFactors, structure: Structure) -> int:
        return state.nbytes(structure)

    def is_factored(self, state: SeparateFactors) -> bool:
        return False

    def _time(self, A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
        """It is taken to be SuperLU's."""
        return superlu_time(A, workload)
