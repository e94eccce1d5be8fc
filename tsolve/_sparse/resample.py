"""A matrix at the entries of another pattern. Sums, triangles and diagonals are all made of this linear map."""

from typing import Any, Protocol

from torch import Tensor

from .._torch import autograd as transforms


class Resamples(Protocol):
    """A Resampling, or its stand-in."""

    def adjoint(self) -> "Resamples": ...
    def apply(self, values: Tensor) -> Tensor: ...


def resample(resampling: Resamples, values: Tensor) -> Tensor:
    if transforms.is_batched_gradient(values):
        return transforms.on_each_slice(lambda values, _: resample(resampling, values), values, values)
    return _Resample.apply(resampling, values)


class _Resample(transforms.Primitive):
    @staticmethod
    def forward(resampling: Resamples, values: Tensor) -> Tensor:
        return resampling.apply(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.resampling = inputs[0]

    @staticmethod
    def backward(ctx: Any, result_bar: Tensor) -> tuple[None, Tensor]:
        return None, resample(ctx.resampling.adjoint(), result_bar)

    @staticmethod
    def jvp(ctx: Any, _: None, values_dot: Tensor) -> Tensor:
        with transforms.primals([]):
            return resample(ctx.resampling, values_dot)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], resampling: Resamples, values: Tensor) -> tuple[Tensor, int]:
        return transforms.as_more_systems(lambda v: resample(resampling, v), [(values, dims[1])], info.batch_size)
