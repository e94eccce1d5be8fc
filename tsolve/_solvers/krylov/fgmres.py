"""Flexible GMRES (Saad, 1993), for a preconditioner that may differ from one step to the next.

GMRES finds y and then returns M V y, which assumes that M is linear. This method keeps each z = M v and returns Z y, at
twice the memory. With a fixed M the two are the same, so a built-in preconditioner runs in GMRES's compiled loop.
"""

import torch
from torch import Tensor

from ..._operators.functions import LinearMap
from .gmres import RestartedGMRES, arnoldi_cycle
from .monitor import Monitor


class FlexibleGMRES(RestartedGMRES):
    name, option_type, usage = "fgmres", None, ""
    products, is_flexible, if_stuck = 4.5, True, "a more accurate inner solve"

    def step(
        self, A: LinearMap, M: LinearMap, r: Tensor, r_norm: Tensor, x: Tensor, basis: Tensor, monitor: Monitor
    ) -> Tensor:
        preconditioned = torch.empty_like(basis)
        slots = iter(preconditioned.unbind(-2))
        weights = arnoldi_cycle(lambda v: A(next(slots).copy_(M(v))), r, r_norm, x, basis, monitor)
        return (weights @ preconditioned[..., : weights.shape[-1], :]).squeeze(-2)
