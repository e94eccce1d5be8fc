"""One call of `lstsq`, with the solves that its derivatives need later: run, then raise or warn."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._kernels import plain
from ..._operators.augmented import Layout, Tall, dilation
from ..._operators.matrix_free import Fingerprint, MatrixFree
from ..._sparse.backends import NATIVE
from ..._sparse.fold import Fold
from ..._sparse.indices.structure import Structure
from ..call_site import CallSite
from ..errors import PrecisionWarning, SolveError
from ..explain import failure_subject, non_finite_side
from ..info import Info, Record
from ..options import Options
from ..status import FIRST_FAILURE, Status
from .pseudoinverse import Account, check_rank, solve_augmented

FOR_MATRIX = " for A"
"""Ends the role of a solve whose result goes into a derivative with respect to A or damp."""

_FLOOR = (
    "this least-squares solve, or one for its derivative, reached the rounding floor before its tolerance. The result "
    "is as accurate as A's condition allows. Raise rtol or damp, or scale A's columns to like sizes."
)
_BETTER_CONDITION = "raise damp, or scale A's columns to like sizes"
_CAUSES = {
    Status.ITERATION_LIMIT: ("it reached the iteration limit", f"Raise max_iterations, {_BETTER_CONDITION}"),
    Status.STAGNATED: ("the error stagnated", "Check that A's products are linear, and exact but for rounding"),
    Status.SINGULAR: (
        "A is too ill-conditioned for its precision, so rounding errors decide x",
        f"Remove columns that are nearly dependent, {_BETTER_CONDITION}",
    ),
    Status.NON_FINITE: ("a product with A is non-finite", "Check the code that computes it"),
    Status.OUT_OF_RANGE: ("the solution is outside the range of its dtype", "Rescale A or b"),
}


def lsmr_options(rtol: float | None, max_iterations: int | None) -> Options:
    return Options("auto", None, rtol, 0.0, max_iterations, NATIVE)


class LeastSquaresRequest:
    """What a Request is to the other solves. Its matrix is the K of `augmented.py`, which is its own adjoint."""

    def __init__(
        self, form: Structure | MatrixFree, layout: Layout, fold: Fold, options: Options, *, strict: bool, whole: bool
    ) -> None:
        """`whole` is False if nothing can ask for a derivative with respect to A or damp."""
        self.form, self._layout, self._fold, self._options = form, layout, fold, options
        self._strict, self._whole, self._site = strict, whole, CallSite()
        self._fingerprint: Fingerprint | None = None
        self._of_full_rank: Sequence[Tensor] | None = None

    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """K⁺b as (systems, n, columns), and an empty report."""
        layout, (copies, _, columns) = self._layout, b.shape
        report = torch.empty(copies, 0, columns, dtype=torch.float64, device="cpu")
        if b.numel() == 0 or layout.short_side == 0:
            return b.new_zeros(b.shape), report
        # Members come and go one below the other within each block, and are systems in between.
        blocks = [block.reshape(copies * layout.members, -1, columns).mT for block in plain(b).split(layout.blocks, 1)]
        with torch.autocast(b.device.type, enabled=False), np.errstate(all="ignore"):
            x = self._run(role, torch.cat(blocks, -1), [plain(param.detach()) for param in params])
        parts = x.split([block.shape[-1] for block in blocks], -1)
        return torch.cat([part.mT.reshape(copies, -1, columns) for part in parts], 1), report

    def release(self) -> None:
        self._of_full_rank = None

    def _run(self, role: str, b: Tensor, params: Sequence[Tensor]) -> Tensor:
        for_matrix, role = role.endswith(FOR_MATRIX), role.removesuffix(FOR_MATRIX)
        if isinstance(self.form, MatrixFree) and role == "forward":
            self._fingerprint = Fingerprint(*dilation(self.form, self._layout.without_damp(params), b))
        elif self._fingerprint is not None:
            self._fingerprint.verify()
        M, fold = Tall(self.form, self._layout, params, b), self._fold.fitted(*b.shape[:2])
        x, account = solve_augmented(M, b, self._options, whole=self._whole)

        if (account.status >= FIRST_FAILURE).any():
            self._fail(_failure(M, b, account, fold, role), x, account, fold, role)
        elif for_matrix and not (self._options.is_fixed_budget or self._is_of_full_rank(params)):
            rank = check_rank(M, self._options)
            if (rank.status >= FIRST_FAILURE).any():
                rank = Account._make(np.broadcast_to(row, b.shape[:2]) for row in rank)
                self._fail(_rank_failure(rank, fold, role), x, rank, fold, role)
            else:
                self._of_full_rank = params
        if (account.status == Status.ROUNDING_FLOOR).any():
            self._site.warn(_FLOOR, PrecisionWarning)
        return x

    def _is_of_full_rank(self, params: Sequence[Tensor]) -> bool:
        return self._of_full_rank is not None and all(map(torch.equal, self._of_full_rank, params))

    def _fail(self, message: str, x: Tensor, account: Account, fold: Fold, role: str) -> None:
        if not self._strict:
            return self._site.warn(message, RuntimeWarning)
        result = self._layout.part_for(x, equations=role == "adjoint")
        report = torch.from_numpy(np.stack(account, 1, dtype=np.float64))
        raise SolveError(message, fold.unfold(result.mT), Info(report, fold, x.device, Record("lsmr")))


def _cause(account: Account, task: tuple[int, int]) -> str:
    status, iterations, error = (row[task] for row in account)
    cause, remedy = _CAUSES[Status(status)]
    return f"{cause}. The relative error may be {error:.2e} after {iterations} iterations (lsmr). {remedy}"


def _non_finite(M: Tall, b: Tensor, task: tuple[int, int], role: str) -> str:
    if not M.damp.expand_as(M.scale)[task[0]].isfinite():
        return "damp is non-finite (NaN or Inf)"
    if len(rows := (~M.row_sizes[task[0], 0].isfinite()).nonzero()):
        return f"A is non-finite (NaN or Inf) in row {int(rows[0])}"
    given = M.layout.part_for(b[task], equations=role != "adjoint")
    return non_finite_side(role, given) or non_finite_side(role, b[task]) or _CAUSES[Status.NON_FINITE][0]


def _failure(M: Tall, b: Tensor, account: Account, fold: Fold, role: str) -> str:
    subject, task = failure_subject(account.status, fold, role)
    if account.status[task] == Status.NON_FINITE:
        return f"{subject}: {_non_finite(M, b, task, role)}. Check the code that computes it."
    return f"{subject}: {_cause(account, task)}."


def _rank_failure(rank: Account, fold: Fold, role: str) -> str:
    subject, task = failure_subject(rank.status, fold, role)
    if rank.status[task] != Status.SINGULAR:
        return f"{subject}, in confirming that A has full rank: {_cause(rank, task)}."
    return (
        f"{subject}: A is rank-deficient to working precision, and x jumps where the rank changes, so it has no "
        "derivative with respect to A. Raise damp, remove the dependent columns or rows, or detach A."
    )
