"""The host's side of team.cuh: choose the teams that work on a stored matrix, and launch them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...interface import Mask
from ...profile import Profile
from . import transfers
from .compiler import MAX_SUM_BYTES, MAX_THREADS, Program
from .graphs import is_capturing
from .launcher import WARP, Argument, Kernel, Plans, cache_bytes, in_use, kernel, multiprocessors

# Up to this much work, one block passes over the rows in less time than several take to synchronise.
_WORK_FOR_ONE_BLOCK = 32_768

# (threads, blocks per multiprocessor). A small system by itself needs many warps to hide latency. Among many systems
# the other blocks hide it, and fewer warps make the sums cheaper.
_ALONE, _AMONG_MANY = (512, 1), (256, 2)

# A column block needs twice the registers.
_THREADS_FOR_COLUMN_BLOCKS = 512

# With sweeps, a thread needs 80 registers.
_THREADS_FOR_SWEEPS = 768

# A block of a large team gets at least this many units, since each further block slows the barrier a little.
MIN_UNITS_PER_BLOCK = 4

CACHE_LINE = 128

# The most waves that are queued at once, since Ctrl-C has to wait for them.
_WAVES_IN_THE_QUEUE = 8

_LOOPS = ("cg", "bicgstab", "minres", "gmres")
CG_WITH_ONE_SUM = "cg_one_sum"


def reduction_buffer_bytes(blocks: int, width: int) -> int:
    return CACHE_LINE * (1 + -(-2 * blocks * width * MAX_SUM_BYTES // CACHE_LINE))


def launch_teams(
    program: Program, name: str, like: Tensor, systems: int, columns: int, warps: int, *arguments: Argument
) -> None:
    """Launch name(descriptor, *arguments) with about that many warps for each task, as far as all can be resident."""
    function, tasks = kernel(program, name, like.device), systems * columns
    blocks = max(1, min(function.resident_blocks // tasks, warps // MIN_UNITS_PER_BLOCK))
    threads, buffer_bytes = min(MAX_THREADS, WARP * (1 + warps // blocks)), reduction_buffer_bytes(blocks, 1)
    buffers = like.new_zeros(tasks * buffer_bytes, dtype=torch.uint8) if blocks > 1 else None
    descriptor = tasks, columns, blocks, buffers, buffer_bytes, None, 0
    function.launch(tasks * blocks, threads, descriptor, *arguments, cooperative=blocks > 1)


class Teams(NamedTuple):
    """A kernel and its launch configuration, which a Storage caches for each dtype and shape."""

    kernel: Kernel
    column_block: int
    blocks: int
    """For each team."""
    threads: int
    buffer_bytes: int
    struct: tuple[int, ...]
    shared_bytes: int = 0
    further_vectors: int = 0
    """The work vectors that this kernel needs beyond those of its method."""
    at_once: int | None = None
    """How many teams fit on the device, if that is limited. The tasks then run in waves, with a launch for each."""


class Storage:
    """A pattern in one of the formats of storage.cuh. It holds no values, and is cached for the life of the pattern."""

    struct: tuple[int, ...]
    """The kernels' view of it."""

    def __init__(self, profile: Profile, arrays: tuple[Tensor, ...], program: Program, units: int, slots: int) -> None:
        """A pass over the rows of the whole batch has `units` jobs for a warp, and reads `slots` values."""
        self.csr, self.members, self.n = profile.csr, profile.members, profile.height // profile.members
        self.arrays, self.program, self.slots, self.pieces = arrays, program, slots, 0
        self.longest_row = profile.longest_row
        self.work = slots // self.members + 4 * self.n
        """The cost of one pass over a system's rows, with a row's vector updates counted as four entries."""
        self.units, self._device = max(1, -(-units // self.members)), profile.csr.cols.device
        self._teams = Plans[Teams]()

    def teams(
        self,
        source: str,
        name: str,
        dtype: torch.dtype,
        systems: int,
        columns: int,
        *,
        jacobi: bool = False,
        sweeps: torch.dtype | None = None,
    ) -> Teams:
        """`sweeps` is the dtype of their scratch space, if there are any."""
        if (teams := self._teams.get(key := (name, dtype, systems, columns, jacobi, sweeps))) is not None:
            return teams
        program = self.program._replace(source=source, stored=dtype, jacobi=jacobi)
        program = program._replace(sweeps=sweeps is not None, scratch=sweeps)
        if source in _LOOPS:
            return self._teams.keep(key, self._teams_for_loop(program, systems, columns))
        return self._teams.keep(key, self._form_teams(program, name, systems * columns))

    def launch(
        self,
        source: str,
        name: str,
        dtype: torch.dtype,
        systems: int,
        columns: int,
        *arguments: Argument,
        jacobi: bool = False,
        sweeps: torch.dtype | None = None,
        finished: Mask | None = None,
    ) -> None:
        """Launch name(descriptor, matrix, *arguments) with one team for each column block. A wave whose tasks are all
        `finished` is skipped."""
        teams = self.teams(source, name, dtype, systems, columns, jacobi=jacobi, sweeps=sweeps)
        function, width, blocks, threads, buffer_bytes, struct, shared, _, at_once = teams
        per_system, like = -(-columns // width), self.csr.cols
        tasks = systems * per_system
        at_once = at_once or tasks
        buffers = like.new_empty(at_once * buffer_bytes, dtype=torch.uint8) if blocks > 1 else None
        scratch_bytes = tasks // self.members * self.pieces * width * MAX_SUM_BYTES
        scratch = like.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        firsts = [i for i in range(0, tasks, at_once) if finished is None or not finished[i : i + at_once].all()]
        for wave, first in enumerate(firsts):
            if wave and wave % _WAVES_IN_THE_QUEUE == 0 and not is_capturing(self._device):
                transfers.wait(self._device.index)
            if buffers is not None:
                function.fill(buffers, 0)
            descriptor = tasks, per_system, blocks, buffers, buffer_bytes, scratch, first
            grid = min(at_once, tasks - first) * blocks
            function.launch(grid, threads, descriptor, struct, *arguments, cooperative=blocks > 1, shared=shared)
        in_use(*self.arrays)

    def _teams_for_loop(self, program: Program, systems: int, columns: int) -> Teams:
        program = self._tuned_for_iterating(program, systems, columns)
        return self._form_teams(program, program.source, systems * -(-columns // program.column_block))

    def _tuned_for_iterating(self, program: Program, systems: int, columns: int) -> Program:
        if self.work <= _WORK_FOR_ONE_BLOCK:
            threads, at_once = _ALONE if systems * columns <= multiprocessors(self._device) else _AMONG_MANY
            return program._replace(one_block=True, threads=threads, blocks_at_once=at_once)
        # Several right-hand sides share each pass over the matrix. A small matrix, in the L1 cache, does not need that.
        if columns > 1 and not program.sweeps and program.source != "gmres":
            width = 4 if columns > 2 and program.stored.itemsize == 4 else 2  # Beyond 16 bytes, registers spill.
            return program._replace(column_block=width, threads=_THREADS_FOR_COLUMN_BLOCKS)
        # If an iteration's data does not fit in the cache, the vectors at least should stay there. (Not so for
        # column blocks, whose teams find in the cache what the others have just read of the matrix.)
        numbers = systems // self.members * self.slots + 4 * systems * columns * self.n
        footprint = numbers * program.stored.itemsize + self.slots // program.block * program.offset.itemsize
        threads = _THREADS_FOR_SWEEPS if program.sweeps else program.threads
        return program._replace(streaming=footprint > cache_bytes(self._device), threads=threads)

    def _form_teams(self, program: Program, name: str, tasks: int) -> Teams:
        function, blocks = kernel(program, name, self._device), 1
        if program.one_block:
            return Teams(function, 1, 1, program.threads, 0, self.struct)
        if self.work > _WORK_FOR_ONE_BLOCK:
            blocks = max(1, min(function.resident_blocks // tasks, self.units // MIN_UNITS_PER_BLOCK))
        # The fewest warps that need no further round over the units, so that the last round is a full one.
        rounds = -(-self.units // (blocks * (program.threads // WARP)))
        warps = -(-self.units // (blocks * rounds))
        warps = program.threads // WARP if program.sweeps else warps  # Sweeps give a row several lanes.
        buffer_bytes = reduction_buffer_bytes(blocks, program.column_block)
        return Teams(function, program.column_block, blocks, warps * WARP, buffer_bytes, self.struct)
