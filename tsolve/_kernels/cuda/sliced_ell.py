"""The host's side of sliced_ell.cuh and team.cuh: lay a pattern out, and choose the teams that sweep it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..indexing import offset_dtype
from ..interface import Csr
from .compiler import Program
from .launcher import MAX_THREADS, WARP, Argument, Word, kernel

# A row is long if it has more entries than a warp has lanes, and this many times the mean. That bounds the padding.
_LONG_ROW_FACTOR = 3

# Up to this much work, one block finishes a sweep in less time than several take to meet at a barrier.
_WORK_FOR_ONE_BLOCK = 32_768

# A block of a large team gets at least this many slices, since each further block slows the barrier a little.
_MIN_SLICES_PER_BLOCK = 4

_COUNTER_BYTES, _MAX_SUM_BYTES = 128, 32


class SlicedEll(NamedTuple):
    """The fields of the struct, followed by the row pointers from which values are packed."""

    n: int
    slice_count: int
    padded_entries: int
    slices: Tensor
    long_rows: Tensor
    offsets: Tensor
    starts: Tensor

    @property
    def struct(self) -> tuple[Word, ...]:
        return self[:-1]

    @property
    def work(self) -> int:
        """The cost of one sweep, with a row's vector updates counted as four entries."""
        return self.padded_entries + 4 * self.n

    def program(self, source: str, value: torch.dtype, *, jacobi: bool = False) -> Program:
        return Program(source, value, self.starts.dtype, self.offsets.dtype, jacobi)

    def launch_teams(self, program: Program, name: str, systems: int, columns: int, *arguments: Argument) -> None:
        """Launch name(crew, matrix, *arguments), with the device's blocks split evenly among the tasks."""
        device, tasks = self.slices.device, systems * columns
        function, per_team = kernel(program, name, device), 1
        if self.work > _WORK_FOR_ONE_BLOCK:
            per_team = max(1, min(function.resident_blocks // tasks, self.slice_count // _MIN_SLICES_PER_BLOCK))
        # The fewest warps that need no further round over the slices, so that the last round is a full one.
        rounds = -(-self.slice_count // (per_team * (MAX_THREADS // WARP)))
        warps = -(-self.slice_count // (per_team * rounds))
        mailbox_bytes = -(-(_COUNTER_BYTES + 2 * per_team * _MAX_SUM_BYTES) // 128) * 128
        mailboxes = torch.zeros(tasks * mailbox_bytes, dtype=torch.uint8, device=device) if per_team > 1 else None
        crew = tasks, columns, per_team, mailboxes, mailbox_bytes
        function.launch(tasks * per_team, warps * WARP, crew, self.struct, *arguments, cooperative=per_team > 1)


def arrange(csr: Csr) -> SlicedEll:
    lengths, device = csr.starts.diff(), csr.starts.device
    n = len(lengths)
    is_long = lengths > max(WARP, _LONG_ROW_FACTOR * len(csr.cols) // n)
    long_rows = is_long.nonzero().squeeze(1)

    def by_slice(per_row: Tensor) -> Tensor:
        return torch.nn.functional.pad(per_row, (0, -n % WARP)).view(-1, WARP)

    widths = torch.cat(
        (by_slice(lengths.masked_fill(is_long, 0)).amax(1), (lengths[long_rows] + WARP - 1) // WARP)
    ).long()
    lanes = 1 << torch.arange(WARP, device=device)
    owners = torch.cat(((by_slice(~is_long) * lanes).sum(1), torch.ones_like(long_rows)))
    ends = (widths * WARP).cumsum(0)
    slices = torch.stack((ends - widths * WARP, widths | owners << 32), 1)

    offsets = torch.empty(int(ends[-1]), dtype=offset_dtype(csr), device=device)
    layout = SlicedEll(n, len(slices), len(offsets), slices, long_rows.to(csr.starts.dtype), offsets, csr.starts)
    fill = kernel(Program("packing", torch.float32, csr.starts.dtype, offsets.dtype), "fill_offsets", device)
    fill.launch_flat(layout.slice_count * WARP, layout.struct, *csr, offsets)
    return layout
