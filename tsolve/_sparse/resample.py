"""A matrix at the entries of another pattern. Sums, triangles and diagonals are all made of this linear map."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import autograd as transforms
from .._torch.compile import StandIn, later, like
from .indices import derived
from .indices.positions import can_be_numbered, distinct_entries, flattened
from .indices.structure import Structure
from .traced import TracedStructure


class _Picks(NamedTuple):
    indices: Tensor | None
    """For each entry of the target, which distinct entry of the source it is. None if they are the same."""
    padded: bool
    """Whether some are missing from the source, and point one past its end."""


def _picks(target: Structure, source: Structure) -> _Picks:
    (rows, cols), target_cols, shape = distinct_entries(source), target.cols, target.shape
    if not can_be_numbered(shape):  # Only the columns that are in use need a number.
        in_use, ranks = torch.cat((cols, target_cols)).unique(return_inverse=True)
        cols, target_cols, shape = ranks[: len(cols)], ranks[len(cols) :], (shape[0], len(in_use))
    wanted, present = flattened(target.rows, target_cols, shape), flattened(rows, cols, shape)
    if torch.equal(wanted, present):
        return _Picks(None, False)
    indices = torch.searchsorted(present, wanted)
    found = torch.nn.functional.pad(present, (0, 1), value=-1)[indices] == wanted
    return _Picks(indices.where(found, len(present)).to(source.rows.dtype), not bool(found.all()))


@dataclass(frozen=True)
class Resampling:
    """Each entry of the target gets the sum of the source's entries at its position, or zero if there is none.

    The adjoint is the same map with the two exchanged. Both only gather, so neither needs atomics.
    """

    target: Structure
    source: Structure

    def adjoint(self) -> "Resampling":
        return Resampling(self.source, self.target)

    def apply(self, values: Tensor) -> Tensor:
        """From (systems, source entries) to a new tensor. On one structure it is the identity, duplicates or not."""
        if self.target.by_rows is self.source.by_rows:
            return values.clone(memory_format=torch.contiguous_format)
        indices, padded = derived.once(_picks, self.target, self.source)
        sums = self.source.by_rows.gather(values.float() if values.element_size() == 2 else values).to(values.dtype)
        if indices is None:
            return sums.clone() if self.source.by_rows.sorting.order is None else sums
        return self.source.by_rows.take(torch.nn.functional.pad(sums, (0, 1)) if padded else sums, indices)


class TracedResampling(StandIn):
    def __init__(self, target: TracedStructure, source: TracedStructure) -> None:
        super().__init__(later(Resampling, target, source))
        self._target, self._source = target, source

    def adjoint(self) -> "TracedResampling":
        return TracedResampling(self._source, self._target)

    def apply(self, values: Tensor) -> Tensor:
        return self._record("apply", (values,), like(values, values.shape[0], self._target.entries))[0]


Resamples = Resampling | TracedResampling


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
