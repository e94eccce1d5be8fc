"""Substitution by a library. It gets the triangle alone, with a whole diagonal that it can divide by."""

import torch
from torch import Tensor

from .._kernels.indexing import expand_starts
from .._kernels.interface import MISSING_PIVOT, UNIT_PIVOT
from .._pattern.canonical import Canonical
from .._pattern.triangle import triangle_of
from .._pattern.untracked import untracked
from .library import Library
from .systems import Systems


def substitute(
    library: Library, canonical: Canonical, values: Tensor, b: Tensor, *, upper: bool, unit: bool
) -> tuple[Tensor, bool]:
    """The (systems, n, columns) solution, and whether it is finite. It is NaN in a row that cannot be solved."""
    backend, device = library.backend, library.workplace(b.device)
    triangle, sources, diagonal = _triangle(canonical, upper, unit)
    stand_ins = values.new_zeros(len(values), 2)
    stand_ins[:, UNIT_PIVOT], stand_ins[:, MISSING_PIVOT] = 1, 0
    values = canonical.take(torch.cat((canonical.gather(values), stand_ins), 1), sources)

    unusable = ~values.isfinite()
    unusable[:, diagonal] |= canonical.take(values, diagonal) == 0
    if not (is_sound := not unusable.any()):  # The other systems are still solved, and the caller finds the cause.
        values = values.masked_fill(unusable, 1)
    matrices = Systems(triangle, values, triangle.height, device, split=False)
    x = b.new_empty(b.shape)
    for at, side in enumerate(b.to(device)):
        x[at] = library.checked(backend.substitute(backend.load(matrices[at]), side, upper=upper), side.shape, b)
    if not is_sound:
        systems, entries = unusable.nonzero().unbind(1)
        x[systems, expand_starts(triangle.sorting.csr.starts, values.shape[1])[entries]] = torch.nan
    return x, bool(x.isfinite().all())


def _triangle(canonical: Canonical, upper: bool, unit: bool) -> tuple[Canonical, Tensor, Tensor]:
    """The triangle's pattern; the source of each of its entries, among the distinct values followed by the two
    stand-ins for a diagonal entry; and where its diagonal entries are."""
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
            found = triangle, sources, bounds[:-1] if upper else bounds[1:] - 1
        canonical.kept[key] = found
    return canonical.kept[key]
