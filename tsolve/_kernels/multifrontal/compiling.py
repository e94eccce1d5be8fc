"""How these kernels are compiled. They allocate nothing, which saves reference counts and much of the compile time."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

from ..numba_cache import cached
from ..numba_pipeline import GRAPH_KERNEL, SUBROUTINE

NONE = -1
"""In place of an index."""

variable: Callable[[int], int] = cast(Any, np.int64)
"""For a constant argument, since Numba would compile a function again for each literal that it is called with."""

OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}

jit = numba.njit(**SUBROUTINE, **OPTIONS)
inline = numba.njit(forceinline=True, **SUBROUTINE, **OPTIONS)


def digest_for(function: Callable[..., Any]) -> str:
    """A kernel is made from the files of its folder and of this one, so these go in the name that it is cached by."""
    folders = Path(function.__code__.co_filename).parent, Path(__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the analysis that Python calls."""
    function.__qualname__ = f"{function.__name__}_{digest_for(function)}"
    return cached(numba.njit(nogil=True, **GRAPH_KERNEL, **OPTIONS)(function))
