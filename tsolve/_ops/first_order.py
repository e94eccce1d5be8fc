"""What the operations with first derivatives only have in common."""

import functools
from typing import Any, NoReturn

from torch import Tensor

from .._sparse.errors import SolveError
from .._sparse.operands import Fold
from .._torch import autograd
from .._torch.compile import StandIn, later, like, record


def failure(operation: str, fold: Fold, system: int, cause: str) -> SolveError:
    place = fold.describe(system, 0).partition(", column")[0]
    return SolveError(f"{operation} failed{place and f' for {place}'}: {cause}.")


def _refuse_second_derivative(operation: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"{operation} has first derivatives only, and this needs its second. Leave it out of the function whose higher "
        "derivatives you take, or use finite differences of its gradient."
    )


class Mapped(autograd.Primitive):
    """A primitive whose last argument is (copies, entries) values."""

    @classmethod
    def vmap(cls, info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        apply = functools.partial(cls.apply, *inputs[:-1])
        return autograd.as_more_systems(apply, [(inputs[-1], dims[-1])], info.batch_size)


class Last(Mapped):
    """forward(operation, owner, values) is part of a first derivative, and has none of its own. As a primitive by
    itself, it fails only in a pass that needs that one."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.operation, ctx.is_traced = inputs[0], isinstance(inputs[1], StandIn)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        _refuse_second_derivative(ctx.operation)

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor | None) -> tuple[None, None, Tensor | None]:
        if result_bar is None:
            return None, None, None
        if not ctx.is_traced:
            _refuse_second_derivative(ctx.operation)
        # A backward graph is traced whether or not it will run, so the error waits until it does.
        refusal = later(_refuse_second_derivative, ctx.operation, result_bar)
        return None, None, record(refusal, like(result_bar, *result_bar.shape))[0]
