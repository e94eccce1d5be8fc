"""The host's side of blocks.cu."""

import struct

import torch
from torch import Tensor

from ...blocks import Lumping, ProductPattern, Relaxation, tile_for
from ...indexing import Csr
from ..runtime.compiler import FLAT_THREADS, Program
from ..runtime.launcher import WARP, Argument, Word, kernel, lane_bits

# The blocks of a row that one lane takes.
_BLOCKS_PER_LANE = 4

# A block of threads gets this much shared memory on any card. In a product it is shared among four warps.
_SHARED_BYTES, _THREADS_FOR_PRODUCTS = 48 * 1024, 4 * WARP

# That leaves a thread 64 registers.
_BLOCKS_AT_ONCE = 4


def _launch(
    name: str,
    values: Tensor,
    threads: int,
    *arguments: Argument,
    scratch: torch.dtype | None = None,
    block: int = FLAT_THREADS,
    shared: int = 0,
) -> None:
    """With that many threads for each system. Only `tile_blocks` has any use for `scratch`."""
    scratch = scratch or (torch.complex64 if values.is_complex() else torch.float32)
    program = Program("blocks", values.dtype, torch.int32, scratch=scratch, blocks_at_once=_BLOCKS_AT_ONCE)
    if blocks := -(-threads // block):
        kernel(program, name, values.device).launch(values.shape[0] * blocks, block, blocks, *arguments, shared=shared)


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
    lumped, n = tuple(lumping or (None, blocks, None)), (csr.starts.shape[0] - 1) * size
    roots, scales = (values.new_empty(systems, n, dtype=torch.float64) for _ in range(2))
    result = Relaxation(roots, scales, values.new_empty(systems, lumped[1], size, size) if damping else None)
    columns, (damping_bits,) = (diagonal, diagonal.shape[1], shift), struct.unpack("q", struct.pack("d", damping))
    _launch("relaxation", values, n << bits, _blocks(csr, values), bits, columns, damping_bits, lumped, tuple(result))
    return result


def multiply_blocks(c: ProductPattern, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    """A group has a lane for each column of numbers in a row of B, or more lanes if its sums need more memory."""
    height, width = a_values.shape[2], b_values.shape[3]
    result, tile = a_values.new_empty(a_values.shape[0], c.csr.cols.shape[0], height, width), tile_for(height, height)
    for_a_block = tile * width * result.itemsize + c.csr.cols.itemsize
    for_a_thread, usual = _SHARED_BYTES // _THREADS_FOR_PRODUCTS, min(c.longest_row, 2 * _mean_row(c.csr))
    bits = lane_bits(max(width * _mean_row(b), 2 * usual * for_a_block / for_a_thread))
    window = max(1, min(c.longest_row, (for_a_thread << bits) // for_a_block))
    threads, shared = (
        (a.starts.shape[0] - 1) * height // tile << bits,
        window * for_a_block * _THREADS_FOR_PRODUCTS >> bits,
    )
    operands = _blocks(a, a_values), _blocks(b, b_values), _blocks(c.csr, result)
    _launch(
        f"multiply_blocks_{tile}", result, threads, *operands, bits, window, block=_THREADS_FOR_PRODUCTS, shared=shared
    )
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
