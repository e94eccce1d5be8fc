"""The inverses of the blocks along the diagonal."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.indexing import Csr
from ..._kernels.interface import GIVEN, RESULT
from ..._kernels.portable import widen
from ..._kernels.sweeps import Sweep, Update
from ..._operators.stored import StoredOperator
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure
from ..protocol import check_count
from .completion import narrow_structure, reciprocal_or_zero
from .sweeps import SweepPreconditioner, SweepState

_EPSILON = torch.finfo(torch.float64).eps


@dataclass(frozen=True)
class BlockJacobi:
    """`preconditioner=BlockJacobi(k)` inverts the k × k blocks along the diagonal. The last may be smaller."""

    block_size: int

    def __post_init__(self) -> None:
        check_count("block_size", self.block_size, 1)


class _Blocks(NamedTuple):
    """Places count through all the blocks, as dense squares. A system's last block may be cut short."""

    number: int
    size: int
    sources: Tensor
    targets: Tensor
    """The entries of A that are in a block, and their places."""
    csr: Csr
    places: Tensor
    """The pattern of M, and its entries' places."""


class _Inverses(SweepState):
    def __init__(self, blocks: _Blocks, A: StoredOperator, *, positive: bool) -> None:
        """A block that is singular, or is not positive definite though it must be, is replaced by its rows' norms."""
        super().__init__(A)
        values, self._blocks, self._n, self._dtype = A.sign_normalised(), blocks, A.structure.shape[0], A.values.dtype
        dense = widen(values.new_zeros(len(values), blocks.number, blocks.size, blocks.size))
        dense.flatten(1)[:, blocks.targets] = widen(A.structure.by_rows.take(values, blocks.sources))
        row_norms = dense.abs().sum(-1)
        dense += torch.diag_embed(row_norms == 0)
        inverses = A.kernels.invert(dense)
        # Rows of like size make this an estimate of the condition number.
        is_sound = (inverses.abs() * row_norms[..., None, :]).sum((-2, -1)) * _EPSILON < 1
        if positive:
            is_sound &= torch.linalg.cholesky_ex(dense).info == 0
        stand_ins = torch.diag_embed(reciprocal_or_zero(row_norms) + (row_norms == 0))
        self._inverses = inverses.where(is_sound[..., None, None], stand_ins)

    def sweeps(self, A: StoredOperator, *, adjoint: bool) -> tuple[list[Sweep], int]:
        inverses = (self._inverses.mH if adjoint else self._inverses).resolve_conj().flatten(1)
        values = inverses.index_select(1, self._blocks.places).to(self._dtype)
        return [Update(self._n, RESULT, GIVEN, self._blocks.csr, values)], 0


class BlockInverses(SweepPreconditioner):
    name, option_type, usage = "block jacobi", BlockJacobi, "BlockJacobi(...)"

    @property
    def analysis_settings(self) -> Hashable:
        return int(self.options.block_size)

    @property
    def state_key(self) -> Hashable:
        return BlockInverses, self.for_hermitian

    def analyse(self, structure: Structure) -> _Blocks:
        (rows, cols), n = distinct_entries(structure), structure.n
        size = min(int(self.options.block_size), n)
        per_system, index = -(-n // size), torch.arange(structure.shape[0], device=cols.device)
        block, within = index // n * per_system + index % n // size, index % n % size

        sources = (block[rows] == block[cols]).nonzero().squeeze(1)
        targets = ((block * size + within) * size)[rows[sources]] + within[cols[sources]]

        own, step = ((index % n - within)[:, None] + torch.arange(size, device=cols.device) < n).nonzero().unbind(1)
        csr = narrow_structure(own, own - within[own] + step, structure.shape).by_rows.sorting.csr
        places = (block * size + within)[own] * size + step
        return _Blocks(structure.shape[0] // n * per_system, size, sources, targets, csr, places)

    def setup(self, symbolic: _Blocks, A: StoredOperator) -> _Inverses:
        return _Inverses(symbolic, A, positive=self.for_hermitian)
