"""The host's side of single_block.cu: cut the levels into segments, and decide whether one block is faster."""

import torch
from torch import Tensor

from ...indexing import as_systems
from ..runtime.compiler import SINGLE_BLOCK_THREADS, Program
from ..runtime.launcher import WARP, FlatLaunch, Kernel, Plans, in_use, kernel, lane_bits, multiprocessors, shared_bytes

_CHUNK = 4

# The most entries of a row that one lane takes, which is as many as its registers hold in any dtype.
_MOST_HELD = 16

# A level with more segments is cut into several. Two neighbouring levels then never need the same warp.
_MOST_SEGMENTS = SINGLE_BLOCK_THREADS // WARP // 2

# Rows are padded to one length, and may grow to this many times their entries, beyond one chunk.
_MOST_PADDING = 3

_LONGEST_RING = 2**15

# Cycles on an H100: a level in triangular.cu, through the L2 cache, and here a level's barrier and a segment's work.
_LEVEL_THROUGH_CACHE, _LEVEL, _SEGMENT = 900, 250, 110


def _segments(sizes: Tensor, segment_rows: int) -> tuple[Tensor, int]:
    """The table of segments for levels of these sizes, and the number of levels once the large ones are cut."""
    counts = (sizes + segment_rows - 1) // segment_rows
    level = torch.repeat_interleave(counts)
    number = torch.arange(len(level), device=sizes.device) - (counts.cumsum(0) - counts)[level]
    first, count = (sizes.cumsum(0) - sizes)[level] + number * segment_rows, sizes[level] - number * segment_rows
    level = (number % _MOST_SEGMENTS == 0).cumsum(0) - 1
    threads = WARP * torch.bincount(level)
    meeting = torch.nn.functional.pad(threads[:-1] + threads[1:], (1, 1))
    barriers = meeting[level] + (meeting[level + 1] << 16)
    return torch.stack((first, count.clamp(max=segment_rows), level, barriers), 1).int(), len(threads)


class SingleBlockSolver:
    """A triangle's pattern as single_block.cu reads it. Its Schedule builds it on the first solve, and keeps it."""

    def __init__(self, group: int, held: int, ring: int, arrays: tuple[Tensor, ...], advantage: float) -> None:
        self._group, self._held, self._ring, self._arrays, self._advantage = group, held, ring, arrays, advantage
        self._n, self._device = len(arrays[1]), arrays[1].device
        self._plan = self._n, len(arrays[0]), ring, *(t.data_ptr() for t in arrays)
        self._kernels = Plans[tuple[Kernel, Kernel]]()

    @staticmethod
    def of(steps: Tensor, sizes: Tensor, cols: Tensor, sources: Tensor) -> "SingleBlockSolver | None":
        """From a schedule's steps without their padding, and the sizes of its levels. None if it does not suit."""
        rows, begins, ends, pivots = (column.clone(memory_format=torch.contiguous_format) for column in steps.mT)
        n, longest = len(rows), int((ends - begins).max())
        group = 1 << lane_bits(longest / _MOST_HELD)
        held = _CHUNK * -(-longest // (group * _CHUNK))
        slots = n * group * held
        if not 0 < held <= _MOST_HELD or slots > min(_MOST_PADDING * len(cols) + _CHUNK * n, 2**31 - 1):
            return None
        segments, levels = _segments(sizes, WARP // group)
        if (advantage := len(sizes) * _LEVEL_THROUGH_CACHE / max(levels * _LEVEL, len(segments) * _SEGMENT)) <= 1:
            return None

        every = torch.arange(n, dtype=rows.dtype, device=rows.device)
        at = begins[:, None] + torch.arange(group * held, dtype=rows.dtype, device=rows.device)
        at, exists = at.clamp(max=len(cols) - 1), at < ends[:, None]
        needed = torch.empty_like(rows).index_put_((rows,), every)[cols[at]]
        # An element must outlast the last row that needs it, and the other rows of that row's level.
        ring = 1 << (int(((every[:, None] - needed) * exists).max()) + _MOST_SEGMENTS * WARP).bit_length()
        if ring > _LONGEST_RING:
            return None
        sources = sources[at].where(exists, -1).view(-1, held).mT.contiguous()
        places = (needed % ring).where(exists, ring).short().view(n * group, -1, _CHUNK).movedim(1, 0).contiguous()
        return SingleBlockSolver(group, held, ring, (segments, rows, pivots, sources, places), advantage)

    def suits(self, b: Tensor) -> bool:
        """Whether this is faster for b. Each column occupies a multiprocessor, so many columns would have to queue."""
        rounds = -(-b.numel() // self._n // multiprocessors(self._device))
        return rounds < self._advantage and (self._ring + 1) * b.element_size() <= shared_bytes(self._device)

    def substitute(self, values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        gather, solve = self._kernels.get(b.dtype) or self._load(b.dtype)
        (systems, n, columns), lanes = as_systems(b.shape), self._n * self._group
        length = lanes * self._held + _CHUNK * -(-n * (1 + columns) // _CHUNK)
        gathered, x = (columns, length, b.new_empty(systems * length)), torch.empty_like(b)
        status, shared = b.new_empty(1, 1, 1, dtype=torch.float64), (self._ring + 1) * b.element_size()
        given = values.shape[-1], values.data_ptr(), b.data_ptr()
        FlatLaunch(gather, systems, lanes, self._plan, gathered, status)(*given)
        solve.launch(systems * columns, SINGLE_BLOCK_THREADS, self._plan, gathered, x, status, shared=shared)
        in_use(*self._arrays)
        return x, status

    def _load(self, dtype: torch.dtype) -> tuple[Kernel, Kernel]:
        program = Program("single_block", dtype, self._arrays[1].dtype, group=self._group, held=self._held)
        gather, solve = (kernel(program, name, self._device) for name in ("gather", "solve"))
        solve.allow_all_shared_memory()
        return self._kernels.keep(dtype, (gather, solve))
