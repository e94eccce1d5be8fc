"""The Cholesky factors of those systems of a batch that turn out to be definite."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..._kernels.interface import Counts
from ..._sparse.systems import CsrMatrices
from ..memory import require_memory
from .worker import stop_if

if TYPE_CHECKING:
    from .cholesky import Cholesky

# A matrix that is definite once its diagonal grows by this many epsilons is semidefinite, up to rounding.
_SEMIDEFINITE_IN_EPSILONS = 64


class CholeskyFactors:
    """They live as long as the set-up of their values. Each is made when first needed, and so are the imports, which
    load Numba."""

    def __init__(self, matrices: CsrMatrices, signs: Counts, eps: float, *, is_worth_compiling: bool) -> None:
        """
        Args:
            signs: that of the diagonal, for each Hermitian system on which it has one sign. Zero for the others.
            eps: that of the user's dtype.
            is_worth_compiling: whether a solve should make these factors, or only use those that exist.
        """
        self._matrices, self.signs, self._eps, self.is_worth_compiling = matrices, signs, eps, is_worth_compiling
        self.factors: dict[int, Cholesky | None] = {}
        """None for a system that is not definite to working precision."""

    def factor(self, systems: Sequence[int], cancelled: threading.Event) -> None:
        missing = [system for system in systems if self.signs[system] and system not in self.factors]
        if not missing:
            return
        from .cholesky import Cholesky

        self._require_memory(missing, cancelled)
        for system in missing:
            factor = Cholesky(self._matrices[system], int(self.signs[system]), cancelled)
            self.factors.setdefault(
                system, factor if factor.is_definite and not factor.is_singular(self._eps) else None
            )

    def is_semidefinite(self, system: int, cancelled: threading.Event) -> bool:
        from .cholesky import Cholesky

        shift = _SEMIDEFINITE_IN_EPSILONS * self._eps
        return Cholesky(self._matrices[system], int(self.signs[system]), cancelled, shift=shift).is_definite

    def _require_memory(self, systems: Sequence[int], cancelled: threading.Event) -> None:
        from .analysis import analysis_of

        factors = working = 0
        for system in systems:
            stop_if(cancelled)
            A = self._matrices[system]
            analysis, itemsize = analysis_of(A), A.values.element_size()
            factors, working = factors + analysis.factor_bytes(itemsize), max(working, analysis.working_bytes(itemsize))
        several = len(systems) > 1
        purpose = f"the Cholesky factors of these {len(systems)} systems" if several else "the Cholesky factor of A"
        remedy = "Split the batch, or solve with method='cg'" if several else "A solve with method='cg' needs no factor"
        require_memory(factors + working, purpose, remedy)
