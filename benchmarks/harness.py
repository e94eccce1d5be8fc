"""A race: several libraries do the same work in turns, and each is timed, weighed and checked."""

import gc
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .peaks import peak_bytes
from .problems import Problem
from .results import TIMES, Results
from .timing import now, summary

_ROUNDS, _MOST_CALLS_A_TURN = 3, 50

Work = Callable[[], Tensor]


class Pass(NamedTuple):
    forward: Work
    backward: Callable[[Tensor], object] | None = None
    """Given what `forward` has just returned, it finds the gradients for the matrix and the dense operand."""
    remark: Callable[[], str] = str
    calls_to_settle: int = 0
    """After the first, for work that learns from its earlier calls. They are not timed."""


Entrant = Callable[[], Pass | Work]
"""Does the untimed preparation, such as converting the matrix to the library's format."""


class Unsupported(Exception):
    """The library has no such format or operation."""


class Variant(NamedTuple):
    layout: str = "CSR"
    index: torch.dtype = torch.int32
    dtype: torch.dtype = torch.float64

    @property
    def words(self) -> dict[str, str]:
        return {name: str(value).removeprefix("torch.") for name, value in self._asdict().items()}


def variants(problem: Problem) -> Iterator[Variant]:
    dtypes = (torch.complex64, torch.complex128) if problem.values.is_complex() else (torch.float32, torch.float64)
    return itertools.starmap(Variant, itertools.product(("COO", "CSR"), (torch.int32, torch.int64), dtypes))


def differentiated(
    function: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, dense: Tensor, upstream: Tensor
) -> Pass:
    inputs = matrix.detach().requires_grad_(), dense.detach().requires_grad_()
    return Pass(lambda: function(*inputs), lambda y: torch.autograd.grad(y, inputs, upstream))


def distance_from(reference: Tensor) -> Callable[[Tensor], float]:
    wide = reference.to(torch.promote_types(reference.dtype, torch.float32))
    return lambda result: float((result.reshape(wide.shape) - wide).norm() / wide.norm())


@dataclass
class _Runner:
    work: Pass
    times: list[tuple[float, float]] = field(default_factory=list)

    def call(self) -> Tensor:
        start, result, middle = now(), self.work.forward(), now()
        if self.work.backward is not None:
            self.work.backward(result)
        self.times.append((middle - start, 0 if self.work.backward is None else now() - middle))
        return result.detach()

    def take_turn(self, allowance: float) -> None:
        """Quick work is timed as a loop would meet it. For a while after a library that left the host idle, caches are
        cold and threads are slow to wake, which would count against whichever comes next."""
        kept, one, turn = len(self.times), sum(self.times[-1]), allowance / _ROUNDS
        if one > turn:
            if sum(map(sum, self.times)) < allowance:
                self.call()
            return
        while sum(map(sum, self.times[kept:])) < min(turn / 4, 0.05):
            self.call()
        del self.times[kept:]
        for _ in range(min(_MOST_CALLS_A_TURN, math.ceil(0.75 * turn / one))):
            self.call()


def _status_of(error: Exception) -> str:
    message = next(iter(str(error).strip().splitlines()), "")[:100]
    if isinstance(error, Unsupported):
        return f"unsupported: {message}"
    if isinstance(error, ImportError):
        return f"not installed: {error.name}"
    signs = "out of memory", "outofmemory", "memoryerror", "allocate memory", "resource_exhausted", "bad_alloc"
    is_memory = any(sign in f"{type(error).__name__} {error}".lower() for sign in signs)
    return "out of memory" if is_memory else f"error: {type(error).__name__}: {message}"


@dataclass(frozen=True)
class Bench:
    """What a suite is given."""

    suite: str
    device: str
    matrix_name: str
    matrix: Problem
    folder: Path | None
    only: Sequence[str]
    without: Sequence[str]
    seconds: float
    results: Results

    def wants(self, case: str, variant: Variant | None = None) -> bool:
        return all(word in _heading(case, variant) for word in self.only)

    def record(self, case: str, library: str, **figures: object) -> None:
        """For what is not a race."""
        self.results.add(suite=self.suite, case=case, library=library, status="ok", **figures)
        print(f"{case}: {library}:", *(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)

    def race(
        self,
        case: str,
        entrants: Mapping[str, Entrant],
        variant: Variant | None = None,
        *,
        error: Callable[[Tensor], float] | None = None,
        divided_by: int = 1,
    ) -> dict[str, float]:
        """Returns the median seconds of those that ran. `error` is by default the distance from the first's result, and
        `divided_by` is the steps or calls that the work consists of, if the time of one is wanted."""
        if not self.wants(case, variant):
            return {}
        print(f"\n{_heading(case, variant)}\n{_COLUMN_HEADS}", flush=True)
        rows = {name: {} for name in entrants if not any(word in name for word in self.without)}
        runners: dict[str, _Runner] = {}
        for name, row in rows.items():
            try:
                runners[name], error = self._warmed_up(name, entrants[name], row, error)
            except Exception as failure:  # A library that is missing or fails is a result too.
                row["status"] = _status_of(failure)
            self._free_memory()
        for _, (name, runner) in itertools.product(range(_ROUNDS), runners.items()):
            try:
                if "status" not in rows[name]:
                    runner.take_turn(self.seconds)
            except Exception as failure:
                rows[name]["status"] = _status_of(failure)

        for name, row in rows.items():
            if row.setdefault("status", "ok") == "ok":
                row |= _figures(runners[name], divided_by)
            self.results.add(suite=self.suite, case=case, library=name, **(variant.words if variant else {}), **row)
            print(_line(name, row, next(iter(rows.values()))), flush=True)
        finished = {name: row for name, row in rows.items() if row["status"] == "ok"}
        return {name: (row["forward_ms"] + row.get("backward_ms", 0)) / 1e3 for name, row in finished.items()}

    def _warmed_up(
        self, name: str, prepare: Entrant, row: dict, error: Callable[[Tensor], float] | None
    ) -> tuple[_Runner, Callable[[Tensor], float]]:
        """The first call gives the error, and the second the memory."""
        runner = _Runner(work if isinstance(work := prepare(), Pass) else Pass(work))
        result = runner.call()
        error = error or distance_from(result)
        row |= {"first_call_ms": 1e3 * sum(runner.times.pop()), "error": error(result)}
        del result
        for _ in range(runner.work.calls_to_settle):
            runner.call()
        runner.times.clear()
        row["peak_mb"] = peak_bytes(runner.call, self.device, name) / 1e6
        return runner, error

    def _free_memory(self) -> None:
        """torch's cache must not keep a dense matrix's memory from a library with an allocator of its own."""
        if self.device == "cuda" and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
            gc.collect()
            torch.cuda.empty_cache()


def _heading(case: str, variant: Variant | None) -> str:
    return ", ".join([case, *(variant.words.values() if variant else ())])


def _figures(runner: _Runner, divided_by: int) -> dict[str, object]:
    """The call whose memory was watched counts only if it is the only one."""
    times = runner.times[1:] or runner.times
    phases = list(zip(*times, strict=True))[: 1 if runner.work.backward is None else 2]
    figures = (1e3 * figure / divided_by for phase in phases for figure in summary(phase))
    counts = {"calls": len(times), "divided_by": divided_by, "remark": runner.work.remark()}
    return dict(zip(TIMES, figures, strict=False)) | counts


_COLUMN_HEADS = f"  {'':34}{'forward ms':>20}{'backward ms':>20}{'first ms':>10}{'peak MB':>9}{'error':>9}"


def _line(name: str, row: dict, first: dict) -> str:
    if row["status"] != "ok":
        return f"  {name:34}{row['status']}"
    times = "".join(
        f"{row[key]:11.4f}{row[key] / first.get(key, math.nan):8.2f}×" if key in row else " " * 20
        for key in ("forward_ms", "backward_ms")
    )
    rest = f"{row['first_call_ms']:10.1f}{row['peak_mb']:9.0f}{row['error']:9.1e}  {row['remark']}"
    return f"  {name:34}{times}{rest}".rstrip()
