"""The factors of a batch, in double precision whatever the matrix's."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import torch

from ..._kernels.interface import Mask, Status
from ..._kernels.portable import widen
from ..._sparse.indices.structure import Structure
from ..._sparse.operands import is_single
from ..._sparse.systems import CsrMatrices
from ...backend import Matrix
from ..protocol import Problem, Result, table_of
from .cholesky_batch import CholeskyFactors
from .cost import cost_of_factoring
from .device_factors import Solve
from .worker import Worker, stop_if

# Relative to each row: enough to survive rounding in the elimination, and far below any eigenvalue that matters.
_SHIFT = 1e-13

# The null vector in x is b's rounding error over the shift. This keeps it moderate in single precision too.
_SHIFT_IN_SINGLE = 1e-9

Factor = Callable[[Matrix], Solve | None]
"""As `Backend.factor`."""


def _shifted(A: Matrix, relative: float) -> Matrix | None:
    """A singular matrix with its diagonal moved. Refinement on its factors converges if b is in the range."""
    from scipy.sparse import csr_array, diags_array

    matrix = csr_array(tuple(t.cpu().numpy() for t in (A.values, A.cols, A.crow)), shape=A.shape)
    row_norms = abs(matrix).sum(1)
    shift = relative * np.where(row_norms > 0, row_norms, row_norms.max())
    if not shift.all():
        return None
    matrix = matrix + diags_array(np.where(matrix.diagonal().real < 0, -shift, shift))
    crow, cols, values = (torch.from_numpy(a).to(A.values.device) for a in (matrix.indptr, matrix.indices, matrix.data))
    return Matrix(crow, cols, values, A.shape)


def shifted_factor(factor: Factor, dtype: torch.dtype, A: Matrix) -> Solve | None:
    """`dtype` is that of the solve."""
    nearby = _shifted(A, _SHIFT_IN_SINGLE if is_single(dtype) else _SHIFT) if len(A.cols) else None
    return None if nearby is None else factor(nearby)


class Factors:
    """The factors of each system of a batch, made when first needed. They serve A and Aᴴ alike, and live as
    long as the set-up of their values."""

    def __init__(
        self,
        matrices: CsrMatrices,
        factor: Factor,
        device: torch.device,
        *,
        admit_singular: bool,
        cholesky: CholeskyFactors | None = None,
    ) -> None:
        """
        Args:
            factor: for every system that `cholesky` does not take.
            device: where the factors are solved with.
        """
        self._matrices, self._factor, self._device, self._admit_singular = matrices, factor, device, admit_singular
        self.cholesky = cholesky
        self._worker = Worker()
        self._factors = self._worker.kept

    def nbytes(self, structure: Structure) -> int:
        """Of the factors so far. Any that do not know their size, such as another library's, count as LU's estimate."""
        cholesky = {} if self.cholesky is None else self.cholesky.factors.copy()
        factors = self._factors.copy() | {system: factor for system, factor in cholesky.items() if factor is not None}
        sizes = [getattr(factor, "nbytes", None) for factor in factors.values() if factor is not None]
        total = sum(filter(None, sizes))
        if opaque := sizes.count(None):
            is_complex = self._matrices[0].values.is_complex()
            total += opaque * cost_of_factoring(structure, cholesky=False, is_complex=is_complex).bytes
        return total

    def _singular(self, wanted: Mask) -> Mask:
        """Factor the wanted systems, and say which of them have a zero pivot."""
        missing = [system for system in np.flatnonzero(wanted).tolist() if system not in self._factors]
        if missing:
            stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            self._worker.run(functools.partial(self._factor_systems, missing, stream))
        return np.array([want and self._factors[system] is None for system, want in enumerate(wanted)], bool)

    def solve(self, problem: Problem) -> Result:
        A, wanted = problem.A, problem.budgets > 0
        solved = wanted & ~self._singular(np.asarray(wanted.any(1)))[:, None]
        r = widen(problem.b).to(self._device)
        correction = torch.zeros_like(r)
        for system in np.flatnonzero(solved.any(1)).tolist():
            columns = slice(None) if solved[system].all() else np.flatnonzero(solved[system]).tolist()
            correction[system, columns] = self._factors[system](r[system, columns].mT.contiguous(), A.is_adjoint).mT
        step = correction.to(problem.b.device)
        step = step if A.scale is None else step / A.scale[:, None, None]
        return Result(step.to(problem.b.dtype), table_of(np.where(solved, Status.CONVERGED, Status.BREAKDOWN), solved))

    def _factor_systems(self, systems: list[int], stream: torch.cuda.Stream | None, cancelled: threading.Event) -> None:
        if stream is not None:  # The caller's, since this runs on the worker thread.
            torch.cuda.set_stream(stream)
        if self.cholesky is not None and self.cholesky.is_worth_compiling:
            self.cholesky.factor(systems, cancelled)
        for system in systems:
            stop_if(cancelled)
            if system not in self._factors:  # Another thread may have asked first.
                self._factors[system] = self._by_cholesky(system) or self._general(self._matrices[system])

    def _by_cholesky(self, system: int) -> Solve | None:
        factor = None if self.cholesky is None else self.cholesky.factors.get(system)
        return factor if factor is None or self._device.type == "cpu" else factor.on(self._device)

    def _general(self, A: Matrix) -> Solve | None:
        factors = self._factor(A) if len(A.cols) else None
        if factors is None and self._admit_singular and (nearby := _shifted(A, _SHIFT)) is not None:
            return self._factor(nearby)
        return factors
