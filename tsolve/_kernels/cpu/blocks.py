"""Matrices of dense blocks. A kernel takes each size of a block as the length of a tuple, which makes it a compile-time
constant, and each system's values as one flat row."""

import numpy as np
import torch
from torch import Tensor

from ..indexing import Csr
from .memory import new_result
from .openmp import available_threads, thread_number
from .rows import ONE, runs_of
from .scalars import modulus, narrow
from .simd import load, store, zero_pack
from .team import Array, LaunchDescriptor, join, kernel_in_order, share_rows

Size = tuple[int, ...]

Sparse = tuple[Array, Array, Array]
"""Starts, columns and values."""


def _sparse(csr: Csr, values: Tensor) -> Sparse:
    return csr.starts.numpy(), csr.cols.numpy(), values.flatten(1).numpy()


def _sizes(*sizes: int) -> tuple[Size, ...]:
    return tuple((0,) * size for size in sizes)


@kernel_in_order
def _blocks_times(launch: LaunchDescriptor, matrix: Sparse, block: Size, moduli: bool, x: Array, y: Array) -> None:
    (team, systems), (starts, cols, values), size = join(launch), matrix, np.uint64(len(block))
    for system in systems:
        a, source, result = values[system], x[system], y[system]
        for row in share_rows(team, starts):
            for i in range(size):
                total = narrow(a, 0)
                for at in runs_of(starts, row):
                    first, col, part = (at * size + i) * size, np.uint32(cols[at]) * size, narrow(a, 0)
                    for k in range(size):
                        part += (modulus(a[first + k]) if moduli else a[first + k]) * source[col + k]
                    total += part
                result[row * size + i] = total


def blocks_times(csr: Csr, values: Tensor, x: Tensor, *, moduli: bool = False) -> Tensor:
    y = x.new_empty(len(x), (len(csr.starts) - 1) * values.shape[2])
    arguments = _sparse(csr, values), *_sizes(values.shape[2]), moduli, x.numpy(), y.numpy()
    _blocks_times(len(x), values[0].numel(), *arguments)
    return y


@kernel_in_order
def _multiply_blocks(
    launch: LaunchDescriptor, result: Sparse, left: Sparse, right: Sparse, sizes: tuple[Size, ...], places: Array
) -> None:
    """Gustavson's algorithm. `places` tells each thread where its row has each column. A block's row is a SIMD pack."""
    team, systems = join(launch)
    height, inner, width = np.uint64(len(sizes[0])), np.uint64(len(sizes[1])), np.uint64(len(sizes[2]))
    place_of, zero = places[thread_number() if launch.threads > 1 else 0], zero_pack(result[2], sizes[2])
    for system in systems:
        c, a, b = result[2][system], left[2][system], right[2][system]
        for row in share_rows(team, left[0]):
            for at in runs_of(result[0], row):
                place_of[np.uint32(result[1][at])] = at
                for i in range(height):
                    store(c, (at * height + i) * width, zero)
            for at in runs_of(left[0], row):
                for theirs in runs_of(right[0], np.uint64(left[1][at])):
                    place = np.uint64(place_of[np.uint32(right[1][theirs])])
                    for i in range(height):
                        total = load(c, (place * height + i) * width, zero)
                        for k in range(inner):
                            total += a[(at * height + i) * inner + k] * load(b, (theirs * inner + k) * width, zero)
                        store(c, (place * height + i) * width, total)


def multiply_blocks(rows: Tensor, c: Csr, width: int, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    systems, _, height, inner = a_values.shape
    result = new_result(a_values, (systems, len(c.cols), height, b_values.shape[3]))
    operands = _sparse(c, result), _sparse(a, a_values), _sparse(b, b_values), _sizes(height, *b_values.shape[2:])
    work = a_values[0].numel() * (1 + b_values[0].numel() // (inner * len(b.starts)))
    _multiply_blocks(systems, work, *operands, np.empty((available_threads(), width), np.uint32))
    return result


@kernel_in_order
def _tile_blocks(
    launch: LaunchDescriptor,
    matrix: Sparse,
    shape: Size,
    tile: Size,
    left: Array,
    right: Array,
    tiles: Array,
) -> None:
    (team, systems), (starts, cols, values), size = join(launch), matrix, np.uint64(len(tile))
    height, width = np.uint64(shape[0]), np.uint64(shape[1])
    down, across = height // size, width // size
    for system in systems:
        a, of_rows, of_cols, result = values[system], left[system], right[system], tiles[system]
        for row in share_rows(team, starts):
            place = np.uint64(starts[row]) * height * width
            for tile_row in range(down):
                top = tile_row * size
                for at in runs_of(starts, row):
                    for j in range(across * size):
                        factor = of_cols[np.uint32(cols[at]) * width + j]
                        for i in range(size):
                            value = a[(at * height + top + i) * width + j]
                            result[place] = of_rows[row * height + top + i] * value * factor
                            place += ONE


def tile_blocks(
    rows: Tensor, csr: Csr, values: Tensor, left: Tensor, right: Tensor, tile: int, dtype: torch.dtype
) -> Tensor:
    """The tiles follow one another, each by columns. A SIMD pack may read one number past the last."""
    tiles = new_result(values.new_empty(0, dtype=dtype), (len(values), values[0].numel() + 1))
    tiles[:, -1] = 0
    arguments = _sparse(csr, values), tuple(values.shape[2:]), *_sizes(tile), left.numpy(), right.numpy()
    _tile_blocks(len(values), tiles.shape[1], *arguments, tiles.numpy())
    return tiles
