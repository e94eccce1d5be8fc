"""The inverses of the blocks along the diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels.indexing import Csr
from ..._kernels.interface import GIVEN, RESULT
from ..._kernels.portable import widen
from ..._kernels.sweeps import Sweep, Update
from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure
from ..._torch.untracked import untracked
from .swept import Entries, SetUp, narrow_structure, reciprocal_or_zero

_EPSILON = torch.finfo(torch.float64).eps


class _Blocks(NamedTuple):
    """Places count through all the blocks, as dense squares. A member's last block may be cut short."""

    number: int
    sources: Tensor
    targets: Tensor
    """The entries of A that are in a block, and their places."""
    csr: Csr
    places: Tensor
    """The pattern of M, and its entries' places."""


def _blocks_of(structure: Structure, size: int) -> _Blocks:
    (rows, cols), n = distinct_entries(structure), structure.shape[0] // structure.members
    per_member, index = -(-n // size), torch.arange(structure.shape[0], device=cols.device)
    block, within = index // n * per_member + index % n // size, index % n % size

    sources = (block[rows] == block[cols]).nonzero().squeeze(1)
    targets = ((block * size + within) * size)[rows[sources]] + within[cols[sources]]

    own, step = ((index % n - within)[:, None] + torch.arange(size, device=cols.device) < n).nonzero().unbind(1)
    csr = narrow_structure(own, own - within[own] + step, structure.shape).by_rows.sorting.csr
    return _Blocks(structure.members * per_member, sources, targets, csr, (block * size + within)[own] * size + step)


class BlockInverses(SetUp):
    name = "block jacobi"

    def __init__(self, A: Entries, size: int, *, positive: bool) -> None:
        """A block that is singular, or is not positive definite though it must be, is replaced by its rows' norms."""
        super().__init__(A)
        canonical, size = A.structure.by_rows, min(size, A.structure.shape[0] // self.members)
        if (kept := canonical.kept.get(BlockInverses)) is None or kept[0] != size:
            with untracked(A.values.device):
                kept = size, _blocks_of(A.structure, size)
            canonical.kept[BlockInverses] = kept
        self._blocks: _Blocks = kept[1]
        self._n, self._dtype = A.structure.shape[0], A.values.dtype

        dense = widen(A.values.new_zeros(len(A.values), self._blocks.number, size, size))
        dense.flatten(1)[:, self._blocks.targets] = widen(canonical.take(A.values, self._blocks.sources))
        row_norms = dense.abs().sum(-1)
        dense += torch.diag_embed(row_norms == 0)
        inverses, failed = torch.linalg.inv_ex(dense)
        # Rows of like size make this an estimate of the condition number.
        is_sound = (failed == 0) & ((inverses.abs() * row_norms[..., None, :]).sum((-2, -1)) * _EPSILON < 1)
        if positive:
            is_sound &= torch.linalg.cholesky_ex(dense).info == 0
        stand_ins = torch.diag_embed(reciprocal_or_zero(row_norms) + (row_norms == 0))
        self._inverses = inverses.where(is_sound[..., None, None], stand_ins)

    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        inverses = (self._inverses.mH if adjoint else self._inverses).resolve_conj().flatten(1)
        values = inverses.index_select(1, self._blocks.places).to(self._dtype)
        return [Update(self._n, RESULT, source=GIVEN, csr=self._blocks.csr, values=values, factor=-1.0)], 0
