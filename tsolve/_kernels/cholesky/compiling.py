"""How these kernels are compiled. They allocate nothing, which saves reference counts and much of the compile time."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numpy.typing import NDArray

from ..numba_cache import cached

Array = NDArray[Any]

NONE = -1
"""In place of an index."""

_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "no_cfunc_wrapper": True}

# A kernel is made from all these files, so their digest goes in the name under which it is cached.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that Python calls."""
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    return cached(numba.njit(nogil=True, **_OPTIONS)(function))
