"""Least squares as a solve with K = [[γI, M], [Mᴴ, 0]], where M is A or Aᴴ above damp · I.

K is linear in A and in damp, so the rules of a solve serve, to any order. K is Hermitian, and A appears in it twice.
Its second appearance gives the gradient's term in the residual.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._operators import forms
from .._operators.augmented import Layout
from .._torch.autograd import is_recorded
from .._torch.internals import is_transforming
from . import solve_rule as solve


@dataclass(frozen=True)
class _Augmented(forms.Composite):
    inner: Any
    layout: Layout

    def _by_member(self, block: Tensor) -> Tensor:
        return block.reshape(block.shape[0], self.layout.members, self.layout.short_side, block.shape[2])

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
        # Re⟨y, K x⟩ holds Re⟨y₁, M x₂⟩ + Re⟨x₁, M y₂⟩, which is one such term with twice the columns.
        layout = self.layout
        (*y1, y2), (*x1, x2) = y.split(layout.blocks, 1), x.split(layout.blocks, 1)
        long, damped, short = (torch.cat(pair, 2) for pair in zip((*y1, x2), (*x1, y2), strict=True))
        own, own_wanted = layout.without_damp(params), layout.without_damp(wanted)
        gradients: list[Tensor | None] = [None] * len(own)
        if any(own_wanted):
            gradients = forms.pullback(
                self.inner, own, own_wanted, *((short, long) if layout.is_wide else (long, short))
            )
        if layout.is_damped:
            gradients.append(_real_dot(self._by_member(damped), self._by_member(short)) if wanted[-1] else None)
        return gradients

    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor) -> Tensor:
        layout = self.layout
        long, damped, short = x.split(layout.blocks, 1)
        own, own_dots = layout.without_damp(params), layout.without_damp(dots)
        changes = [torch.zeros_like(block) for block in (long, damped, short)]
        if any(dot is not None for dot in own_dots):
            changes[0] = forms.tangent(self.inner, own, own_dots, short, adjoint=layout.is_wide)
            changes[2] = forms.tangent(self.inner, own, own_dots, long, adjoint=not layout.is_wide)
        if layout.is_damped and (damp_dot := dots[-1]) is not None:
            changes[1], from_damp = (
                (damp_dot[:, :, None, None] * self._by_member(block)).reshape(short.shape) for block in (short, damped)
            )
            changes[2] = changes[2] + from_damp
        return torch.cat(changes, 1)


def _real_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).real.sum((2, 3))


@dataclass(frozen=True)
class _OnAugmented:
    """A request, with K in place of A as its form."""

    request: solve.Solves
    form: _Augmented

    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        return self.request.solve(role, adjoint, b, x0, params)

    def release(self) -> None:
        self.request.release()


def may_be_differentiated(params: Sequence[Tensor]) -> bool:
    return is_transforming() or is_recorded(*params)


def lstsq(request: solve.Solves, layout: Layout, b: Tensor, params: Sequence[Tensor]) -> Tensor:
    long, damped, short = layout.blocks
    side = torch.nn.functional.pad(b, (0, 0, long + damped, 0) if layout.is_wide else (0, 0, 0, damped + short))
    solution, _ = solve.solve(_OnAugmented(request, _Augmented(request.form, layout)), side, None, params)
    # A copy, since the rules keep the whole solution, and x is only a small part of it.
    return (solution[:, :long] if layout.is_wide else solution[:, long + damped :]).clone()
