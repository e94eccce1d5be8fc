"""The sparse Cholesky factor of one definite matrix, on the host and in double precision."""

import threading
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._kernels.cholesky import numeric
from .._kernels.cholesky.blas import routines_for
from .._kernels.cholesky.compiling import Array
from .._kernels.cholesky.panels import coordinates
from ..backend import Matrix
from .analysis import analysis_of
from .keeper import stop_if
from .memory import require_memory
from .probes import probe
from .sweeps import Sweeps, Triangular

# Rounding the entries moves an eigenvalue of a matrix with a unit diagonal by about an epsilon.
_SINGULAR_IN_EPSILONS = 2


class Cholesky:
    """sign · P H Pᵀ = L Lᴴ, where H is the Hermitian part of A with its diagonal multiplied by 1 + shift."""

    def __init__(self, A: Matrix, sign: int, cancelled: threading.Event, *, shift: float = 0) -> None:
        self.sign, self._kept = sign, A.kept
        self._layout, self._stages = layout, _ = analysis_of(A).laid_out()
        entries = A.values.numpy()
        self._blas, self._values = routines_for(entries.dtype), np.zeros(layout.panels.value_starts[-1], entries.dtype)
        numeric.assemble(layout.places, entries, sign / 2, self._values)
        self._values[layout.diagonal] = diagonal = self._values[layout.diagonal].real * (2 + 2 * shift)
        self._scales = np.sqrt(abs(diagonal))

        self.is_definite, work = True, self._work_arrays()
        for stage in self._stages:
            stop_if(cancelled)
            if not numeric.factor(self._blas, layout.panels, *stage, self._values, *work):
                self.is_definite = False
                break

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    @cached_property
    def _roots(self) -> NDArray[np.float64]:
        return self._values[self._layout.diagonal].real

    def is_singular(self, eps: float) -> bool:
        """Whether the matrix, scaled to a unit diagonal, has an eigenvalue that rounding could have made.

        A pivot that has lost most of its diagonal entry raises the suspicion, and one inverse iteration decides.
        """
        if (self._roots / self._scales).min() ** 2 > eps ** (1 / 3):
            return False
        start = probe(torch.from_numpy(self._scales), 0).numpy()
        x = (start * self._scales).astype(self._values.dtype)
        numeric.solve_vector(self._layout.panels, self._values, x)
        with np.errstate(all="ignore"):
            x *= self._scales
            return not (start * x).sum().real > _SINGULAR_IN_EPSILONS * eps * (abs(x) ** 2).sum()

    def __call__(self, b: Tensor, adjoint: bool) -> Tensor:
        """Solve for (n, columns). The matrix is its own adjoint."""
        layout, columns = self._layout, b.shape[1]
        x = b.numpy().take(layout.order, 0)
        if columns == 1:
            numeric.solve_vector(layout.panels, self._values, x.ravel())
        else:
            buffer = np.empty(layout.tallest * columns, x.dtype)
            numeric.solve_columns(self._blas, layout.panels, self._values, columns, x.ravel(), buffer)
        result = np.empty_like(x)
        result[layout.order] = x if self.sign > 0 else -x
        return torch.from_numpy(result)

    def on(self, device: torch.device) -> Sweeps:
        """The same solve on another device. Only the values travel, after the first factor of a pattern."""
        if (key := (Cholesky, device)) not in self._kept:
            n, (rows, cols) = len(self._layout.order), coordinates(self._layout.panels)
            self._kept.setdefault(key, Triangular(rows, cols, n, device, upper=False).scheduled_both_ways())
        return Sweeps.of_cholesky(self._kept[key], self._values, self._layout.order, self.sign)

    def logdet(self) -> float:
        return 2 * float(np.log(self._roots).sum())

    def inverse_at_entries(self, cancelled: threading.Event) -> Array:
        """(L Lᴴ)⁻¹ where A has entries, in A's order."""
        require_memory(
            self.nbytes, "the selected inverse of A", "It is as large as the factor, and only derivatives need it"
        )
        inverse, work, places = (
            np.zeros(len(self._values), self._values.dtype),
            self._work_arrays(),
            self._layout.places,
        )
        for stage in reversed(self._stages):
            stop_if(cancelled)
            numeric.invert(self._blas, self._layout.panels, *stage, self._values, inverse, *work)
        selected = inverse[np.maximum(places, ~places)]
        return np.conjugate(selected, out=selected, where=places < 0) if selected.dtype.kind == "c" else selected

    def _work_arrays(self) -> tuple[Array, Array]:
        return np.empty(len(self._layout.order), np.int32), np.empty(self._layout.largest, self._values.dtype)
