"""Least squares as a solve with the augmented matrix K = [[γI, M], [Mᴴ, 0]].

M is the tall matrix of `damped.py`. K is linear in A and in damp, so the derivative rules of a solve serve, to any
order. K is Hermitian, and A appears in it twice. Its second appearance gives the gradient's term in the residual.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels.readback import Reader
from .._sparse.indices import members
from .damped import DampedOperator, Layout, dilation_of
from .protocol import Form


class AugmentedForm(Form):
    """K, around the form of A."""

    def __init__(self, inner: Any, layout: Layout) -> None:
        self.inner, self.layout, self.has_entries = inner, layout, inner.has_entries

    def bind(self, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool) -> "DampedOperator":
        reader.confirm("lstsq runs LSMR's recurrence for the scalars on the host")
        inner = self.inner.structure if self.has_entries else self.inner
        return DampedOperator(inner, self.layout, params, like, reader)

    def to_tasks(self, b: Tensor, role: str) -> Tensor:
        layout, systems = self.layout, len(b) * self.layout.members
        blocks = zip(b.split(layout.blocks, 1), layout.lengths, strict=True)
        return torch.cat([members.unstacked(block, systems, length).mT for block, length in blocks], -1)

    def from_tasks(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        parts = x.split(self.layout.lengths, -1)
        return torch.cat([members.stacked(part.mT, shape[0], self.layout.members) for part in parts], 1)

    def is_empty(self, tasks: Tensor) -> bool:
        return tasks.numel() == 0 or self.layout.short_side == 0

    def shown(self, x: Tensor, role: str) -> Tensor:
        return self.layout.part_for(x, equations=role == "adjoint")

    def fingerprint(self, params: Sequence[Tensor], like: Tensor) -> Any:
        if self.has_entries:
            return None
        whole, vector = dilation_of(self.inner, self.layout.without_damp(params), like)
        return whole.fingerprint((), vector)

    def _by_member(self, block: Tensor) -> Tensor:
        return block.reshape(block.shape[0], self.layout.members, self.layout.short_side, block.shape[2])

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
        # Re⟨y, K x⟩ holds Re⟨y₁, M x₂⟩ + Re⟨x₁, M y₂⟩, which is one such term with twice the columns.
        layout = self.layout
        (*y1, y2), (*x1, x2) = y.split(layout.blocks, 1), x.split(layout.blocks, 1)
        long, damped, short = (torch.cat(pair, 2) for pair in zip((*y1, x2), (*x1, y2), strict=True))
        own, own_wanted = layout.without_damp(params), layout.without_damp(wanted)
        gradients: Sequence[Tensor | None] = [None] * len(own)
        if any(own_wanted):
            gradients = self.inner.pullback(own, own_wanted, *((short, long) if layout.is_wide else (long, short)))
        if not layout.is_damped:
            return [*gradients]
        return [*gradients, _real_dot(self._by_member(damped), self._by_member(short)) if wanted[-1] else None]

    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
        layout = self.layout
        long, damped, short = x.split(layout.blocks, 1)
        own, own_dots = layout.without_damp(params), layout.without_damp(dots)
        changes = [torch.zeros_like(block) for block in (long, damped, short)]
        if any(dot is not None for dot in own_dots):
            changes[0] = self.inner.tangent(own, own_dots, short, adjoint=layout.is_wide)
            changes[2] = self.inner.tangent(own, own_dots, long, adjoint=not layout.is_wide)
        if layout.is_damped and (damp_dot := dots[-1]) is not None:
            changes[1], from_damp = (
                (damp_dot[:, :, None, None] * self._by_member(block)).reshape(short.shape) for block in (short, damped)
            )
            changes[2] = changes[2] + from_damp
        return torch.cat(changes, 1)


def _real_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum((2, 3))
