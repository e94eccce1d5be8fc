"""Factors that another library makes for one system at a time, in double precision whatever the matrix's."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask
from ..._sparse.indices.structure import Structure
from ..._sparse.operands import is_single
from ..._sparse.systems import CsrMatrices
from ...backend import Matrix
from ..protocol import Factorisation
from .cost import bytes_for_superlu
from .worker import Worker, stop_if

Solve = Callable[[Tensor, bool], Tensor]
"""solve(b, adjoint), for (n, columns)."""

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


class SeparateFactors:
    """Those of each system of a batch are made when first needed, and serve A and Aᴴ alike."""

    def __init__(
        self, solver: Factorisation, matrices: CsrMatrices, factor: Factor, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`device` is where the factors are solved with, and `dtype` is that of the solve."""
        self._matrices, self._factor, self._device = matrices, factor, device
        self._shifts = [0, _SHIFT] if solver.admits_singular else [0.0]
        if solver.is_shifted:
            self._shifts = [_SHIFT_IN_SINGLE if is_single(dtype) else _SHIFT]
        self._worker = Worker()
        self._factors = self._worker.kept

    def nbytes(self, structure: Structure) -> int:
        """Of the factors so far. Any that do not know their size count as SuperLU's estimate."""
        sizes = [getattr(factor, "nbytes", None) for factor in list(self._factors.values()) if factor is not None]
        opaque = sizes.count(None) and sizes.count(None) * bytes_for_superlu(structure, self._matrices[0].values)
        return sum(filter(None, sizes)) + opaque

    def solve(self, b: Tensor, wanted: Mask, *, adjoint: bool) -> tuple[Tensor, Mask]:
        """x for the wanted (systems, columns) of b, and those of them that have not met a zero pivot."""
        if missing := [system for system in np.flatnonzero(wanted.any(1)).tolist() if system not in self._factors]:
            stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            self._worker.run(functools.partial(self._factor_systems, missing, stream))
        solved = wanted & np.array([self._factors.get(system) is not None for system in range(len(b))])[:, None]
        side = b.to(self._device)
        x = torch.zeros_like(side)
        for system in np.flatnonzero(solved.any(1)).tolist():
            columns = slice(None) if solved[system].all() else np.flatnonzero(solved[system]).tolist()
            x[system, columns] = self._factors[system](side[system, columns].mT.contiguous(), adjoint).mT
        return x.to(b.device), solved

    def _factor_systems(self, systems: list[int], stream: torch.cuda.Stream | None, cancelled: threading.Event) -> None:
        if stream is not None:  # The caller's, since this runs on the worker thread.
            torch.cuda.set_stream(stream)
        for system in systems:
            stop_if(cancelled)
            if system not in self._factors:  # Another thread may have asked first.
                self._factors[system] = self._first_that_succeeds(self._matrices[system])

    def _first_that_succeeds(self, A: Matrix) -> Solve | None:
        for shift in self._shifts if len(A.cols) else ():
            if (nearby := _shifted(A, shift) if shift else A) is not None and (factors := self._factor(nearby)):
                return factors
        return None
