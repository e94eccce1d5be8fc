"""A factorisation as a method, in double precision whatever the matrix's."""

import functools
import threading
from collections.abc import Callable

import numpy as np
import torch

from ..._kernels.interface import Mask, Stop
from ..._kernels.portable import widen
from ...backend import Matrix
from ..protocol import Method, Outcome, Problem
from .cholesky_batch import Definite, Matrices
from .device_factors import Solve
from .worker import Keeper, stop_if

# Relative to each row: enough to survive rounding in the elimination, and far below any eigenvalue that matters.
_NUDGE = 1e-13

Factor = Callable[[Matrix], Solve | None]
"""As `Backend.factor`."""


def _nudged(A: Matrix) -> Matrix | None:
    """A singular matrix with its diagonal moved. Refinement on its factors converges if b is in the range."""
    from scipy.sparse import csr_array, diags_array

    matrix = csr_array(tuple(t.cpu().numpy() for t in (A.values, A.cols, A.crow)), shape=A.shape)
    row_norms = abs(matrix).sum(1)
    shift = _NUDGE * np.where(row_norms > 0, row_norms, row_norms.max())
    if not shift.all():
        return None
    matrix = matrix + diags_array(shift)
    crow, cols, values = (torch.from_numpy(a).to(A.values.device) for a in (matrix.indptr, matrix.indices, matrix.data))
    return Matrix(crow, cols, values, A.shape)


class Factors:
    """The factors of each system of a batch, made when first needed. They serve A and Aᴴ alike."""

    def __init__(
        self,
        matrices: Matrices,
        factor: Factor,
        device: torch.device,
        *,
        admit_singular: bool,
        definite: Definite | None = None,
    ) -> None:
        """
        Args:
            factor: for every system that `definite` does not take.
            device: where the factors are solved with.
        """
        self._matrices, self._factor, self._device, self._admit_singular = matrices, factor, device, admit_singular
        self.definite = definite
        self._keeper = Keeper()
        self._factors = self._keeper.kept

    def _singular(self, wanted: Mask) -> Mask:
        """Factor the wanted systems, and say which of them have a zero pivot."""
        missing = [system for system in np.flatnonzero(wanted).tolist() if system not in self._factors]
        if missing:
            stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
            self._keeper.run(functools.partial(self._factor_systems, missing, stream))
        return np.array([want and self._factors[system] is None for system, want in enumerate(wanted)], bool)

    def solve(self, problem: Problem, *, adjoint: bool) -> Outcome:
        wanted = problem.budget > 0
        solved = wanted & ~self._singular(np.asarray(wanted.any(1)))[:, None]
        r = widen(problem.r).to(self._device)
        correction = torch.zeros_like(r)
        for system in np.flatnonzero(solved.any(1)).tolist():
            columns = slice(None) if solved[system].all() else np.flatnonzero(solved[system]).tolist()
            correction[system, columns] = self._factors[system](r[system, columns].mT.contiguous(), adjoint).mT
        step = correction.to(problem.r.device)
        if problem.operator_scale is not None:
            step = step / problem.operator_scale[:, None, None]
        return Outcome(step.to(problem.r.dtype), solved.astype(np.int64), np.where(solved, Stop.MET, Stop.BREAKDOWN))

    def method(self, *, adjoint: bool) -> Method:
        return Method("direct", functools.partial(self.solve, adjoint=adjoint), iterative=False)

    def _factor_systems(self, systems: list[int], stream: torch.cuda.Stream | None, cancelled: threading.Event) -> None:
        if stream is not None:  # The caller's, since this runs on the keeper's thread.
            torch.cuda.set_stream(stream)
        if self.definite is not None and self.definite.is_worth_compiling:
            self.definite.factor(systems, cancelled)
        for system in systems:
            stop_if(cancelled)
            if system not in self._factors:  # Another thread may have asked first.
                self._factors[system] = self._cholesky(system) or self._general(self._matrices[system])

    def _cholesky(self, system: int) -> Solve | None:
        factor = None if self.definite is None else self.definite.factors.get(system)
        return factor if factor is None or self._device.type == "cpu" else factor.on(self._device)

    def _general(self, A: Matrix) -> Solve | None:
        factors = self._factor(A) if len(A.cols) else None
        if factors is None and self._admit_singular and (nearby := _nudged(A)) is not None:
            return self._factor(nearby)
        return factors
