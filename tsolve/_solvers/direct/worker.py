"""Threads that make factors and later drop them.

SuperLU and the ordering cannot be interrupted, so the caller only waits for such a thread, and hears Ctrl-C. And SciPy
leaks factors that one thread made and another frees, which autograd's worker threads would otherwise do.
"""

import atexit
import ctypes
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SIGNAL_POLL_SECONDS = 0.1

# Starting a thread takes a tenth of a small solve's time, so one waits this long for the next step of a loop.
_LINGER_SECONDS = 0.02

_thread_state_address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))

# Threads that are inside a job. At exit, those are the ones whose caller was interrupted.
_busy: set[threading.Thread] = set()


class _Job:
    def __init__(self, work: Callable[[threading.Event], None], pending: "set[_Job]") -> None:
        self.finished, self.cancelled = threading.Event(), threading.Event()
        self.errors: list[Exception] = []
        self._work, self._pending = [work], pending
        pending.add(self)

    def run(self) -> None:
        _busy.add(threading.current_thread())
        try:
            self._work.pop()(self.cancelled)  # Popped, so that an idle thread keeps nothing of its owner alive.
        except Exception as error:
            if not self.cancelled.is_set():  # The caller raises it again. Its traceback keeps the owner alive.
                self.errors.append(error)
        _busy.discard(threading.current_thread())
        self._pending.discard(self)
        self.finished.set()


_Calls = queue.SimpleQueue[tuple[Callable[[], None], "_Thread"] | None]
"""Each call keeps its thread's object alive. None ends the thread."""


def _serve(calls: _Calls) -> None:
    # SciPy lists SuperLU's memory in this thread's state. If exit or a fork destroys that list while it has entries,
    # it raises inside the interpreter's own clean-up. A reference from this frame keeps it alive instead.
    _thread_state = ctypes.cast(_thread_state_address(), ctypes.py_object).value
    torch.get_num_threads()  # A thread's first call fixes its own count.
    latest = calls.get()
    while latest is not None:
        latest[0]()
        try:
            latest = calls.get(timeout=_LINGER_SECONDS)
        except queue.Empty:
            del latest
            latest = calls.get()


class _Thread:
    """It makes calls in their order, and ends soon after this object is dropped."""

    def __init__(self) -> None:
        self.pending: set[_Job] = set()
        self._calls: _Calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._calls,), daemon=True)
        self._torch_threads = torch.get_num_threads()
        self._thread.start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put((call, self))

    @property
    def is_alive(self) -> bool:
        """A forked child has lost it."""
        return self._thread.is_alive()

    @property
    def is_available(self) -> bool:
        """A running thread does not follow `torch.set_num_threads`, and the count can change the bits of a factor."""
        return self.is_alive and not self.pending and self._torch_threads == torch.get_num_threads()


_threads: "weakref.WeakSet[_Thread]" = weakref.WeakSet()
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Worker:
    """Runs all its jobs in one thread. On first use it takes an idle one, and starts one only if all are busy."""

    def __init__(self) -> None:
        self.kept: dict[int, Any] = {}
        """Emptied by the thread once this object is gone."""
        self._thread: _Thread | None = None

    def run(self, work: Callable[[threading.Event], None]) -> None:
        """Call work(cancelled) in the thread. The event is set if the caller stops waiting."""
        with _lock:
            if self._thread is None or not self._thread.is_alive:
                self._thread = next((thread for thread in _threads if thread.is_available), None) or _Thread()
                _threads.add(self._thread)
                weakref.finalize(self, self._thread.post, self.kept.clear).atexit = False
            self._thread.post((job := _Job(work, self._thread.pending)).run)
        try:
            while not job.finished.wait(_SIGNAL_POLL_SECONDS):
                pass
        finally:
            job.cancelled.set()
        if job.errors:
            raise job.errors.pop()


def interruptibly(work: Callable[[threading.Event], T]) -> T:
    """work(cancelled), in another thread."""
    results: list[T] = []
    Worker().run(lambda cancelled: results.append(work(cancelled)))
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
