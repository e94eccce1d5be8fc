"""The host's side of sliced_ell.cuh and team.cuh: lay a pattern out, and choose the teams that sweep it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..indexing import offset_dtype
from ..interface import WORK_VECTORS, Csr, Meanwhile, Reals
from .compiler import SMALL_BLOCK, Program
from .launcher import MAX_THREADS, WARP, Argument, Kernel, cache_bytes, kernel

# A row is long if it has more entries than a warp has lanes, and this many times the mean. That bounds the padding.
_LONG_ROW_FACTOR = 3

# Up to this much work, one block finishes a sweep in less time than several take to meet at a barrier.
_WORK_FOR_ONE_BLOCK = 32_768

# A block of a large team gets at least this many slices, since each further block slows the barrier a little.
_MIN_SLICES_PER_BLOCK = 4

_CACHE_LINE, _MAX_SUM_BYTES = 128, 32
_MAX_REMEMBERED_TEAMS = 64


class _Teams(NamedTuple):
    kernel: Kernel
    blocks: int
    """For each team."""
    threads: int
    mailbox_bytes: int


def _slices(lengths: Tensor, is_long: Tensor) -> tuple[Tensor, int]:
    """The array of Slice structs, and the number of entries with padding."""

    def by_slice(per_row: Tensor) -> Tensor:
        return torch.nn.functional.pad(per_row, (0, -len(lengths) % WARP)).view(-1, WARP)

    own_widths = (lengths[is_long].long() + WARP - 1) // WARP
    widths = torch.cat((by_slice(lengths.masked_fill(is_long, 0)).amax(1), own_widths))
    lanes = 1 << torch.arange(WARP, device=lengths.device)
    owners = torch.cat(((by_slice(~is_long) * lanes).sum(1), torch.ones_like(own_widths)))
    ends = (widths * WARP).cumsum(0)
    return torch.stack((ends - widths * WARP, widths | owners << 32), 1), int(ends[-1])


class SlicedEll:
    def __init__(self, csr: Csr) -> None:
        lengths = csr.starts.diff()
        self.csr, self.n, self._device = csr, len(lengths), lengths.device
        is_long = lengths > max(WARP, _LONG_ROW_FACTOR * len(csr.cols) // self.n)
        self._long_rows = is_long.nonzero().squeeze(1).to(lengths.dtype)
        self._slices, self.padded_entries = _slices(lengths, is_long)
        self._offsets = lengths.new_empty(self.padded_entries, dtype=offset_dtype(csr))
        arrays = self._slices, self._long_rows, self._offsets
        self._struct = self.n, len(self._slices), self.padded_entries, *(array.data_ptr() for array in arrays)
        self._teams: dict[tuple[object, ...], _Teams] = {}
        self.work = self.padded_entries + 4 * self.n
        """The cost of one sweep, with a row's vector updates counted as four entries."""
        self.launch("packing", "fill_offsets", torch.float32, 1, 1, *csr, self._offsets)

    def launch(
        self,
        source: str,
        name: str,
        dtype: torch.dtype,
        systems: int,
        columns: int,
        *arguments: Argument,
        jacobi: bool = False,
        table: Reals | None = None,
        meanwhile: Meanwhile = None,
    ) -> None:
        """Launch name(crew, matrix, *arguments) with one team for each task. With a table, see `exchange`."""
        key, tasks = (name, dtype, systems, columns, jacobi), systems * columns
        if (teams := self._teams.get(key)) is None:
            if len(self._teams) >= _MAX_REMEMBERED_TEAMS:
                self._teams.clear()
            program = Program(source, dtype, self.csr.cols.dtype, self._offsets.dtype, jacobi)
            if source in WORK_VECTORS:
                program = self._tuned_for_iterating(program, systems, tasks)
            teams = self._teams[key] = self._form_teams(program, name, tasks)
        function, blocks, threads, mailbox_bytes = teams
        mailboxes = self._slices.new_zeros(tasks * mailbox_bytes // 8) if blocks > 1 else None
        crew = tasks, columns, blocks, mailboxes, mailbox_bytes
        arguments, cooperative = (crew, self._struct, *arguments), blocks > 1
        if table is None:
            function.launch(tasks * blocks, threads, *arguments, cooperative=cooperative)
        else:
            function.exchange(
                tasks * blocks, threads, *arguments, cooperative=cooperative, table=table, meanwhile=meanwhile
            )

    def _tuned_for_iterating(self, program: Program, systems: int, tasks: int) -> Program:
        if self.work <= _WORK_FOR_ONE_BLOCK:
            return program._replace(one_block=True)
        # If an iteration's data does not fit in the cache, the vectors at least should stay there.
        numbers = systems * self.padded_entries + 4 * tasks * self.n
        footprint = numbers * program.value_dtype.itemsize + self._offsets.nbytes
        return program._replace(streaming=footprint > cache_bytes(self._device))

    def _form_teams(self, program: Program, name: str, tasks: int) -> _Teams:
        function, slices, blocks = kernel(program, name, self._device), len(self._slices), 1
        if program.one_block:
            return _Teams(function, 1, SMALL_BLOCK, 0)
        if self.work > _WORK_FOR_ONE_BLOCK:
            blocks = max(1, min(function.resident_blocks // tasks, slices // _MIN_SLICES_PER_BLOCK))
        # The fewest warps that need no further round over the slices, so that the last round is a full one.
        rounds = -(-slices // (blocks * (MAX_THREADS // WARP)))
        warps = -(-slices // (blocks * rounds))
        lines = 1 + -(-2 * blocks * _MAX_SUM_BYTES // _CACHE_LINE)
        return _Teams(function, blocks, warps * WARP, lines * _CACHE_LINE)
