"""Keep torch's OpenMP runtime usable in a forked child.

GNU's runtime leaves the child a record of the forking thread's workers, but not the workers, so the child's first
parallel operation waits for ever. OpenMP 5 can end those workers before the fork. Each process then starts its own
when it needs them.
"""

import ctypes
import os
import threading

import torch

from .internals import openmp_library

_OMP_PAUSE_SOFT = 1

_has_stale_workers = False


def _pause() -> bool:
    """Whether the runtime has ended the calling thread's workers."""
    pause = getattr(ctypes.CDLL(openmp_library()), "omp_pause_resource_all", None)
    return pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def _before_fork() -> None:
    global _has_stale_workers
    # A process with one thread may itself have inherited a record of workers, and would wait for them to end.
    _has_stale_workers = torch.get_num_threads() > 1 and not _pause()


def _in_child() -> None:
    if _has_stale_workers:
        torch.set_num_threads(1)
    elif torch.get_num_threads() > 1:
        # The first new thread to call torch replaces another of its pools, without a lock. Two workers would race.
        (first := threading.Thread(target=torch.get_num_threads)).start()
        first.join()


def register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_child=_in_child)
