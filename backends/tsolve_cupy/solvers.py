"""CuPy's solvers."""

import cmath
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import torch
from cupyx.scipy import sparse
from cupyx.scipy.sparse import linalg
from torch import Tensor

from tsolve._solvers.direct import superlu
from tsolve.backend import Matrix, Task
from tsolve_scipy.interface import SciPyInterface


class _Exhausted(Exception):
    """The Krylov space had fewer dimensions than the cycle has steps."""


class CuPy(SciPyInterface):
    methods = ("cg", "cgs", "minres", "gmres", "direct")
    devices = ("cuda",)
    xp, linalg, minres_tolerance = cupy, linalg, "tol"

    def from_torch(self, tensor: Tensor) -> Any:
        """On torch's stream, so the two libraries need not negotiate one, which takes longer than the exchange."""
        return cupy.from_dlpack(tensor.__dlpack__(stream=-1))

    def to_torch(self, array: Any) -> Tensor:
        return torch.from_dlpack(array)

    @contextmanager
    def working_on(self, device: torch.device) -> Iterator[None]:
        """With one stream for both libraries, their work is in order without an event, and so is the reuse of memory:
        CuPy, like torch, keeps a pool for each stream."""
        stream = torch.cuda.current_stream(device.index)
        with super().working_on(device), torch.cuda.device(device.index), cupy.cuda.Stream.from_external(stream):
            yield

    def load(self, A: Matrix) -> Any:
        """CuPy's constructor waits for the device to check the indices, so it is called once for a pattern. It narrows
        them to 32 bits where they fit, as tsolve has done already."""
        if (template := A.kept.get(__name__)) is None:
            with self.working_on(A.values.device):
                no_values = cupy.broadcast_to(cupy.zeros(1), A.cols.shape)
                cols, crow = self.from_torch(A.cols), self.from_torch(A.crow)
                template = sparse.csr_matrix((no_values, cols, crow), shape=A.shape)
                template.has_canonical_format, A.kept[__name__] = True, template
        matrix = copy.copy(template)
        with torch.cuda.device(A.values.device.index):
            matrix.data = self.from_torch(A.values)
        return matrix

    def factor(self, A: Matrix) -> Callable[[Tensor, bool], Tensor] | None:
        """As CuPy's `splu` does: SuperLU's factors from the host, and cuSPARSE's sweeps on the device. Its `spsolve`
        stays on the device, but factors anew for every right-hand side."""
        if (on_host := superlu.lower_upper(A)) is None:
            return None
        with self.working_on(A.values.device):
            lu = linalg.SuperLU(on_host)
            lu.L.sum_duplicates()
            lu.U.sum_duplicates()
            cupy.cuda.get_current_stream().synchronize()  # A later solve may be on another stream.

        def solve(b: Tensor, adjoint: bool) -> Tensor:
            with self.working_on(b.device):
                return self.to_torch(lu.solve(self.from_torch(b), "NH"[adjoint]))

        return solve

    def gmres(self, A: Any, b: Any, M: Any, task: Task) -> Any:
        """CuPy finishes every cycle, and divides by zero if the solution is exact before then, as for A = I. The NaN
        spreads, so it is enough to test a cycle's last vector. If that fails, all are tested, and the cycle is
        shortened to the steps that it could take."""
        restart, first_tested = task.restart, task.restart
        while restart:
            try:
                return self._whole_cycles(A, b, M, task, restart, first_tested)
            except _Exhausted as exhausted:
                restart, first_tested = exhausted.args[0] - 1 if first_tested == 1 else restart, 1
        return None

    def _whole_cycles(self, A: Any, b: Any, M: Any, task: Task, restart: int, first_tested: int) -> Any:
        calls = 0

        def precondition(v: Any) -> Any:
            """Each cycle passes x through here, and then each vector of its basis."""
            nonlocal calls
            position, calls = calls % (restart + 1), calls + 1
            if position >= first_tested and not cmath.isfinite(v[0].item()):
                raise _Exhausted(position)
            return v if M is None else M.matvec(v)

        limits = {"rtol": task.rtol, "restart": restart, "maxiter": task.max_iterations // restart * restart}
        x, _ = linalg.gmres(A, b, M=self.operator(precondition, b), **limits)
        task.report(steps=calls // (restart + 1) * restart)
        return x
