"""A preconditioner's sweeps, and the kernels that set one up, in torch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..indexing import Csr, expand_starts
from ..interface import ABSENT, GIVEN, RESULT, Sweeps
from ..sweeps import Substitution, Sweep, tabulate
from .triangular import substitute


def arrange_sweeps(sweeps: Sequence[Sweep], scratch: int) -> Sweeps:
    return tabulate(sweeps, scratch, lambda _: ())


def apply_sweeps(sweeps: Sweeps, r: Tensor) -> Tensor:
    vectors = {ABSENT: r.new_zeros(()), GIVEN: r}
    for sweep in sweeps.steps:
        change = vectors[sweep.side]
        if isinstance(sweep, Substitution):
            vectors[sweep.target] = substitute(sweep.schedule, sweep.values, change.mT.contiguous())[0].mT
            continue
        if sweep.csr is not None:
            terms = sweep.values[:, None] * vectors[sweep.source][..., sweep.csr.cols]
            rows = expand_starts(sweep.csr.starts, terms.shape[-1])
            change = change - r.new_zeros(*r.shape[:2], sweep.rows).index_add_(-1, rows, terms)
        change = change if sweep.weights is None else sweep.weights[:, None] * change
        vectors[sweep.target] = vectors[sweep.base] + sweep.factor * change
    return vectors[RESULT].contiguous()


def multiply_sparse(rows: Tensor, c: Csr, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    result, width = a_values.new_zeros(len(a_values), len(c.cols)), 1 + int(c.cols.max())
    places, a_rows = rows.long() * width + c.cols, expand_starts(a.starts, len(a.cols))
    lengths = b.starts.diff()[a.cols]
    for k in range(int(lengths.max())):
        live = (lengths > k).nonzero().squeeze(1)
        at = b.starts[a.cols[live]] + k
        place = torch.searchsorted(places, a_rows[live].long() * width + b.cols[at])
        result.index_add_(1, place, a_values[:, live] * b_values[:, at])
    return result


def factor_incompletely(csr: Csr, diagonal: Tensor, lower: object, values: Tensor) -> Tensor:
    values, starts, cols, pivots = values.clone(), csr.starts.tolist(), csr.cols.tolist(), diagonal.tolist()
    for row, pivot in enumerate(pivots):
        places = {cols[at]: at for at in range(starts[row], starts[row + 1])}
        for at in range(starts[row], pivot):
            values[:, at] /= values[:, pivots[cols[at]]]
            shared = [theirs for theirs in range(pivots[cols[at]] + 1, starts[cols[at] + 1]) if cols[theirs] in places]
            values[:, [places[cols[theirs]] for theirs in shared]] -= values[:, at, None] * values[:, shared]
    return values
