"""The user's options: their checks, and the solvers that they select from the registry."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._operators.protocol import SquareOperator
from .._sparse.backends import NATIVE, Library, check_name, library_named
from .._sparse.operands import is_single
from .._torch.compile import Expression, constant, later, now
from . import registry
from .external import methods_of
from .nullspace import checked_nullspace, later_nullspace
from .protocol import IDENTITY, Factorisation, LinearSolver, Preconditioner, check_count

S = TypeVar("S", bound=LinearSolver)


def check_tolerance(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, np.floating, np.integer)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def _has_a_name(solver: LinearSolver) -> bool:
    return not solver.usage or solver.options is not None


def _selected(choice: Any, solvers: Sequence[S]) -> S | None:
    for solver in solvers:
        if isinstance(choice, str):
            if choice == solver.name and _has_a_name(solver):
                return solver
        elif solver.option_type is not None and _is_instance(choice, solver.option_type):
            return solver
    return None


def _is_instance(choice: Any, kind: Any) -> bool:
    return callable(choice) if kind is Callable else isinstance(choice, kind)


def _choices(solvers: Sequence[LinearSolver], *others: str) -> str:
    names = [repr(solver.name) for solver in solvers if _has_a_name(solver)]
    *most, last = "'auto'", *names, *others, *(solver.usage for solver in solvers if solver.usage)
    return f"{', '.join(most)} or {last}"


def _checked(option: str, choice: Any, solvers: Sequence[S], *others: str) -> S:
    if isinstance(choice, type):
        raise TypeError(f"{option} must be an instance, made by calling the class, not the class {choice.__name__}")
    if (solver := _selected(choice, solvers)) is None:
        error = ValueError if isinstance(choice, str) else TypeError
        raise error(f"unknown {option} {choice!r}: choose from {_choices(solvers, *others)}")
    return solver


def _in_words(option: str, choice: Any) -> str:
    if isinstance(choice, str):
        return f"{option}={choice!r}"
    return f"{'callable' if callable(choice) else type(choice).__name__} {option}"


def _with_article(option: str, choice: Any) -> str:
    return f"{'' if isinstance(choice, str) else 'a '}{_in_words(option, choice)}"


def is_users_own(choice: Any) -> bool:
    """Whether it is a function or a Solver, which a compiled graph can only refer to, and not plain data."""
    is_data = choice is None or isinstance(choice, str) or hasattr(choice, "__dataclass_fields__")
    return callable(choice) or not is_data


def _later(choice: Any, solvers: Sequence[LinearSolver]) -> Any:
    from .._torch.dynamo import by_identity

    if is_users_own(choice):
        return by_identity(choice)
    if choice is None or isinstance(choice, str):
        return choice
    kind: Any = _checked("option", choice, solvers).option_type  # A subclass may have no name to be found by.
    fields = [getattr(choice, name) for name in kind.__dataclass_fields__]
    return later(kind, *[now(constant, field) if isinstance(field, Tensor) else field for field in fields])


@functools.cache
def _offered(methods: Sequence[LinearSolver], library: Library | None) -> dict[str, LinearSolver]:
    native = {method.name: method for method in methods if _has_a_name(method)}
    return native if library is None else methods_of(library, native)


@dataclass
class Options:
    """The keyword arguments of one call, or of a `Solver`. A stored Solver holds these fields by name."""

    method: Any = "auto"
    preconditioner: Any = "auto"
    rtol: float | None = None
    atol: float = 0.0
    max_iterations: int | None = None
    backend: str = NATIVE
    history: bool = False
    progress: bool = False
    nullspace: Any = None

    def check(self, *, has_entries: bool = True, is_sharded: bool = False) -> list[tuple[LinearSolver, Any]]:
        """All but what depends on another library, which a graph cannot ask while it is traced. Returns each option
        that is an object, after the solver that it selects."""
        if self.backend != NATIVE:
            check_name(self.backend)
        chosen: list[tuple[str, Any, LinearSolver]] = []
        if not (isinstance(self.method, str) and (self.method == "auto" or self.backend != NATIVE)):
            chosen.append(("method", self.method, _checked("method", self.method, registry.METHODS)))
        elif self.method != "auto" and (native := _selected(self.method, registry.METHODS)) is not None:
            chosen.append(("method", self.method, native))
        if self.has_preconditioner:
            selected = _checked("preconditioner", self.preconditioner, registry.PRECONDITIONERS, "None")
            chosen.append(("preconditioner", self.preconditioner, selected))
        if self.rtol is not None:
            check_tolerance("rtol", self.rtol)
        check_tolerance("atol", self.atol)
        if self.max_iterations is not None:
            check_count("max_iterations", self.max_iterations, 0)
        for option, value in (("history", self.history), ("progress", self.progress)):
            if not isinstance(value, (bool, np.bool_)):
                raise TypeError(f"{option} must be True or False, got {value!r}")
            if value and self.backend != NATIVE:
                raise ValueError(
                    f"backend={self.backend!r} does not report its residuals, so it takes no {option}=True"
                )
        if is_sharded and self.backend != NATIVE:
            raise ValueError(f"backend={self.backend!r} runs in one process, so it takes no ShardedMatrix")
        for option, choice, solver in chosen:
            self._check_use(option, choice, solver, has_entries, is_sharded)
        return [(solver, choice) for _, choice, solver in chosen if not isinstance(choice, str)]

    def _check_use(self, option: str, choice: Any, solver: LinearSolver, has_entries: bool, is_sharded: bool) -> None:
        if option == "method" and not solver.is_iterative and self.asks_to_iterate:
            refused = "preconditioner" if self.has_preconditioner else "max_iterations"
            raise ValueError(f"{_with_article(option, choice)} takes no {refused}")
        if solver.needs_entries and not has_entries:
            raise ValueError(f"{_in_words(option, choice)} needs the matrix's entries, and a LinearOperator has none")
        if solver.needs_whole_matrix and is_sharded:
            if option == "preconditioner":
                raise ValueError("a ShardedMatrix takes only the built-in preconditioners, not a callable one")
            others = _choices([method for method in registry.METHODS if not method.needs_whole_matrix])
            raise ValueError(f"{_with_article(option, choice)} needs the whole matrix: choose from {others}")

    def check_library(self, library: Library, *, has_entries: bool) -> None:
        if callable(self.method):
            raise ValueError(f"a callable method does the solve itself, so {library} would have no effect")
        if (name := self._method_name) not in (offered := ("auto", *library.backend.methods)):
            raise ValueError(f"{library} has no method {name!r}: choose from {', '.join(map(repr, offered))}")
        if not library.backend.takes_functions:
            if not has_entries:
                raise ValueError(f"{library} cannot call a torch function, so it takes no LinearOperator")
            if self.has_preconditioner and self.preconditioner != (diagonal := registry.DEFAULT_PRECONDITIONER.name):
                name = _in_words("preconditioner", self.preconditioner)
                raise ValueError(f"{library} takes no {name}: choose from 'auto', {diagonal!r} or None")

    def later(self) -> Expression:
        """These options, when a compiled graph runs."""
        rest = self.rtol, self.atol, self.max_iterations, self.backend, self.history, self.progress
        chosen = _later(self.method, registry.METHODS), _later(self.preconditioner, registry.PRECONDITIONERS)
        return later(Options, *chosen, *rest, later_nullspace(self.nullspace))

    @property
    def library(self) -> Library | None:
        return None if self.backend == NATIVE else library_named(self.backend)

    @property
    def offered(self) -> dict[str, LinearSolver]:
        """The back end's methods, by name."""
        return _offered(registry.METHODS, self.library)

    @property
    def native(self) -> dict[str, LinearSolver]:
        return _offered(registry.METHODS, None)

    @property
    def _method_name(self) -> str:
        return self.method if isinstance(self.method, str) else _checked("method", self.method, registry.METHODS).name

    def chosen_method(self) -> LinearSolver:
        if isinstance(self.method, str):
            return self.offered[self.method]
        solver = _checked("method", self.method, registry.METHODS)
        return self.offered.get(solver.name, solver).configured(options=self.method)

    def chosen_preconditioner(self, *, has_entries: bool) -> Preconditioner:
        if not self.has_preconditioner:
            return registry.DEFAULT_PRECONDITIONER if has_entries and self.preconditioner is not None else IDENTITY
        solver = _checked("preconditioner", self.preconditioner, registry.PRECONDITIONERS)
        return solver if isinstance(self.preconditioner, str) else solver.configured(options=self.preconditioner)

    def factorisation(self, *, native: bool = False) -> Factorisation | None:
        """The back end's, or tsolve's own. A Krylov method solves a singular system whose b is in the range, so a
        factorisation that stands in for one must too."""
        for solver in (self.native if native else self.offered).values():
            if isinstance(solver, Factorisation):
                return solver if self.method == solver.name else _standing_in(solver)
        return None

    @property
    def has_preconditioner(self) -> bool:
        """Whether the user asked for one."""
        choice = self.preconditioner
        return choice != "auto" if isinstance(choice, str) else choice is not None

    @property
    def asks_to_iterate(self) -> bool:
        return self.has_preconditioner or self.max_iterations is not None

    @property
    def may_equilibrate(self) -> bool:
        """The steps of a fixed budget are those of the method on the matrix as it is."""
        is_named = isinstance(self.method, str)
        return not self.is_fixed_budget and (is_named or not self.chosen_method().takes_users_units)

    def working_operator(self, A: SquareOperator) -> SquareOperator:
        """That on which the solvers work: equilibrated, and with its null space. Equilibration acts as a diagonal
        preconditioner, so a user who wants none gets it only where the precision leaves no choice."""
        A = A.equilibrated(sparingly=self.preconditioner is None) if self.may_equilibrate else A
        if self.nullspace is not None and A.nullspace is None:
            A.nullspace = checked_nullspace(A, self.nullspace)
        return A

    @property
    def is_fixed_budget(self) -> bool:
        return self.rtol == 0 and self.atol == 0 and self.max_iterations is not None

    def tolerances(self, dtype: torch.dtype, *, derivative: bool) -> tuple[float, float]:
        """(rtol, atol). atol is in b's units, so in a derivative's solve it would turn a small gradient into
        zero. There only rtol applies, at its default if atol was the sole tolerance."""
        default = 1e-5 if is_single(dtype) else 1e-8
        rtol = default if self.rtol is None else float(self.rtol)
        if derivative:
            return default if rtol == 0 and self.atol > 0 else rtol, 0.0
        return rtol, float(self.atol)


@functools.cache
def _standing_in(solver: Factorisation) -> Factorisation:
    return solver.configured(admits_singular=True)
