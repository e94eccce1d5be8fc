"""A triangular solve. Substitution is backward stable, so the only check is that its result is finite."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._kernels import kernels_for, plain
from .._kernels.indexing import as_systems
from .._sparse.backends import NATIVE, library_named
from .._sparse.fold import Fold
from .._sparse.indices.structure import Structure
from .errors import SolveError
from .explain import failure_subject, non_finite_entry, non_finite_side
from .external.triangular import substitute
from .info import Info, Record
from .status import Status


class Substitution:
    """What a Request is to the other solves. It keeps no numbers, since it has nothing to set up."""

    def __init__(self, structure: Structure, fold: Fold, *, upper: bool, unit: bool, backend: str) -> None:
        self.form, self._fold, self._upper, self._unit, self._backend = structure, fold, upper, unit, backend
        self._library = None if backend == NATIVE else library_named(backend)
        if self._library is not None:
            self._library.require("substitute")
            self._library.workplace(structure.rows.device)

    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """x in the shape of b, and an empty report unless that is one system by itself."""
        (values,), (systems, _, columns) = params, as_systems(b.shape)
        report = torch.empty(systems, 0, columns, dtype=torch.float64, device="cpu") if b.ndim == 3 else None
        if b.numel() == 0:
            return b.new_empty(b.shape), report
        canonical = self.form.by_cols if adjoint else self.form.by_rows
        upper, matrix = self._upper != adjoint, values.conj() if adjoint else values
        if self._library is None:
            schedule = canonical.schedule(upper=upper, unit=self._unit)
            x, is_finite = kernels_for(b.device).substitute(schedule, canonical.distinct(matrix)[0], plain(b))
        else:
            x, is_finite = substitute(self._library, canonical, matrix, plain(b), upper=upper, unit=self._unit)
        if not is_finite:
            raise self._failure(
                role, torch.atleast_2d(plain(values)), *(t.view(as_systems(b.shape)) for t in (plain(b), x))
            )
        return x, report

    def release(self) -> None:
        pass

    def _failure(self, role: str, values: Tensor, b: Tensor, x: Tensor) -> SolveError:
        structure = self.form
        b, x = (t.reshape(-1, structure.shape[0] // structure.members, t.shape[2]) for t in (b, x))
        fold, pivots = self._fold.fitted(x.shape[0], x.shape[2]), self._diagonal(values).view(x.shape[:2])
        broken = (~values.isfinite()).float()
        has_broken_row = structure.product(broken, broken.new_ones(len(values), structure.shape[1], 1))
        is_non_finite = (has_broken_row.view(x.shape[:2]) > 0).any(1, keepdim=True) | ~b.isfinite().all(1)
        status = torch.where(x.isfinite().all(1) & pivots.isfinite().all(1, keepdim=True), 0, int(Status.OUT_OF_RANGE))
        status[(pivots == 0).any(1, keepdim=True).expand_as(status)] = int(Status.SINGULAR)
        status[is_non_finite] = int(Status.NON_FINITE)

        codes: np.ndarray = status.cpu().numpy()
        subject, (system, column) = failure_subject(codes, fold, role)
        if codes[system, column] == Status.NON_FINITE:
            cause = non_finite_entry(structure, values, system) or non_finite_side(role, b[system, :, column])
            cause = f"{cause}. Check the code that computes it"
        elif codes[system, column] == Status.SINGULAR:
            row = int((pivots[system] == 0).nonzero()[0])
            cause = f"A is singular: the diagonal entry in row {row} is zero or missing. "
            cause += "Check the assembly, or pass unitriangular=True if the diagonal stands for ones"
        else:
            cause = f"the solution is outside the range of {x.dtype}. Rescale A or b"
        report = torch.stack((status, torch.ones_like(status), torch.full_like(x[:, 0].real, torch.nan)), 1).double()
        info = Info(report, fold, x.device, Record("triangular", backend=self._backend))
        return SolveError(f"{subject}: {cause}.", fold.unfold(x), info)

    def _diagonal(self, values: Tensor) -> Tensor:
        ones = values.new_ones(len(values), self.form.shape[1], 1)
        return ones if self._unit else self.form.product(values.where(self.form.rows == self.form.cols, 0), ones)
