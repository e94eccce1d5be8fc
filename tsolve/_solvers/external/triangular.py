"""Substitution by a library. It gets the triangle alone, with a whole diagonal that it can divide by."""

import cmath

import torch
from torch import Tensor

from ..._kernels.indexing import as_systems, expand_starts
from ..._kernels.interface import MISSING_PIVOT, UNIT_PIVOT
from ..._sparse.backends import Library
from ..._sparse.indices.canonical import Canonical
from ..._sparse.indices.triangle import triangle_of
from ..._sparse.systems import Systems
from ..._torch.untracked import untracked


def substitute(
    library: Library, canonical: Canonical, values: Tensor, b: Tensor, *, upper: bool, unit: bool
) -> tuple[Tensor, bool]:
    """The solution in the shape of b, and whether it is finite. It is NaN in a row that cannot be solved."""
    backend, device = library.backend, library.workplace(b.device)
    triangle, sources, diagonal = _triangle(canonical, upper, unit)
    values, sides = torch.atleast_2d(canonical.gather(values)), b.view(as_systems(b.shape))
    if sources is not None:
        stand_ins = values.new_zeros(len(values), 2)
        stand_ins[:, UNIT_PIVOT], stand_ins[:, MISSING_PIVOT] = 1, 0
        values = canonical.take(torch.cat((values, stand_ins), 1), sources)

    # A library would raise for the whole batch at a zero pivot.
    pivots = canonical.take(values, diagonal)
    if has_zeros := not pivots.all():
        values = values.index_copy(1, diagonal.long(), pivots.where(pivots != 0, 1))
    matrices = Systems(triangle, values, triangle.height, device, split=False)
    results = (
        backend.substitute(backend.load(matrices[at]), sides[at].to(device), upper=upper) for at in range(len(sides))
    )
    # Not a view, which autograd would not let the user change in place.
    x = b.new_empty(b.shape)
    torch.stack([library.checked(result, sides.shape[1:], b) for result in results], out=x.view_as(sides))
    if not has_zeros and cmath.isfinite((x.sum() + pivots.sum()).item()):
        return x, True
    x.view_as(sides).masked_fill_((~pivots.isfinite() | (pivots == 0)).unsqueeze(2), torch.nan)
    return x, bool(x.isfinite().all())


def _triangle(canonical: Canonical, upper: bool, unit: bool) -> tuple[Canonical, Tensor | None, Tensor]:
    """The triangle's pattern; the source of each of its entries, among the distinct values followed by the two
    stand-ins for a diagonal entry, or None if it is the whole matrix; and where its diagonal entries are."""
    if (key := (_triangle, upper, unit)) not in canonical.kept:
        starts, cols = csr = canonical.sorting.csr
        with untracked(cols.device):
            strict = triangle_of(csr, None, upper=upper, unit=unit)
            every_row = torch.arange(canonical.height, device=cols.device)
            dtype = cols.dtype if len(strict.cols) + canonical.height < 2**31 else torch.int64
            rows = torch.cat((expand_starts(starts, len(cols))[strict.sources], every_row)).to(dtype)
            triangle = Canonical(rows, torch.cat((strict.cols, every_row)).to(dtype), canonical.height, 1)
            sources = triangle.gather(torch.cat((strict.sources, strict.pivots))) % (len(cols) + 2)
            bounds = triangle.sorting.csr.starts
            is_whole = len(sources) == len(cols) and bool((sources < len(cols)).all())
            found = triangle, None if is_whole else sources, bounds[:-1] if upper else bounds[1:] - 1
        canonical.kept[key] = found
    return canonical.kept[key]
