"""logdet under torch.compile, in the way that `_autograd/traced.py` describes. Imported only while tracing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._solvers.direct.determinant import LogDeterminant, second_derivative_error
from .._sparse.traced import Description, TracedStructure
from .._torch.handles import resolve
from .._torch.internals import as_if_eager, bare
from . import logdet as primitive


@torch.library.custom_op("tsolve::logdet", mutates_args=())
def _value(system: Tensor, batch: Sequence[int], members: int, values: Tensor) -> Tensor:
    with as_if_eager():
        return LogDeterminant(resolve(system), batch).value(values)


@torch.library.custom_op("tsolve::logdet_derivative", mutates_args=())
def _derivative(system: Tensor, batch: Sequence[int], values: Tensor) -> Tensor:
    with as_if_eager():
        return LogDeterminant(resolve(system), batch).derivative(values)


@torch.library.custom_op("tsolve::logdet_second_derivative", mutates_args=())
def _refuse(cotangent: Tensor) -> Tensor:
    """A backward graph is traced whether or not it will run, so the error waits until it does."""
    raise second_derivative_error()


_value.register_fake(lambda _, batch, members, values: values.new_empty(values.shape[0], members))
_derivative.register_fake(lambda _, batch, values: values.new_empty(values.shape))
_refuse.register_fake(lambda cotangent: cotangent.new_empty(cotangent.shape))


@dataclass(frozen=True)
class _TracedLogDeterminant:
    system: Tensor
    form: TracedStructure
    batch: Sequence[int]
    members: int
    n: int

    def value(self, values: Tensor) -> Tensor:
        return _value(self.system, self.batch, self.members, values)

    def derivative(self, values: Tensor) -> Tensor:
        return _derivative(self.system, self.batch, values)

    def refuse(self, cotangent: Tensor) -> Tensor:
        return _refuse(cotangent)

    def release(self) -> None:
        """The graph drops the handle when it has no more use for it."""


@torch.compiler.allow_in_graph
def run(system: Tensor, pattern: Description, batch: Sequence[int], members: int, n: int, values: Tensor) -> Tensor:
    return primitive.logdet(_TracedLogDeterminant(bare(system), TracedStructure(*pattern), batch, members, n), values)
