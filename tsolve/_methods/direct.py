"""Sparse LU by SciPy's SuperLU: on the host, and in double precision whatever the matrix's."""

import functools
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.indexing import Csr
from .._kernels.interface import Mask, Stop
from .._kernels.portable import widen
from .interface import Method, Outcome, Problem
from .keeper import Keeper

# The backward error beyond which diagonal pivots are judged unstable. Refinement mends anything smaller.
_UNSTABLE = 1e-10

# Relative to each row: enough to survive rounding in the elimination, and far below any eigenvalue that matters.
_NUDGE = 1e-13


def _superlu(matrix: Any, **options: Any) -> Any:
    """The factors, or None if a pivot is exactly zero."""
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix, **options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _is_stable(matrix: Any, lu: Any) -> bool:
    b = matrix @ np.random.default_rng(0).uniform(1, 2, matrix.shape[0])
    x = lu.solve(b)
    with np.errstate(all="ignore"):
        return bool(np.abs(b - matrix @ x).max() <= _UNSTABLE * (abs(matrix) @ np.abs(x)).max())


def _factor(matrix: Any, symmetric_pattern: bool) -> Any:
    """An ordering of A + Aᵀ gives about half the fill of a column ordering, but only while the pivots stay
    on the diagonal. That is safe for definite matrices and for most others, so it is tried and tested."""
    from scipy.sparse.csgraph import structural_rank

    if not matrix.diagonal().all():
        # SuperLU assumes that it will find a pivot in every column, and can crash if it does not.
        return _superlu(matrix) if structural_rank(matrix.T) == matrix.shape[0] else None
    if symmetric_pattern:
        lu = _superlu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        if lu is not None and _is_stable(matrix, lu):
            return lu
    return _superlu(matrix)


def _factor_nearby(matrix: Any) -> Any:
    """Factors of a singular matrix with its diagonal nudged. Refinement on them converges if b is in the range."""
    from scipy.sparse import diags_array

    row_norms = abs(matrix).sum(1)
    shift = _NUDGE * np.where(row_norms > 0, row_norms, row_norms.max())
    return _superlu((matrix + diags_array(shift)).tocsc()) if shift.all() else None


class Factors:
    """The LU factors of each system of a batch, made when first needed. They serve A and Aᴴ alike."""

    def __init__(self, csr: Csr, values: Tensor, members: int, *, admit_singular: bool) -> None:
        self._members, self._admit_singular = members, admit_singular
        self._starts, self._cols = (indices.cpu().numpy() for indices in csr)
        self._values = widen(values).to("cpu", copy=True).numpy()
        self._keeper = Keeper()
        self._factors = self._keeper.kept

    def _singular(self, wanted: Mask) -> Mask:
        """Factor the wanted systems, and say which of them have a zero pivot."""
        missing = [system for system in np.flatnonzero(wanted).tolist() if system not in self._factors]
        if missing:
            self._keeper.run(functools.partial(self._factor_systems, missing))
        return np.array([want and self._factors[system] is None for system, want in enumerate(wanted)], bool)

    def solve(self, problem: Problem, *, adjoint: bool) -> Outcome:
        wanted = problem.budget > 0
        solved = wanted & ~self._singular(np.asarray(wanted.any(1)))[:, None]
        r = widen(problem.r).cpu().numpy()
        correction = np.zeros_like(r)
        for system in np.flatnonzero(solved.any(1)).tolist():
            columns = solved[system]
            correction[system, columns] = self._factors[system].solve(r[system, columns].T, "NH"[adjoint]).T
        step = torch.from_numpy(correction).to(problem.r.device)
        if problem.operator_scale is not None:
            step = step / problem.operator_scale[:, None, None]
        return Outcome(step.to(problem.r.dtype), solved.astype(np.int64), np.where(solved, Stop.MET, Stop.BREAKDOWN))

    def method(self, *, adjoint: bool) -> Method:
        return Method("direct", functools.partial(self.solve, adjoint=adjoint), iterative=False)

    def _factor_systems(self, systems: list[int], cancelled: threading.Event) -> None:
        from scipy.sparse import csr_array

        n = (len(self._starts) - 1) // self._members
        for system in systems:
            if cancelled.is_set():
                return
            copy, first_row = system // self._members, system % self._members * n
            starts = self._starts[first_row : first_row + n + 1]
            own = slice(starts[0], starts[-1])
            starts, cols = starts - starts[0], self._cols[own] - first_row
            matrix = csr_array((self._values[copy, own], cols, starts), shape=(n, n)).tocsc()
            symmetric = np.array_equal(matrix.indptr, starts) and np.array_equal(matrix.indices, cols)
            lu = _factor(matrix, symmetric)
            self._factors.setdefault(system, _factor_nearby(matrix) if lu is None and self._admit_singular else lu)
