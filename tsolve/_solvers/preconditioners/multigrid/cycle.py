"""A V-cycle as a list of sweeps.

The smoother is a Chebyshev polynomial in D⁻¹ A, taken one root at a time. It is the same before and after the coarse
correction, so the cycle of Aᴴ is the adjoint of A's. D bounds the spectrum by 1 with no estimate, and the polynomial is
smaller than 1 on all of that range, so the cycle of a positive definite matrix is positive definite.
"""

import functools

import torch

from ...._kernels.indexing import Csr
from ...._kernels.interface import GIVEN, RESULT
from ...._kernels.sweeps import Sweep, Update
from ...._torch.untracked import untracked
from ..completion import on_adjoint
from .chebyshev import step_lengths
from .levels import Level

# The top of a coarse level's spectrum is well under the bound.
_COARSE_TOP = 0.9


@functools.lru_cache(maxsize=16)
def _full_pattern(n: int, device: torch.device) -> Csr:
    with untracked(device):
        index = torch.arange(n + 1, dtype=torch.int32, device=device)
        return Csr(index * n, index[:n].repeat(n))


def v_cycle(levels: list[Level], degree: int, *, adjoint: bool) -> tuple[list[Sweep], int]:
    """The sweeps, and the length of their scratch space."""
    down: list[Sweep] = []
    up: list[Sweep] = []
    b, result, used = GIVEN, RESULT, 0
    for depth, level in enumerate(levels):
        n = level.structure.shape[0]
        if level.inverse is not None:
            values = (level.inverse.mH if adjoint else level.inverse).resolve_conj().flatten(1).contiguous()
            level.structure.by_rows.kernels.in_use(*(full := _full_pattern(n, values.device)))
            down.append(Update(n, result, source=b, csr=full, values=values, factor=-1.0))
            break
        orientation = level.structure.by_cols if adjoint else level.structure.by_rows
        values = on_adjoint(level.structure, level.values) if adjoint else level.values
        residual = functools.partial(Update, n, side=b, csr=orientation.sorting.csr, values=values)

        # A step reads all of x, so x goes back and forth between two vectors, and ends in the result.
        lengths, x, other, used = step_lengths(degree, _COARSE_TOP if depth else 1), used, result, used + _padded(n)
        steps: list[Sweep] = [Update(n, x, side=b, weights=level.weights, factor=lengths[0])]
        for number, length in enumerate([*lengths[1:], *reversed(lengths)], 1):
            if number == degree:
                halfway, spare = x, other
            steps.append(residual(other, base=x, source=x, weights=level.weights, factor=length))
            x, other = other, x
        down, up = down + steps[:degree], steps[degree:] + up

        if (P := level.prolongator) is not None:
            coarse = P.structure.shape[1]
            b, result, used = used, used + _padded(coarse), used + 2 * _padded(coarse)
            by_rows, by_cols = P.structure.by_rows.sorting.csr, P.structure.by_cols.sorting.csr
            down.append(residual(spare, source=halfway))
            down.append(Update(coarse, b, source=spare, csr=by_cols, values=P.adjoint_values, factor=-1.0))
            up.insert(0, Update(n, halfway, base=halfway, source=result, csr=by_rows, values=P.values, factor=-1.0))
    return down + up, used


def _padded(n: int) -> int:
    """Each vector starts on a cache line."""
    return n + -n % 32
