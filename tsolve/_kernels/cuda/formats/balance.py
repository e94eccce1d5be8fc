"""The host's side of balance.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.compiler import Program
from ..runtime.launcher import WARP, in_use
from ..runtime.teams import Storage, launch_teams

# One thread would take longer over a longer row than a sweep in torch operations does.
_LONGEST_ROW = 2000


def balance(layouts: Sequence[Storage], moduli: Sequence[Tensor], logs: Tensor, is_active: Tensor) -> Tensor | None:
    if max(layout.longest_row for layout in layouts) > _LONGEST_ROW:
        return None
    (_, systems, n), best = logs.shape, logs.clone(memory_format=torch.contiguous_format)
    sides = [(*layout.csr, values) for layout, values in zip(layouts, moduli, strict=True)]
    program, shape = Program("balance", torch.float64, sides[0][1].dtype), (n, layouts[0].members, moduli[0].shape[1])
    work = best.new_empty(4, *best.shape)
    launch_teams(program, "balance", best, systems, 1, -(-n // WARP), shape, *sides, is_active, best, work)
    in_use(*layouts[0].csr, *layouts[1].csr)
    return best
