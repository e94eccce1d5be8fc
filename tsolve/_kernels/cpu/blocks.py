"""Matrices of dense blocks. A kernel takes each size of a block as the length of a tuple, which makes it a compile-time
constant, and each system's values as one flat row."""

import math

import numpy as np
import torch
from torch import Tensor

from ..blocks import Lumping, ProductPattern, Relaxation
from ..indexing import Csr
from ..portable.blocks import unit_scales
from .memory import new_result
from .openmp import available_threads, thread_number
from .rows import ONE, runs_of
from .scalars import modulus, narrow, quotient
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
def _blocks_times(launch: LaunchDescriptor, matrix: Sparse, block: Size, x: Array, y: Array) -> None:
    (team, systems), (starts, cols, values), size = join(launch), matrix, np.uint64(len(block))
    for system in systems:
        a, source, result = values[system], x[system], y[system]
        for row in share_rows(team, starts):
            for i in range(size):
                total = narrow(a, 0)
                for at in runs_of(starts, row):
                    first, col, part = (at * size + i) * size, np.uint32(cols[at]) * size, narrow(a, 0)
                    for k in range(size):
                        part += a[first + k] * source[col + k]
                    total += part
                result[row * size + i] = total


def blocks_times(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty(len(x), (len(csr.starts) - 1) * values.shape[2])
    arguments = _sparse(csr, values), *_sizes(values.shape[2]), x.numpy(), y.numpy()
    _blocks_times(len(x), values[0].numel(), *arguments)
    return y


@kernel_in_order
def _relaxation(
    launch: LaunchDescriptor,
    matrix: Sparse,
    block: Size,
    unit_scales: Array,
    shift: int,
    damping: float,
    lumping: tuple[Array, Array],
    results: tuple[Array, Array, Array],
) -> None:
    """The arrays of `lumping` are empty if there is none."""
    (team, systems), (starts, cols, values), size = join(launch), matrix, np.uint64(len(block))
    places, lumps = lumping[0], len(block) == 1 and lumping[0].size > 0
    for system in systems:
        a, S, v, step = values[system], unit_scales[system], lumping[1][system], results[2][system]
        for row in share_rows(team, starts):
            node = row + np.uint64(shift)
            for i in range(size):
                whole, kept, lost, pivot = 0.0, 0.0, narrow(a, 0), np.uint64(0)
                for at in runs_of(starts, row):
                    col, part = np.uint64(cols[at]), 0.0
                    for k in range(size):
                        part += modulus(a[(at * size + i) * size + k]) * S[col * size + k]
                    whole += part
                    if col == node:
                        pivot = at
                    elif lumps:
                        kept += part if places[at] >= 0 else 0.0
                        lost += narrow(a, 0) if places[at] >= 0 else a[at] * v[col]
                d = whole / S[node * size + i]
                results[0][system, row * size + i] = math.sqrt(d)
                results[1][system, row * size + i] = quotient(1.0, math.sqrt(d))
                if damping == 0:
                    continue
                if lumps:
                    lost = quotient(lost, v[node])
                    lost = lost if math.isfinite(modulus(lost)) else narrow(a, 0)
                    d = kept / S[node] + modulus(a[pivot] + lost)
                weight = quotient(damping, d)
                for at in runs_of(starts, row):
                    place = np.int64(places[at]) if lumps else np.int64(at)
                    for k in range(size if place >= 0 else np.uint64(0)):
                        step[(np.uint64(place) * size + i) * size + k] = -weight * a[(at * size + i) * size + k]
                pivot = np.uint64(places[pivot]) if lumps else pivot
                step[(pivot * size + i) * size + i] += 1 - weight * lost


def relaxation(
    csr: Csr, values: Tensor, diagonal: Tensor, shift: int, damping: float, lumping: Lumping | None
) -> Relaxation:
    systems, blocks, size, _ = values.shape
    places, entries, vector = lumping or (csr.cols[:0], blocks, values.new_empty(systems, 0))
    roots, scales = values.new_empty(2, systems, (len(csr.starts) - 1) * size, dtype=torch.float64)
    step = new_result(values, (systems, entries if damping else 0, size, size))
    given = _sparse(csr, values), *_sizes(size), unit_scales(diagonal).numpy(), shift, damping
    results = roots.numpy(), scales.numpy(), step.flatten(1).numpy()
    _relaxation(systems, values[0].numel(), *given, (places.numpy(), vector.numpy()), results)
    return Relaxation(roots, scales, step if damping else None)


@kernel_in_order
def _multiply_blocks(
    launch: LaunchDescriptor, result: Sparse, left: Sparse, right: Sparse, sizes: tuple[Size, ...], accumulators: Array
) -> None:
    """Gustavson's algorithm. Each thread adds up in a dense row of blocks, which is zero before and after. A block's
    row is a SIMD pack."""
    team, systems = join(launch)
    height, inner, width = np.uint64(len(sizes[0])), np.uint64(len(sizes[1])), np.uint64(len(sizes[2]))
    sums, zero = accumulators[thread_number() if launch.threads > 1 else 0], zero_pack(accumulators, sizes[2])
    for system in systems:
        c, a, b = result[2][system], left[2][system], right[2][system]
        for row in share_rows(team, left[0]):
            for at in runs_of(left[0], row):
                for theirs in runs_of(right[0], np.uint64(left[1][at])):
                    col = np.uint32(right[1][theirs])
                    for i in range(height):
                        total = load(sums, (col * height + i) * width, zero)
                        for k in range(inner):
                            total += a[(at * height + i) * inner + k] * load(b, (theirs * inner + k) * width, zero)
                        store(sums, (col * height + i) * width, total)
            for at in runs_of(result[0], row):
                col = np.uint32(result[1][at])
                for i in range(height):
                    store(c, (at * height + i) * width, load(sums, (col * height + i) * width, zero))
                    store(sums, (col * height + i) * width, zero)


def multiply_blocks(c: ProductPattern, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    systems, _, height, inner = a_values.shape
    result = new_result(a_values, (systems, len(c.csr.cols), height, b_values.shape[3]))
    operands = _sparse(c.csr, result), _sparse(a, a_values), _sparse(b, b_values), _sizes(height, *b_values.shape[2:])
    work = a_values[0].numel() * (1 + b_values[0].numel() // (inner * len(b.starts)))
    accumulators = np.zeros((available_threads(), c.width * result.shape[2:].numel()), result.numpy().dtype)
    _multiply_blocks(systems, work, *operands, accumulators)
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
