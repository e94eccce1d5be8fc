"""Teams of CPU threads. A task is an independent job, such as one right-hand side, and a team is the threads that share
it. A kernel is written once, for one member of a team, which may be a single thread."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ..numba_cache import cached
from ..numba_pipeline import KERNEL, SUBROUTINE
from .openmp import MEMBERS, available_threads, barrier, fork, thread_count, thread_number
from .simd import load, store

Array = NDArray[Any]

# Multiply-adds between two barriers below which a further thread costs more than it saves.
_WORK_PER_THREAD = 12_000

# A thread's reduction buffer: which set is current, then two sets of three terms, each as wide as any SIMD pack.
_TERM_WIDTH = 8
_BUFFER_WIDTH = 8 * _TERM_WIDTH

# Kernels allocate nothing, so reference counts, which threads would contend for, are off. Unless a
# function is "in order" the compiler may regroup its arithmetic, which lets it vectorise sums but could
# undo a scaling that guards against overflow. NaN and Inf always keep their meaning.
_OPTIONS = SUBROUTINE | {"error_model": "numpy"}
jit = numba.njit(fastmath={"contract", "reassoc"}, **_OPTIONS)
jit_in_order = numba.njit(fastmath={"contract"}, **_OPTIONS)
inline = numba.njit(fastmath={"contract", "reassoc"}, forceinline=True, **_OPTIONS)
inline_in_order = numba.njit(fastmath={"contract"}, forceinline=True, **_OPTIONS)

# A kernel is made from all these files, so their digest goes in the name under which it is cached.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.with_name("interface.py")]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

_stand_alone: list[Any] = []


class LaunchDescriptor(NamedTuple):
    """How one kernel call divides its tasks among threads. Every thread gets a copy, which lasts for that call."""

    threads: int
    tasks: int
    together: bool
    """Whether all threads work on each task in turn, or each on tasks of its own."""
    reduction_buffers: Array


class Team(NamedTuple):
    """One thread's view of the threads with which it shares its tasks."""

    rank: int
    size: int
    reduction_buffers: Array


def kernel(member: Callable[..., None]) -> Callable[..., None]:
    """Turn member(descriptor, *arguments) into launch(tasks, work_per_task, *arguments)."""
    return _launcher(jit(member))


def kernel_in_order(member: Callable[..., None]) -> Callable[..., None]:
    return _launcher(jit_in_order(member))


def stand_alone(function: Callable[..., Any], signature: Any) -> int:
    """The address of the function's machine code, for kernels to call. It is kept for the life of the process."""
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    options = _OPTIONS | KERNEL  # Numba cannot load a function from its cache without a wrapper for Python.
    _stand_alone.append(dispatcher := cached(numba.njit(fastmath={"contract"}, **options)(function)))
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature.args]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _launcher(member: Any) -> Callable[..., None]:
    name = member.__name__
    MEMBERS[name] = member

    def entry(threads: int, tasks: int, together: bool, buffers: Array, *args: Any) -> None:
        fork(name, threads, (LaunchDescriptor(threads, tasks, together, buffers),) + args)  # noqa: RUF005 (for Numba)

    entry.__qualname__ = f"{name}_{_DIGEST}"
    compiled = cached(numba.njit(nogil=True, **KERNEL)(entry))

    def launch(tasks: int, work_per_task: int, *arguments: Any) -> None:
        threads, together = 1, False
        if tasks * work_per_task >= 2 * _WORK_PER_THREAD:
            limit = available_threads()
            sharing = max(1, min(limit, work_per_task // _WORK_PER_THREAD))
            apart = min(limit, tasks, tasks * work_per_task // _WORK_PER_THREAD)
            together = tasks / sharing < -(-tasks // apart)  # Whichever finishes sooner.
            threads = sharing if together else apart
        compiled(threads, tasks, together, np.zeros((threads, _BUFFER_WIDTH)), *arguments)

    return launch


@jit
def join(launch: LaunchDescriptor) -> tuple[Team, range]:
    """This thread's team and that team's tasks. The runtime may grant fewer threads than were asked for."""
    rank, size = 0, 1
    if launch.threads > 1:
        rank, size = thread_number(), thread_count()
    if launch.together:
        return Team(rank, size, launch.reduction_buffers), range(0, launch.tasks, 1)
    return Team(0, 1, launch.reduction_buffers), range(rank, launch.tasks, size)


@jit
def share(team: Team, count: int) -> range:
    """This thread's part of range(count). Unsigned, which spares every access a test for a negative index."""
    return range(np.uint64(count * team.rank // team.size), np.uint64(count * (team.rank + 1) // team.size))


@jit
def place_at(starts: Array, part: int, parts: int) -> tuple[np.uint64, np.uint64]:
    """The row and the entry at which share number `part` begins, if rows plus entries are split into equal `parts`."""
    low, high = 0, starts.size - 1
    goal = starts[0] + (starts[high] - starts[0] + high) * part // parts
    while low < high:
        middle = (low + high + 1) // 2
        if starts[middle] + middle <= goal:
            low = middle
        else:
            high = middle - 1
    return np.uint64(low), np.uint64(goal - low)


@jit
def share_rows(team: Team, starts: Array) -> range:
    """This thread's whole rows, chosen to even out rows plus entries."""
    return range(place_at(starts, team.rank, team.size)[0], place_at(starts, team.rank + 1, team.size)[0])


@jit
def wait(team: Team) -> None:
    if team.size > 1:
        barrier()


@jit
def greatest(team: Team, value: float) -> float:
    """Wait for the team, and take the maximum over it. It alternates between the sets of terms as `total` does."""
    if team.size == 1:
        return value
    buffers = team.reduction_buffers
    buffers[team.rank, 0] = 3 - buffers[team.rank, 0]
    term = (1 + int(buffers[team.rank, 0])) * _TERM_WIDTH
    buffers[team.rank, term] = value
    barrier()
    for other in range(team.size):
        value = max(value, buffers[other, term])
    return value


@jit
def total(team: Team, a: Any, b: Any, c: Any) -> tuple[Any, Any, Any]:
    """Wait for the team, and sum three numbers or SIMD packs over it in the order of its ranks.

    Calls alternate between two sets of terms, so a fast thread cannot overwrite what a slow one still reads.
    """
    if team.size == 1:
        return a, b, c
    buffers = team.reduction_buffers
    buffers[team.rank, 0] = 3 - buffers[team.rank, 0]
    of_a = (1 + int(buffers[team.rank, 0])) * _TERM_WIDTH
    of_b, of_c, own = of_a + _TERM_WIDTH, of_a + 2 * _TERM_WIDTH, team.rank * _BUFFER_WIDTH
    store(buffers, own + of_a, a), store(buffers, own + of_b, b), store(buffers, own + of_c, c)
    barrier()
    a, b, c = load(buffers, of_a, a), load(buffers, of_b, b), load(buffers, of_c, c)
    for other in range(_BUFFER_WIDTH, team.size * _BUFFER_WIDTH, _BUFFER_WIDTH):
        a += load(buffers, other + of_a, a)
        b += load(buffers, other + of_b, b)
        c += load(buffers, other + of_c, c)
    return a, b, c
