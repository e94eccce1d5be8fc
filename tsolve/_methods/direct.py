"""A factorisation as a method, in double precision whatever the matrix's."""

import functools
import threading
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Mask, Stop
from .._kernels.portable import widen
from ..backend import Matrix
from .interface import Method, Outcome, Problem
from .keeper import Keeper

# Relative to each row: enough to survive rounding in the elimination, and far below any eigenvalue that matters.
_NUDGE = 1e-13

Factor = Callable[[Matrix], Callable[[Tensor, bool], Tensor] | None]
"""As `Backend.factor`."""


class Matrices(Protocol):
    def __getitem__(self, system: int) -> Matrix: ...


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

    def __init__(self, matrices: Matrices, factor: Factor, device: torch.device, *, admit_singular: bool) -> None:
        self._matrices, self._factor, self._device, self._admit_singular = matrices, factor, device, admit_singular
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
        for system in systems:
            if cancelled.is_set():
                return
            A = self._matrices[system]
            factors = self._factor(A) if len(A.cols) else None
            if factors is None and self._admit_singular and (nearby := _nudged(A)) is not None:
                factors = self._factor(nearby)
            self._factors.setdefault(system, factors)
