"""A thread that makes factors and later drops them.

SuperLU and the ordering cannot be interrupted, so the caller only waits for this thread, and hears Ctrl-C. And SciPy
leaks factors that one thread made and another frees, which autograd's worker threads would otherwise do.
"""

import atexit
import ctypes
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.1

_thread_state_address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))

# Threads that are inside a job. At exit, those are the ones whose caller was interrupted.
_busy: set[threading.Thread] = set()


class _Job:
    def __init__(self, work: Callable[[threading.Event], None]) -> None:
        self.finished, self.cancelled = threading.Event(), threading.Event()
        self.errors: list[Exception] = []
        self._work = [work]

    def run(self) -> None:
        _busy.add(threading.current_thread())
        try:
            self._work.pop()(self.cancelled)  # Popped, so that an idle thread keeps nothing of its owner alive.
        except Exception as error:  # Raised again in the caller's thread.
            self.errors.append(error)
        _busy.discard(threading.current_thread())
        self.finished.set()


def _serve(jobs: "queue.SimpleQueue[_Job | None]", kept: dict[int, Any]) -> None:
    # SciPy lists SuperLU's memory in this thread's state. If exit or a fork destroys that list while it has entries,
    # it raises inside the interpreter's own clean-up. A reference from this frame keeps it alive instead.
    _thread_state = ctypes.cast(_thread_state_address(), ctypes.py_object).value
    while (job := jobs.get()) is not None:
        job.run()
    kept.clear()


class WorkerThread:
    """It starts on first use, and ends when this object is dropped."""

    def __init__(self) -> None:
        self.kept: dict[int, Any] = {}
        """Emptied by the thread once this object is gone."""
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[threading.Event], None]) -> None:
        """Call work(cancelled) in the thread. The event is set if the caller stops waiting."""
        if self._thread is None or not self._thread.is_alive():  # A forked child has lost it.
            self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=(self._jobs, self.kept), daemon=True)
            self._thread.start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        self._jobs.put(job := _Job(work))
        try:
            while not job.finished.wait(_SIGNAL_POLL_SECONDS):
                pass
        finally:
            job.cancelled.set()
        if job.errors:
            raise job.errors.pop()


def interruptibly(work: Callable[[threading.Event], T]) -> T:
    """work(cancelled), in a thread of its own."""
    results: list[T] = []
    WorkerThread().run(lambda cancelled: results.append(work(cancelled)))
    return results[0]


def stop_if(cancelled: threading.Event) -> None:
    """End a job that nobody waits for."""
    if cancelled.is_set():
        raise InterruptedError


@atexit.register
def _leave_safely() -> None:
    """BLAS frees its buffers when the process exits, which crashes a factorisation that is still running."""
    running = [thread for thread in tuple(_busy) if thread.is_alive()]
    if running and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        # Once Python has finished its own clean-up, leave with the same status and skip the libraries'.
        libc.on_exit(libc._exit, None)
        return
    for thread in running:
        while thread in _busy:
            thread.join(_SIGNAL_POLL_SECONDS)
