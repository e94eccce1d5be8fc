"""The sparse Cholesky factor of one definite matrix, on the host and in double precision."""

import threading
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._kernels.cholesky import numeric
from ..._kernels.cholesky.blas import routines_for
from ..._kernels.cholesky.compiling import Array
from ..._kernels.cholesky.panels import coordinates
from ..._kernels.probes import probe
from ...backend import Matrix
from ..memory import require_memory
from .analysis import analysis_of
from .blas_threads import blas_threads
from .device_factors import DeviceFactors, Solve, Triangular, by_way_of_host, suits_device
from .worker import stop_if

# Rounding the entries moves an eigenvalue of a matrix with a unit diagonal by about an epsilon.
_SINGULAR_IN_EPSILONS = 2

# Multiply-adds for each entry of the factor, from which on its blocks are large enough to share among threads.
_DENSE_ENOUGH_FOR_THREADS = 500


class Cholesky:
    """sign · P H Pᵀ = L Lᴴ, where H is the Hermitian part of A with its diagonal multiplied by 1 + shift."""

    def __init__(self, A: Matrix, sign: int, cancelled: threading.Event, *, shift: float = 0) -> None:
        self.sign, self._kept, analysis = sign, A.kept, analysis_of(A)
        self._suits_threads = analysis.multiply_adds >= _DENSE_ENOUGH_FOR_THREADS * analysis.entries
        self._layout, self._stages = layout, _ = analysis.laid_out()
        entries = A.values.numpy()
        self._blas, self._values = routines_for(entries.dtype), np.zeros(layout.panels.value_starts[-1], entries.dtype)
        numeric.assemble(layout.places, entries, sign / 2, self._values)
        self._values[layout.diagonal] = diagonal = self._values[layout.diagonal].real * (2 + 2 * shift)
        self._scales = np.sqrt(abs(diagonal))

        self.is_definite = self._factor(cancelled)

    def _factor(self, cancelled: threading.Event) -> bool:
        work = self._work_arrays()
        with self._threads():
            for stage in self._stages:
                stop_if(cancelled)
                if not numeric.factor(self._blas, self._layout.panels, *stage, self._values, *work):
                    return False
        return True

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
            with blas_threads(1):
                numeric.solve_columns(self._blas, layout.panels, self._values, columns, x.ravel(), buffer)
        result = np.empty_like(x)
        result[layout.order] = x if self.sign > 0 else -x
        return torch.from_numpy(result)

    def on(self, device: torch.device) -> Solve:
        """The same solve, for right-hand sides on a GPU."""
        if (key := (suits_device, device)) not in self._kept:
            rows, cols = coordinates(self._layout.panels)
            self._kept[key] = suits_device(rows, cols, len(self._layout.order), len(rows), device)
        return self.uploaded(device) if self._kept[key] else by_way_of_host(self)

    def uploaded(self, device: torch.device) -> DeviceFactors:
        """Only the values travel, after the first factor of a pattern."""
        if (key := (DeviceFactors, device)) not in self._kept:
            n, (rows, cols) = len(self._layout.order), coordinates(self._layout.panels)
            self._kept.setdefault(key, Triangular(rows, cols, n, device, upper=False).scheduled_both_ways())
        return DeviceFactors.of_cholesky(self._kept[key], self._values, self._layout.order, self.sign)

    def logdet(self) -> float:
        return 2 * float(np.log(self._roots).sum())

    def inverse_at_entries(self, cancelled: threading.Event) -> Array:
        """(L Lᴴ)⁻¹ where A has entries, in A's order."""
        require_memory(
            self.nbytes, "the selected inverse of A", "It is as large as the factor, and only derivatives need it"
        )
        inverse = np.zeros(len(self._values), self._values.dtype)
        work = self._work_arrays()
        places = self._layout.places
        with self._threads():
            for stage in reversed(self._stages):
                stop_if(cancelled)
                numeric.invert(self._blas, self._layout.panels, *stage, self._values, inverse, *work)
        selected = inverse[np.maximum(places, ~places)]
        return np.conjugate(selected, out=selected, where=places < 0) if selected.dtype.kind == "c" else selected

    def _threads(self) -> AbstractContextManager[None]:
        return blas_threads(torch.get_num_threads() if self._suits_threads else 1)

    def _work_arrays(self) -> tuple[Array, Array]:
        return np.empty(len(self._layout.order), np.int32), np.empty(self._layout.largest, self._values.dtype)
