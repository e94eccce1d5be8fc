"""The log-determinant and its derivative rules.

d log det A = tr(A⁻¹ Ȧ), so the derivative for each entry is that entry of A⁻ᵀ. The second derivative, −tr(A⁻¹ Ȧ A⁻¹ Ḃ),
reads A⁻¹ outside the pattern, and is refused. That is a primitive of its own, so only a pass that needs it fails.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._operators.matrix_free import LinearOperator
from .._operators.sharded.matrix import ShardedMatrix
from .._solvers.direct.determinant import log_determinants, transposed_inverse
from .._solvers.options import Options
from .._solvers.request import RAISE, Context, Request, Setup, solver_for
from .._solvers.sharing import SHARING
from .._sparse.errors import SolveError
from .._sparse.matrix import SparseMatrix, square_matrix
from .._sparse.operands import Fold, folded_values
from .._sparse.products import product, sampled_product
from .._torch import autograd
from .._torch.capture import refuse_capture
from .._torch.compile import StandIn, later, like, record, traced
from .._torch.handles import resolve
from .._torch.shortcuts import retains_graph
from . import checkpoints
from . import traced as tracing
from .solve import context_for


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
    A = square_matrix(with_entries(A))
    return logdet_in(A, context_for(A, solver_for, Options("direct")))


def with_entries(A: Any) -> Any:
    if isinstance(A, ShardedMatrix):
        raise TypeError("logdet factors the whole matrix, so it takes no ShardedMatrix")
    if isinstance(A, LinearOperator):
        raise TypeError("logdet needs the matrix's entries, and a LinearOperator has none")
    return A


def logdet_in(A: SparseMatrix, context: Context | Tensor) -> Tensor:
    values, batch, members = folded_values(A.values), tuple(A.shape[:-2]), A.pattern._count
    if torch.compiler.is_compiling():
        assert isinstance(context, Tensor)
        stand_in, _ = tracing.request(A, context, Fold(batch, batch, None), RAISE, members, values, ())
        return traced(_logdet, stand_in, members, values).reshape(batch)
    request = Request(context if isinstance(context, Context) else resolve(context), Fold(batch, batch, None), RAISE)
    return _logdet(request, members, values).reshape(batch)


def _logdet(request: Any, members: int, values: Tensor) -> Tensor:
    """From (copies, entries) to (copies, members). `request` is a Request or its stand-in."""
    return _LogDet.apply(request, members, values)


def _computed(request: Request, function: Callable[..., Tensor], values: Tensor) -> Tensor:
    refuse_capture(values.device, "logdet checks its pivots on the host")
    context, systems = request.context, len(values) * request.form.members

    def failure(system: int, cause: str) -> SolveError:
        place = request.fold.fitted(systems, 1).describe(system, 0).partition(", column")[0]
        return SolveError(f"logdet failed{place and f' for {place}'}: {cause}.")

    def work(setup: Setup) -> Tensor:
        A = setup.operator(values, adjoint=False)
        # "auto" takes a Cholesky factor if there is one, so sharing with a solve would change its bits.
        if SHARING in A.shared_states:
            A.shared_states[SHARING] = "logdet"
        return function(context.options.factorisation(), A, failure)

    arguments = [values], values.device, work
    return checkpoints.unseen(context.run, *arguments) if autograd.is_checkpointed() else context.run(*arguments)


def _value(request: Any, members: int, values: Tensor) -> Tensor:
    if isinstance(request, StandIn):
        return record(later(_value, request, members, values), like(values, values.shape[0], members))[0]
    if not len(values) * request.form.structure.shape[0]:
        return values.new_zeros(len(values), members)
    return _computed(request, log_determinants, values).view(len(values), members).detach()


def _derivative(request: Any, values: Tensor) -> Tensor:
    if isinstance(request, StandIn):
        return record(later(_derivative, request, values), like(values, *values.shape))[0]
    return _computed(request, transposed_inverse, values) if values.numel() else values.new_zeros(values.shape)


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "logdet has first derivatives only, and this needs its second. Leave it out of the function whose higher "
        "derivatives you take, or use finite differences of its gradient."
    )


def _sum_of_each_member(structure: Any, members: int, terms: Tensor) -> Tensor:
    if members == 1:
        return terms.sum(1, keepdim=True)
    ones = torch.ones(terms.shape[0], structure.shape[0], 1, dtype=terms.dtype, device=terms.device)
    of_rows = product(structure, terms, ones)
    return of_rows.reshape(terms.shape[0], members, structure.shape[0] // max(1, members)).sum(2)


def _at_each_entry(structure: Any, members: int, weights: Tensor) -> Tensor:
    """The adjoint of that sum, up to broadcasting."""
    if members == 1:
        return weights
    shape = weights.shape[0], structure.shape[0], 1
    of_rows = weights.unsqueeze(2).expand(-1, -1, shape[1] // max(1, members)).reshape(shape)
    return sampled_product(structure, of_rows, torch.ones(shape, dtype=weights.dtype, device=weights.device))


class _Mapped(autograd.Primitive):
    """A primitive whose last argument is the values."""

    @classmethod
    def vmap(cls, info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        apply = functools.partial(cls.apply, *inputs[:-1])
        return autograd.as_more_systems(apply, [(inputs[-1], dims[-1])], info.batch_size)


class _LogDet(_Mapped):
    forward = staticmethod(_value)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.request, ctx.members, values = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values)
        ctx.save_for_forward(values)
        ctx.saves_setup = False
        if isinstance(ctx.request, Request) and autograd.is_checkpointed():
            checkpoints.save(ctx, values)

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor | None) -> tuple[None, None, Tensor | None]:
        if result_bar is None:
            return None, None, None
        saved = checkpoints.saved(ctx) if ctx.saves_setup else ctx.saved_tensors
        derivative = _Derivative.apply(ctx.request, *saved)
        if not retains_graph():
            ctx.request.release()
        return None, None, _at_each_entry(ctx.request.form.structure, ctx.members, result_bar) * derivative.conj()

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, values_dot: Tensor) -> Tensor:
        with autograd.primals(ctx.saved_tensors) as (values,):
            terms = _Derivative.apply(ctx.request, values) * values_dot
            return _sum_of_each_member(ctx.request.form.structure, ctx.members, terms)


class _Derivative(_Mapped):
    forward = staticmethod(_derivative)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        _refuse_second_derivative()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.is_traced = isinstance(inputs[0], StandIn)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, derivative_bar: Tensor | None) -> tuple[None, Tensor | None]:
        if derivative_bar is None:
            return None, None
        if not ctx.is_traced:
            _refuse_second_derivative()
        # A backward graph is traced whether or not it will run, so the error waits until it does.
        refusal = later(_refuse_second_derivative, derivative_bar)
        return None, record(refusal, like(derivative_bar, *derivative_bar.shape))[0]
