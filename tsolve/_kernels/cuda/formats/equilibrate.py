"""The host's side of equilibrate.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...interface import Scaling
from ..runtime.compiler import Program
from ..runtime.launcher import WARP, in_use
from ..runtime.teams import Storage, launch_teams

# One thread would take longer over a longer row than a sweep in torch operations does.
_LONGEST_ROW = 2000


def equilibrate(
    layouts: Sequence[Storage], moduli: Sequence[Tensor], diagonal: Tensor, zeros: Tensor
) -> Scaling | None:
    if max(layout.longest_row for layout in layouts) > _LONGEST_ROW:
        return None
    (systems, n), spreads = diagonal.shape, torch.empty_like(zeros)
    factors, work = zeros.new_empty(2, systems, n), zeros.new_empty(8, systems, n)
    sides = [(*layout.csr, values) for layout, values in zip(layouts, moduli, strict=True)]
    program, shape = (
        Program("equilibrate", diagonal.dtype, sides[0][1].dtype),
        (n, layouts[0].members, moduli[0].shape[1]),
    )
    launch_teams(
        program, "equilibrate", work, systems, 1, -(-n // WARP), shape, *sides, diagonal, zeros, factors, spreads, work
    )
    in_use(*layouts[0].csr, *layouts[1].csr)
    return Scaling(factors[0], factors[1], spreads)
