"""The host's side of fused.cu."""

import functools

import torch
from torch import Tensor

from ...interface import FusedPass
from ..runtime.compiler import FLAT_THREADS, MAX_SUM_BYTES, Program
from ..runtime.launcher import FlatLaunch, kernel, multiprocessors

# Further blocks would add no bandwidth, and the last one has to add up the sums of all.
_BLOCKS_PER_MULTIPROCESSOR = 8


def fused_passes(state: Tensor, sums: Tensor, like: Tensor) -> FusedPass:
    (systems, columns, n), program = like.shape, Program("fused", like.dtype, torch.int64)
    tasks = systems * columns
    blocks = max(1, min(-(-n // FLAT_THREADS), _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(like.device) // tasks))
    arrivals = like.new_zeros(tasks, dtype=torch.int32)
    partial_sums = like.new_empty(tasks * blocks * MAX_SUM_BYTES, dtype=torch.uint8)

    @functools.cache
    def launch_of(name: str) -> FlatLaunch:
        tables = n, state, sums, arrivals, partial_sums
        return FlatLaunch(kernel(program, name, state.device), tasks, blocks * FLAT_THREADS, tables)

    def run(name: str, *vectors: Tensor) -> None:
        launch_of(name)(*map(Tensor.data_ptr, vectors))

    return run
