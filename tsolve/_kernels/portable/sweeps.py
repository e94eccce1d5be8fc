"""A preconditioner's sweeps, and ILU(0), in torch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..indexing import Csr
from ..interface import ABSENT, GIVEN, RESULT, Sweeps
from ..sweeps import DenseProduct, Gather, Scatter, Substitution, Sweep, tabulate
from .blocks import blocks_times
from .residuals import unit_of, widen
from .triangular import substitute


def arrange_sweeps(sweeps: Sequence[Sweep], scratch: int, dtype: torch.dtype, outer: torch.dtype) -> Sweeps:
    return tabulate(sweeps, scratch, dtype, lambda _: 0, lambda _: ())


def run_sweeps(sweeps: Sweeps, r: Tensor, z: Tensor, scratch: Tensor) -> None:
    def vector(name: int) -> Tensor:
        """With all that follows it."""
        return r if name == GIVEN else z if name == RESULT else scratch[..., name:]

    unit: Tensor | int = 1
    for sweep in sweeps.steps:
        n, source, values = sweep.rows, vector(sweep.source), sweep.values
        if isinstance(sweep, Scatter):
            result = values[:, None] * source[..., :n] / unit
            places = torch.arange(n, device=r.device) if sweep.indices is None else sweep.indices
            vector(sweep.target)[..., places[places >= 0]] = result[..., places >= 0].to(z.dtype)
            continue
        if isinstance(sweep, Gather):
            taken = source[..., :n] if sweep.indices is None else source[..., sweep.indices] * (sweep.indices >= 0)
            result = values[:, None] * taken
            unit = unit_of(result.abs().mean(-1, keepdim=True)) if sweep.finds_unit else 1
            result = unit * result
        elif isinstance(sweep, Substitution):
            result = substitute(sweep.schedule, values, source[..., :n].mT.contiguous())[0].mT
        elif isinstance(sweep, DenseProduct):
            result = widen(source[..., :n]) @ values.view(-1, n, n).mT
        else:
            size, count = sweep.tile, len(sweep.csr.cols)
            tiles = values[:, : count * size**2].view(len(values), count, size, size)
            whole = source.shape[-1] // size * size
            result = torch.stack([blocks_times(sweep.csr, tiles, x[:, :whole]) for x in source.unbind(1)], 1)
            result *= sweep.factor
            for name, factor in ((sweep.base, 1), (sweep.side, sweep.side_factor)):
                result += 0 if name == ABSENT else factor * vector(name)[..., :n]
        vector(sweep.target)[..., :n] = result


def factor_incompletely(csr: Csr, diagonal: Tensor, lower: object, values: Tensor) -> Tensor:
    values, starts, cols, pivots = values.clone(), csr.starts.tolist(), csr.cols.tolist(), diagonal.tolist()
    for row, pivot in enumerate(pivots):
        places = {cols[at]: at for at in range(starts[row], starts[row + 1])}
        for at in range(starts[row], pivot):
            values[:, at] /= values[:, pivots[cols[at]]]
            shared = [theirs for theirs in range(pivots[cols[at]] + 1, starts[cols[at] + 1]) if cols[theirs] in places]
            values[:, [places[cols[theirs]] for theirs in shared]] -= values[:, at, None] * values[:, shared]
    return values
