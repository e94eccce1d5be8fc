"""Limit the threads of BLAS for a while.

OpenBLAS shares out even small blocks, and spins until every thread has answered. A sparse factorisation makes thousands
of such calls, so it takes ten times as long if anything else wants a core, as torch's own waiting threads do.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from scipy.linalg import cython_blas  # noqa: F401 (threadpoolctl finds only the libraries that are loaded)
from threadpoolctl import ThreadpoolController

_LIBRARIES, _lock = ThreadpoolController().select(user_api="blas").lib_controllers, threading.Lock()

# The setting is the whole process's, and several threads may factor at once. The least of their limits applies.
_limits: list[int] = []
_users_own: list[int] = []


def _apply_limits() -> None:
    for library, own in zip(_LIBRARIES, _users_own, strict=True):
        library.set_num_threads(min([own, *_limits]))


def _lift_limits_in_child() -> None:
    """The threads that held them are gone."""
    if _limits:
        _limits.clear()
        _apply_limits()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lift_limits_in_child)


@contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    with _lock:
        if not _limits:
            _users_own[:] = [library.num_threads for library in _LIBRARIES]
        _limits.append(limit)
        _apply_limits()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(limit)
            _apply_limits()
