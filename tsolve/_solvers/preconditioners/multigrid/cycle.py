"""A V-cycle as a list of sweeps.

The smoother is a Chebyshev polynomial in D⁻¹ A, taken one root at a time. It is the same before and after the coarse
correction, so the cycle of Aᴴ is the adjoint of A's. D bounds the spectrum by 1 with no estimate, and the polynomial is
smaller than 1 on all of that range, so the cycle of a positive definite matrix is positive definite.

Each level is stored as Â = S A S with S = D^-½. Its numbers then suit single precision whatever the user's units, no
sweep reads D, and the smoother's first two steps are one pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...._kernels.interface import GIVEN, RESULT
from ...._kernels.sweeps import DenseProduct, Gather, Scatter, Sweep, Update
from .chebyshev import step_lengths
from .grid import Grid, Tiling
from .levels import Level
from .partition import Partition


class Exchange(NamedTuple):
    """Between two sweeps, the ranks fill in the ghosts of this vector."""

    nodes: Partition
    block: int
    vector: int


class _Tiles(NamedTuple):
    tiling: Tiling
    values: Tensor

    def update(self, target: int, source: int, **terms: float) -> Update:
        csr, tile = self.tiling.tiles, self.tiling.tile
        return Update(tile * (csr.starts.shape[0] - 1), target, source, csr, self.values, tile, **terms)  # type: ignore[arg-type]


class _Stage(NamedTuple):
    """A level as the cycle reads it."""

    grid: Grid
    matrices: list[_Tiles]
    """Â, and Âᴴ if that is needed. Neither on a level that has an inverse."""
    P: _Tiles | None = None
    R: _Tiles | None = None


class Cycle:
    def __init__(
        self,
        levels: list[Level],
        inverse: Tensor | None,
        places: Tensor | None,
        degree: int,
        dtype: torch.dtype,
        *,
        with_adjoint: bool,
    ) -> None:
        """`inverse` is that of the last level's Â, and `places` is where each slot's unknown is in a given vector. The
        levels' matrices in double precision are not kept."""
        self._places, self._inverse, self._degree, self._stages = places, inverse, degree, list[_Stage]()
        scales = [level.A.extended(level.scales) for level in levels]
        self._scales = levels[0].A.grid.arrival.own(scales[0], levels[0].A.grid.block)
        for level, S, coarse_S in zip(levels, scales, [*scales[1:], None], strict=True):
            (grid, values), way = level.A, level.way
            own, matrices = grid.nodes.own(S, grid.block), []
            if way is not None or inverse is None:
                matrices.append(_Tiles(grid.tiling, grid.tiling.values(values, own, S, dtype)))
            if matrices and with_adjoint:
                adjoint, blocks = grid.adjoint
                values = adjoint.values(blocks.extended(values))
                matrices.append(_Tiles(adjoint.tiling, adjoint.tiling.values(values, own, S, dtype)))
            if way is None or level.P is None or level.R is None or coarse_S is None:
                self._stages.append(_Stage(grid, matrices))
                break
            roots, coarse_own = level.roots, way.coarse.arrival.own(coarse_S, way.coarse.block)
            P = way.tiling.values(level.P, roots, coarse_S, dtype)
            R = way.restriction.tiling.values(level.R, coarse_own, level.A.extended(roots), dtype)
            self._stages.append(_Stage(grid, matrices, _Tiles(way.tiling, P), _Tiles(way.restriction.tiling, R)))

    def steps(self, *, adjoint: bool) -> tuple[list[Sweep | Exchange], int]:
        """With the length of the scratch space. Several ranks need the same unit, so their `Gather` finds none."""
        sizes = [_padded(stage.grid.block * stage.grid.nodes.width) for stage in self._stages]
        grid, rows, places = self._stages[0].grid, self._scales.shape[1], self._places
        own = grid.block * grid.arrival.below
        steps = [
            Gather(rows, own, GIVEN, places, self._scales, finds_unit=grid.arrival.is_whole),
            *self._level(0, 0, sizes, adjoint=adjoint),
            Scatter(rows, RESULT, sizes[0] + own, places, self._scales),
        ]
        return steps, 3 * sum(sizes)

    def _level(self, depth: int, b: int, sizes: list[int], *, adjoint: bool) -> Iterator[Sweep | Exchange]:
        """A level has three vectors, with room for ghosts: the right-hand side at b, the result, and a spare one."""
        (grid, matrices, P, R), result, spare = self._stages[depth], b + sizes[depth], b + 2 * sizes[depth]
        own = grid.block * grid.nodes.below

        def share(vector: int, of: Grid = grid, nodes: Partition = grid.nodes) -> list[Exchange]:
            return [] if nodes.is_whole else [Exchange(nodes, of.block, vector)]

        yield from share(b, nodes=grid.arrival)
        if not matrices:
            assert self._inverse is not None
            inverse = (self._inverse.mH if adjoint else self._inverse).resolve_conj().contiguous()
            yield DenseProduct(grid.unknowns, result, b, inverse.flatten(1))
            return

        # A step reads all of x, so x goes back and forth between two vectors, and after an even number of
        # further steps it is in the result.
        A, x, other = matrices[1 if adjoint else 0], result, spare
        first, second, *rest = lengths = step_lengths(self._degree)
        yield A.update(x + own, b, factor=-first * second, side=b + own, side_factor=first + second)
        for number, length in enumerate([*rest, *reversed(lengths)]):
            yield from share(x)
            if number == len(rest) and P is not None and R is not None:
                coarse, coarse_b = self._stages[depth + 1].grid, spare + sizes[depth]
                coarse_x = coarse_b + sizes[depth + 1]
                yield A.update(other + own, x, factor=-1.0, side=b + own)
                yield from share(other)
                yield R.update(coarse_b + coarse.block * coarse.arrival.below, other)
                yield from self._level(depth + 1, coarse_b, sizes, adjoint=adjoint)
                yield from share(coarse_x, coarse, coarse.nodes)
                yield P.update(x + own, coarse_x, base=x + own)
                yield from share(x)
            yield A.update(other + own, x, factor=-length, base=x + own, side=b + own, side_factor=length)
            x, other = other, x


def _padded(n: int) -> int:
    """Each vector starts on a cache line."""
    return n + -n % 32
