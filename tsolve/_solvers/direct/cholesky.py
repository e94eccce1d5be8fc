"""The Cholesky factor as a sparse matrix of its own, and its derivatives."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable.residuals import unit_of, widen
from ..._operators.stored import StoredOperator
from ..._sparse.indices.structure import Structure
from ..._torch.untracked import untracked
from .. import memory
from ..messages import symmetric_in_words
from .analysis import Matching, analysis_for
from .definite import are_definite, is_semidefinite, singular_in_words
from .determinant import Failure, finite_triangles, first_in
from .factors import statistics_of
from .multifrontal import Multifrontal

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis

# For each entry of L, at the peak while its pattern is worked out.
_BYTES_OF_THE_PATTERN = 56


class FactorPattern:
    """The pattern of L, and how it relates to A's. It is kept with A's analysis."""

    def __init__(self, analysis: "Analysis", members: int, device: torch.device) -> None:
        from scipy.sparse import csr_array

        needed = _BYTES_OF_THE_PATTERN * analysis.entries
        memory.require_memory(
            needed, "the Cholesky factor of A", "A Solver's factors take far less, and give logdet too"
        )
        order, places = analysis.tree.orders[0], analysis.places_of_factor()
        # The members of a batch do not depend on each other, so L stays triangular when they are put back in turn.
        n, positions = len(order) // members, (order // (len(order) // members)).argsort(kind="stable")
        places = csr_array(places[positions][:, positions] if members > 1 else places).sorted_indices()
        with untracked(device):
            arrays = places.indptr, places.indices, places.data, order[positions].astype(np.int64)
            starts, cols, self.places, self.unknowns = (torch.from_numpy(array).to(device) for array in arrays)
            self.structure = Structure.from_coordinates(expand_starts(starts, len(cols)), cols, places.shape, members)
            self.order = self.unknowns % n


class Cholesky:
    """The factor for one pattern. Values are (copies, entries), in the order given for A and row-major for L."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        # The walks are in torch operations, whose time grows with the number of levels.
        self._analysis = analysis_for(structure, None, Matching.NONE, is_shallow=True)

    @cached_property
    def pattern(self) -> FactorPattern:
        if FactorPattern not in (kept := self._analysis.kept):
            kept.setdefault(
                FactorPattern, FactorPattern(self._analysis, self._structure.members, self._structure.rows.device)
            )
        self._structure.by_rows.kernels.in_use(kept[FactorPattern].unknowns, kept[FactorPattern].order)
        return kept[FactorPattern]

    def factor(self, A: StoredOperator, failure: Failure) -> Tensor:
        from ..._kernels.multifrontal.portable.cholesky import factor_from

        structure, dtype, diagonals = self._structure, A.values.dtype, finite_triangles(A, failure).diagonals
        if (system := first_in((diagonals.real <= 0).any(1).cpu().numpy())) is not None:
            row = first_in((diagonals[system].real <= 0).cpu().numpy())
            raise failure(system, f"A is not positive definite: the diagonal entry in row {row} is not positive")
        # With a diagonal near 1, no verdict depends on the units.
        units = unit_of(diagonals.real.sqrt()).view(len(A.values), -1, 1)
        scaled = (widen(A.values) * structure.sampled_product(units, units)).to(dtype)
        if (system := first_in(statistics_of(structure, scaled).asymmetric_rows > 0)) is not None:
            remedy = "Store both triangles. If the difference is only noise, pass (A + A.mH) / 2"
            raise failure(system, f"A is not {symmetric_in_words(dtype)}. {remedy}")

        factors = Multifrontal(self._analysis, Kind.DEFINITE, structure, scaled)
        diagonals = (diagonals * units.view(diagonals.shape) * units.view(diagonals.shape)).to(dtype)
        if (system := first_in(~are_definite(factors, np.ones(len(diagonals), np.int64), diagonals))) is not None:
            is_singular = is_semidefinite(structure, scaled, system)
            raise failure(
                system,
                singular_in_words(dtype) if is_singular else "A is not positive definite: it has a negative eigenvalue",
            )
        L = self._at_entries(
            factor_from(self._analysis, factors.numbers.panels[:, 0], factors.numbers.pivots).to(scaled.device)
        )
        of_rows = (units.squeeze(2) * factors.scales[:, 0].to(L.device))[:, self.pattern.unknowns]
        return L.div_(self.pattern.structure.by_rows.take(of_rows, self.pattern.structure.rows)).to(dtype)

    def tangent(self, L: Tensor, values_dot: Tensor) -> Tensor:
        from ..._kernels.multifrontal.portable.cholesky import tangent

        distinct = self._structure.by_rows.gather(widen(values_dot))
        return self._at_entries(tangent(self._analysis, self._in_panels(L), distinct)).to(L.dtype)

    def gradient(self, L: Tensor, L_bar: Tensor) -> Tensor:
        from ..._kernels.multifrontal.portable.cholesky import gradient

        result, orientation = (
            gradient(self._analysis, self._in_panels(L), self._in_panels(L_bar)).to(L.dtype),
            self._structure.by_rows,
        )
        return result if orientation.places is None else orientation.take(result, orientation.places)

    def _at_entries(self, panels: Tensor) -> Tensor:
        return self._structure.by_rows.take(panels, self.pattern.places)

    def _in_panels(self, values: Tensor) -> Tensor:
        values = widen(values)
        return values.new_zeros(len(values), self._analysis.entries + 1).index_copy_(1, self.pattern.places, values)
