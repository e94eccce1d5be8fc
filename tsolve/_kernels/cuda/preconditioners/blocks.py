"""The host's side of blocks.cu."""

import torch
from torch import Tensor

from ...indexing import Csr, tile_for
from ..runtime.compiler import FLAT_THREADS, MAX_THREADS, Program
from ..runtime.launcher import WARP, Argument, Word, kernel, lane_bits, multiprocessors

# The blocks of a row that one lane takes, if there are enough rows to fill the device.
_BLOCKS_PER_LANE, _LOOKUPS_PER_LANE = 4, 32


def _launch(name: str, values: Tensor, threads: int, *arguments: Argument, scratch: torch.dtype | None = None) -> None:
    """With that many threads for each system."""
    program = Program("blocks", values.dtype, torch.int32, scratch=scratch or values.dtype)
    if blocks := -(-threads // FLAT_THREADS):
        kernel(program, name, values.device).launch(len(values) * blocks, FLAT_THREADS, blocks, *arguments)


def _blocks(csr: Csr, values: Tensor) -> tuple[Word, ...]:
    return csr.starts.shape[0] - 1, *values.shape[1:], *csr, values


def _lane_bits(csr: Csr, groups: int, per_lane: int) -> int:
    """For groups of lanes that each go through a row. They are larger where the device would be idle."""
    length = csr.cols.shape[0] / csr.starts.shape[0]
    spare = multiprocessors(csr.cols.device) * MAX_THREADS / max(1, groups)
    return lane_bits(max(length / per_lane, min(length, spare)))


def blocks_times(csr: Csr, values: Tensor, x: Tensor, *, moduli: bool = False) -> Tensor:
    y = x.new_empty(x.shape[0], (csr.starts.shape[0] - 1) * values.shape[2])
    bits = _lane_bits(csr, y.numel(), _BLOCKS_PER_LANE)
    _launch("blocks_times", values, y.shape[1] << bits, _blocks(csr, values), int(moduli), bits, x.shape[1], x, y)
    return y


def multiply_blocks(rows: Tensor, c: Csr, width: int, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    systems, count, shape = a_values.shape[0], rows.shape[0], (a_values.shape[2], b_values.shape[3])
    result, tile = a_values.new_empty(systems, count, *shape), tile_for(*shape)
    tiles = count * shape[0] * shape[1] // tile**2
    bits = _lane_bits(a, systems * tiles, _LOOKUPS_PER_LANE)
    operands = _blocks(a, a_values), _blocks(b, b_values), (count, rows, c.cols, result)
    _launch(f"multiply_blocks_{tile}", result, tiles << bits, *operands, bits)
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
