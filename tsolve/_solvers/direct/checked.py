"""Factors that a determinant can rest on.

A solve has its residual to show that static pivots were good enough, and refinement to make up for them. A determinant
has neither. So its factors must be definite, or else prove backward stable in a solve.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import ASYMMETRY_IN_EPSILONS, Mask, Reals
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable import widen
from ..._kernels.probes import probe
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import one_system
from ..._sparse.indices.structure import Structure
from ..._sparse.operands import is_single
from . import superlu
from .factors import Factors, require_memory_for_superlu
from .multifrontal import Multifrontal, scales_for
from .placing import Variant
from .worker import interruptibly

# Backward errors: that of partial pivoting, and the most for a matrix that was given in double and in single precision.
_AS_WITH_PIVOTING, _STABLE, _STABLE_FOR_SINGLE = 2.0**-48, 2.0**-41, 2.0**-30

# A solve with a smaller error, by factors with no smaller pivot, shows that the matrix is far from singular.
_SUSPECT = 1e-7

# A determinant with a larger relative error may as well be zero. Past the second figure, better pivots are worth a try.
_NO_DIGITS, _FEW_DIGITS = 0.1, 1e-4

# Samples of the rounding error are taken until they would agree so well only with this chance if all were noise.
_CHANCE, _MOST_SAMPLES = 1e-6, 6


class Part(NamedTuple):
    systems: Mask
    factors: Multifrontal
    is_alone: bool = False
    """Whether the factors are of the one system by itself, and not of the whole batch."""


def determinants_from(factors: Multifrontal) -> tuple[Tensor, Tensor]:
    """Each system's sign, and the logarithm of its modulus."""
    pivots, members = factors.pivots(), factors.structure.members
    logs, signs = (
        pivots.abs().log_() - factors.scales.log().sum(1).view(pivots.shape),
        pivots.sgn().prod(1).view(-1, members),
    )
    if factors.analysis.pivots.columns is not None:
        signs = signs * torch.from_numpy(factors.analysis.signs_of_matching(members)).to(signs.device)
    return signs.flatten(), logs.sum(1)


def checked_factors(
    state: Factors, A: StoredOperator, wanted: Mask, is_definite: Mask, *, may_be_symmetric: bool
) -> list[Part]:
    """The cheapest that serve each system. A system that is singular to working precision has none."""
    parts, dtype = list[Part](), A.values.dtype
    if is_definite.any():
        if is_single(dtype):
            # Only one triangle was factored. The other may differ by more than an ill-conditioned matrix can bear, and
            # the phase of a determinant adds up n such differences.
            bearable = min(ASYMMETRY_IN_EPSILONS * torch.finfo(dtype).eps, 0.01 / A.n if dtype.is_complex else 1)
            is_definite = is_definite & (state.cholesky().forward_errors(is_definite) <= bearable)
        parts, wanted = [Part(is_definite, state.cholesky())], wanted & ~is_definite
    candidates = state.in_turn(may_be_symmetric=may_be_symmetric)
    while wanted.any() and (factors := next(candidates, None)) is not None:
        parts.append(Part(_are_stable(factors, wanted, _STABLE_FOR_SINGLE if is_single(dtype) else _STABLE), factors))
        wanted = wanted & ~parts[-1].systems
    for system in np.flatnonzero(wanted).tolist():
        factors = _in_superlus_order(*one_system(A.given, A.given_values, system))
        if factors is not None and _rounding_errors(factors, np.ones(1, bool))[0] < _NO_DIGITS:
            parts.append(Part(np.arange(len(wanted)) == system, factors, is_alone=True))
    return [part for part in parts if part.systems.any()]


def _are_stable(factors: Multifrontal, wanted: Mask, limit: float) -> Mask:
    if not (wanted := wanted & ~factors.has_replaced_pivots(wanted)).any():
        return wanted
    forward, backward = factors.forward_errors(wanted), factors.backward_errors(wanted)
    least = factors.pivots().abs().amin(1).cpu().numpy()
    wanted &= backward <= limit
    errors = _rounding_errors(factors, wanted & ~((forward <= _SUSPECT) & (least >= _SUSPECT)))
    return wanted & (errors < np.where(backward <= _AS_WITH_PIVOTING, _NO_DIGITS, _FEW_DIGITS))


def _rounding_errors(factors: Multifrontal, wanted: Mask) -> Reals:
    """The relative errors of those determinants, from factoring again with other roundings (Vignes, 1993).

    Scaling A's rows and columns changes every rounding, and its determinant by a known factor. No norm of A⁻¹ could
    tell this much, since a matrix that is far from normal may have a huge inverse and yet an exact determinant.
    """
    structure, largest, chance = factors.structure, np.zeros(len(wanted)), 1.0 * wanted
    signs, logs = (each.cpu() for each in determinants_from(factors))
    for seed in range(1, 1 + _MOST_SAMPLES):
        if not ((chance > _CHANCE) & (largest < _NO_DIGITS)).any():
            break
        scales = probe(factors.scales, seed).abs().div_(2).to(factors.given.device)[None, :, None]
        values = factors.given * structure.sampled_product(scales, scales)
        other = Multifrontal(factors.analysis, factors.kind, structure, values, variant=factors.variant)
        other_signs, other_logs = (each.cpu() for each in determinants_from(other))
        known = 2 * scales.log().view(structure.members, -1).sum(1).cpu().repeat(len(values))
        ratios = other_signs * signs.conj() * (other_logs - known - logs).exp()
        errors = np.where(wanted, (ratios - 1).abs().nan_to_num(1, 1).numpy(), 0)
        largest, chance = np.maximum(largest, errors), chance * errors
    return largest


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
