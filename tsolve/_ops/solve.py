"""The solve x = A⁻¹ b: its entry points, and its derivative rules, which are the same for every solver.

With λ = A⁻ᴴ x̄, the gradient is λ for b and the pullback of −λ xᴴ for A's params. The tangent is A⁻¹ (ḃ − Ȧ x). Each
rule calls the solve again, so derivatives of every order follow. Only x and the params are saved, so memory does not
depend on the iterations. Triangular solves and least squares use the same rules, with other solvers and forms.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.matrix_free import LinearOperator
from .._operators.protocol import Form
from .._operators.sharded.matrix import NEEDS_THE_HOST, ShardedMatrix
from .._operators.sharded.operator import ShardedForm
from .._operators.stored import StoredForm
from .._solvers.info import Info, Record
from .._solvers.krylov.gmres import GMRES
from .._solvers.nullspace import check_nullspace
from .._solvers.options import Options, is_users_own
from .._solvers.preconditioners.block_jacobi import BlockJacobi
from .._solvers.preconditioners.multigrid.options import AMG
from .._solvers.preconditioners.nested import InnerSolver
from .._solvers.protocol import LinearSolver
from .._solvers.request import RAISE, REPORT, Context, Request, solver_for
from .._sparse.indices.members import stacked, unstacked
from .._sparse.matrix import SparseMatrix, solvable_matrix
from .._sparse.operands import (
    SOLVABLE_DTYPES,
    Fold,
    broadcasts_to,
    check_dense,
    check_square,
    common_dtype,
    converted,
    fold_for,
    folded_values,
    is_dense,
)
from .._sparse.products import as_system
from .._sparse.sides import as_side
from .._torch import autograd
from .._torch.autocast import upcast
from .._torch.capture import refuse_capture
from .._torch.compile import eagerly, traced
from .._torch.handles import resolve
from .._torch.internals import is_mapped, is_transforming
from .._torch.shortcuts import retains_graph
from . import checkpoints
from . import traced as tracing

MethodOption = str | GMRES | Callable[[Any, Tensor], Tensor]
PreconditionerOption = str | AMG | BlockJacobi | InnerSolver | Callable[[Tensor], Tensor] | None
NullSpaceOption = str | Tensor | tuple[str | Tensor, str | Tensor] | None
Matrix = SparseMatrix | ShardedMatrix | LinearOperator

Solved = tuple[Tensor, Any, Fold, Any]
"""x, and what `Info` is made from: the report, the fold, and the Record or its handle."""


def solve(
    A: Any,
    b: Any,
    *,
    method: MethodOption = "auto",
    preconditioner: PreconditionerOption = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    x0: Any = None,
    backend: str = "torch",
    history: bool = False,
    progress: bool = False,
    nullspace: NullSpaceOption = None,
) -> Tensor:
    """The x with ‖b − Ax‖ ≤ max(rtol ‖b‖, atol) in every column, differentiable in A and b to any order.

    If the rows of A differ much in size, x must also pass that test with each row in its own units.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes, a LinearOperator or a
            ShardedMatrix.
        b: of shape (n,), (n, k), (*batch, n) or (*batch, n, k), read as `torch.linalg.solve` reads it. A NumPy
            array or a list gets A's precision and device, and a sparse b is made dense.
        method: "auto", "cg", "bicgstab", "minres", "gmres", GMRES(restart=...), "fgmres", "direct", or a
            callable (A, b) -> x that solves one system.
        preconditioner: "auto", None, "jacobi", "ic0", "ilu0", "amg", AMG(...), BlockJacobi(...), a Solver, or a
            callable r -> z written for one vector.
        rtol: by default 1e-8 in double and 1e-5 in single precision.
        atol: in the units of b. It does not apply to the solves for derivatives.
        max_iterations: by default max(1000, 10 n). With rtol=0 it is a fixed budget: that many steps, no error.
        x0: a first guess that broadcasts to the shape of x.
        backend: "torch", or whose solvers to use instead: "cupy", "scipy" or "jax". Each has its own methods.
        history: whether `info.history` gets the residual of every step. `solve` gives its info only with a SolveError.
        progress: whether to show a bar of the residual on stderr or in a notebook, in the backward pass too.
        nullspace: that of a singular A, which makes the result A⁺b. It is "constant", vectors of shape (n,) or (n, m),
            or a pair (right, left) of those if A is not Hermitian.

    Raises:
        SolveError: if the tolerance was not met, here or in the backward pass.

    Warns:
        PrecisionWarning: if x is as accurate as its dtype allows, but that is short of the tolerance. It says to how
            many digits.
    """
    options = Options(method, preconditioner, rtol, atol, max_iterations, backend, history, progress, nullspace)
    A = checked(A, options)
    return solve_in(A, context_for(A, solver_for, options), b, x0, RAISE)[0]


def solve_ex(
    A: Any,
    b: Any,
    *,
    method: MethodOption = "auto",
    preconditioner: PreconditionerOption = "auto",
    rtol: float | None = None,
    atol: float = 0.0,
    max_iterations: int | None = None,
    x0: Any = None,
    backend: str = "torch",
    history: bool = False,
    progress: bool = False,
    nullspace: NullSpaceOption = None,
) -> tuple[Tensor, Info]:
    """As `solve`, but returns (x, info) and leaves a numerical failure for the caller to find in `info`.

    A failure in the backward pass gives a RuntimeWarning, and is recorded in `info.adjoint`.
    """
    options = Options(method, preconditioner, rtol, atol, max_iterations, backend, history, progress, nullspace)
    A = checked(A, options)
    return with_info(*solve_in(A, context_for(A, solver_for, options), b, x0, REPORT))


def checked(A: Any, options: Options) -> Matrix:
    if isinstance(A, ShardedMatrix):
        return (
            eagerly(_checked_together, A, options) if torch.compiler.is_compiling() else _checked_together(A, options)
        )
    is_stored = not isinstance(A, LinearOperator)
    objects = options.check(has_entries=is_stored)
    if not is_stored:
        A = A._upcast()
    elif not (isinstance(A, SparseMatrix) and A._values.dtype in SOLVABLE_DTYPES):
        A = solvable_matrix(A)
    check_square(shape := shape_of(A))
    for solver, option in objects:
        solver.check_fit(option, A, shape[-1])
    if options.nullspace is not None:
        check_nullspace(options.nullspace, shape[-1])
    return A


def _checked_together(A: ShardedMatrix, options: Options) -> Matrix:
    refuse_capture(A.device, NEEDS_THE_HOST)
    A = A._upcast()
    with A._shard.ranks.together() as terms:
        check_dense("A", A.values)
        terms.update({"the call": "a solve"}, **vars(options))
        if options.nullspace is not None:
            terms["nullspace"] = check_nullspace(options.nullspace, A._shard.height)
        for solver, option in options.check(is_sharded=True):
            solver.check_fit(option, A, A._shard.height)
            terms["preconditioner" if option is options.preconditioner else "method"] = _without_tensors(option)
    return A


def _without_tensors(option: Any) -> str:
    """What the ranks must agree on, since each has its own rows of a tensor."""
    fields = {} if is_users_own(option) else vars(option)
    shown = (f"{name}={value}" for name, value in fields.items() if not (value is None or isinstance(value, Tensor)))
    return f"{type(option).__name__}({', '.join(shown)})"


def shape_of(A: SparseMatrix | LinearOperator) -> tuple[int, ...]:
    if isinstance(A, LinearOperator):
        return A._shape
    return *A._values.shape[:-1], *A._pattern._batch, *A._pattern._shape


def form_of(A: Matrix) -> Form:
    if isinstance(A, SparseMatrix):
        return StoredForm(A._pattern._structure, A._pattern._index_dtype)
    return A._form if isinstance(A, LinearOperator) else ShardedForm(A._shard)


def context_for(
    A: Matrix, solver: Callable[..., LinearSolver], options: Options, *settings: Any, reusable: bool = False
) -> Context | Tensor:
    """It is a handle inside a compiled graph."""
    if not torch.compiler.is_compiling():
        return Context(form_of(A), solver, options, reusable, not reusable, *settings)
    if isinstance(A, ShardedMatrix) or tracing.prefers_eager(A, options):
        return eagerly(context_for, A, solver, options, *settings, reusable=reusable)
    return tracing.context(A, tracing.later_form(A), solver, options, reusable, settings)


def _folded_guess(x0: Tensor, b: Tensor, fold: Fold, n: int) -> Tensor:
    check_dense("x0", x0)
    if common_dtype("x0", x0, "b", b) != b.dtype:
        raise TypeError(f"x0 is {x0.dtype} but the system is real")
    shape = (*fold.batch, n) if fold.columns is None else (*fold.batch, n, fold.columns)
    core = len(shape) - len(fold.batch)
    if not (broadcasts_to(x0.shape, shape) and core <= x0.ndim and x0.shape[-core] == n):
        raise ValueError(f"x0 of shape {tuple(x0.shape)} does not fit a solution of shape {shape}")
    return fold.dense(x0.detach().to(b.dtype).expand(shape))


def dense_side(name: str, b: Any, A: SparseMatrix | LinearOperator) -> Tensor:
    if is_dense(b) and b.dtype in SOLVABLE_DTYPES and b.ndim:
        return b
    params = A._params if isinstance(A, LinearOperator) else (A._values,)
    numbers = [param for param in params if param.is_floating_point() or param.is_complex()]
    return as_side(name, b, numbers[0] if numbers else None)


def operands(A: Matrix, b: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """b and A's params, in the dtype of the solve."""
    if isinstance(A, LinearOperator):
        return converted(b, A._working_dtype(b)), A._params
    dtype = common_dtype("A", A._values, "b", b)
    return converted(b, dtype), (converted(A._values, dtype),)


def _solve_together(
    A: ShardedMatrix, context: Context | Tensor, b: Tensor, x0: Tensor | None, on_failure: str
) -> Solved:
    refuse_capture(A.device, NEEDS_THE_HOST)
    b, x0 = upcast(b), upcast(x0)
    axis, rows = A._axis_of_side(b), A._shard.height
    with A._shard.ranks.together() as terms:
        own, x0 = A._own_rows_of("b", b, axis), None if x0 is None else A._own_rows_of("x0", x0, axis)
        fold = fold_for((*A.shape[:-2], rows, rows), own, has_columns=axis == -2)
        side, (values,) = operands(A, own)
        x0 = None if x0 is None else _folded_guess(x0, side, fold, rows)
        terms.update(A._terms("solve" if on_failure == RAISE else "solve_ex", "b", own, fold))
        terms["whether x0 is given"] = x0 is not None
    request = Request(context if isinstance(context, Context) else resolve(context), fold, on_failure)
    x, report = differentiable_solve(request, fold.dense(side), x0, (folded_values(values),))
    return A._like(b, fold.unfold(x), fold), report, fold, request.record


def solve_in(A: Matrix, context: Context | Tensor, b: Any, x0: Any, on_failure: str) -> Solved:
    """Fold the operands, make a request of the context, and call the primitive."""
    is_traced = torch.compiler.is_compiling()
    if is_traced and (isinstance(context, Context) or isinstance(A, ShardedMatrix)):
        return eagerly(solve_in, A, context, b, x0, on_failure)
    if isinstance(A, ShardedMatrix):
        return _solve_together(A, context, b, x0, on_failure)
    b = dense_side("b", b, A)
    fold = fold_for(shape := shape_of(A), b)
    b, params = operands(A, b)
    x0 = None if x0 is None else _folded_guess(as_side("x0", x0, b), b, fold, shape[-1])

    # One stored system goes to the primitive as it is. The views that folding takes cost as much as a small solve.
    is_folded = is_traced or bool(fold.batch) or x0 is not None or isinstance(A, LinearOperator) or is_transforming()
    members = 1
    if is_folded:
        b = fold.dense(b)
        if isinstance(A, SparseMatrix):
            params, members = (folded_values(params[0]),), math.prod(A._pattern._batch)
            if A._pattern._batch:
                b = stacked(b, params[0].shape[0], members)
                x0 = None if x0 is None else stacked(x0, params[0].shape[0], members)

    record: Record | Tensor | None
    if is_traced:
        assert isinstance(context, Tensor)
        stand_in, record = tracing.request(A, context, fold, on_failure, members, b, params)
        x, report = traced(differentiable_solve, stand_in, b, x0, params)
    else:
        context = context if isinstance(context, Context) else resolve(context)
        # Only an operator needs the answer: without an adjoint, its matvec need not be checked for later changes.
        may_have_adjoint = not isinstance(A, LinearOperator) or is_transforming() or autograd.is_recorded(b, *params)
        request = Request(context, fold, on_failure, may_have_adjoint=may_have_adjoint)
        (x, report), record = differentiable_solve(request, b, x0, params), request.record
    if members != 1:
        x = unstacked(x, fold.tasks[0], shape[-1])
        report = None if report is None else unstacked(report, fold.tasks[0], 3)
    return fold.unfold(x) if is_folded else x, report, fold, record


def with_info(x: Tensor, report: Tensor, fold: Fold, record: Record | Tensor) -> tuple[Tensor, Info]:
    if isinstance(record, Record) and record.history is not None:
        if torch.compiler.is_compiling():
            return eagerly(with_info, x, report, fold, record)
        if is_mapped(report):
            raise ValueError("vmap cannot map over a history: drop history=True, or give A or b a batch dimension")
    return x, Info(report, fold, record)


def differentiable_solve(request: Any, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """x, and its report if the request keeps one. `request` may be a stand-in, and b is (copies, n, columns).
    One stored system may also come by itself, with (entries,) values and b of shape (n,) or (n, columns)."""
    return _primitive(request).apply(request, "forward", False, False, b, x0, *params)


def _derivative_solve(
    request: Any, role: str, adjoint: bool, varies_params: bool, b: Tensor, params: Sequence[Tensor]
) -> Tensor:
    settings = request, role, adjoint, varies_params
    if b.ndim < 3 and is_transforming():
        return _derivative_solve(*settings, as_system(b), [param[None] for param in params]).view(b.shape)
    if autograd.is_batched_gradient(b):
        return autograd.on_each_slice(lambda b, _: _derivative_solve(*settings, b, params), b, b)
    return _primitive(request).apply(*settings, b, None, *params)[0]


def _primitive(request: Any) -> type[autograd.Primitive]:
    return _CheckpointedSolve if type(request) is Request and autograd.is_checkpointed() else _Solve


class _Solve(autograd.Primitive):
    @staticmethod
    def forward(
        request: Any, role: str, adjoint: bool, varies_params: bool, b: Tensor, x0: Tensor | None, *params: Tensor
    ) -> tuple[Tensor, Any]:
        return request.solve(role, adjoint, varies_params, b, x0, params)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
        ctx.request, _, ctx.adjoint, _, _, _, *params = inputs
        ctx.saves_setup = False
        autograd.save_solution(ctx, *output, params)

    @staticmethod
    def backward(ctx: Any, x_bar: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        needed, request = ctx.needs_input_grad, ctx.request
        if x_bar is None:
            return (None,) * len(needed)
        (x, *params), wanted = checkpoints.saved(ctx) if ctx.saves_setup else ctx.saved_tensors, needed[6:]
        b_bar = _derivative_solve(request, "adjoint", not ctx.adjoint, any(wanted), x_bar, params)
        if not retains_graph():
            request.release()  # Or the factors would live as long as anything computed from x.
        params_bar: Sequence[Tensor | None] = [None] * len(params)
        if any(wanted):
            params_bar = request.form.pullback(params, wanted, *((x, -b_bar) if ctx.adjoint else (-b_bar, x)))
        return None, None, None, None, b_bar if needed[4] else None, None, *params_bar

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor | None) -> tuple[Tensor, None]:
        b_dot, params_dot = dots[4], dots[6:]
        with autograd.primals(ctx.saved_tensors) as (x, *params):
            change = torch.zeros_like(x) if b_dot is None else b_dot
            if varies_params := any(dot is not None for dot in params_dot):
                change = change - ctx.request.form.tangent(params, params_dot, x, adjoint=ctx.adjoint)
            return _derivative_solve(ctx.request, "tangent", ctx.adjoint, varies_params, change, params), None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
        size, settings, operands = info.batch_size, inputs[:4], list(zip(inputs[4:], dims[4:], strict=True))
        apply = functools.partial(_primitive(settings[0]).apply, *settings)
        if all(dim is None for dim in dims[6:]):  # One matrix: its factors serve the whole batch.
            return autograd.as_more_columns(lambda b, x0: apply(b, x0, *inputs[6:]), operands[:2], size)
        if settings[0].form.has_entries:
            return autograd.as_more_systems(apply, operands, size)
        # A matvec takes one set of params at a time.
        slices = [[t if dim is None else t.select(dim, i) for t, dim in operands] for i in range(size)]
        xs, reports = zip(*itertools.starmap(apply, slices), strict=True)
        report, report_dim = (None, None) if reports[0] is None else (torch.stack(reports), 0)
        return (torch.stack(xs), report), (0, report_dim)


class _CheckpointedSolve(checkpoints.OutputSaving, _Solve):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Any]:
        return checkpoints.unseen(_Solve.forward, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
        _Solve.setup_context(ctx, inputs, output)
        checkpoints.watch(ctx)
        checkpoints.save(ctx, output[0], *inputs[6:])
