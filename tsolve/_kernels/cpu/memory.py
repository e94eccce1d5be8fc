"""Memory for results and work vectors."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .team import Array

CACHE_LINE = 64

_WORTH_HUGE_PAGES = 2**22

_advise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def new_result(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Touching a large result's pages for the first time can cost more than computing it. So ask for huge ones, as
    NumPy does. It is only advice, and a refusal changes nothing."""
    result = like.new_empty(shape)
    if _advise is not None and result.nbytes >= _WORTH_HUGE_PAGES:
        skipped = -result.data_ptr() % mmap.PAGESIZE
        length = (result.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _advise(ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return result


class Arena:
    """One allocation for a solve, cut into arrays that start on cache lines. NumPy aligns only to 16 bytes, so a wide
    SIMD pack would span two lines. Also, malloc keeps one large block for the next call, whereas it returns several
    smaller ones to the system, and their pages then fault again."""

    def __init__(self, size: int, arrays: int) -> None:
        self._free = np.empty(size + arrays * CACHE_LINE, np.uint8)

    def take(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        first = -self._free.ctypes.data % CACHE_LINE
        last = first + math.prod(shape) * dtype.itemsize
        array, self._free = self._free[first:last], self._free[last:]
        return array.view(dtype).reshape(shape)
