"""The Cholesky factor and its derivative rules."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._kernels.readback import Reader
from .._operators.stored import StoredOperator
from .._solvers.direct.cholesky import Cholesky
from .._sparse.indices.structure import Structure
from .._sparse.matrix import SparseMatrix, square_matrix
from .._sparse.operands import Fold, folded_values
from .._sparse.pattern import Pattern
from .._torch import autograd
from .._torch.autocast import without_autocast
from .._torch.capture import refuse_capture
from .._torch.compile import eagerly
from .._torch.untracked import untracked
from .first_order import Last, Mapped, failure
from .logdet import with_entries


def cholesky(A: Any) -> tuple[SparseMatrix, Tensor]:
    """A lower-triangular L and an order of the unknowns that keeps it sparse: `A[order][:, order] == L @ L.mH`.

    `order` and the pattern of L depend on A's pattern alone, which keeps them. L has first derivatives in every mode,
    and as in torch, the gradient for A is Hermitian. To solve with A, a `Solver` is faster than L.

    Args:
        A: a Hermitian positive definite matrix with both triangles stored, or a batch of them, as anything that
            `as_sparse` takes. If the members of a batch have different patterns, each has its own order.

    Raises:
        SolveError: if A is not Hermitian, not positive definite, singular to working precision or not finite.
        MemoryError: if L would not fit in the host's memory.
    """
    if torch.compiler.is_compiling():  # The size of L is not known until the pattern has been analysed.
        return eagerly(cholesky, A)
    A = square_matrix(with_entries("cholesky", A))
    refuse_capture(A.device, "cholesky checks its pivots on the host")
    given, batch, n = A.pattern, tuple(A.shape[:-2]), A.shape[-1]
    if not math.prod(given.shape[:-1]):
        return A, torch.empty(given.shape[:-1], dtype=torch.int64, device=A.device)
    with untracked(A.device):
        plan = Cholesky(given._structure)
        pattern, order = plan.pattern.structure, plan.pattern.order.view(*given.shape[:-2], n).clone()
    L = _Cholesky.apply(plan, given._structure, Fold(batch, batch, None), folded_values(A.values))
    return SparseMatrix(
        Pattern._around(pattern, given._index_dtype, given.shape), L.reshape(*A.values.shape[:-1], pattern.entries)
    ), order


class _Cholesky(Mapped):
    @staticmethod
    def forward(plan: Cholesky, structure: Structure, fold: Fold, values: Tensor) -> Tensor:
        if not len(values):
            return values.new_empty(0, plan.pattern.structure.entries)
        A = StoredOperator(structure, values.detach(), Reader(values.device, {}, may_assume=False), adjoint=False)
        fail = functools.partial(failure, "cholesky", fold.fitted(len(values) * structure.members, 1))
        with without_autocast(values.device):
            return plan.factor(A, fail)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.plan = inputs[0]
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, L_bar: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, _derivative(ctx.plan, True, _Factor.apply("cholesky", None, *ctx.saved_tensors), L_bar)

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor) -> Tensor:
        with autograd.primals(ctx.saved_tensors) as (L,):
            return _derivative(ctx.plan, False, _Factor.apply("cholesky", None, L), dots[-1])


class _Factor(Last):
    """L, as a derivative reads it."""

    @staticmethod
    def forward(operation: str, owner: None, L: Tensor) -> Tensor:
        return L.detach()


def _derivative(plan: Cholesky, is_adjoint: bool, L: Tensor, direction: Tensor) -> Tensor:
    if autograd.is_batched_gradient(direction):
        return autograd.on_each_slice(functools.partial(_derivative, plan, is_adjoint), L, direction)
    return _Derivative.apply(plan, is_adjoint, L, direction)


class _Derivative(autograd.Primitive):
    """The linear map from Ȧ to L̇, or its adjoint."""

    @staticmethod
    def forward(plan: Cholesky, is_adjoint: bool, L: Tensor, direction: Tensor) -> Tensor:
        with without_autocast(L.device):
            return (plan.gradient if is_adjoint else plan.tangent)(L.detach(), direction.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.plan, ctx.is_adjoint, L, _ = inputs
        ctx.save_for_backward(L)
        ctx.save_for_forward(L)

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor) -> tuple[None, None, Tensor, Tensor]:
        """What it gives for L only leads to the refusal of `_Factor`."""
        (L,) = ctx.saved_tensors
        return None, None, L, _derivative(ctx.plan, not ctx.is_adjoint, L, result_bar)

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor) -> Tensor:
        with autograd.primals(ctx.saved_tensors) as (L,):
            return _derivative(ctx.plan, ctx.is_adjoint, L, dots[-1])

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], plan: Cholesky, is_adjoint: bool, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        operands = list(zip(tensors, dims[2:], strict=True))
        return autograd.as_more_systems(functools.partial(_derivative, plan, is_adjoint), operands, info.batch_size)
