"""One call of the user's, with the solves that its derivatives need later: run, then raise, warn or report."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._kernels import plain
from .._operators.matrix_free import Fingerprint, MatrixFree
from .._operators.sharded.shard import Shard
from .._sparse.fold import Fold
from .._sparse.indices.structure import Structure
from .._torch.shortcuts import may_autocast
from .attempts import Attempts, Solution
from .call_site import CallSite
from .errors import PrecisionWarning, SolveError
from .explain import failure_message, floor_message
from .info import Info, Record
from .status import FIRST_FAILURE, Status, everywhere
from .system import System


class Request:
    def __init__(self, system: System, fold: Fold, *, strict: bool) -> None:
        self.system, self.form, self.record = system, system.form, Record()
        self._fold, self._strict, self._site = fold, strict, CallSite()
        self._fingerprint: Fingerprint | None = None

    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """x as (systems, n, columns), and the report that `Info` reads, on the CPU.

        `role` is "forward", "adjoint" or "tangent". `adjoint` says whether the matrix is Aᴴ, which a second
        derivative's adjoint solve is not.

        The members of a batch with different patterns come and go one below the other, and are systems in between.
        """
        if not isinstance(self.form, Structure) or (members := self.form.members) == 1:
            return self._solve_systems(role, adjoint, b, x0, params)
        (systems, height, columns), n = b.shape, b.shape[1] // max(1, members)
        b, x0 = (t if t is None else t.reshape(systems * members, n, columns) for t in (b, x0))  # type: ignore[assignment]
        x, report = self._solve_systems(role, adjoint, b, x0, params)
        return x.view(systems, height, columns).detach(), report.view(systems, members * 3, columns).detach()

    def _solve_systems(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        tasks = b.shape[0], b.shape[2]
        fold = self._fold.fitted(*tasks)
        if isinstance(self.form, Shard):
            self.form.meet(f"the {role} solve", b)
        b, x0 = plain(b.mT), None if x0 is None else plain(x0.mT)
        if 0 in tasks or (self.form.n if isinstance(self.form, Shard) else b.shape[2]) == 0:
            zeros, record = np.zeros(tasks, np.int64), Record("none", backend=self.system.options.backend)
            if self.system.options.history:
                record.history = torch.zeros(tasks[0], 1, tasks[1], dtype=torch.float64)
            solution, failure = Solution(torch.zeros_like(b), zeros, zeros, np.zeros(tasks), record), None
        elif may_autocast():
            with torch.autocast(b.device.type, enabled=False):
                solution, failure = self._run(role, adjoint, b, x0, params, fold)
        else:
            solution, failure = self._run(role, adjoint, b, x0, params, fold)

        x = solution.x.mT.contiguous().detach()
        rows = solution.status, solution.iterations, solution.relative_residual
        report = torch.from_numpy(np.array(rows, np.float64).swapaxes(0, 1).copy())
        if solution.record.history is not None:
            solution.record.history = fold.unfold(solution.record.history).to(x.device)
        if role == "forward":
            vars(self.record).update(vars(solution.record))
        elif role == "adjoint" and adjoint and not self._strict:
            self.record.adjoint = Info(report, fold, x.device, solution.record)

        if failure is not None and self._strict:
            raise SolveError(failure, fold.unfold(x), Info(report, fold, x.device, solution.record))
        if failure is not None and role != "forward":
            self._site.warn(failure, RuntimeWarning)
        if np.count_nonzero(solution.status == int(Status.ROUNDING_FLOOR)):
            self._site.warn(floor_message(x.dtype), PrecisionWarning)
        return x, report

    def release(self) -> None:
        self.system.release()

    @np.errstate(all="ignore")  # NaN and Inf are ordinary values here.
    def _run(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor], fold: Fold
    ) -> tuple[Solution, str | None]:
        numerics = self.system.numerics(params, b.shape[0])
        if isinstance(self.form, MatrixFree) and role == "forward":
            self._fingerprint = Fingerprint(self.form, numerics.params, b)
        elif self._fingerprint is not None:
            self._fingerprint.verify()
        attempts = Attempts(numerics, b, x0, adjoint=adjoint, role=role)
        try:
            solution = attempts.run(vectors=self._fold.columns is None)
        finally:
            # A single solve's backward pass has no use for the packed A, and a function of the user's may
            # read state that cannot be compared.
            if not self.system.reusable or isinstance(self.form, MatrixFree):
                numerics.forget_operator(adjoint=adjoint)
        if everywhere(solution.status < FIRST_FAILURE):
            return solution, None
        return solution, failure_message(solution, attempts.operator, b, x0, fold, role)
