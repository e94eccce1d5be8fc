"""Determinants and their derivatives: from the diagonal of a triangular matrix, and otherwise from the factors that the
direct solves use too."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask
from ..._operators.equilibration import equilibration
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import any_entry, at_entries, entry_bounds
from ..messages import CHECK_THE_CODE, REMEDY_FOR_SINGULAR
from ..protocol import Factorisation
from .checked import Part, checked_factors, determinants_from
from .definite import are_definite, is_semidefinite, singular_in_words
from .factors import Factors, statistics_of
from .triangles import Triangles

Failure = Callable[[int, str], Exception]
"""The error for a system and a cause."""


def first_in(mask: Mask) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def finite_triangles(A: StoredOperator, failure: Failure) -> Triangles:
    triangles = Triangles(A.structure, A.values)
    if (system := first_in(~triangles.is_finite.cpu().numpy())) is not None:
        cause = A.non_finite_entry(system) or "A is non-finite: the sum of duplicates overflows"
        raise failure(system, f"{cause}. {CHECK_THE_CODE}")
    return triangles


def signed_logarithms(
    solver: Factorisation, A: StoredOperator, failure: Failure, *, needs_logarithm: bool
) -> tuple[Tensor, Tensor]:
    """The determinant's sign and the logarithm of its modulus, for each system and in double precision. If the caller
    needs the determinant's own logarithm, a singular system raises, and so does a real one with a negative sign."""
    triangles, parts = _factored(
        solver, A, failure, must_be_regular=needs_logarithm, refuses_semidefinite=needs_logarithm
    )
    diagonals = triangles.diagonals.where(triangles.is_triangular[:, None], 0)
    signs, logs = diagonals.sgn().prod(1), diagonals.abs().log_().sum(1)
    for part in parts:
        own_signs, own_logs = (each.to(logs.device) for each in determinants_from(part.factors))
        if (scaling := A.equilibrated().scaling) is not None:
            own_logs = own_logs - (scaling.rows.log() + scaling.columns.log()).sum(1)
        systems = torch.from_numpy(part.systems).to(logs.device)
        signs, logs = own_signs.where(systems, signs), own_logs.where(systems, logs)
    if needs_logarithm and not signs.is_complex() and (system := first_in((signs < 0).cpu().numpy())) is not None:
        cause = "A is not positive definite, and has a negative determinant, so no real logdet"
        raise failure(system, f"{cause}. slogdet gives its sign and log |det A|")
    return signs.sgn(), logs


def transposed_inverse(solver: Factorisation, A: StoredOperator, failure: Failure) -> Tensor:
    """A⁻ᵀ at the entries, in the order given."""
    triangles, parts = _factored(solver, A, failure, must_be_regular=True, refuses_semidefinite=False)
    result, orientation = triangles.transposed_inverse(), A.structure.by_rows
    for systems, factors, is_alone in parts:
        if is_alone:
            copy, member = divmod(int(systems.argmax()), A.structure.members)
            result[copy, slice(*entry_bounds(A.structure)[member : member + 2].tolist())] = (
                factors.transposed_inverse()[0]
            )
        else:
            is_own = at_entries(A.structure, torch.from_numpy(systems).to(result.device))
            result = factors.transposed_inverse().to(result.device).where(is_own, result)
    if parts and (scaling := A.equilibrated().scaling) is not None:  # A⁻ᵀ = R (R A C)⁻ᵀ C.
        sides = (side.where(~triangles.is_triangular[:, None], 1).view(len(result), -1, 1) for side in scaling[:2])
        result = result * orientation.kernels.sampled_rows(orientation.product_layout, *sides)
    result = result.to(A.values.dtype)
    if (system := first_in(any_entry(A.structure, ~result.isfinite()).cpu().numpy())) is not None:
        raise failure(system, f"its derivative is outside the range of {result.dtype}. Rescale A")
    return result if orientation.places is None else orientation.take(result, orientation.places)


def _factored(
    solver: Factorisation, A: StoredOperator, failure: Failure, *, must_be_regular: bool, refuses_semidefinite: bool
) -> tuple[Triangles, list[Part]]:
    """A determinant is that of the very numbers given, unless a semidefinite matrix is to be refused, which only the
    rounding of its dtype keeps from being singular."""
    triangles = finite_triangles(A, failure)
    is_triangular, has_zero = torch.stack((triangles.is_triangular, (triangles.diagonals == 0).any(1))).cpu().numpy()
    if must_be_regular and (system := first_in(is_triangular & has_zero)) is not None:
        row = first_in((triangles.diagonals[system] == 0).cpu().numpy())
        raise failure(system, f"A is singular: the diagonal entry in row {row} is zero or missing")
    if is_triangular.all():
        return triangles, []

    A.prepare(test_symmetry=True)
    if (system := first_in(~is_triangular & (A.statistics.broken_rows > 0))) is not None:
        raise failure(system, "A is non-finite: the sum of a row's entries overflows. Rescale A")
    has_empty_row = ~is_triangular & (A.statistics.filled_rows < A.n)
    if must_be_regular and (system := first_in(has_empty_row)) is not None:
        raise failure(
            system,
            "A is singular: a row is empty or all zeros. Put a 1 on the diagonal for an unknown that is not used",
        )

    scaled, wanted = A.equilibrated(), ~is_triangular & ~has_empty_row
    state: Factors = solver.state_for(scaled)
    A.reader.confirm("a determinant's pivots are checked on the host")
    if state.checked is None:
        may_be_symmetric, is_definite = not (wanted & _has_hidden_asymmetry(A)).any(), np.zeros_like(wanted)
        if may_be_symmetric and (wanted & (state.signs != 0)).any():
            is_definite = wanted & are_definite(state.cholesky(), state.signs, scaled.unscaled.diagonal)
            if refuses_semidefinite and (wanted & ~is_definite).any():
                for system in np.flatnonzero(wanted & ~is_definite & state.may_be_semidefinite()).tolist():
                    if is_semidefinite(scaled.given, scaled.given_values * int(state.signs[system]), system):
                        raise failure(system, singular_in_words(A.values.dtype))
        state.checked = checked_factors(state, scaled, wanted, is_definite, may_be_symmetric=may_be_symmetric)
    is_regular = np.any([~wanted, *(part.systems for part in state.checked)], 0)
    if must_be_regular and (system := first_in(~is_regular)) is not None:
        raise failure(system, f"A is singular to working precision. {REMEDY_FOR_SINGULAR}")
    return triangles, state.checked


def _has_hidden_asymmetry(A: StoredOperator) -> Mask:
    """No residual will show one that large rows have hidden, so even a slight unevenness is scaled away."""
    seems_symmetric = A.statistics.asymmetric_rows == 0
    if not (A.is_uneven and A.equilibrated() is A and seems_symmetric.any()):
        return np.zeros_like(seems_symmetric)
    return seems_symmetric & (statistics_of(A.structure, equilibration(A)[0]).asymmetric_rows > 0)
