"""The log-determinant, with or without its sign, and its derivative rules.

d log det A = tr(A⁻¹ Ȧ), so the derivative for each entry is that entry of A⁻ᵀ. The second derivative, −tr(A⁻¹ Ȧ A⁻¹ Ḃ),
reads A⁻¹ outside the pattern, and is refused.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._operators.matrix_free import LinearOperator
from .._operators.sharded.matrix import ShardedMatrix
from .._solvers.direct.determinant import signed_logarithms, transposed_inverse
from .._solvers.options import Options
from .._solvers.request import RAISE, Context, Request, Setup, solver_for
from .._solvers.sharing import SHARING
from .._sparse.matrix import SparseMatrix, square_matrix
from .._sparse.operands import Fold, folded_values
from .._sparse.products import product, sampled_product
from .._torch import autograd
from .._torch.autocast import without_autocast
from .._torch.capture import refuse_capture
from .._torch.compile import StandIn, later, like, record, traced
from .._torch.handles import resolve
from .._torch.shortcuts import retains_graph
from . import checkpoints
from . import traced as tracing
from .first_order import Last, Mapped, failure
from .solve import context_for


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def logdet(A: Any) -> Tensor:
    """log det A, exactly and without overflow, in A's dtype and with the shape of its batch.

    Its gradient is A⁻ᴴ at A's entries, found without forming the inverse. A second derivative raises
    NotImplementedError. To solve with A as well, use `Solver.logdet`, which factors only once.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes.

    Raises:
        SolveError: if A is singular or not finite, or is real with a negative determinant.
        MemoryError: if its factors would not fit in the host's memory.
    """
    A = square_matrix(with_entries("logdet", A))
    return logdet_in(A, context_for(A, solver_for, Options("direct")))[0]


def slogdet(A: Any) -> SignedLogarithm:
    """The sign of det A and the logarithm of its modulus, as in `torch.linalg.slogdet`.

    It takes what `logdet` does, and has the same derivatives. A matrix that is singular to working precision gives 0
    and −inf, and raises SolveError only if it is differentiated.
    """
    A = square_matrix(with_entries("slogdet", A))
    log, sign = logdet_in(A, context_for(A, solver_for, Options("direct")), "slogdet")
    if log.is_complex():  # The sign turns with the logarithm's imaginary part.
        log, sign = log.real, sign * torch.exp(1j * (log.imag - log.imag.detach()))
    return SignedLogarithm(sign, log)


def with_entries(operation: str, A: Any) -> Any:
    if isinstance(A, ShardedMatrix):
        raise TypeError(f"{operation} factors the whole matrix, so it takes no ShardedMatrix")
    if isinstance(A, LinearOperator):
        raise TypeError(f"{operation} needs the matrix's entries, and a LinearOperator has none")
    return A


def logdet_in(A: SparseMatrix, context: Context | Tensor, operation: str = "logdet") -> tuple[Tensor, Tensor]:
    """The logarithm, which is that of the modulus if A is real, and the sign."""
    values, batch, members = folded_values(A.values), tuple(A.shape[:-2]), A.pattern._count
    if torch.compiler.is_compiling():
        assert isinstance(context, Tensor)
        stand_in, _ = tracing.request(A, context, Fold(batch, batch, None), RAISE, members, values, ())
        log, sign = traced(_logdet, operation, stand_in, members, values)
    else:
        request = Request(
            context if isinstance(context, Context) else resolve(context), Fold(batch, batch, None), RAISE
        )
        log, sign = _logdet(operation, request, members, values)
    return log.reshape(batch), sign.reshape(batch)


def _logdet(operation: str, request: Any, members: int, values: Tensor) -> tuple[Tensor, Tensor]:
    """From (copies, entries) to (copies, members). `request` is a Request or its stand-in."""
    return _LogDet.apply(operation, request, members, values)


def _computed(operation: str, request: Request, function: Callable[..., Any], values: Tensor) -> Any:
    refuse_capture(values.device, f"{operation} checks its pivots on the host")
    context, fold = request.context, request.fold.fitted(len(values) * request.form.members, 1)

    @np.errstate(all="ignore")  # NaN and Inf are ordinary values here.
    def work(setup: Setup) -> Any:
        A = setup.operator(values, adjoint=False)
        # "auto" takes the factors if there are any, so sharing with a solve would change its bits.
        if SHARING in A.shared_states:
            A.shared_states[SHARING] = operation
        return function(context.options.factorisation(), A, functools.partial(failure, operation, fold))

    arguments = [values], values.device, work
    with without_autocast(values.device):
        return checkpoints.unseen(context.run, *arguments) if autograd.is_checkpointed() else context.run(*arguments)


def _value(operation: str, request: Any, members: int, values: Tensor) -> tuple[Tensor, ...]:
    shape = values.shape[0], members
    if isinstance(request, StandIn):
        return tuple(record(later(_value, operation, request, members, values), *[like(values, *shape)] * 2))
    if not len(values) * request.form.structure.shape[0]:
        return values.new_zeros(shape), values.new_ones(shape)
    sign, log = _computed(
        operation, request, functools.partial(signed_logarithms, needs_logarithm=operation == "logdet"), values
    )
    log = torch.complex(log, sign.angle()) if sign.is_complex() else log
    return tuple(result.to(values.dtype).view(shape).detach() for result in (log, sign))


def _derivative(operation: str, request: Any, values: Tensor) -> Tensor:
    if isinstance(request, StandIn):
        return record(later(_derivative, operation, request, values), like(values, *values.shape))[0]
    if not values.numel():
        return values.new_zeros(values.shape)
    return _computed(operation, request, transposed_inverse, values)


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


class _LogDet(Mapped):
    forward = staticmethod(_value)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.operation, ctx.request, ctx.members, values = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values)
        ctx.save_for_forward(values)
        ctx.saves_setup = False
        if isinstance(ctx.request, Request) and autograd.is_checkpointed():
            checkpoints.save(ctx, values)

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor | None, _: None) -> tuple[None, None, None, Tensor | None]:
        if result_bar is None:
            return None, None, None, None
        saved = checkpoints.saved(ctx) if ctx.saves_setup else ctx.saved_tensors
        derivative = _Derivative.apply(ctx.operation, ctx.request, *saved)
        if not retains_graph():
            ctx.request.release()
        weights = _at_each_entry(ctx.request.form.structure, ctx.members, result_bar)
        return None, None, None, weights * derivative.conj()

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor) -> tuple[Tensor, None]:
        with autograd.primals(ctx.saved_tensors) as (values,):
            terms = _Derivative.apply(ctx.operation, ctx.request, values) * dots[-1]
            return _sum_of_each_member(ctx.request.form.structure, ctx.members, terms), None


class _Derivative(Last):
    forward = staticmethod(_derivative)
