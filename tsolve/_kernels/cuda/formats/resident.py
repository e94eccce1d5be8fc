"""The host's side of resident_ell.cuh: give each block a run of rows, find its halo, and see what fits on the chip."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._torch.untracked import untracked
from ...indexing import Csr, expand_starts
from ...profile import slice_widths
from ..runtime.compiler import COPIES_OF_SUMS, MAX_RESIDENT_BLOCKS, MAX_SUM_BYTES, Program
from ..runtime.launcher import WARP, cache_bytes, kernel, multiprocessors, shared_bytes
from ..runtime.teams import CACHE_LINE, CG_WITH_ONE_SUM, MIN_UNITS_PER_BLOCK, Teams

# The loops that can stay on the chip, with the work vectors that they use without Jacobi and with it.
_VECTORS = {"cg": (3, 3), "bicgstab": (4, 6), "minres": (4, 6)}

# A thread of a resident loop has 128 registers, of which the spare ones can hold matrix entries.
_THREADS, _GROUP, _SPARE_REGISTERS, _SPARE_IN_PLAIN_CG = 512, 2, 56, 70

# A thread has a 64-bit mask with a bit for each of its rows.
_MOST_PLACES = 64 * _THREADS

# All blocks wait for the one with the most entries. Beyond this many times the mean, the streamed loop is faster.
_MOST_IMBALANCE = 2

# With more entries, reading them is most of a step wherever the vectors are. Partitioning needs some 30 bytes for each.
_MOST_ENTRIES = 2**24

# Columns that run in waves each read the entries that do not fit on the chip, whereas a column block reads them once
# for all its columns. With more such entries in a row than this, column blocks are faster.
_MOST_OFF_THE_CHIP = 8

_EXTENT_BYTES, _PLACE_BYTES, _ROW_NUMBER_BYTES, _KERNELS_OWN_BYTES = 8, 2, 4, 2048


class _Partition(NamedTuple):
    blocks: int
    halo: int
    """Room for the largest."""
    longest_row: int
    arrays: tuple[Tensor, ...]


class _Spread(NamedTuple):
    at_once: int
    rows: int
    """For each block."""
    parts: _Partition
    fixed_bytes: int
    """Of shared memory, before any entries."""


def _whole(count: int, unit: int) -> int:
    return count + -count % unit


def _partition(csr: Csr, rows: int) -> _Partition | None:
    """Split the rows into runs of that length. None if the runs are too uneven, or their halos too large."""
    (starts, cols), n, widths = csr, len(csr.starts) - 1, slice_widths(csr.starts.diff()).long()
    blocks, ends = -(-n // rows), widths.cumsum(0)
    loads = torch.nn.functional.pad(widths, (0, -len(widths) % (rows // WARP))).view(blocks, -1).sum(1)
    heaviest, total, longest_row = torch.stack((loads.max(), ends[-1], widths.max())).tolist()
    if heaviest * blocks > _MOST_IMBALANCE * total:
        return None

    row = expand_starts(starts, len(cols))
    owner = row // rows
    outside = (cols // rows != owner).nonzero().squeeze(1)
    reader = owner[outside].long()
    pairs, place_in_all = (reader * n + cols[outside]).unique(return_inverse=True)
    halo_starts = torch.searchsorted(pairs, n * torch.arange(blocks + 1, device=cols.device))
    halo, halo_rows = _whole(int(halo_starts.diff().max()), 8), pairs % n
    if halo + rows > _MOST_PLACES:
        return None

    in_csr = (cols - owner * rows + halo).short()
    in_csr[outside] = (place_in_all - halo_starts[reader]).short()
    # The k-th entry of a row lies k slots of a warp after its first.
    every_row = torch.arange(n, device=cols.device)
    first_slots = ((ends - widths) * WARP)[every_row // WARP] + every_row % WARP - WARP * starts[:-1].long()
    places = in_csr.new_full((total * WARP,), halo)
    places[first_slots[row].add_(torch.arange(0, WARP * len(cols), WARP, device=cols.device))] = in_csr
    is_in_a_halo = cols.new_zeros(n, dtype=torch.bool).index_fill_(0, halo_rows, True)
    return _Partition(blocks, halo, longest_row, (places, halo_starts.int(), halo_rows.int(), is_in_a_halo))


class ResidentPlanner:
    """Decides whether a Krylov loop fits in shared memory. A SlicedEll owns one, which caches its row partitions."""

    def __init__(self, csr: Csr, struct: tuple[int, ...]) -> None:
        self._csr, self._struct, self._n, self._device = csr, struct, len(csr.starts) - 1, csr.cols.device
        self._partitions: dict[int, _Partition] = {}

    @property
    def _room(self) -> int:
        return shared_bytes(self._device) - _KERNELS_OWN_BYTES

    def teams(self, program: Program, systems: int, columns: int) -> Teams | None:
        """The launch configuration, with a multiprocessor for each block. None if the streamed loop is the better."""
        name, size, entries = program.source, program.stored.itemsize, len(self._csr.cols)
        if name not in _VECTORS or program.sweeps or program.one_block or entries > _MOST_ENTRIES:
            return None
        vectors = _VECTORS[name][program.jacobi]
        if (spread := self._spread(systems * columns, vectors, size)) is None:
            return None
        at_once, rows, parts, fixed = spread

        each_pair, needed = 2 * rows * (size + _PLACE_BYTES), -(-parts.longest_row // 2)
        group, fitting = 1 if rows <= _THREADS else _GROUP, (self._room - fixed) // each_pair
        is_plain_cg = name == "cg" and not program.jacobi and not program.stored.is_complex
        spare = _SPARE_IN_PLAIN_CG if is_plain_cg else _SPARE_REGISTERS
        # Each number of held pairs is a kernel to compile, so it is rounded up to a power of two.
        held = min(1 << (needed - 1).bit_length(), spare // (group * (1 + size // 2)))
        if rows > group * _THREADS or held + fitting < needed:
            held = 0
        pairs = max(0, min(fitting, needed - held))
        if columns > 2 and at_once < systems * columns and 2 * (needed - held - pairs) > _MOST_OFF_THE_CHIP:
            return None

        parts = self._partitions.setdefault(rows, parts)  # Another thread's partition may already be in use.
        program = program._replace(resident=True, held=held, threads=_THREADS, group=group)
        function = kernel(program._replace(source=CG_WITH_ONE_SUM) if name == "cg" else program, name, self._device)
        function.allow_all_shared_memory()
        struct = *self._struct, rows, parts.halo, vectors, pairs, *(array.data_ptr() for array in parts.arrays)
        # There are two sets of messages, and a message is twice the size of its value.
        buffer = _whole(4 * (COPIES_OF_SUMS * MAX_RESIDENT_BLOCKS * MAX_SUM_BYTES + self._n * size), CACHE_LINE)
        return Teams(function, 1, parts.blocks, _THREADS, buffer, struct, fixed + pairs * each_pair, at_once=at_once)

    def _spread(self, tasks: int, vectors: int, size: int) -> _Spread | None:
        """Choose the size of a wave: as many tasks as can keep their vectors in shared memory, and their entries in the
        rest of it plus half of the L2 cache."""
        units, slices, vector_bytes = multiprocessors(self._device), -(-self._n // WARP), vectors * self._n * size
        chip, entry_bytes = units * self._room, len(self._csr.cols) * (size + _PLACE_BYTES)
        with_entries = (chip + cache_bytes(self._device) // 2) // (vector_bytes + entry_bytes)
        most = min(max(1, with_entries), chip // vector_bytes, units // 2)
        while most > 0:
            at_once = -(-tasks // -(-tasks // most))  # The waves are of nearly equal size.
            if (blocks := min(units // at_once, slices // MIN_UNITS_PER_BLOCK, MAX_RESIDENT_BLOCKS)) < 2:
                return None
            rows = WARP * -(-slices // blocks)
            with untracked(self._device):
                parts = self._partitions.get(rows) or _partition(self._csr, rows)
            if parts is not None:
                fixed = vectors * rows * size + parts.halo * (size + _ROW_NUMBER_BYTES) + rows // WARP * _EXTENT_BYTES
                if fixed <= self._room:
                    return _Spread(at_once, rows, parts, fixed)
            most = at_once // 2
        return None
