"""The host's side of blocks.cu.

The patterns need no `in_use`, since the solve that follows a set-up ends with a wait.
"""

import functools
import struct

import torch
from torch import Tensor

from ...blocks import Lumping, ProductPattern, Relaxation, tile_for
from ...indexing import Csr
from ..runtime.compiler import FLAT_THREADS, MAX_THREADS, Program
from ..runtime.launcher import WARP, Argument, Kernel, Word, kernel, lane_bits, multiprocessors

# The blocks of a row that one lane takes, or that it looks up in a product.
_BLOCKS_PER_LANE, _LOOKUPS_PER_LANE = 4, 32

# A block of threads gets this much shared memory on any card.
_SHARED_BYTES = 48 * 1024

# That leaves a thread 80 registers.
_BLOCKS_AT_ONCE = 3


@functools.cache
def _kernel(name: str, dtype: torch.dtype, scratch: torch.dtype | None, device: torch.device) -> Kernel:
    """Only `tile_blocks` has any use for `scratch`, so the others share the usual program."""
    scratch = scratch or (torch.complex64 if dtype.is_complex else torch.float32)
    return kernel(Program("blocks", dtype, torch.int32, scratch=scratch, blocks_at_once=_BLOCKS_AT_ONCE), name, device)


def _launch(
    name: str, values: Tensor, threads: int, *arguments: Argument, scratch: torch.dtype | None = None, shared: int = 0
) -> None:
    """With that many threads for each system."""
    if blocks := -(-threads // FLAT_THREADS):
        function = _kernel(name, values.dtype, scratch, values.device)
        function.launch(values.shape[0] * blocks, FLAT_THREADS, blocks, *arguments, shared=shared)


def _blocks(csr: Csr, values: Tensor) -> tuple[Word, ...]:
    return csr.starts.shape[0] - 1, *values.shape[1:], *csr, values


def _mean_row(csr: Csr) -> float:
    return csr.cols.shape[0] / max(1, csr.starts.shape[0] - 1)


def blocks_times(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape[0], (csr.starts.shape[0] - 1) * values.shape[2])
    bits = lane_bits(_mean_row(csr) / _BLOCKS_PER_LANE)
    _launch("blocks_times", values, y.shape[1] << bits, _blocks(csr, values), bits, x.shape[1], x, y)
    return y


def relaxation(
    csr: Csr, values: Tensor, diagonal: Tensor, shift: int, damping: float, lumping: Lumping | None
) -> Relaxation:
    (systems, blocks, size, _), bits = values.shape, lane_bits(_mean_row(csr) / _BLOCKS_PER_LANE)
    lumped, n = lumping or (None, blocks, None), (csr.starts.shape[0] - 1) * size
    roots, scales = (values.new_empty(systems, n, dtype=torch.float64) for _ in range(2))
    result = Relaxation(roots, scales, values.new_empty(systems, lumped[1], size, size) if damping else None)
    columns, (damping_bits,) = (diagonal, diagonal.shape[1], shift), struct.unpack("q", struct.pack("d", damping))
    settings = bits, columns, damping_bits, tuple(lumped)
    _launch("relaxation", values, n << bits, _blocks(csr, values), *settings, tuple(result))
    return result


def multiply_blocks(c: ProductPattern, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    (systems, _, height, inner), width, count = a_values.shape, b_values.shape[3], c.rows.shape[0]
    result, rows = a_values.new_empty(systems, count, height, width), a.starts.shape[0] - 1
    operands = _blocks(a, a_values), _blocks(b, b_values), _blocks(c.csr, result)
    lanes = multiprocessors(result.device) * MAX_THREADS
    # A group has a lane for each entry in a row of B, or more lanes if it needs their share of the memory.
    for_a_row = c.longest_row * (result.itemsize + c.rows.itemsize)
    needed = for_a_row / (_SHARED_BYTES // FLAT_THREADS)
    bits = lane_bits(max(_mean_row(b), needed))
    if height == inner == width == 1 and needed <= WARP and 4 * systems * rows << bits >= lanes:
        shared = for_a_row * FLAT_THREADS >> bits
        _launch("multiply_by_rows", result, rows << bits, *operands, bits, c.longest_row, shared=shared)
        return result
    tile, length = tile_for(height, width), _mean_row(a)
    tiles = count * height * width // tile**2
    bits = lane_bits(max(length / _LOOKUPS_PER_LANE, min(length, lanes / max(1, systems * tiles))))
    _launch(f"multiply_by_tiles_{tile}", result, tiles << bits, *operands, c.rows, bits)
    return result


def tile_blocks(
    rows: Tensor, csr: Csr, values: Tensor, left: Tensor, right: Tensor, tile: int, dtype: torch.dtype
) -> Tensor:
    tiles = values.shape[1:].numel() // tile**2
    numbers = (tiles + -tiles % WARP) * tile**2
    result = values.new_empty(values.shape[0], numbers, dtype=dtype)
    arguments = _blocks(csr, values), rows, (left, left.shape[1]), (right, right.shape[1]), (result, numbers)
    _launch(f"tile_blocks_{tile}", values, tiles, *arguments, scratch=dtype)
    return result
