"""Limit the threads of SciPy's OpenBLAS for a while.

It shares out even small blocks, and spins until every thread has answered. A sparse factorisation makes thousands of
such calls, so it takes ten times as long if anything else wants a core, as torch's own waiting threads do.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scipy.linalg import cython_blas


def _controls() -> tuple[Any, Any] | None:
    """None for another BLAS. A lookup searches the libraries that this one loaded, and SciPy's wheels add a prefix."""
    library = ctypes.CDLL(cython_blas.__file__)
    for prefix in ("scipy_openblas", "openblas"):
        if hasattr(library, f"{prefix}_set_num_threads"):
            return library[f"{prefix}_get_num_threads"], library[f"{prefix}_set_num_threads"]
    return None


_CONTROLS, _lock = _controls(), threading.Lock()

# The setting is the whole process's. While any limits apply, this holds the user's own and then those.
_limits: list[int] = []


def _lift_limits_in_child() -> None:
    """The threads that held them are gone."""
    if _limits and _CONTROLS is not None:
        _CONTROLS[1](_limits[0])
    _limits.clear()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lift_limits_in_child)


@contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    if _CONTROLS is None:
        yield
        return
    get_threads, set_threads = _CONTROLS
    with _lock:
        _limits.extend([limit] if _limits else [get_threads(), limit])
        set_threads(min(_limits))
    try:
        yield
    finally:
        with _lock:
            del _limits[_limits.index(limit, 1)]
            set_threads(min(_limits))
            if len(_limits) == 1:
                _limits.clear()
