"""The tentative prolongator T, which is the near-nullspace cut into aggregates."""

import torch
from torch import Tensor

from ...._kernels import kernels_for
from ..completion import reciprocal_or_zero


def tentative_prolongator(members: Tensor, count: int, nullspace: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The (n, m) rows of a T with orthonormal columns, and the coarse near-nullspace R with T R = the fine one.

    `members` has each unknown's aggregate, or −1 for a row of zeros. This is Gram-Schmidt, twice over and in all the
    aggregates at once. A vector that depends on the earlier ones there, to within rounding by eps, leaves a column
    of zeros.
    """
    (n, m), rows = nullspace.shape, (members >= 0).nonzero().squeeze(1)
    T, R = nullspace.new_zeros(n, m), nullspace.new_zeros(m, m, count)
    if not len(rows):
        return T, R.view(count * m, m)
    owners, order = members[rows].sort(stable=True)
    vectors, in_order = nullspace[rows[order]].mT.contiguous(), torch.arange(len(rows), device=rows.device).int()
    runs = torch.searchsorted(owners, torch.arange(count + 1, device=rows.device), out_int32=True)

    def dots(u: Tensor, v: Tensor) -> Tensor:
        return kernels_for(u.device).sum_runs(u.conj() * v, in_order, runs)

    for j, vector in enumerate(vectors.split(1)):
        size = dots(vector, vector).real.sqrt()
        for _ in range(2 if j else 0):
            R[:j, j] += (overlaps := dots(vectors[:j], vector))
            vector -= (overlaps.index_select(1, owners) * vectors[:j]).sum(0)
        left = dots(vector, vector).real.sqrt()
        R[j, j] = left = (left * (left > eps**0.75 * size))[0]
        vector *= reciprocal_or_zero(left)[owners]
    return T.index_copy_(0, rows[order], vectors.mT), R.permute(2, 0, 1).reshape(count * m, m)
