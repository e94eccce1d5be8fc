"""Keep BLAS to one thread for a while, since each of tsolve's own threads makes its own calls.

OpenBLAS shares out even small blocks, and spins until every thread has answered. A sparse factorisation makes thousands
of such calls, so it would take ten times as long if anything else wanted a core.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from scipy.linalg import cython_blas  # noqa: F401 (threadpoolctl finds only the libraries that are loaded)
from threadpoolctl import ThreadpoolController

_LIBRARIES, _lock = ThreadpoolController().select(user_api="blas").lib_controllers, threading.Lock()

# The setting is the whole process's, and several threads may factor at once. The last to finish restores it.
_holders = 0
_users_own: list[int] = []


def _set_threads(counts: list[int]) -> None:
    for library, count in zip(_LIBRARIES, counts, strict=True):
        library.set_num_threads(count)
        # From threadpoolctl 3.8 on, the thread that has set OpenBLAS's count is the only one that may until it lets go.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


def _restore_in_child() -> None:
    """The threads that held the limit are gone."""
    global _holders
    if _holders:
        _holders = 0
        _set_threads(_users_own)
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_restore_in_child)


@contextmanager
def one_blas_thread() -> Iterator[bool]:
    """Yields whether it worked, which it does not while another thread of the user's holds a limit of its own."""
    global _holders
    with _lock:
        if not _holders:
            _users_own[:] = [library.num_threads for library in _LIBRARIES]
            _set_threads([1] * len(_LIBRARIES))
        _holders += 1
    try:
        yield all(library.num_threads == 1 for library in _LIBRARIES)
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _set_threads(_users_own)
