"""Factors that a determinant can rest on.

A solve has its residual to show that static pivots were good enough, and refinement to make up for them. A determinant
has neither. So its factors must be definite, or else prove backward stable in a solve with a known answer.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask, Reals
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable import widen
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import one_system
from ..._sparse.indices.structure import Structure
from . import superlu
from .factors import Factors, require_memory_for_superlu
from .multifrontal import Multifrontal, Variant, scales_for
from .worker import interruptibly

_EPSILON = 2.0**-52

# Of the backward error, in double precision and for a matrix that was given in single.
_STABLE, _STABLE_FOR_SINGLE = 2.0**-41, 2.0**-30

# A solve with a smaller error shows that the matrix is far from singular.
_SUSPECT_ERROR = 1e-7

# A determinant with a larger relative error may as well be zero.
_NO_DIGITS = 0.25


class Part(NamedTuple):
    systems: Mask
    factors: Multifrontal
    is_alone: bool = False
    """Whether the factors are of the one system by itself, and not of the whole batch."""


def stable_factors(state: Factors, A: StoredOperator, wanted: Mask, *, may_be_symmetric: bool) -> list[Part]:
    """The cheapest that serve each system. A system that is singular to working precision has none."""
    parts, limit = list[Part](), _STABLE if torch.finfo(A.values.dtype).eps == _EPSILON else _STABLE_FOR_SINGLE
    candidates = state.in_turn(may_be_symmetric=may_be_symmetric)
    while wanted.any() and (factors := next(candidates, None)) is not None:
        is_stable = wanted & ~factors.has_replaced_pivots(wanted)
        if is_stable.any():
            forward, backward = factors.errors(is_stable)
            is_stable &= backward <= limit
            if (is_stable & ~(forward <= _SUSPECT_ERROR)).any():
                is_stable &= (forward <= _SUSPECT_ERROR) | (
                    np.maximum(backward, _EPSILON) * _condition(factors) < _NO_DIGITS
                )
        parts.append(Part(is_stable, factors))
        wanted = wanted & ~is_stable
    for system in np.flatnonzero(wanted).tolist():
        factors = _in_superlus_order(*one_system(A.given, A.given_values, system))
        if factors is not None and _EPSILON * _condition(factors)[0] < _NO_DIGITS:
            parts.append(Part(np.arange(len(wanted)) == system, factors, is_alone=True))
    return [part for part in parts if part.systems.any()]


def _condition(factors: Multifrontal) -> Reals:
    """Σ |aᵢⱼ (A⁻¹)ⱼᵢ|, which is how much the determinant magnifies relative errors of the entries."""
    structure, terms = factors.structure, factors.transposed_inverse().abs()
    terms *= structure.by_rows.gather(factors.given).abs()
    bounds = structure.by_rows.sorting.csr.starts[:: structure.n].tolist()
    return torch.stack([member.sum(1) for member in terms.tensor_split(bounds[1:-1], 1)], 1).flatten().cpu().numpy()


def _in_superlus_order(structure: Structure, values: Tensor) -> Multifrontal | None:
    """SuperLU's partial pivoting chooses the pivots, but its factors have no selected inverse. None for a zero."""
    from scipy.sparse import csr_array

    from ..._kernels.multifrontal.analysis import analyse_in_order

    values = widen(values)[None]
    require_memory_for_superlu(structure, values, "A needs them because it is nearly singular or needs much pivoting")
    scaled = values * structure.sampled_product(*scales_for(structure, values, Kind.GENERAL)[..., None].unbind(1))
    starts, cols, entries = (
        t.cpu().numpy() for t in (*structure.by_rows.sorting.csr, structure.by_rows.gather(scaled)[0])
    )

    def orders(_: object) -> list[np.ndarray] | None:
        lu = superlu.with_partial_pivoting(csr_array((entries, cols, starts), structure.shape).tocsc())
        return lu and [places.argsort().astype(np.int32) for places in (lu.perm_r, lu.perm_c)]

    if (found := interruptibly(orders)) is None:
        return None
    return Multifrontal(
        analyse_in_order(starts, cols, *found), Kind.GENERAL, structure, values, variant=Variant.UNPERTURBED
    )
