"""The public Solver."""

import math
from typing import Any

import torch
from torch import Tensor

from .._kernels import kernels_for
from .._operators.matrix_free import LinearOperator
from .._operators.sharded.matrix import ShardedMatrix
from .._solvers.info import Info
from .._solvers.nullspace import vectors_in
from .._solvers.options import Options
from .._solvers.preconditioners.nested import InnerSolver
from .._solvers.request import IGNORE, RAISE, REPORT, Context, Request, solver_for
from .._sparse.backends import NATIVE
from .._sparse.matrix import SparseMatrix, as_sparse
from .._sparse.operands import HALF_DTYPES, Fold, folded_values
from .._torch.handles import handle_for, resolve
from .._torch.internals import is_mapped
from .logdet import logdet_in, with_entries
from .solve import (
    Matrix,
    MethodOption,
    NullSpaceOption,
    PreconditionerOption,
    checked,
    context_for,
    form_of,
    solve_in,
    with_info,
)


class Solver(InnerSolver):
    """Solves with one matrix many times, and keeps its factors or its preconditioner in between.

    The options are those of `solve`, but for `x0`, which goes with each b. If A's values change in place, the next
    solve notices and starts afresh. A Solver can also be the `preconditioner` of another solve.
    """

    def __init__(
        self,
        A: Any,
        *,
        method: MethodOption = "auto",
        preconditioner: PreconditionerOption = "auto",
        rtol: float | None = None,
        atol: float = 0.0,
        max_iterations: int | None = None,
        backend: str = "torch",
        history: bool = False,
        progress: bool = False,
        nullspace: NullSpaceOption = None,
    ) -> None:
        # The source is converted anew for each solve, since a conversion copies values that may change.
        self._source = A
        limits = rtol, atol, max_iterations
        self._options = Options(method, preconditioner, *limits, backend, history, progress, nullspace)
        self._adopt(checked(A, self._options))

    def _adopt(self, A: Matrix) -> None:
        """A compiled graph can take the context only as a handle."""
        context = context_for(A, solver_for, self._options, reusable=True)
        is_real = isinstance(context, Context) and not torch.compiler.is_compiling()
        self._matrix, self._context = A, handle_for(context) if is_real else context
        self._null_vectors = [vectors.detach().clone() for vectors in vectors_in(self._options.nullspace)]

    def _has_new_null_vectors(self) -> bool:
        """No graph can branch on that."""
        if not self._null_vectors or torch.compiler.is_compiling():
            return False
        pairs = list(zip(self._null_vectors, vectors_in(self._options.nullspace), strict=True))
        if kernels_for(device := pairs[0][0].device).is_capturing(device):
            return False
        ranks = form_of(self._matrix).ranks
        return bool(ranks.anywhere(not all(torch.equal(old, new) for old, new in pairs)))

    def solve(self, b: Any, x0: Any = None) -> Tensor:
        """As `tsolve.solve`."""
        return solve_in(*self._current(), b, x0, RAISE)[0]

    def solve_ex(self, b: Any, x0: Any = None) -> tuple[Tensor, Info]:
        """As `tsolve.solve_ex`."""
        return with_info(*solve_in(*self._current(), b, x0, REPORT))

    def logdet(self) -> Tensor:
        """As `tsolve.logdet`. One factorisation serves it, the direct solves and the derivatives of both."""
        if self._options.backend != NATIVE:
            raise ValueError(f"backend={self._options.backend!r} has no logdet: use tsolve.logdet(A)")
        if self._options.nullspace is not None:
            raise ValueError("a Solver with a nullspace has a singular matrix, and so no logdet")
        A, context = self._current()
        return logdet_in(with_entries("logdet", A), context)[0]

    def _current(self) -> tuple[Matrix, Context | Tensor]:
        if self._has_new_null_vectors():
            self._adopt(self._matrix)
        if self._source is self._matrix:
            return self._source, self._context
        # A source in half precision was admitted under autocast, which is off in a backward pass or an outer solve.
        if isinstance(self._source, (LinearOperator, ShardedMatrix)):
            return self._source._upcast(always=True), self._context
        given, known = as_sparse(self._source), self._matrix
        A = checked(given.float() if given.dtype in HALF_DTYPES else given, self._options)
        assert isinstance(A, SparseMatrix) and isinstance(known, SparseMatrix)
        if torch.compiler.is_compiling() or not A.pattern._equals(known.pattern):
            self._adopt(A)
        return A, self._context

    def _check_preconditions(self, A: Matrix) -> None:
        own = self._matrix
        if own.shape[-2:] != A.shape[-2:] or own.shape[:-2] not in ((), A.shape[:-2]):
            shapes = f"shape {tuple(own.shape)}, but A has shape {tuple(A.shape)}"
            raise ValueError(f"the preconditioner solves with {shapes}")
        rows = [matrix.own_rows if isinstance(matrix, ShardedMatrix) else None for matrix in (own, A)]
        if rows[0] != rows[1]:
            raise ValueError("the preconditioner's matrix and A must be sharded alike, or neither")
        params = own.params if isinstance(own, LinearOperator) else (own.values,)
        if not torch.compiler.is_compiling() and any(map(is_mapped, params)):
            raise ValueError("vmap cannot map over the matrix of a preconditioner: give the matrices a batch dimension")

    def _precondition(self, r: Tensor, *, adjoint: bool) -> Tensor:
        A, context = self._current()
        if isinstance(A, LinearOperator):
            dtype, params, copies = A._working_dtype(r), A.params, 1
        elif A.device != r.device:
            raise ValueError(f"the preconditioner is on {A.device} but A is on {r.device}")
        else:
            dtype = torch.promote_types(A.dtype, torch.complex64) if r.is_complex() else A.dtype
            params, copies = (folded_values(A.values.detach().to(dtype)),), math.prod(A.values.shape[:-1])
        if dtype.is_complex and not r.is_complex():
            raise TypeError(f"the preconditioner is {dtype} but the system is real")
        # Where r has more systems than this matrix, those are further columns for it.
        systems, (total, columns, n) = math.prod(A.shape[:-2]), r.shape
        shape = systems, n, total // systems, columns
        b = r.unflatten(0, (-1, systems)).permute(1, 3, 0, 2).to(dtype)
        b = b.reshape(copies, systems // copies * n, shape[2] * columns)
        request = Request(context if isinstance(context, Context) else resolve(context), Fold((), (), 1), IGNORE)
        x, _ = request.solve("preconditioner", adjoint, False, b, None, params)
        return x.view(shape).permute(2, 0, 3, 1).reshape(r.shape).to(r.dtype).contiguous()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new Solver for the same matrix and options. The factors do not travel."""
        return Solver, (self._source,), dict(vars(self._options))

    def __setstate__(self, options: dict[str, Any]) -> None:
        Solver.__init__(self, self._source, **options)

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r}, method={self._options.method!r})"
