"""The host's side of fused.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...interface import MOST_PASSES, Pass
from ..runtime.compiler import Program
from ..runtime.launcher import RepeatedLaunch, kernel
from ..runtime.teams import reduction_buffer_bytes

# A thread keeps the scalars and several rows in registers.
_THREADS = 512

# With fewer rows than this for a thread, a further block slows the barriers by more than it saves.
_LEAST_ROWS = 2

# The fields of the kernel's `Call`.
_CALL_WIDTH = 8


class FusedPasses:
    def __init__(self, state: Tensor, sums: Tensor, like: Tensor) -> None:
        (_, columns, n), tasks = like.shape, like.shape[0] * like.shape[1]
        function = kernel(Program("fused", like.dtype, torch.int64, threads=_THREADS), "passes", like.device)
        blocks = max(1, min(function.resident_blocks // tasks, n // (_LEAST_ROWS * _THREADS)))
        buffers = like.new_zeros(tasks, reduction_buffer_bytes(blocks, 1), dtype=torch.uint8)
        descriptor, calls = (tasks, columns, blocks, buffers, buffers.shape[1], None, 0), 1 + MOST_PASSES * _CALL_WIDTH
        arguments = descriptor, n, state, sums, (0,) * calls
        self._launch = RepeatedLaunch(function, tasks * blocks, _THREADS, *arguments, cooperative=blocks > 1)

    def __call__(self, calls: Sequence[tuple[Pass, Sequence[Tensor]]]) -> None:
        fields, at = self._launch.last_fields, 1
        fields[0] = len(calls)
        for code, vectors in calls:
            fields[at] = code
            for place, vector in enumerate(vectors, at + 1):
                fields[place] = vector.data_ptr()
            at += _CALL_WIDTH
        self._launch()
