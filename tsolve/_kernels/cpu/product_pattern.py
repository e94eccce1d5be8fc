"""The pattern of a product of two, with sorted rows. SciPy's would run on one thread, and then need a sort."""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from ..indexing import Csr, expand_starts
from .openmp import available_threads, thread_number
from .rows import ONE, runs_of
from .team import Array, LaunchDescriptor, inline, join, kernel, share_rows

_BITS = np.uint64(64)


@inline
def _shell_sort(numbers: Array, count: int) -> None:
    gap = count // 8 * 3 + 1
    while gap:
        for last in range(gap, count):
            number, at = numbers[last], last
            while at >= gap and numbers[at - gap] > number:
                numbers[at], at = numbers[at - gap], at - gap
            numbers[at] = number
        gap = gap // 3 + (gap == 2)


@kernel
def _rows_of_product(
    launch: LaunchDescriptor, a: tuple[Array, Array], b: tuple[Array, Array], scratch: Array, starts: Array, cols: Array
) -> None:
    """A first pass, with `cols` empty, puts the length of row i in starts[i + 1]. The second fills in the columns.

    A row's columns are bits, in words that are zero before and after. Neighbours share words, so few are left to sort.
    """
    team, tasks = join(launch)
    thread = thread_number() if launch.threads > 1 else 0
    words, used, fills = scratch[thread, 0], scratch[thread, 1], cols.size > 0
    for _ in tasks:
        for row in share_rows(team, a[0]):
            count = 0
            for at in runs_of(a[0], row):
                for theirs in runs_of(b[0], np.uint64(a[1][at])):
                    col = np.uint64(b[1][theirs])
                    used[np.uint64(count)] = col // _BITS
                    count += words[col // _BITS] == 0
                    words[col // _BITS] |= ONE << col % _BITS
            _shell_sort(used, count if fills else 0)
            place = starts[row] if fills else 0
            for k in range(count):
                bits, words[used[k]] = words[used[k]], 0
                while bits:
                    if fills:
                        cols[place] = used[k] * _BITS + trailing_zeros(bits)
                    bits, place = bits & (bits - ONE), place + 1
            if not fills:
                starts[row + ONE] = place


def product_pattern(a: Csr, b: Csr, width: int) -> tuple[Tensor, Tensor]:
    scratch, starts = np.zeros((available_threads(), 2, width // 64 + 2), np.uint64), np.zeros(len(a.starts), np.int64)
    operands = tuple(each.numpy() for each in a), tuple(each.numpy() for each in b), scratch
    _rows_of_product(1, len(a.cols), *operands, starts, np.empty(0, np.int32))
    cols = np.empty(starts.cumsum(out=starts)[-1], np.int32)
    _rows_of_product(1, len(a.cols), *operands, starts, cols)
    return expand_starts(torch.from_numpy(starts), len(cols)), torch.from_numpy(cols)
