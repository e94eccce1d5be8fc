"""A stored matrix whose rows are spread over several ranks, as a form and as an operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels import portable
from ..._kernels.interface import ASYMMETRY_IN_EPSILONS, Packed, Residual, Scaling, Statistics, Step
from ..._kernels.portable.residuals import equilibrated_residual_from, residual_from, widen
from ..._kernels.probes import probe
from ..._kernels.readback import Reader
from ..._sparse.indices.positions import distinct_entries
from ..stored import StoredForm, StoredOperator, non_finite_entry
from .shard import Shard


class ShardedForm(StoredForm):
    def __init__(self, shard: Shard) -> None:
        super().__init__(shard)
        self.ranks = shard.ranks

    def bind(self, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool) -> "ShardedOperator":
        return ShardedOperator(self.structure, params[0], reader, adjoint=adjoint)

    @property
    def memory(self) -> dict[Any, Any]:
        return {}

    @property
    def members(self) -> int:
        return 1

    def to_tasks(self, b: Tensor, role: str) -> Tensor:
        self.structure.meet(f"the {role} solve", b)
        return b.mT

    def is_empty(self, tasks: Tensor) -> bool:
        """A rank without rows still takes part."""
        return 0 in (*tasks.shape[:2], self.structure.n)


class ShardedOperator(StoredOperator):
    """Its `structure` and `packed` are the rank's diagonal block, which is what a preconditioner is made from. All else
    is of the whole matrix, and the same on every rank."""

    def __init__(self, shard: Shard, values: Tensor, reader: Reader, *, adjoint: bool) -> None:
        super().__init__(shard.block.structure, values, reader, adjoint=adjoint)
        self.shard, self.ranks, self.n = shard.transposed() if adjoint else shard, shard.ranks, shard.n
        self.whole = shard
        self._unscaled_coupling = self._coupling = shard.coupling.values_from(self.values)

    def _scaled(self, matrix: Packed, table: Tensor) -> Packed:
        matrix = super()._scaled(matrix, table)
        assert matrix.scale is not None
        self._coupling = (widen(self._coupling) * matrix.scale[:, None]).to(self._coupling.dtype)
        return matrix

    def _unscaled(self) -> Tensor:
        return self.structure.by_rows.gather(self.shard.block.values_from(self.values))

    def _pack(self, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
        """The kernel sees only a part of each row that has entries on other ranks, so the norms are taken again."""
        with self.ranks.together():
            if self.shard.height:
                packed, table = super()._pack(test_symmetry=test_symmetry)
            else:
                nothing = self.values.new_empty(len(self.values), 0)
                packed = Packed(None, nothing, nothing)
                table = nothing.new_zeros(len(Statistics._fields), len(nothing), dtype=torch.float64)
        ones, of_block = torch.ones_like(packed.diagonal, dtype=torch.float64), Statistics(*table.cpu().numpy())
        norms, diagonal = self._magnitudes(packed, self._unscaled_coupling, ones[:, None]).squeeze(1), packed.diagonal
        if of_block.zero_diagonal.any():
            on_diagonal = self.shard.block.values_from(self.values).where(self.structure.rows == self.structure.cols, 0)
            diagonal = self.structure.product(on_diagonal, torch.ones_like(diagonal)[..., None]).squeeze(-1)
        asymmetric = self._has_asymmetric_coupling(norms) if test_symmetry else None
        nonzero, sums = portable.row_statistics(diagonal, norms, asymmetric)
        row = Statistics._fields.index("asymmetric_rows")
        sums[row] += table[row]
        least = widen(diagonal).abs()
        if of_block.zero_diagonal.any():
            least = self._smallest_entries().where(diagonal == 0, least)
        extremes = portable.extremes(norms, least)
        spread = self.ranks.gathered(extremes).amax(0).prod(0, keepdim=True)
        return packed._replace(diagonal=nonzero), torch.cat((self.ranks.total(sums), spread))

    def _smallest_entries(self) -> Tensor:
        """Of each row. An adjoint has only those on this rank, since the others' terms reach it as sums."""
        moduli, (rows, cols), height = widen(self.values).abs(), self.shard.coordinates(), self.shard.height
        rows = (cols if self.is_adjoint else rows) - self.shard.first_row
        return portable.smallest_in_rows(moduli, rows.where((rows >= 0) & (rows < height), height), height + 1)[:, :-1]

    def _has_asymmetric_coupling(self, norms: Tensor) -> Tensor:
        """An entry's mirror image is on another rank. So compare each row with its column on a random vector."""
        values = widen(self._unscaled_coupling)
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
        return self._product(self.kernels.apply, self.packed, self._coupling, x)

    def _magnitudes(self, packed: Packed, coupling: Tensor, moduli: Tensor) -> Tensor:
        return self._product(self.kernels.magnitudes, packed, widen(coupling).abs().to(moduli.dtype), moduli)

    def magnitudes(self, x: Tensor) -> Tensor:
        return self._magnitudes(self.packed, self._coupling, x.abs())

    def _wide_products(self, packed: Packed, coupling: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        block, x = packed._replace(values=widen(packed.values)), widen(x)
        return self._product(self.kernels.apply, block, widen(coupling), x), self._magnitudes(packed, coupling, x.abs())

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        products = partial(self._wide_products, self.packed, self._coupling)
        result = residual_from(products, self.scale, b, x, correction, n=self.n, total=self.ranks.total)
        return self._minding_overflow(result)

    def equilibrated_residual(self, scaling: Scaling, b: Tensor, step: Step) -> Residual:
        products, ranks = partial(self._wide_products, self.unscaled, self._unscaled_coupling), self.ranks
        result = equilibrated_residual_from(
            products, self.unscaled.diagonal, scaling, b, step, n=self.n, total=ranks.total, largest=ranks.largest
        )
        return self._minding_overflow(result)

    def whole_rows(self) -> Tensor:
        assert not self.is_adjoint
        coupling = self.shard.coupling.structure.by_rows.gather(self._coupling)
        return self._with_normal_signs(torch.cat((self.row_major(), coupling), 1))

    def whole_row_indices(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ghosts' columns come after the rank's own."""
        shard, (rows, cols), ghosts = self.shard, distinct_entries(self.structure), self.shard.halo.fetch(labels[None])
        on_rim, at_ghost = distinct_entries(shard.coupling.structure)
        rows, cols = torch.cat((rows, shard.rim[on_rim].to(rows.dtype))), torch.cat((cols, shard.height + at_ghost))
        return rows, cols, torch.cat((labels, ghosts()[0]))

    def non_finite_entry(self, system: int) -> str | None:
        return non_finite_entry(*self.shard.coordinates(), self.values[system])

    def empty_rows(self) -> Tensor:
        return self.magnitudes(torch.ones_like(self.packed.diagonal)[:, None]).squeeze(1) == 0
