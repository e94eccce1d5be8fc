"""A library's factorisation."""

from collections.abc import Hashable

from ..._kernels.portable import widen
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.backends import Library
from ..._sparse.indices.structure import Structure
from ..._sparse.systems import CsrPatterns
from ..direct.factors import Factors
from ..direct.solver import Direct
from ..protocol import Workload


class LibraryDirect(Direct):
    def __init__(self, library: Library) -> None:
        self._library = library

    @property
    def analysis_settings(self) -> Hashable:
        return self._library

    def analyse(self, structure: Structure) -> CsrPatterns:
        device = self._library.workplace(structure.rows.device)
        return CsrPatterns.of(structure.by_rows, structure.shape[1], device, split=True)

    def setup(self, symbolic: CsrPatterns, A: StoredOperator) -> Factors:
        matrices = symbolic.with_values(widen(A.given.by_rows.gather(A.given_values)))
        device = self._library.workplace(A.values.device)
        return self._factors(matrices, self._library.backend.factor, device, A.values.dtype)

    def time(self, A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
        """It is taken to be LU."""
        return super().time(A, workload, Symmetry.GENERAL)
