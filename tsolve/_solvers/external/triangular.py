"""Substitution by a library. It gets the triangle alone, with a whole diagonal that it can divide by."""

import cmath
from typing import Any

import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from ..._kernels.interface import MISSING_PIVOT, UNIT_PIVOT, Status
from ..._operators.protocol import Form
from ..._operators.stored import StoredOperator
from ..._sparse.backends import library_named
from ..._sparse.indices.structure import Orientation, Structure
from ..._sparse.indices.triangle import triangle_of
from ..._sparse.systems import CsrPatterns
from ..._torch.untracked import untracked
from ..options import Options
from ..triangular import Substitution


class LibrarySubstitution(Substitution):
    shortcut = None  # type: ignore[assignment]

    def __init__(self, form: Form, options: Options, upper: bool, unit: bool) -> None:
        super().__init__(form, options, upper, unit)
        self._library = library_named(options.backend)
        self._library.require("substitute")
        assert form.device is not None
        self._device = self._library.workplace(form.device)

    def analyse_triangle(self, structure: Structure, upper: bool) -> Any:
        self._library.refuse_capture(structure.rows.device)
        return _triangle(structure.by_rows, upper, self._unit)

    def setup(self, symbolic: Any, A: StoredOperator) -> Any:
        (triangle, sources, diagonal), orientation = symbolic, A.structure.by_rows
        values = orientation.gather(A.values)
        if sources is not None:
            stand_ins = values.new_zeros(len(values), 2)
            stand_ins[:, UNIT_PIVOT], stand_ins[:, MISSING_PIVOT] = 1, 0
            values = orientation.take(torch.cat((values, stand_ins), 1), sources)
        # A library would raise for the whole batch at a zero pivot.
        pivots = orientation.take(values, diagonal)
        if has_zeros := not pivots.all():
            values = values.index_copy(1, diagonal.long(), pivots.where(pivots != 0, 1))
        patterns = CsrPatterns.of(triangle, triangle.height, self._device, split=False)
        return patterns.with_values(values), pivots, has_zeros

    def _substitute(self, state: Any, A: StoredOperator, b: Tensor) -> tuple[Tensor, Tensor]:
        """x is NaN in a row that cannot be solved."""
        (matrices, pivots, has_zeros), library, upper = state, self._library, self._upper != A.is_adjoint
        load, substitute = library.backend.load, library.backend.substitute
        results = (substitute(load(matrices[at]), side.to(self._device), upper=upper) for at, side in enumerate(b))
        x = torch.stack([library.checked(result, b.shape[1:], b) for result in results])
        is_finite = not has_zeros and cmath.isfinite((x.sum() + pivots.sum()).item())
        if not is_finite:
            x.masked_fill_((~pivots.isfinite() | (pivots == 0)).unsqueeze(2), torch.nan)
            is_finite = bool(x.isfinite().all())
        return x, torch.full((1, 1, 1), 0 if is_finite else Status.NON_FINITE, dtype=torch.float64, device="cpu")


def _triangle(orientation: Orientation, upper: bool, unit: bool) -> tuple[Orientation, Tensor | None, Tensor]:
    """The triangle's pattern; the source of each of its entries, among the distinct values followed by the two
    stand-ins for a diagonal entry, or None if it is the whole matrix; and where its diagonal entries are."""
    if (key := (_triangle, upper, unit)) not in orientation.kept:
        starts, cols = csr = orientation.sorting.csr
        with untracked(cols.device):
            strict = triangle_of(csr, None, upper=upper, unit=unit)
            every_row = torch.arange(orientation.height, device=cols.device)
            dtype = cols.dtype if len(strict.cols) + orientation.height < 2**31 else torch.int64
            rows = torch.cat((expand_starts(starts, len(cols))[strict.sources], every_row)).to(dtype)
            triangle = Orientation(rows, torch.cat((strict.cols, every_row)).to(dtype), orientation.height, 1)
            sources = triangle.gather(torch.cat((strict.sources, strict.pivots))) % (len(cols) + 2)
            bounds = triangle.sorting.csr.starts
            is_whole = len(sources) == len(cols) and bool((sources < len(cols)).all())
            found = triangle, None if is_whole else sources, bounds[:-1] if upper else bounds[1:] - 1
        orientation.kept[key] = found
    return orientation.kept[key]
