"""Log-determinants and their derivatives: from the diagonal of a triangular matrix, and otherwise from the Cholesky
factor that the direct solves use too."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Mask
from ..._operators.equilibration import equilibration
from ..._operators.stored import StoredOperator
from ..._sparse.indices.members import any_entry, entry_bounds
from ..._sparse.operands import is_single
from ..messages import CHECK_THE_CODE, REMEDY_FOR_SINGULAR, symmetric_in_words
from ..protocol import Factorisation
from .cholesky_batch import CholeskyFactors
from .solver import statistics_of
from .triangles import Triangles
from .worker import interruptibly

if TYPE_CHECKING:
    from .cholesky import Cholesky

_SCOPE = "logdet takes a matrix that is positive definite or triangular"

Failure = Callable[[int, str], Exception]
"""The error for a system and a cause."""


def log_determinants(solver: Factorisation, A: StoredOperator, failure: Failure) -> Tensor:
    """One for each system."""
    triangles, factors = _factored(solver, A, failure)
    result = triangles.logdets()
    result[list(factors)] = result.new_tensor([factor.logdet() for factor in factors.values()])
    if factors and (scaling := A.equilibrated().scaling) is not None:
        result[list(factors)] -= (scaling.rows.log() + scaling.columns.log()).sum(1)[list(factors)].to(result.device)
    return result.to(A.values.dtype)


def transposed_inverse(solver: Factorisation, A: StoredOperator, failure: Failure) -> Tensor:
    """A⁻ᵀ at the entries, in the order given."""
    triangles, factors = _factored(solver, A, failure)
    result = triangles.transposed_inverse()
    orientation = A.structure.by_rows
    bounds = entry_bounds(A.structure).tolist()
    if factors:
        result = result.cpu()
        interruptibly(functools.partial(_invert, factors, bounds, result.numpy()))
    if factors and (scaling := A.equilibrated().scaling) is not None:  # A⁻ᵀ = R (R A C)⁻ᵀ C.
        is_factored = torch.zeros_like(scaling.spread, dtype=torch.bool)[:, None]
        is_factored[list(factors)] = True
        rows, columns = (side.where(is_factored, 1).view(len(result), -1, 1) for side in scaling[:2])
        result = result.to(A.values.device) * orientation.kernels.sampled_rows(
            orientation.product_layout, rows, columns
        )
    result = result.to(A.values.device, A.values.dtype)
    if (system := _first(any_entry(A.structure, ~result.isfinite()).cpu().numpy())) is not None:
        raise failure(system, f"its derivative is outside the range of {result.dtype}. Rescale A")
    return result if orientation.places is None else orientation.take(result, orientation.places)


def _factored(solver: Factorisation, A: StoredOperator, failure: Failure) -> "tuple[Triangles, dict[int, Cholesky]]":
    """With the factor of each system that is not triangular. Raises unless every system has a logarithm."""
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
        return triangles, {}

    A.prepare()
    cholesky: CholeskyFactors = solver.state_for(A.equilibrated()).cholesky
    # No residual will show an asymmetry that large rows have hidden, so even a slight unevenness is scaled away.
    values, is_unfit = A.equilibrated().values, cholesky.signs != 1
    if A.is_uneven and A.equilibrated() is A:
        is_unfit |= statistics_of(A.structure, values := equilibration(A)[0]).asymmetric_rows > 0
    if (system := _first(~is_triangular & is_unfit)) is not None:
        raise failure(system, _unfit(A, values, system, diagonals[system]))
    wanted, factors = np.flatnonzero(~is_triangular).tolist(), {}
    if not all(system in cholesky.factors for system in wanted):
        interruptibly(functools.partial(cholesky.factor, wanted))
    for system in wanted:
        if (factor := cholesky.factors[system]) is None:
            raise failure(system, _failed_pivot(cholesky, system, A.values.dtype))
        factors[system] = factor
    return triangles, factors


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


def _failed_pivot(cholesky: CholeskyFactors, system: int, dtype: torch.dtype) -> str:
    if not interruptibly(functools.partial(cholesky.is_semidefinite, system)):
        return f"A is not positive definite: it has a negative eigenvalue. {_SCOPE}"
    precision = ", or use double precision" if is_single(dtype) else ""
    remedy = f"{REMEDY_FOR_SINGULAR}, or add a small multiple of the identity{precision}"
    return f"A is singular to working precision, so not positive definite. {remedy}"


def _invert(factors: "dict[int, Cholesky]", bounds: list[int], result: np.ndarray, cancelled: threading.Event) -> None:
    for system, factor in factors.items():
        copy, member = divmod(system, len(bounds) - 1)
        result[copy, bounds[member] : bounds[member + 1]] = factor.inverse_at_entries(cancelled).conj()
