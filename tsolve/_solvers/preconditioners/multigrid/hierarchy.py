"""Multigrid as a preconditioner, whose coarsenings outlive it for as long as they serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.sweeps import Sweep
from ...._sparse.indices import derived
from ...._torch.untracked import untracked
from ..swept import Entries, SetUp, whole_diagonal
from . import levels
from .coarsening import Coarsening
from .cycle import v_cycle

# Of the smoother. The bound on the spectrum is loose for a system of equations, which a longer polynomial makes up for.
_DEGREE, _DEGREE_FOR_BLOCKS = 2, 3


class _Kept(NamedTuple):
    block: int
    nullspace: Tensor | None
    ways: list[Coarsening]
    paces: dict[str, float]
    """For each method, its steps for a tenfold reduction on the values that these were chosen for."""

    def is_for(self, block: int, nullspace: Tensor | None) -> bool:
        if nullspace is None or self.nullspace is None:
            return block == self.block and nullspace is self.nullspace
        return block == self.block and torch.equal(nullspace, self.nullspace)


class Hierarchy(SetUp):
    name = "amg"

    def __init__(self, A: Entries, block: int, nullspace: Tensor | None) -> None:
        """`nullspace` is (n, m), or None for a constant in each of a node's `block` unknowns."""
        super().__init__(A)
        self._fine, self._block, self._nullspace = derived.once(whole_diagonal, A.structure), block, nullspace
        self._values, self._store = self._fine.values_from(A.values), A.structure.by_rows.kept
        self._key = Hierarchy, A.values.dtype
        kept: _Kept | None = self._store.get(self._key)
        # Kept aggregates make the last bits of a result depend on earlier calls.
        if kept is None or not kept.is_for(block, nullspace) or torch.are_deterministic_algorithms_enabled():
            self.rebuild()
        else:
            self._levels = levels.refresh(self._fine, self._values, kept.ways)
            self.paces, self.is_inherited = kept.paces, True

    def rebuild(self) -> list[levels.Level]:
        """Choose the aggregates for these values. The old levels go first, to make room."""
        self._store.pop(self._key, None)
        self._arranged, self._levels, values, given = {}, [], self._values, self._nullspace
        with untracked(values.device):
            constants = torch.eye(self._block, dtype=values.dtype, device=values.device)
            nullspace = (
                constants.repeat(self._fine.structure.shape[0] // self._block, 1) if given is None else given.clone()
            )
            built, ways = levels.build(self._fine, values, nullspace, self._block)
        self._levels, self.paces, self.is_inherited = built, {}, False
        self._store[self._key] = _Kept(self._block, None if given is None else nullspace, ways, self.paces)
        return built

    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        built = self._levels or self.rebuild()  # A rebuild was interrupted, or is under way in another thread.
        return v_cycle(built, _DEGREE if self._block == 1 else _DEGREE_FOR_BLOCKS, adjoint=adjoint)
