"""The pattern of one level, which is one of blocks between nodes, and a matrix on it."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels import kernels_for, resolved
from ...._kernels.blocks import Lumping, Relaxation, tile_for, tiled
from ...._kernels.indexing import Csr
from ...._kernels.interface import Counts
from ...._kernels.portable.blocks import unit_scales
from ...._operators.ranks import Ranks
from ...._sparse.indices.structure import Structure
from ...._torch.untracked import untracked
from ..completion import sorted_structure
from .partition import Partition, ghosts_of

# A level with at most this many entries is gathered on every rank, since a pass over all of it takes about as long as
# an exchange of ghosts.
_GATHERED_ON_CPU, _GATHERED_ON_GPU = 2**18, 2**24


class Tiling(NamedTuple):
    """A pattern of blocks, as the sweeps take it."""

    pattern: Structure
    tiles: Csr
    tile: int
    height: int

    @classmethod
    def of(cls, pattern: Structure, height: int, width: int) -> "Tiling":
        tile = tile_for(height, width)
        return cls(pattern, tiled(pattern.by_rows.sorting.csr, height // tile, width // tile), tile, height)

    def values(self, given: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """Those of diag(left) A diag(right)."""
        by_rows = self.pattern.by_rows
        return by_rows.kernels.tile_blocks(by_rows.rows, by_rows.sorting.csr, given, left, right, self.tile, dtype)


class Adjoint(NamedTuple):
    """A rank's rows of Mᴴ. They are made from its own columns of M, in its own rows and its ghosts'."""

    tiling: Tiling
    sources: Tensor

    @classmethod
    def of(cls, extended: Structure, first: int, count: int, height: int, width: int) -> "Adjoint":
        """`extended` has global columns, and the sizes are those of M's blocks."""
        own = ((extended.cols >= first) & (extended.cols < first + count)).nonzero().squeeze(1)
        cols, order = extended.cols[own].sort(stable=True)
        pattern = sorted_structure(cols - first, extended.rows[own[order]], (count, extended.shape[0]))
        return cls(Tiling.of(pattern, width, height), own[order].int())

    def values(self, extended: Tensor) -> Tensor:
        return resolved(take_blocks(extended, self.sources).mH)


def take_blocks(values: Tensor, indices: Tensor) -> Tensor:
    """values[:, indices]. Torch is several times slower on blocks of one number if it sees them as blocks."""
    if values.shape[2:].numel() > 1:
        return values.index_select(1, indices)
    return kernels_for(values.device).take(values.flatten(1), indices)[..., None, None]


class Grid:
    """A level's nodes and blocks reach it from the level above. On the one level at which the ranks gather, each brings
    its own part of them, and then holds the whole."""

    def __init__(
        self, pattern: Structure, nodes: Partition, block: int, gathering: tuple[Partition, Partition] | None = None
    ) -> None:
        """`pattern` has the rank's rows, in row-major order with a whole diagonal, and the columns of `nodes`.
        `gathering` is the parts that the ranks bring of the nodes and of the blocks."""
        self.pattern, self.nodes, self.block, self.kernels = pattern, nodes, block, pattern.by_rows.kernels
        self.gathers = gathering is not None
        self.arrival = nodes if gathering is None else gathering[0]
        self._arriving_blocks = None if gathering is None else gathering[1]
        self.is_diagonal = pattern.rows + nodes.below == pattern.cols
        self.blocks_on_diagonal = self.is_diagonal.nonzero().squeeze(1).int()
        within = (block + 1) * torch.arange(block).to(self.blocks_on_diagonal)
        self.diagonal = (block**2 * self.blocks_on_diagonal[:, None] + within).flatten()
        """Where each unknown's entry on the diagonal is among all the blocks' numbers."""

    def gathered(self, x: Tensor) -> Tensor:
        """From (systems, unknowns, …) numbers as they arrive, to those of the level's own rows."""
        return self.arrival.extended(x, self.block) if self.gathers else x

    def matrix(self, blocks: Tensor) -> "Matrix":
        """From the values as they arrive."""
        return Matrix(self, blocks if self._arriving_blocks is None else self._arriving_blocks.extended(blocks))

    @property
    def unknowns(self) -> int:
        """On all ranks."""
        return self.block * self.nodes.total

    @cached_property
    def tiling(self) -> Tiling:
        with untracked(self.diagonal.device):
            return Tiling.of(self.pattern, self.block, self.block)

    @cached_property
    def dense_places(self) -> Tensor:
        """Of all the blocks' numbers, in the matrix as a dense one."""
        pattern, block = self.pattern, self.block
        with untracked(self.diagonal.device):
            within = torch.arange(block, device=self.diagonal.device)
            rows, cols = (block * nodes.long()[:, None] + within for nodes in (pattern.rows, pattern.cols))
            return (self.unknowns * rows[:, :, None] + cols[:, None, :]).flatten()

    @cached_property
    def adjoint(self) -> tuple[Adjoint, Partition]:
        """With the partition of the blocks that it is made from."""
        nodes = self.nodes
        with untracked(self.diagonal.device):
            extended, blocks = nodes.with_ghost_rows(nodes.with_global_columns(self.pattern))
            return Adjoint.of(extended, nodes.first, nodes.count, self.block, self.block), blocks


def grid_of(pattern: Structure, block: int, starts: Counts, ranks: Ranks, further: Tensor) -> Grid:
    """From the rank's rows with global columns. The level above reads the nodes `further` too."""
    device, total = pattern.rows.device, int(starts[-1])
    most = _GATHERED_ON_CPU if device.type == "cpu" else _GATHERED_ON_GPU
    if ranks.size == 1 or ranks.count(pattern.entries) * block**2 > most:
        nodes = Partition(ranks, starts, ghosts_of(pattern, further, starts, ranks))
        return Grid(nodes.with_own_columns(pattern), nodes, block)
    every, (first, end) = torch.arange(total, device=device), starts[ranks.rank : ranks.rank + 2]
    arrival = Partition(ranks, starts, torch.cat((every[:first], every[end:])))
    whole, blocks = arrival.with_ghost_rows(pattern)
    return Grid(whole, Partition.whole(total, device), block, (arrival, blocks))


class Matrix(NamedTuple):
    """Its vectors are (systems, the rank's unknowns), in double precision."""

    grid: Grid
    values: Tensor
    """(systems, blocks, size, size), in double precision."""

    def extended(self, x: Tensor) -> Tensor:
        return self.grid.nodes.extended(x, self.grid.block)

    def times(self, x: Tensor) -> Tensor:
        x = self.extended(x.to(self.values.dtype)).contiguous()
        return self.grid.kernels.blocks_times(self.grid.pattern.by_rows.sorting.csr, self.values, x)

    def diagonal(self) -> Tensor:
        return self.grid.kernels.take(self.values.flatten(1), self.grid.diagonal)

    def unit_scales(self) -> Tensor:
        return unit_scales(self.diagonal())

    def relaxation(self, damping: float = 0.0, lumping: Lumping | None = None) -> Relaxation:
        grid, diagonal = self.grid, self.extended(self.diagonal())
        csr = grid.pattern.by_rows.sorting.csr
        return grid.kernels.relaxation(csr, self.values, diagonal, grid.nodes.below, damping, lumping)
