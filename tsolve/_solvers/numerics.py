"""Everything that is worked out from one set of numbers: packed matrices, factors, preconditioners."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._operators.matrix_free import MatrixFree, checked
from .._operators.sharded.operator import ShardedOperator
from .._operators.sharded.shard import Shard
from .._operators.stored import FreeOperator, Operator, StoredOperator
from .._sparse.backends import Library
from .._sparse.indices.structure import Structure
from .._sparse.systems import Systems
from .auto import automatic_plan
from .direct.factors import Factors
from .direct.solver import factors_of
from .external.function import user_method
from .external.krylov import Krylov
from .krylov.bicgstab import BICGSTAB
from .krylov.cg import CG
from .krylov.gmres import restarted_gmres
from .krylov.minres import MINRES
from .options import GMRES, METHODS, Options, Preconditioner
from .plan import Attempt, Plan, plain_preconditioner
from .preconditioners.function import Named, Preconditioners
from .protocol import Method

Form = Structure | Shard | MatrixFree
"""A linear map without its numbers. Those are its params: where it has entries, one (systems, entries) tensor."""

_KRYLOV = {"cg": CG, "bicgstab": BICGSTAB, "minres": MINRES}


class Numerics:
    def __init__(
        self, form: Form, params: Sequence[Tensor], options: Options, library: Library | None, systems: int
    ) -> None:
        self.form, self.params, self.options, self.library = form, params, options, library
        self.first_attempt = np.zeros((systems, 1), np.int64)
        """For each system, the attempt that last worked. The adjoint and later solves start there."""
        self._operators: dict[bool, Operator] = {}
        self._preconditioners = Preconditioners()
        self._plan: Plan | None = None
        self._factors: dict[Library | None, Factors] = {}
        self._loaded: dict[bool, Krylov] = {}

    def operator(self, like: Tensor, *, adjoint: bool) -> Operator:
        if (operator := self._operators.get(adjoint)) is None:
            if isinstance(self.form, MatrixFree):
                operator = FreeOperator(self.form, self.params, like, adjoint=adjoint)
            else:
                choosing = self._plan is None and self.options.method == "auto"
                kind: Any = ShardedOperator if isinstance(self.form, Shard) else StoredOperator
                operator = kind(self.form, self.params[0], adjoint=adjoint, test_symmetry=choosing)
            self._operators[adjoint] = operator
        return operator

    def forget_operator(self, *, adjoint: bool) -> None:
        self._operators.pop(adjoint, None)
        self._loaded.pop(adjoint, None)
        self._preconditioners.forget(adjoint=adjoint)

    def plan(self, operator: Operator, like: Tensor) -> Plan:
        options, method = self.options, self.options.method
        may_reuse = self.has_factors and method == "auto" and options.is_native and not options.asks_to_iterate
        if may_reuse and not np.count_nonzero(self.first_attempt):  # They were made for a log-determinant.
            return Plan(Attempt("direct"))
        if self._plan is None:
            if method == "auto":
                declared = isinstance(self.form, MatrixFree) and self.form.hermitian
                offered = METHODS if self.library is None else self.library.backend.methods
                self._plan = automatic_plan(operator, options, offered, like.shape[:2], declared_hermitian=declared)
            else:
                name = "gmres" if isinstance(method, GMRES) else "callable" if callable(method) else method
                self._plan = Plan(Attempt(name, plain_preconditioner(operator, options)))
        return self._plan

    def factors(self, library: Library | None) -> Factors:
        assert isinstance(self.form, Structure)
        if library not in self._factors:
            # A Krylov method solves a singular system whose b is in the range, so what stands in for one must too.
            standing_in = self.options.method != "direct"
            self._factors[library] = factors_of(self.form, self.params[0], library, admit_singular=standing_in)
        return self._factors[library]

    @property
    def has_factors(self) -> bool:
        """Whether every system has a Cholesky factor, so that none is singular and a direct solve is only sweeps."""
        definite = self._factors[None].definite if None in self._factors else None
        return definite is not None and all(map(definite.factors.get, range(len(self.first_attempt))))

    def _in_library(self, library: Library, like: Tensor, *, adjoint: bool) -> Krylov:
        if (loaded := self._loaded.get(adjoint)) is None:
            operator, device, systems = self.operator(like, adjoint=adjoint), library.workplace(like.device), None
            if isinstance(operator, StoredOperator):
                structure = operator.structure
                systems = Systems(structure.by_rows, operator.row_major(), structure.shape[1], device, split=True)
            loaded = self._loaded[adjoint] = Krylov(library, systems, device)
        return loaded

    def method(self, name: str, like: Tensor, *, adjoint: bool, vectors: bool) -> Method:
        chosen = self.options.method
        restart = int(chosen.restart) if isinstance(chosen, GMRES) else GMRES.restart
        if name == "direct":
            return self.factors(self.library).method(adjoint=adjoint)
        if self.library is not None:
            return self._in_library(self.library, like, adjoint=adjoint).method(name, restart)
        if name in _KRYLOV:
            return _KRYLOV[name]
        if name == "gmres":
            return restarted_gmres(restart)

        def solve_system(system: int, r: Tensor) -> Tensor:
            assert callable(chosen)
            form, params = self._one_system(system)
            sides = list(r) if vectors else [r.mT.contiguous()]
            xs = [checked(chosen(form, params, adjoint, b), b.shape, b, "method").detach() for b in sides]
            return torch.stack(xs) if vectors else xs[0].mT

        return user_method(solve_system)

    def _one_system(self, system: int) -> tuple[Form, Sequence[Tensor]]:
        if not isinstance(self.form, Structure):
            return self.form, self.params
        if self.form.members == 1:
            return self.form, [self.params[0][system]]
        member, entries = self.form.member(system % self.form.members)
        return member, [self.params[0][system // self.form.members, entries]]

    def preconditioner(self, chosen: Preconditioner, method: Method, like: Tensor, *, adjoint: bool) -> Named:
        if not method.iterative:
            return None, None
        operator = self.operator(like, adjoint=adjoint)
        return self._preconditioners.get(chosen, operator, like, adjoint=adjoint, hermitian=method.needs_hermitian)
