"""Log-determinants and their derivatives: from the diagonal of a triangular matrix, and otherwise from the Cholesky
factors that the direct solves use too."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask
from ..._kernels.multifrontal.layout import ZERO_PIVOT_IF_DEFINITE, Kind
from ..._kernels.portable import widen
from ..._kernels.probes import probe
from ..._operators.equilibration import equilibration
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import any_entry, at_entries, one_system
from ..._sparse.operands import is_single
from ..messages import CHECK_THE_CODE, REMEDY_FOR_SINGULAR, symmetric_in_words
from ..protocol import Factorisation
from .analysis import Matching, analysis_for
from .factors import Factors, statistics_of
from .multifrontal import Multifrontal
from .triangles import Triangles

# Rounding the entries moves an eigenvalue of a matrix with a unit diagonal by about an epsilon.
_SINGULAR_IN_EPSILONS = 2

# A matrix that is definite once its diagonal grows by this many epsilons is semidefinite, up to rounding.
_SEMIDEFINITE_IN_EPSILONS = 64

_SCOPE = "logdet takes a matrix that is positive definite or triangular"

Failure = Callable[[int, str], Exception]
"""The error for a system and a cause."""


def log_determinants(solver: Factorisation, A: StoredOperator, failure: Failure) -> Tensor:
    """One for each system."""
    triangles, factors = _factored(solver, A, failure)
    result = triangles.logdets()
    if factors is not None:
        pivots = factors.pivots().real
        logs = (pivots.log() - 2 * factors.scales[:, 0].log().view_as(pivots)).to(result.device)
        if (scaling := A.equilibrated().scaling) is not None:
            logs = logs - scaling.rows.log() - scaling.columns.log()
        result = result.where(triangles.is_triangular, logs.sum(1))
    return result.to(A.values.dtype)


def transposed_inverse(solver: Factorisation, A: StoredOperator, failure: Failure) -> Tensor:
    """A⁻ᵀ at the entries, in the order given."""
    (triangles, factors), orientation = _factored(solver, A, failure), A.structure.by_rows
    result = triangles.transposed_inverse()
    if factors is not None:
        inverse = factors.transposed_inverse().to(result.device)
        if (scaling := A.equilibrated().scaling) is not None:  # A⁻ᵀ = R (R A C)⁻ᵀ C.
            rows, columns = (side.view(len(result), -1, 1) for side in scaling[:2])
            inverse = inverse * orientation.kernels.sampled_rows(orientation.product_layout, rows, columns)
        result = result.where(at_entries(A.structure, triangles.is_triangular), inverse)
    result = result.to(A.values.dtype)
    if (system := _first(any_entry(A.structure, ~result.isfinite()).cpu().numpy())) is not None:
        raise failure(system, f"its derivative is outside the range of {result.dtype}. Rescale A")
    return result if orientation.places is None else orientation.take(result, orientation.places)


def _factored(solver: Factorisation, A: StoredOperator, failure: Failure) -> tuple[Triangles, Multifrontal | None]:
    """With factors, unless every system is triangular. Raises unless every system has a logarithm."""
    triangles = Triangles(A.structure, A.values)
    diagonals = triangles.diagonals
    masks = triangles.is_finite, triangles.is_triangular, (diagonals == 0).any(1), (diagonals.real < 0).sum(1) % 2 == 1
    is_finite, is_triangular, has_zero, is_negative = torch.stack(masks).cpu().numpy()
    if (system := _first(~is_finite)) is not None:
        cause = A.non_finite_entry(system) or "A is non-finite: the sum of duplicates overflows"
        raise failure(system, f"{cause}. {CHECK_THE_CODE}")
    if (system := _first(is_triangular & has_zero)) is not None:
        row = _first((diagonals[system] == 0).cpu().numpy())
        raise failure(system, f"A is singular: the diagonal entry in row {row} is zero or missing")
    if not diagonals.is_complex() and (system := _first(is_triangular & is_negative)) is not None:
        cause = "A is triangular with a negative determinant, so it is not positive definite and has no real logdet"
        raise failure(system, f"{cause}. For log |det A|, use A.diagonal().abs().log().sum(-1)")
    if is_triangular.all():
        return triangles, None

    A.prepare()
    state: Factors = solver.state_for(A.equilibrated())
    # No residual will show an asymmetry that large rows have hidden, so even a slight unevenness is scaled away.
    values, is_unfit = A.equilibrated().values, state.signs != 1
    if A.is_uneven and A.equilibrated() is A:
        is_unfit |= statistics_of(A.structure, values := equilibration(A)[0]).asymmetric_rows > 0
    if (system := _first(~is_triangular & is_unfit)) is not None:
        raise failure(system, _unfit(A, values, system, diagonals[system]))
    factors = state.cholesky()
    if not state.is_definite:
        if (system := _first(~is_triangular & ~_is_definite(A.equilibrated(), factors))) is not None:
            raise failure(system, _failed_pivot(A.equilibrated(), system))
        state.is_definite = not is_triangular.any()
    return triangles, factors


def _is_definite(A: StoredOperator, factors: Multifrontal) -> Mask:
    """Whether each system, scaled to a unit diagonal, has no eigenvalue that rounding could have made.

    A pivot that has lost most of its row raises the suspicion, and one inverse iteration decides.
    """
    eps, least = torch.finfo(A.values.dtype).eps, factors.pivots().real.amin(1).cpu().numpy()
    if not (is_suspect := (least >= ZERO_PIVOT_IF_DEFINITE) & (least <= eps ** (1 / 3))).any():
        return least >= ZERO_PIVOT_IF_DEFINITE
    roots = widen(A.unscaled.diagonal).abs().sqrt_()
    start = probe(roots, 0)
    side = (start * roots).to(widen(A.values[:0]).dtype)[:, None]
    x = factors.solve(side, is_suspect, adjoint=False)[:, 0] * roots
    is_regular = (start * x).sum(1).real > _SINGULAR_IN_EPSILONS * eps * x.abs().square().sum(1)
    return np.where(is_suspect, is_regular.cpu().numpy(), least >= ZERO_PIVOT_IF_DEFINITE)


def _unfit(A: StoredOperator, values: Tensor, system: int, diagonal: Tensor) -> str:
    """Why a finite matrix was not even factored."""
    statistics = statistics_of(A.structure, values)
    if statistics.broken_rows[system]:
        return "A is non-finite: the sum of a row's entries overflows. Rescale A"
    if statistics.asymmetric_rows[system]:
        symmetric = symmetric_in_words(A.values.dtype)
        return f"A is not {symmetric}, nor triangular. If the difference is only noise, pass (A + A.mH) / 2"
    if statistics.filled_rows[system] < A.n:
        return "A is singular: a row is empty or all zeros. Put a 1 on the diagonal for an unknown that is not used"
    row = _first((diagonal.real <= 0).cpu().numpy())
    return f"A is not positive definite: the diagonal entry in row {row} is not positive. {_SCOPE}"


def _first(mask: Mask) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _failed_pivot(A: StoredOperator, system: int) -> str:
    (structure, values), dtype = one_system(A.given, widen(A.given_values), system), A.values.dtype
    shift = _SEMIDEFINITE_IN_EPSILONS * torch.finfo(dtype).eps
    values = (values + shift * values * (structure.rows == structure.cols))[None]
    shifted = Multifrontal(analysis_for(structure, values, Matching.NONE), Kind.DEFINITE, structure, values)
    if not (shifted.pivots().real > 0).all():
        return f"A is not positive definite: it has a negative eigenvalue. {_SCOPE}"
    precision = ", or use double precision" if is_single(dtype) else ""
    remedy = f"{REMEDY_FOR_SINGULAR}, or add a small multiple of the identity{precision}"
    return f"A is singular to working precision, so not positive definite. {remedy}"
