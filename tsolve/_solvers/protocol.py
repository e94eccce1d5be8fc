"""The interface of everything that solves: Krylov methods, factorisations, preconditioners, triangular solves, other
libraries, and the solvers that wrap those.

    analyse(structure)    -> symbolic    once for a pattern, and kept with it
    setup(symbolic, A)    -> state       once for a set of values, on their device
    solve(state, problem) -> result      x and its status as tensors, without waiting for the device

A solver that does need the host says so in `capture_obstacle`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Counts, Mask, Reals, Residual, SmallSolve, Status, Sweeps
from .._operators.functions import LinearMap, identity
from .._operators.protocol import Operator, Symmetry
from .._sparse.indices import derived
from .._sparse.indices.structure import Structure
from .info import Record
from .repeat import Quick, Repeat
from .sharing import SHARING, shared_state

Task = tuple[int, int]
"""A system and one of its columns."""


class Listener(Protocol):
    """Is told the residuals of a run while it goes on."""

    every_step: bool
    """If false, it is told only what a method knows without an extra wait."""

    def note(self, iterations: Counts, estimate: Reals) -> None:
        """Each task's steps so far, and its residual's norm relative to the first."""


class Problem(NamedTuple):
    """Solve A x = b for (systems, columns, n) right-hand sides. It lives for one call of `solve`."""

    A: Any
    """An Operator, which is Aᴴ in an adjoint solve."""
    b: Tensor
    x0: Tensor | None = None
    role: str = "forward"
    """Or "adjoint", "tangent" or "preconditioner"."""
    is_vector: bool = False
    """Whether the user's b has no dimension for columns."""
    varies_params: bool = False
    """Whether x goes into a derivative with respect to A."""

    # Refinement sets the rest for the solver that it wraps. That solves with the scaled A, from x = 0.
    tolerance: Reals | float = 0.0
    """Relative to ‖b‖."""
    budget: Counts | int = 1
    """The most steps to take. It is zero for a task that needs none."""
    is_fixed_budget: bool = False
    is_hopeless: Callable[[Tensor], Mask] | None = None
    """Given an iterate, the tasks on which further steps are known to be wasted. It costs several products."""
    restarts: int = 0
    """How many times the solver has already run on these tasks."""
    unit: Reals | None = None
    """The factor by which each task's b exceeds the user's residual."""
    listener: Listener | None = None
    loop_state: Tensor | None = None
    """In a captured graph, the tolerances and budgets as the device has computed them."""

    @property
    def budgets(self) -> Counts:
        return np.broadcast_to(self.budget, self.b.shape[:2])


class Result(NamedTuple):
    x: Tensor
    status: Tensor
    """A table that starts with STATUS and ITERATIONS. It is on the device, unless the host computed it."""
    conclude: Callable[[Reals], "Result | None"] | None = None
    """The caller must pass the status to this once it has read it. It does whatever needs the host, such as further
    launches of a long run, and returns the final result if that differs. The final status is on the host."""
    record: Record | None = None
    explain: Callable[[Task], str] | None = None
    """Why a task failed, and what to try."""
    warning: str | None = None
    """What the user should know of the tasks that have ended at the rounding floor."""
    repeat: Repeat | None = None

    def then(self, review: Callable[[Tensor, Reals], "Result | None"]) -> "Result":
        """This result, with review(x, status) as a further step of its conclusion."""

        def conclude(status: Reals) -> Result | None:
            if self.conclude is None or (final := self.conclude(status)) is None:
                return review(self.x, status)
            return review(final.x, final.status.numpy()) or final

        return self._replace(conclude=conclude)


def table_of(*columns: Any) -> Tensor:
    """A status table on the host, from a (systems, columns) array for each of its columns."""
    return torch.from_numpy(np.array(columns, np.float64).transpose(1, 2, 0).copy())


def concluded(run: Result, A: Any) -> tuple[Tensor, Reals]:
    """The final x and status."""
    (status,) = A.reader.read(run.status)
    final = run.conclude and run.conclude(status)
    return (run.x, status) if final is None else (final.x, final.status.numpy())


def read_result(run: Result, A: Any, check: Callable[[Tensor], Residual]) -> tuple[Tensor, Reals, Residual, Reals]:
    """The final x and status, with check(x) and its norms. The check is queued first, so one wait serves for both."""
    residual = check(run.x)
    status, norms = A.reader.read(run.status, residual.norms)
    if run.conclude is None or (final := run.conclude(status)) is None:
        return run.x, status, residual, norms
    return read_result(final, A, check)


class Workload(NamedTuple):
    """The size of a solve, from which solvers estimate their times. Those are in nanoseconds, and need only be right to
    within a small factor."""

    rows: int
    entries: int
    """Of one system."""
    systems: int
    columns: int
    is_complex: bool
    on_cpu: bool
    solves: int = 1
    """Of that size, one after the other."""

    @property
    def work(self) -> int:
        """Of a product and its vector updates, for all tasks."""
        return self.systems * self.columns * (self.entries + 4 * self.rows) * (1 + self.is_complex)

    def product_time(self) -> float:
        work = self.work
        threads = max(1, min(torch.get_num_threads(), work // 12_000)) ** 0.75
        return 0.5 * work / threads if self.on_cpu else 3000 + work / 200


class LinearSolver(ABC):
    """An algorithm and its options. It holds no numbers, so one object can serve any matrix for any length of time."""

    name: str
    """As `info` reports it. The same string selects it in `solve`, unless it has a `usage` and no default `options`."""

    option_type: type | None = None
    options: Any = None
    """An instance of this type selects it too, and becomes its `options`."""

    usage = ""
    """How an error message spells such an instance."""

    requires = Symmetry.GENERAL
    is_iterative = False
    needs_entries = False
    needs_whole_matrix = False
    """If so, it takes no ShardedMatrix."""

    tests_symmetry = False
    """If its set-up does, the test is made while the matrix is packed."""

    takes_users_units = False
    """If so, it gets the matrix as it was given, and not equilibrated."""

    capture_obstacle: str | None = None
    """Why it needs the host between the start of its set-up and its result, if it does."""

    serves_adjoint = False
    """Whether one state serves A and Aᴴ. Any other is made for each, and is dropped with the packed matrix."""

    is_shared = False
    """Whether such a state is so costly that calls with equal values share it, as `sharing.py` describes."""

    is_worth_a_wait = False
    """Whether it is so costly that a call compares the values before it sets up, though that leaves a GPU idle."""

    has_orientation = True
    """Whether a state that is made from Aᴴ differs from one that is made from A."""

    shortcut: Callable[[Any, Tensor, Tensor, bool], Quick | None] | None = None
    """shortcut(form, values, b, adjoint) solves with the user's arrays as they are, which spares the host the views and
    objects of a set-up. If it returns None, the call starts again with `solve`."""

    def analyse(self, structure: Structure) -> Any:
        """What follows from the pattern and from `analysis_settings` alone. It must not refer to the structure."""
        return None

    def setup(self, symbolic: Any, A: Any) -> Any:
        return None

    @abstractmethod
    def solve(self, state: Any, problem: Problem) -> Result: ...

    @property
    def analysis_settings(self) -> Hashable:
        return None

    @property
    def state_key(self) -> Hashable:
        """Solvers with the same key share a state."""
        return type(self)

    def state_for(self, A: Any) -> Any:
        """Analyse and set up, unless that was done before."""
        if self.is_shared and SHARING in A.shared_states:
            return shared_state(self, A)
        states, key = A.shared_states if self.serves_adjoint else A.states, self.state_key
        if key not in states:
            states.setdefault(key, self.new_state(A))
        return states[key]

    def new_state(self, A: Any) -> Any:
        if self.capture_obstacle is not None:
            A.reader.confirm(self.capture_obstacle)
        symbolic = None
        if type(self).analyse is not LinearSolver.analyse:
            symbolic = derived.once(self.analyse, self._analysed(A), key=(type(self), self.analysis_settings))
        return self.setup(symbolic, A)

    def bytes_of(self, state: Any, structure: Structure) -> int:
        """The size of a shared state so far. One that has none is never dropped for the budget."""
        return 0

    def _analysed(self, A: Any) -> Structure:
        return A.structure

    def configured(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **attributes)
        return twin

    def check_fit(self, options: Any, A: Any, rows: int) -> None:  # noqa: B027 (most options fit any matrix)
        """Raise if such options do not fit this public matrix, of which the process holds that many rows."""

    def record_for(self, A: Any) -> Record:
        return Record(self.name)

    def as_small_solve(self, state: Any, problem: Problem) -> SmallSolve | None:
        """What `solve` has launched first for this problem, if the kernels can repeat that as one call."""
        return None

    def native_twin(self) -> "LinearSolver | None":
        """A solver of tsolve's own that detects an indefinite matrix, if this one needs a definite one and cannot."""
        return None

    def is_compiled(self, A: Any) -> bool:
        """Whether it runs as kernels that end by themselves on any b."""
        return False


class Rates(NamedTuple):
    """The time for each of these in a real factorisation and one solve. The entries are those of the factors."""

    call: float
    unknown: float
    entry: float
    multiply_add: float = 0
    step: float = 0
    """Of those that must follow each other."""
    scaling: float = 0
    """The speed grows with this power of the number of threads."""

    def time(self, workload: Workload, entries: float, multiply_adds: float = 0, steps: int = 0) -> float:
        """For that much in each system."""
        traffic, arithmetic = (1.7, 3.7) if workload.is_complex else (1, 1)
        traffic *= 1 + ((workload.columns + 1) * workload.solves - 2) / 16
        each = traffic * (self.unknown * workload.rows + self.entry * entries)
        work = workload.systems * (each + arithmetic * self.multiply_add * multiply_adds)
        return (self.call + self.step * steps) * (
            3 + workload.solves
        ) / 4 + work / torch.get_num_threads() ** self.scaling


class Factorisation(LinearSolver):
    """A solver that is exact but for rounding, so that it fails only on a singular matrix."""

    needs_entries = needs_whole_matrix = serves_adjoint = is_shared = is_worth_a_wait = True

    on_cpu: Rates
    on_gpu: Rates
    to_analyse: Rates

    admits_singular = False
    """Whether to factor a nearby matrix for a singular one. Refinement then converges if b is in the range."""

    is_shifted = False
    """Whether to do so for every matrix, by a shift that keeps b's rounding errors from swamping x."""

    is_last_resort = False
    """Whether to start with its most robust pivoting."""

    @property
    def state_key(self) -> Hashable:
        return type(self), self.is_shifted, self.is_last_resort

    def least_time(self, workload: Workload) -> float:
        """If there were hardly any fill."""
        return (self.on_cpu if workload.on_cpu else self.on_gpu).time(workload, 3 * workload.entries)

    def time_to_analyse(self, workload: Workload) -> float:
        """Which `time` may take on a new pattern."""
        return self.to_analyse.unknown * workload.rows + self.to_analyse.entry * workload.entries

    @abstractmethod
    def time(self, A: Any, workload: Workload, symmetry: Symmetry) -> float:
        """To factor and solve once. It is infinite if the factors would not fit in memory."""

    @abstractmethod
    def may_be_fastest(self, A: Any, workload: Workload) -> bool:
        """Whether it has enough of a chance against the best preconditioner to be worth an estimate."""

    def start(self, state: Any, columns: int) -> Callable[[Problem], Result] | None:
        """Have the device factor every system. Returns a `solve` for every task that needs no wait, if there is one."""
        return None

    def strengthen(self, state: Any, failed: Mask) -> bool:
        """Change to better pivots for these systems, and say whether there were any to change to."""
        return False

    def is_factored(self, state: Any) -> bool:
        """Whether the state has nonsingular factors of every system."""
        return False


class Advice(NamedTuple):
    """A preconditioner's offer to "auto"."""

    preconditioner: "Preconditioner"
    trial: int
    """The steps after which it has failed."""
    expected_time: float | None
    """Of its set-up, a solve and an adjoint solve. If that cannot be told, it competes with the factors as a plain
    method does, and `trial` is only the least that it gets."""


Compiled = tuple[Tensor | None, Sweeps | None]
"""A preconditioner as the compiled loops take it: an inverse diagonal, a list of sweeps, or neither."""


class Preconditioner(LinearSolver):
    """An approximate inverse M, whose solve is one application."""

    for_hermitian = False
    """Whether the method needs it Hermitian and positive definite. Then it also serves as its own adjoint."""

    may_round = False
    """Whether the method lets it be applied in single precision."""

    takes_internal_order = False
    """Whether a compiled loop with it runs in the pattern's internal order. Any sweeps are then for that order."""

    is_variable = False
    """Whether it may act differently each time, which only a flexible method allows for."""

    is_by_system = True
    """Whether each system of a batch has its own."""

    is_always_definite = False
    """If so, the blame for a failure is never put on it."""

    slowdown: float = 1
    """The time of a step with it, over that of a plain step."""

    advises_from: float = math.inf
    """The unknowns from which "auto" asks for `first_advice`."""

    @abstractmethod
    def as_map(self, state: Any, A: Any) -> LinearMap:
        """M, or Mᴴ if A is an adjoint."""

    def compiled(self, state: Any, A: Any) -> Compiled:
        """The same for the compiled loops, which ask only if it `is_compiled`."""
        raise NotImplementedError

    def solve(self, state: Any, problem: Problem) -> Result:
        x = self.as_map(state, problem.A)(problem.b)
        status = torch.where(x.isfinite().all(-1), Status.BUDGET_SPENT, Status.NON_FINITE).double()
        return Result(x, torch.stack((status, torch.ones_like(status)), -1))

    def label(self, state: Any) -> str | None:
        """What `info.preconditioner` says."""
        return self.name

    def supervise(self, state: Any, method: str, problem: Problem, run: Callable[[Problem], Result]) -> Result:
        """Every run of a method passes through here, so that a preconditioner can notice when it has gone stale."""
        return run(problem)

    def first_advice(self, A: Any, workload: Workload, method: Any) -> Advice | None:
        """An offer to serve this Krylov method from the start."""
        return None

    def second_advice(self, A: Any, workload: Workload, method: Any) -> "Preconditioner | None":
        """An offer to take over after the first attempt has failed."""
        return None


class Identity(Preconditioner):
    name, is_by_system, is_always_definite, takes_internal_order = "none", False, True, True

    def as_map(self, state: None, A: Operator) -> LinearMap:
        return identity

    def is_compiled(self, A: Operator) -> bool:
        return True

    def compiled(self, state: None, A: Operator) -> Compiled:
        return None, None

    def label(self, state: None) -> None:
        return None


IDENTITY = Identity()


def check_count(name: str, value: Any, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")


def default_iteration_limit(n: int) -> int:
    return max(1000, 10 * n)
