"""The stand-in for a matrix-free form while a graph is traced, since the user's function must not be."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.compile import StandIn, later, like, record
from .protocol import Form


def _pullback(form: Form, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor]:
    gradients = form.pullback([param.detach() for param in params], wanted, y.detach(), x.detach())
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients if gradient is not None]


class TracedMatrixFree(StandIn):
    has_entries = False

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
        outputs = [like(param, *param.shape) for param, want in zip(params, wanted, strict=True) if want]
        gradients = iter(record(later(_pullback, self, params, wanted, y, x), *outputs))
        return [next(gradients) if want else None for want in wanted]

    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
        raise NotImplementedError(
            "a compiled graph has no forward mode for a LinearOperator's params: use reverse mode"
        )
