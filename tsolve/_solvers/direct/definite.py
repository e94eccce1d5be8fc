"""Whether a Hermitian matrix with a diagonal of one sign is definite, judged from its L D Lᴴ."""

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Counts, Mask
from ..._kernels.multifrontal.layout import ZERO_PIVOT_IF_DEFINITE, Kind
from ..._kernels.portable import widen
from ..._kernels.probes import probe
from ..._sparse.indices.members import one_system
from ..._sparse.indices.structure import Structure
from ..._sparse.operands import is_single
from ..messages import REMEDY_FOR_SINGULAR
from .analysis import Matching, analysis_for
from .multifrontal import Multifrontal

# Rounding the entries moves an eigenvalue of a matrix with a unit diagonal by about an epsilon.
_SINGULAR_IN_EPSILONS = 2

# A matrix that is definite once its diagonal grows by this many epsilons is semidefinite, up to rounding.
_SEMIDEFINITE_IN_EPSILONS = 64


def are_definite(factors: Multifrontal, signs: Counts, diagonal: Tensor) -> Mask:
    """Whether each system, scaled to a unit diagonal, has no eigenvalue that rounding could have made.

    A pivot that has lost most of its row raises the suspicion, and one inverse iteration decides.
    """
    eps, (least, most) = (
        torch.finfo(diagonal.dtype).eps,
        torch.stack(factors.pivots().real.aminmax(dim=1)).cpu().numpy(),
    )
    least = np.where(signs < 0, -most, least * signs)
    if not (is_suspect := (least >= ZERO_PIVOT_IF_DEFINITE) & (least <= eps ** (1 / 3))).any():
        return least >= ZERO_PIVOT_IF_DEFINITE
    roots = widen(diagonal).abs().sqrt_()
    start = probe(roots, 0)
    x = factors.solve((start * roots).to(factors.given.dtype)[:, None], is_suspect, adjoint=False)[:, 0] * roots
    is_regular = (start * x).sum(1).abs() > _SINGULAR_IN_EPSILONS * eps * x.abs().square().sum(1)
    return np.where(is_suspect, is_regular.cpu().numpy(), least >= ZERO_PIVOT_IF_DEFINITE)


def is_semidefinite(structure: Structure, values: Tensor, system: int) -> bool:
    """For a system whose diagonal is positive."""
    shift = _SEMIDEFINITE_IN_EPSILONS * torch.finfo(values.dtype).eps
    structure, values = one_system(structure, widen(values), system)
    values = (values + shift * values * (structure.rows == structure.cols))[None]
    shifted = Multifrontal(analysis_for(structure, values, Matching.NONE), Kind.DEFINITE, structure, values)
    return bool((shifted.pivots().real > 0).all())


def singular_in_words(dtype: torch.dtype) -> str:
    precision = ", or use double precision" if is_single(dtype) else ""
    remedy = f"{REMEDY_FOR_SINGULAR}, or add a small multiple of the identity{precision}"
    return f"A is singular to working precision, so not positive definite. {remedy}"
