"""The public solves and log-determinants: check the arguments, broadcast, and call the primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.linear_operator import LinearOperator
from .._operators.sharded.matrix import ShardedMatrix, check_shardable, eagerly
from .._solvers.direct.determinant import LogDeterminant
from .._solvers.info import Info, Record
from .._solvers.numerics import Form
from .._solvers.options import AMG, GMRES, Options, Preconditioner
from .._solvers.request import Request
from .._solvers.system import System
from .._sparse.backends import NATIVE
from .._sparse.fold import Fold, broadcasts_to
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import check_dense, common_dtype, converted
from .._sparse.sides import check_square, fold_for, folded_values, square_matrix, stacked, unstacked
from .._torch.handles import handle_for, resolve
from .._torch.internals import is_mapped
from . import logdet as logdet_primitive
from . import solve_rule as primitive
from .systems import make_system

MethodOption = str | GMRES | Callable[[Any, Tensor], Tensor]
Matrix = SparseMatrix | ShardedMatrix | LinearOperator
Solved = tuple[Tensor, Tensor, Fold, Record | Tensor]
"""x, and what `Info` is made from."""


def solve(
    A: Any,
    b: Tensor,
    *,
    method: MethodOption = "auto",
    preconditioner: Preconditioner = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    x0: Tensor | None = None,
    backend: str = "torch",
    history: bool = False,
    progress: bool = False,
) -> Tensor:
    """The x with ‖b − Ax‖ ≤ max(rtol ‖b‖, atol) in every column, differentiable in A and b to any order.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes, a LinearOperator or a
            ShardedMatrix.
        b: of shape (n,), (n, k), (*batch, n) or (*batch, n, k), read as `torch.linalg.solve` reads it.
        method: "auto", "cg", "bicgstab", "minres", "gmres", GMRES(restart=...), "direct", or a callable
            (A, b) -> x that solves one system.
        preconditioner: "auto", None, "jacobi", "ic0", "ilu0", "amg", AMG(...), BlockJacobi(...), or a callable r -> z
            written for one vector.
        rtol: by default 1e-8 in double and 1e-5 in single precision.
        atol: in the units of b. It does not apply to the solves for derivatives.
        max_iterations: by default max(1000, 10 n). With rtol=0 it is a fixed budget: that many steps, no error.
        x0: a first guess that broadcasts to the shape of x.
        backend: "torch", or whose solvers to use instead: "cupy", "scipy" or "jax". Each has its own methods.
        history: whether `info.history` gets the residual of every step. `solve` gives its info only with a SolveError.
        progress: whether to show a bar of the residual on stderr, here and in the backward pass.

    Raises:
        SolveError: if the tolerance was not met, here or in the backward pass.

    Warns:
        PrecisionWarning: if x is as accurate as its dtype allows, but that is short of the tolerance.
    """
    options = Options(method, preconditioner, rtol, atol, max_iterations, backend, history, progress)
    A, options = _checked(A, options)
    return _solve(A, _system_for(A, options, reusable=False), b, x0, strict=True)[0]


def solve_ex(
    A: Any,
    b: Tensor,
    *,
    method: MethodOption = "auto",
    preconditioner: Preconditioner = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    x0: Tensor | None = None,
    backend: str = "torch",
    history: bool = False,
    progress: bool = False,
) -> tuple[Tensor, Info]:
    """As `solve`, but returns (x, info) and leaves a numerical failure for the caller to find in `info`.

    A failure in the backward pass gives a RuntimeWarning, and is recorded in `info.adjoint`.
    """
    options = Options(method, preconditioner, rtol, atol, max_iterations, backend, history, progress)
    A, options = _checked(A, options)
    return _with_info(*_solve(A, _system_for(A, options, reusable=False), b, x0, strict=False))


def logdet(A: Any) -> Tensor:
    """log det A, exactly and without overflow, in A's dtype and with the shape of its batch.

    Its gradient is A⁻ᴴ at A's entries, found without forming the inverse. A second derivative raises
    NotImplementedError. To solve with A as well, use `Solver.logdet`, which factors only once.

    Args:
        A: a matrix that is Hermitian positive definite or triangular, or a batch of them, as anything that
            `as_sparse` takes.

    Raises:
        SolveError: if A is neither, is singular or not finite, or is real with a negative determinant.
        MemoryError: if its Cholesky factor would not fit in the host's memory.
    """
    A = square_matrix(_with_entries(A))
    return _logdet(A, _system_for(A, Options("direct", "auto", None, 0.0, None, NATIVE), reusable=False))


class Solver:
    """Solves with one matrix many times, and keeps its factors or its preconditioner in between.

    The options are those of `solve`, but for `x0`, which goes with each b. If A's values change in place, the next
    solve notices and starts afresh.
    """

    def __init__(
        self,
        A: Any,
        *,
        method: MethodOption = "auto",
        preconditioner: Preconditioner = "auto",
        rtol: float | None = None,
        atol: float = 0.0,
        max_iterations: int | None = None,
        backend: str = "torch",
        history: bool = False,
        progress: bool = False,
    ) -> None:
        # The source is converted anew for each solve, since a conversion copies values that may change.
        self._source = A
        options = Options(method, preconditioner, rtol, atol, max_iterations, backend, history, progress)
        self._matrix, self._options = _checked(A, options)
        self._system = _system_for(self._matrix, self._options, reusable=True)

    def solve(self, b: Tensor, x0: Tensor | None = None) -> Tensor:
        """As `tsolve.solve`."""
        return _solve(*self._current(), b, x0, strict=True)[0]

    def solve_ex(self, b: Tensor, x0: Tensor | None = None) -> tuple[Tensor, Info]:
        """As `tsolve.solve_ex`."""
        return _with_info(*_solve(*self._current(), b, x0, strict=False))

    def logdet(self) -> Tensor:
        """As `tsolve.logdet`. One factorisation serves it, the direct solves and the derivatives of both."""
        if self._options.backend != NATIVE:
            raise ValueError(f"backend={self._options.backend!r} has no logdet: use tsolve.logdet(A)")
        A, system = self._current()
        return _logdet(_with_entries(A), system)

    def _current(self) -> tuple[Matrix, System | Tensor]:
        if isinstance(self._source, (SparseMatrix, ShardedMatrix, LinearOperator)):
            return self._source, self._system
        A, known = _checked(self._source, self._options)[0], self._matrix
        assert isinstance(A, SparseMatrix) and isinstance(known, SparseMatrix)
        if torch.compiler.is_compiling() or not A.pattern._equals(known.pattern):
            self._matrix, self._system = A, _system_for(A, self._options, reusable=True)
        return A, self._system

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new Solver for the same matrix and options. The factors do not travel."""
        return Solver, (self._source,), dict(vars(self._options))

    def __setstate__(self, options: dict[str, Any]) -> None:
        Solver.__init__(self, self._source, **options)

    def __repr__(self) -> str:
        return f"Solver({self._matrix!r}, method={self._options.method!r})"


def _checked(A: Any, options: Options) -> tuple[Matrix, Options]:
    if isinstance(A, ShardedMatrix):
        return (
            eagerly(_checked_together, A, options) if torch.compiler.is_compiling() else _checked_together(A, options)
        )
    options.check(matrix_free=isinstance(A, LinearOperator))
    if isinstance(A, LinearOperator):
        check_square(A.shape)
        return A, options
    A = square_matrix(A)
    if isinstance(options.preconditioner, AMG):
        options.preconditioner._check_fit(A.values, A.shape[-1])
    return A, options


def _checked_together(A: ShardedMatrix, options: Options) -> tuple[Matrix, Options]:
    with A._shard.ranks.together() as terms:
        check_dense("A", A.values)
        options.check(matrix_free=False)
        check_shardable(options)
        terms.update({"the call": "a solve"}, **vars(options))
        if isinstance(amg := options.preconditioner, AMG):
            amg._check_fit(A.values, A._shard.height)
            terms["preconditioner"] = f"AMG(block_size={amg.block_size})"
    return A, options


def _system_for(A: Matrix, options: Options, *, reusable: bool) -> System | Tensor:
    """A handle wherever a compiled graph may need it."""
    if torch.compiler.is_compiling():
        from .._torch import dynamo as _traced_functions
        from . import traced_solve as _traced_solve

        # A function of the user's may be a new closure on every call, and each would be compiled for anew.
        calls_back = isinstance(A, LinearOperator) or callable(options.method) or callable(options.preconditioner)
        if isinstance(A, ShardedMatrix) or (calls_back and _traced_functions.may_break_graph()):
            return _traced_functions.outside_graph(_system_for, A, options, reusable=reusable)
        if isinstance(A, LinearOperator):
            return _traced_solve.system_handle(A, A.params, options, reusable=reusable)
        return _traced_solve.system_handle(A.pattern, (A.values,), options, reusable=reusable)
    form: Form
    if isinstance(A, LinearOperator):
        form, index_dtype = A._form, torch.int64
    elif isinstance(A, ShardedMatrix):
        form, index_dtype = A._shard, torch.int64
    else:
        form, index_dtype = A.pattern._structure, A.pattern._index_dtype
    system = make_system(form, options, index_dtype, reusable=reusable, guarded=not reusable)
    return handle_for(system) if reusable else system


def _folded_guess(x0: Tensor, b: Tensor, fold: Fold, n: int) -> Tensor:
    check_dense("x0", x0)
    if common_dtype("x0", x0, "b", b) != b.dtype:
        raise TypeError(f"x0 is {x0.dtype} but the system is real")
    shape = (*fold.batch, n) if fold.columns is None else (*fold.batch, n, fold.columns)
    core = len(shape) - len(fold.batch)
    if not (broadcasts_to(x0.shape, shape) and core <= x0.ndim and x0.shape[-core] == n):
        raise ValueError(f"x0 of shape {tuple(x0.shape)} does not fit a solution of shape {shape}")
    return fold.dense(x0.detach().to(b.dtype).expand(shape))


def _folded(
    A: Matrix, shape: Sequence[int], b: Tensor, x0: Tensor | None, *, has_columns: bool = False
) -> tuple[Fold, Sequence[Tensor], Tensor, Tensor | None]:
    check_dense("b", b)
    fold = fold_for(shape, b, has_columns=has_columns)
    if isinstance(A, LinearOperator):
        dtype, params = A._working_dtype(b), A.params
    else:
        dtype = common_dtype("A", A.values, "b", b)
        params = (folded_values(converted(A.values, dtype)),)
    b = fold.dense(converted(b, dtype))
    return fold, params, b, None if x0 is None else _folded_guess(x0, b, fold, shape[-1])


def _solve_together(A: ShardedMatrix, system: System | Tensor, b: Tensor, x0: Tensor | None, *, strict: bool) -> Solved:
    axis, rows = A._axis_of_side(b), A._shard.height
    with A._shard.ranks.together() as terms:
        own, x0 = A._own_rows_of("b", b, axis), None if x0 is None else A._own_rows_of("x0", x0, axis)
        fold, params, side, x0 = _folded(A, (*A.shape[:-2], rows, rows), own, x0, has_columns=axis == -2)
        terms.update(A._terms("solve" if strict else "solve_ex", "b", own, fold))
        terms["whether x0 is given"] = x0 is not None
    request = Request(system if isinstance(system, System) else resolve(system), fold, strict=strict)
    x, report = primitive.solve(request, side, x0, params)
    return A._like(b, fold.unfold(x), fold), report, fold, request.record


def _solve(A: Matrix, system: System | Tensor, b: Tensor, x0: Tensor | None, *, strict: bool) -> Solved:
    if torch.compiler.is_compiling() and (isinstance(system, System) or isinstance(A, ShardedMatrix)):
        return eagerly(_solve, A, system, b, x0, strict=strict)
    if isinstance(A, ShardedMatrix):
        return _solve_together(A, system, b, x0, strict=strict)
    fold, params, b, x0 = _folded(A, A.shape, b, x0)
    members = None if isinstance(A, LinearOperator) or not A.pattern._batch else A.pattern._count
    if members is not None:
        b, x0 = stacked(b, params[0], members), None if x0 is None else stacked(x0, params[0], members)

    if torch.compiler.is_compiling():
        from . import traced_solve as _traced_solve

        assert isinstance(system, Tensor)
        pattern = None if isinstance(A, LinearOperator) else A.pattern._description
        shapes = fold.matrix_batch, fold.batch, fold.columns
        x, report, record = _traced_solve.run(system, pattern, members, shapes, strict, b, x0, params)
    else:
        request = Request(system if isinstance(system, System) else resolve(system), fold, strict=strict)
        (x, report), record = primitive.solve(request, b, x0, params), request.record
    if members is not None:
        x, report = unstacked(x, fold, A.shape[-1]), unstacked(report, fold, 3)
    return fold.unfold(x), report, fold, record


def _with_entries(A: Any) -> Any:
    if isinstance(A, ShardedMatrix):
        raise TypeError("logdet factors the whole matrix, so it takes no ShardedMatrix")
    if isinstance(A, LinearOperator):
        raise TypeError("logdet needs the matrix's entries, and a LinearOperator has none")
    return A


def _logdet(A: SparseMatrix, system: System | Tensor) -> Tensor:
    values, batch = folded_values(A.values), tuple(A.shape[:-2])
    if torch.compiler.is_compiling():
        from . import traced_logdet as _traced_logdet

        assert isinstance(system, Tensor)
        result = _traced_logdet.run(system, A.pattern._description, batch, A.pattern._count, A.shape[-1], values)
    else:
        request = LogDeterminant(system if isinstance(system, System) else resolve(system), batch)
        result = logdet_primitive.logdet(request, values)
    return result.reshape(batch)


def _with_info(x: Tensor, report: Tensor, fold: Fold, record: Record | Tensor) -> tuple[Tensor, Info]:
    if isinstance(record, Record) and record.history is not None:
        if torch.compiler.is_compiling():
            return eagerly(_with_info, x, report, fold, record)
        if is_mapped(report):
            raise ValueError("vmap cannot map over a history: drop history=True, or give A or b a batch dimension")
    return x, Info(report, fold, x.device, record)
