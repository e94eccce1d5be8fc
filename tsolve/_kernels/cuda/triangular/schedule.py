"""The host's side of triangular.cu: put the rows in order of their levels, and choose the teams."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ...indexing import as_systems, cut_ranges
from ...interface import UNIT_PIVOT, Triangle
from ..runtime.compiler import ENTRIES_AT_ONCE, MAX_THREADS, Program
from ..runtime.launcher import WARP, Argument, Kernel, Plans, in_use, kernel, lane_bits
from .single_block import SingleBlockSolver

# A row with more dependencies than this, and than this many times the mean, is summed in pieces.
_NEVER_SPLIT, _LONG_ROW_FACTOR = 64, 4

# Loading a row takes many times as long as solving a level, so a team works on this many levels at once.
_LEVELS_UNDER_WAY = 24

_THREADS_OF_LARGE_TEAMS = 256


def _with_helpers(triangle: Triangle, longest: int) -> Triangle:
    """Hand each piece of a long row to a new row, and make the long row depend on those instead."""
    begins, ends, cols, sources, pivots, upper = triangle
    while len(long := (ends - begins > longest).nonzero().squeeze(1)):
        counts = (ends[long] - begins[long] + longest - 1) // longest
        _, piece_begins, piece_ends = cut_ranges(begins[long], ends[long], counts)
        helpers = len(begins) + torch.arange(len(piece_begins), dtype=cols.dtype, device=cols.device)
        begins, ends = torch.cat((begins, piece_begins)), torch.cat((ends, piece_ends))
        ends[long] = len(cols) + counts.cumsum(0, dtype=cols.dtype)
        begins[long] = ends[long] - counts
        cols, sources = torch.cat((cols, helpers)), torch.cat((sources, torch.full_like(helpers, -1)))
        pivots = torch.cat((pivots, torch.full_like(helpers, UNIT_PIVOT)))
    return Triangle(begins, ends, cols, sources, pivots, upper)


def _levels(triangle: Triangle, part_bits: int) -> Tensor:
    """Numbers from 0 such that a row depends only on rows with a smaller one."""
    begins, ends, cols = triangle[:3]
    dependants, (queue, heights) = torch.bincount(cols, minlength=len(begins)), cols.new_empty(2, len(begins))
    function = kernel(Program("triangular", torch.float32, cols.dtype), "rank_rows", cols.device)
    function.launch(1, MAX_THREADS, len(begins), part_bits, begins, ends, cols, dependants, queue, heights)
    return heights.max() - heights


class _Teams(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    cooperative: bool
    arguments: tuple[Argument, ...]


class Schedule:
    """The level schedule of one triangle. It holds no values, and is cached for the life of the pattern."""

    def __init__(self, triangle: Triangle) -> None:
        self._n, mean = len(triangle.begins), len(triangle.cols) / len(triangle.begins)
        triangle = _with_helpers(triangle, max(_NEVER_SPLIT, int(_LONG_ROW_FACTOR * mean)))
        begins, ends, self._cols, self._sources, pivots, _ = triangle
        levels, rows = _levels(triangle, lane_bits(mean)).sort(stable=True)
        self._sizes = sizes = torch.bincount(levels)
        self.helpers, self._level_size = len(rows) - self._n, len(rows) / len(sizes)
        self._part_bits, self._teams = lane_bits(mean / ENTRIES_AT_ONCE), Plans[_Teams]()

        # Each level is padded to whole warps. A warp takes at most a mean level, so that at most doubles the steps.
        steps_per_warp = min(WARP >> self._part_bits, 1 << int(self._level_size).bit_length() - 1)
        self._fewest_lane_bits = lane_bits(WARP // steps_per_warp)
        padding = -sizes % steps_per_warp
        places = torch.arange(len(rows), device=rows.device) + (padding.cumsum(0) - padding)[levels]
        self._steps = begins.new_full((len(rows) + int(padding.sum()), 4), -1)
        self._steps[places] = torch.stack((rows.to(begins.dtype), begins[rows], ends[rows], pivots[rows]), 1)
        self.rows_under_way = min(int(_LEVELS_UNDER_WAY * self._level_size), len(self._steps))
        self._struct = self._n, self.helpers, len(self._steps), *(t.data_ptr() for t in self.arrays)

    @property
    def levels(self) -> int:
        return len(self._sizes)

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self._steps, self._cols, self._sources

    @cached_property
    def rows_by_level(self) -> Tensor:
        rows = self._steps[:, 0]
        return rows[(rows >= 0) & (rows < self._n)]

    @cached_property
    def _single_block(self) -> SingleBlockSolver | None:
        if self.helpers:
            return None
        with untracked(self._steps.device):
            return SingleBlockSolver.of(self._steps[self._steps[:, 0] >= 0], self._sizes, self._cols, self._sources)

    def for_one_column(self) -> tuple[int, ...]:
        """The fields of a Substitution in sweep.cuh, but for the last."""
        step_bits = max(self._part_bits, self._fewest_lane_bits)
        return *self._struct, step_bits, self._part_bits, self.rows_under_way << step_bits

    def substitute(self, values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if self._single_block is not None and self._single_block.suits(b):
            return self._single_block.substitute(values, b)
        teams = self._teams.get((b.dtype, b.shape)) or self._form_teams(b, values.shape[-1])
        x, status = torch.empty_like(b), b.new_zeros(1, 1, 1, dtype=torch.float64)
        helpers = b.new_empty(b.numel() // self._n * self.helpers) if self.helpers else None
        for unsolved in (x,) if helpers is None else (x, helpers):
            teams.kernel.fill(unsolved, 0xFFFFFFFF)
        arguments = *teams.arguments, values, b, x, helpers, status
        teams.kernel.launch(teams.blocks, teams.threads, *arguments, cooperative=teams.cooperative)
        in_use(*self.arrays)
        return x, status

    def _form_teams(self, b: Tensor, entries: int) -> _Teams:
        systems, _, columns = as_systems(b.shape)
        across_bits = lane_bits(columns, WARP >> self._part_bits)
        step_bits = max(self._part_bits + across_bits, self._fewest_lane_bits)
        per_system = -(-columns // (1 << across_bits))
        tasks, wanted = systems * per_system, self.rows_under_way << step_bits

        program, blocks = Program("triangular", b.dtype, self._cols.dtype, threads=_THREADS_OF_LARGE_TEAMS), 1
        if wanted > MAX_THREADS:
            resident = kernel(program, "substitute", b.device).resident_blocks
            blocks = min(resident // tasks, -(-wanted // program.threads))
        if blocks * program.threads <= MAX_THREADS:
            threads = MAX_THREADS if wanted > program.threads else program.threads
            program, blocks = program._replace(one_block=True, threads=threads), 1

        descriptor = tasks, per_system, blocks, 0, 0, 0, 0
        arguments = descriptor, self._struct, (entries, columns, step_bits, across_bits, self._part_bits)
        teams = _Teams(kernel(program, "substitute", b.device), tasks * blocks, program.threads, blocks > 1, arguments)
        return self._teams.keep((b.dtype, b.shape), teams)
