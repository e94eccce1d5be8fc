"""From a call of the user's to a solver, and from its status to a result, a warning or an error.

A `Context` is a form with a solver. It keeps a `Setup` while the values stay the same. A `Request` is one call on a
context, which also makes the solves that the call's derivatives need.
"""

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._kernels import kernels_for
from .._kernels.interface import FIRST_FAILURE, STATUS, Reals, Status
from .._kernels.readback import Reader, WrongAssumption
from .._operators.protocol import Form, Operator
from .._operators.ranks import ALONE
from .._operators.stored import FIND_EQUILIBRATION, StoredForm
from .._sparse.errors import PrecisionWarning, SolveError
from .._sparse.operands import Fold
from .._torch.shortcuts import may_autocast
from .auto import Auto
from .info import Info, Record
from .krylov.method import Krylov
from .options import Options
from .protocol import LinearSolver, Problem, Result
from .refine import Refined
from .repeat import Quick, Repeat
from .sharing import SHARING, drop_waiting_states, shared_equilibration

T = TypeVar("T")

RAISE, WARN, REPORT, IGNORE = "raise", "warn", "report", "ignore"
"""What a request does about a failure. REPORT leaves it in the report, and warns only of one in a derivative."""

_MOST_REPEATS, _PLAIN = 4, {str, type(None)}

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


def solver_for(form: Form, options: Options) -> LinearSolver:
    """That of `solve`."""
    if (library := options.library) is not None:
        options.check_library(library, has_entries=form.has_entries)
        if form.device is not None:
            library.workplace(form.device)
    if isinstance(options.method, str) and options.method == "auto":
        return Auto(options)
    method = options.chosen_method()
    if isinstance(method, Krylov):
        method = method.with_preconditioner(options.chosen_preconditioner(has_entries=form.has_entries))
    return Refined(method, options)


class Setup:
    """All that is computed from one set of values: A and Aᴴ as operators, and the states of the solvers on them."""

    def __init__(
        self, form: Form, params: Sequence[Tensor], device: torch.device, sharing_key: Any, *, may_assume: bool
    ) -> None:
        self._form, self.params = form, params
        self.reader = Reader(device, form.memory, may_assume=may_assume and form.ranks is ALONE)
        self.operators: dict[bool, Operator] = {}
        self._shared_states: dict[Any, Any] = {}
        # Ranks must all set up or all not, and a captured graph must hold its own set-up.
        if sharing_key is not None and form.ranks is ALONE and not self.reader.is_capturing:
            self._shared_states = {SHARING: sharing_key, FIND_EQUILIBRATION: shared_equilibration}

    def operator(self, like: Tensor, *, adjoint: bool) -> Any:
        if (A := self.operators.get(adjoint)) is None:
            A = self._form.bind(self.params, like, self.reader, adjoint=adjoint)
            A.states, A.shared_states = {}, self._shared_states
            self.operators[adjoint] = A
        return A


class Context:
    """A form and its solver. It lives as long as a `Solver`, or else until the backward pass of one call."""

    def __init__(
        self,
        form: Form,
        solver: Callable[..., LinearSolver],
        options: Options,
        reusable: bool,
        guarded: bool,
        *settings: Any,
    ) -> None:
        """
        Args:
            solver: solver(form, options, *settings) makes it.
            reusable: whether it outlives one call and that call's derivatives, as a Solver's does.
            guarded: whether autograd sees to it that the params do not change in place. If not, the set-up is made from
                a copy, and each use compares the copy with the params.
        """
        self.form, self.options, self.solver = form, options, solver(form, options, *settings)
        self.reusable, self._guarded = reusable, guarded
        self._setup: Setup | None = None

    def new_setup(self, params: Sequence[Tensor], device: torch.device, *, may_assume: bool = False) -> Setup:
        key = None if self.reusable else self.options  # A Solver's factors are its own, and are never dropped.
        if self._guarded:
            return Setup(self.form, [param.detach() for param in params], device, key, may_assume=may_assume)
        with torch.inference_mode(False):  # A later solve may want a gradient.
            return Setup(self.form, [param.detach().clone() for param in params], device, key, may_assume=may_assume)

    def run(self, params: Sequence[Tensor], device: torch.device, work: Callable[[Setup], T]) -> T:
        """work(setup), with the kept set-up if the params are unchanged."""
        setup, ranks = self._setup, self.form.ranks
        is_stale = setup is None or not all(map(self._unchanged, setup.params, params))
        if (is_stale if ranks is ALONE else ranks.anywhere(is_stale)) or setup is None:
            self._setup = setup = None  # Free the old before making the new.
            self._setup = setup = self.new_setup(params, device, may_assume=not self.reusable)
        try:
            return work(setup)
        except WrongAssumption:
            self._setup = setup = None
        except (MemoryError, torch.OutOfMemoryError):
            if ranks is not ALONE or not drop_waiting_states():
                raise
            self._setup = setup = None
        self._setup = setup = self.new_setup(params, device)
        return work(setup)

    def release(self) -> None:
        """Free the set-up of a single call. It would be made again if it were needed after all."""
        if not self.reusable:
            self._setup = None

    def lend(self) -> Setup | None:
        return self._setup

    def adopt(self, setup: Setup | None) -> None:
        """That of an equal call. Like any other, it is used only if its params are unchanged."""
        self._setup = setup

    def _unchanged(self, old: Tensor, new: Tensor) -> bool:
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        return (self._guarded and _memory_of(old) == _memory_of(new)) or torch.equal(old, new)


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()


class CallSite:
    """The innermost line that is running outside tsolve and torch. A warning names it, even if it comes from the
    backward pass and from another thread."""

    def __init__(self) -> None:
        frame: FrameType = sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        self._file, self._line, self._scope = frame.f_code.co_filename, frame.f_lineno, frame.f_globals

    def warn(self, message: str, category: type[Warning]) -> None:
        module, seen = self._scope.get("__name__", "<string>"), self._scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, category, self._file, self._line, module, seen)


class Request:
    """One call of the user's. It lives as long as the autograd graph of that call's result."""

    def __init__(self, context: Context, fold: Fold, on_failure: str, *, may_have_adjoint: bool = True) -> None:
        self.context, self.form, self.fold, self._on_failure = context, context.form, fold, on_failure
        self.record, self._may_have_adjoint = Record(), may_have_adjoint
        self._fingerprint: Any = None
        self._shortcut: Any = None
        self._captured: tuple[Setup, Tensor] | None = None
        self._site = CallSite()

    def solve(
        self, role: str, adjoint: bool, varies_params: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """x in the shape of b, and the (copies, 3 · members, columns) report for `Info` if the request keeps one.

        `adjoint` says whether the matrix is Aᴴ, which it is not in the adjoint solve of a second derivative.
        """
        form, device = self.form, b.device
        key = None
        if role == "forward" and x0 is None:
            # A derivative takes a shortcut only if the forward solve did, since it must have the same method.
            repeat = form.memory.get(Repeat, {}).get(key := self._repeat_key(b))
            self._shortcut, self._shape = self.context.solver.shortcut or (repeat and repeat.run), b.shape
        if self._shortcut and b.shape == self._shape and b.numel() and not kernels_for(device).is_capturing(device):
            if (found := self._shortcut(form, params[0], b, adjoint)) is not None:
                return found[0], self._quick_report(found, role, adjoint, b) if self._on_failure == REPORT else None
            self._shortcut = None
        params = params if b.ndim == 3 else (params[0][None],)
        tasks, guess = form.to_tasks(b, role), None if x0 is None else form.to_tasks(x0, role)
        problem = Problem(None, tasks, guess, role, self.fold.columns is None, varies_params)
        if form.is_empty(tasks):
            history = torch.zeros(len(tasks), 1, tasks.shape[1], dtype=torch.float64, device="cpu")
            record = Record("none", history=history if self.context.options.history else None)
            status = torch.zeros(*tasks.shape[:2], 3, dtype=torch.float64, device="cpu")
            result = Result(torch.zeros_like(tasks), status, record=record)
        elif may_autocast():
            with torch.autocast(device.type, enabled=False):
                result = self._execute(problem, adjoint, params)
        else:
            result = self._execute(problem, adjoint, params)

        if key is not None and result.repeat is not None:
            form.memory[Repeat] = dict([*form.memory.get(Repeat, {}).items(), (key, result.repeat)][-_MOST_REPEATS:])
        x, report = form.from_tasks(result.x, b.shape).detach(), self._report(result, role, adjoint, b)
        if result.status.is_cpu and self._on_failure != IGNORE:  # In a captured graph it stays on the device.
            codes = result.status.numpy()[..., STATUS]
            if np.count_nonzero(codes) and codes.max() > Status.BUDGET_SPENT:
                self._complain(result, codes, role)
        return x, report

    def _repeat_key(self, b: Tensor) -> Hashable:
        context, options = self.context, self.context.options
        is_named = type(options.method) is str and type(options.preconditioner) in _PLAIN and options.nullspace is None
        if context.reusable or context.solver.shortcut or type(self.form) is not StoredForm or not is_named:
            return None
        return type(context.solver), b.shape, b.dtype, torch.get_num_threads(), *vars(options).values()

    def _quick_report(self, found: Quick, role: str, adjoint: bool, b: Tensor) -> Tensor | None:
        (x, rows, names), columns = found, 1 if b.ndim == 1 else b.shape[-1]
        table = torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, columns, 3)
        return self._report(Result(x, table, record=Record(*names)), role, adjoint, b)

    def release(self) -> None:
        self._captured = None
        self.context.release()

    @np.errstate(all="ignore")  # NaN and Inf are ordinary values here.
    def _execute(self, problem: Problem, adjoint: bool, params: Sequence[Tensor]) -> Result:
        context, device = self.context, problem.b.device
        if kernels_for(device).is_capturing(device):
            return self._capture(problem, adjoint, params)

        def work(setup: Setup) -> Result:
            if self._may_have_adjoint and not self.form.has_entries:
                if problem.role == "forward":
                    self._fingerprint = self.form.fingerprint(setup.params, problem.b)
                elif self._fingerprint is not None:
                    self._fingerprint.verify()
            A = setup.operator(problem.b, adjoint=adjoint)
            try:
                result = context.solver.solve(context.solver.state_for(A), Problem(A, *problem[1:]))
                if result.status.is_cpu and result.conclude is None:
                    return result
                (status,) = A.reader.read(result.status)
                return (result.conclude and result.conclude(status)) or result._replace(status=torch.from_numpy(status))
            finally:
                # A single call's backward pass has no use for the packed A.
                if not (context.reusable and self.form.has_entries):
                    setup.operators.pop(adjoint, None)

        return context.run(params, device, work)

    def _capture(self, problem: Problem, adjoint: bool, params: Sequence[Tensor]) -> Result:
        """The values change from one replay to the next, so the graph holds its own set-up, even for a `Solver`. It
        cannot raise, so a failure makes x NaN, and with it every derivative of that task."""
        known = self._captured
        if known is None or [param.shape for param in known[0].params] != [param.shape for param in params]:
            setup, earlier = self.context.new_setup(params, problem.b.device), None
        else:
            setup, earlier = known
        A, solver = setup.operator(problem.b, adjoint=adjoint), self.context.solver
        result = solver.solve(solver.state_for(A), problem._replace(A=A))
        setup.operators.clear()
        failed = result.status[..., STATUS, None] >= FIRST_FAILURE
        if earlier is not None:
            failed = failed | (earlier if earlier.shape == failed.shape else earlier.any())
        elif problem.role == "forward":
            self._captured = setup, failed
        return result._replace(x=result.x.masked_fill_(failed, torch.nan))

    def _report_of(self, result: Result) -> Tensor:
        """(systems, 3, columns), on x's device."""
        table, device = result.status.mT.contiguous(), result.x.device
        return kernels_for(device).upload(table.numpy(), device) if table.is_cpu else table

    def _record_of(self, result: Result, fold: Fold) -> Record:
        record = result.record
        assert record is not None
        record.backend = self.context.options.backend
        if record.history is not None:
            record.history = fold.unfold(record.history).to(result.x.device)
        return record

    def _report(self, result: Result, role: str, adjoint: bool, b: Tensor) -> Tensor | None:
        """Also fills in the Record."""
        if self._on_failure != REPORT:
            return None
        report, fold, members = self._report_of(result), self.fold.fitted(*result.status.shape[:2]), self.form.members
        if role == "forward":
            vars(self.record).update(vars(self._record_of(result, fold)))
        elif role == "adjoint" and adjoint:
            self.record.adjoint = Info(report, fold, self._record_of(result, fold))
        return report.view(len(b) if b.ndim == 3 else 1, 3 * members, report.shape[2]).detach()

    def _complain(self, result: Result, codes: Reals, role: str) -> None:
        is_silent = self._on_failure == REPORT and role == "forward"
        if len(failures := np.argwhere(codes >= FIRST_FAILURE)) and not is_silent:
            task, fold = (int(failures[0, 0]), int(failures[0, 1])), self.fold.fitted(*codes.shape)
            subject = "the solve failed" if role == "forward" else f"the {role} solve failed"
            subject += (place := fold.describe(*task)) and f" for {place}"
            if len(failures) > 1:
                subject += f" (and for {len(failures) - 1} more of the {codes.size} right-hand sides)"
            assert result.explain is not None
            with np.errstate(all="ignore"):
                message = f"{subject}: {result.explain(task)}."
            if self._on_failure == RAISE:
                info = Info(self._report_of(result), fold, self._record_of(result, fold))
                raise SolveError(message, fold.unfold(self.form.shown(result.x, role).mT), info)
            self._site.warn(message, RuntimeWarning)
        if result.warning is not None:
            self._site.warn(result.warning, PrecisionWarning)
