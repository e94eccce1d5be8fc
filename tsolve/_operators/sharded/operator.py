"""A stored operator whose rows are spread over several ranks."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._kernels import portable
from ..._kernels.interface import ASYMMETRY_IN_EPSILONS, Mask, Packed, Residual, Survey
from ..._kernels.portable import widen
from ..._kernels.probes import probe
from ..stored import StoredOperator
from .shard import Shard


class ShardedOperator(StoredOperator):
    """Its `structure` and `packed` are the rank's diagonal block, which is what a preconditioner is made from. All else
    is of the whole matrix, and the same on every rank."""

    def __init__(self, shard: Shard, values: Tensor, *, adjoint: bool, test_symmetry: bool = False) -> None:
        self.shard, self.ranks = shard.transposed() if adjoint else shard, shard.ranks
        self._coupling = shard.coupling.values_from(values)
        self._coupling = self._coupling.conj_physical() if adjoint else self._coupling
        super().__init__(shard.block.structure, values, adjoint=adjoint, test_symmetry=test_symmetry)
        self._coupling = self._scaled_values(self._coupling, self.scale)

    @property
    def n(self) -> int:
        return self.shard.n

    def _unscaled(self) -> Tensor:
        return self.structure.by_rows.gather(self.shard.block.values_from(self.values))

    def _pack(self, *, test_symmetry: bool) -> tuple[Packed, Survey]:
        """The kernel's survey sees only a part of each row on the rim, so the rows' norms are taken again."""
        with self.ranks.together():
            if self.shard.height:
                packed, survey = super()._pack(test_symmetry=test_symmetry)
            else:
                nothing = self.values.new_empty(len(self.values), 0)
                packed, survey = Packed(None, nothing, nothing), Survey(*np.zeros((len(Survey._fields), len(nothing))))
        norms = self._magnitudes(packed, torch.ones_like(packed.pivots, dtype=torch.float64)[:, None]).squeeze(1)
        diagonal = packed.pivots
        if np.count_nonzero(survey.zero_pivots):
            on_diagonal = self.shard.block.values_from(self.values).where(self.structure.rows == self.structure.cols, 0)
            diagonal = self.structure.product(on_diagonal, torch.ones_like(diagonal)[..., None]).squeeze(-1)
        asymmetric = self._has_asymmetric_coupling(norms) if test_symmetry else None
        pivots, found = portable.survey_rows(diagonal, norms, asymmetric)
        found = found._replace(asymmetric_rows=found.asymmetric_rows + survey.asymmetric_rows)
        return packed._replace(pivots=pivots), Survey(*self.ranks.count(found))

    def _has_asymmetric_coupling(self, norms: Tensor) -> Tensor:
        """An entry's mirror image is on another rank. So compare each row with its column on a random vector."""
        values = widen(self._coupling)
        v = probe(norms, self.ranks.rank).to(values.dtype).expand_as(norms)[..., None]
        by_rows = self.shard.around(torch.zeros_like, values, v)
        by_columns = self.shard.transposed().around(torch.zeros_like, values.conj(), v)
        allowed = 2 * ASYMMETRY_IN_EPSILONS * torch.finfo(self.values.dtype).eps  # The probe's entries are up to 2.
        return (by_rows - by_columns).squeeze(-1).abs() > allowed * norms

    def _product(
        self, kernel: Callable[[Packed, Tensor], Tensor], packed: Packed, coupling: Tensor, x: Tensor
    ) -> Tensor:
        def times_block(x: Tensor) -> Tensor:
            return kernel(packed, x.mT.contiguous()).mT if self.shard.height else torch.empty_like(x)

        return self.shard.around(times_block, coupling, x.mT).mT

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._kernels.apply, self.packed, self._coupling, x)

    def _magnitudes(self, packed: Packed, moduli: Tensor) -> Tensor:
        return self._product(self._kernels.magnitudes, packed, widen(self._coupling).abs().to(moduli.dtype), moduli)

    def magnitudes(self, x: Tensor) -> Tensor:
        return self._magnitudes(self.packed, x.abs())

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        def products(x: Tensor) -> tuple[Tensor, Tensor]:
            bound, block = self.magnitudes(widen(x)), self.packed._replace(values=widen(self.packed.values))
            return self._product(self._kernels.apply, block, widen(self._coupling), widen(x)), bound

        return self._minding_overflow(
            portable.residual_from(products, self.scale, b, x, correction, n=self.n, total=self.ranks.total)
        )

    @cached_property
    def is_hermitian(self) -> Mask:
        if self._tested_symmetry:
            return self.survey.asymmetric_rows == 0
        shard = self.shard._replace(is_transposed=False)
        return ShardedOperator(shard, self.values, adjoint=False, test_symmetry=True).is_hermitian

    def empty_rows(self) -> Tensor:
        return self.magnitudes(torch.ones_like(self.packed.pivots)[:, None]).squeeze(1) == 0

    def adjoint_product(self, x: Tensor) -> Tensor:
        return self.shard.transposed().product(self.values.conj(), x.mT).mT
