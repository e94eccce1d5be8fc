"""A cycle on several ranks. The sweeps between two exchanges of ghosts are one launch."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ...._kernels.interface import Sweeps
from ...._kernels.portable.residuals import unit_of
from ...._kernels.sweeps import Sweep
from ...._operators.stored import StoredOperator
from .cycle import Exchange


def on_ranks(
    steps: list[Sweep | Exchange], length: int, dtype: torch.dtype, A: StoredOperator
) -> Callable[[Tensor], Tensor]:
    """`length` and `dtype` are those of the scratch space."""
    runs: list[Sweeps | Exchange] = []
    for is_exchange, group in itertools.groupby(steps, lambda step: isinstance(step, Exchange)):
        some: list = list(group)
        runs += some if is_exchange else [A.kernels.arrange_sweeps(some, length, dtype, A.values.dtype)]

    @functools.cache
    def scratch_for(tasks: torch.Size) -> Tensor:
        return A.values.new_empty(*tasks, length, dtype=dtype)

    def apply(r: Tensor) -> Tensor:
        unit = unit_of(A.ranks.total(torch.linalg.vector_norm(r, 1, -1)) / A.n)[..., None] if dtype != r.dtype else None
        r = r if unit is None else r * unit
        z, scratch = torch.empty_like(r), scratch_for(r.shape[:2])
        for run in runs:
            if isinstance(run, Sweeps):
                A.kernels.run_sweeps(run, r, z, scratch)
            else:
                nodes, block, first = run
                vectors = scratch.flatten(0, 1)[:, first : first + nodes.width * block]
                nodes.fill_ghosts(vectors.unflatten(1, (nodes.width, block)))
        return z if unit is None else z.div_(unit)

    return apply
