"""Log-determinants and their derivatives: from the diagonal of a triangular matrix, and otherwise from the Cholesky
factor that the system's solves use too."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._kernels import plain
from ..._kernels.interface import Mask
from ..._sparse.fold import Fold
from ..._sparse.indices.structure import Structure
from ..errors import SolveError
from ..explain import REMEDY_FOR_SINGULAR, non_finite_entry, symmetric_in_words
from ..options import is_single
from ..system import System
from .cholesky_batch import Definite
from .solver import survey_of
from .triangles import Triangles
from .worker import interruptibly

if TYPE_CHECKING:
    from .cholesky import Cholesky

_SCOPE = "logdet takes a matrix that is positive definite or triangular"


def second_derivative_error() -> NotImplementedError:
    return NotImplementedError(
        "logdet has first derivatives only, and this needs its second. Leave it out of the function whose higher "
        "derivatives you take, or use finite differences of its gradient."
    )


class LogDeterminant:
    """What a Request is to a solve. Values are (copies, entries), and each copy holds `members` systems."""

    def __init__(self, system: System, batch: Sequence[int]) -> None:
        assert isinstance(system.form, Structure)
        self._system, self.form, self._fold = system, system.form, Fold(batch, batch, None)
        self.members = self.form.members
        self.n = self.form.shape[0] // max(1, self.members)

    def value(self, values: Tensor) -> Tensor:
        if not len(values) * self.n:
            return values.new_zeros(len(values), self.members)
        triangles, factors = self._factored(plain(values))
        result = triangles.logdets()
        result.view(-1)[list(factors)] = result.new_tensor([factor.logdet() for factor in factors.values()])
        return result.to(values.dtype)

    def derivative(self, values: Tensor) -> Tensor:
        """A⁻ᵀ at the entries, in the order given."""
        if not values.numel():
            return values.new_zeros(values.shape)
        triangles, factors = self._factored(plain(values))
        result, canonical = triangles.transposed_inverse(), self.form.by_rows
        if factors:
            on_host, bounds = result.cpu(), canonical.sorting.csr.starts[:: self.n].tolist()
            interruptibly(functools.partial(_invert, factors, bounds, on_host.numpy()))
            result = on_host
        result = result.to(values.device, values.dtype)
        if (overflow := (~result.isfinite()).nonzero()).numel():
            copy, entry = overflow[0].tolist()
            row = int(torch.searchsorted(canonical.sorting.csr.starts, entry, right=True)) - 1
            cause = f"its derivative is outside the range of {values.dtype}. Rescale A"
            raise self._error(values, copy * self.members + row // self.n, cause)
        return result if canonical.places is None else canonical.take(result, canonical.places)

    def refuse(self, cotangent: Tensor) -> NoReturn:
        raise second_derivative_error()

    def release(self) -> None:
        self._system.release()

    def _factored(self, values: Tensor) -> "tuple[Triangles, dict[int, Cholesky]]":
        """With the factor of each system that is not triangular. Raises unless every system has a logarithm."""
        triangles = Triangles(self.form, values)
        diagonals = triangles.diagonals
        is_negative = (diagonals.real < 0).sum(2) % 2 == 1
        masks = triangles.is_finite, triangles.is_triangular, (diagonals == 0).any(2), is_negative
        is_finite, is_triangular, has_zero, is_negative = torch.stack(masks).flatten(1).cpu().numpy()
        if (system := _first(~is_finite)) is not None:
            cause = non_finite_entry(self.form, values, system) or "A is non-finite: the sum of duplicates overflows"
            raise self._error(values, system, f"{cause}. Check the code that computes it")
        if (system := _first(is_triangular & has_zero)) is not None:
            row = _first((diagonals.flatten(0, 1)[system] == 0).cpu().numpy())
            raise self._error(values, system, f"A is singular: the diagonal entry in row {row} is zero or missing")
        if not values.is_complex() and (system := _first(is_triangular & is_negative)) is not None:
            cause = "A is triangular with a negative determinant, so it is not positive definite and has no real logdet"
            raise self._error(values, system, f"{cause}. For log |det A|, use A.diagonal().abs().log().sum(-1)")
        if is_triangular.all():
            return triangles, {}

        definite, systems = self._system.numerics([values], len(is_finite)).factors(None).definite, ~is_triangular
        assert definite is not None
        if (system := _first(systems & (definite.signs != 1))) is not None:
            raise self._error(values, system, self._unfit(values, system, diagonals.flatten(0, 1)[system]))
        wanted, factors = np.flatnonzero(systems).tolist(), {}
        if not all(system in definite.factors for system in wanted):
            interruptibly(functools.partial(definite.factor, wanted))
        for system in wanted:
            if (factor := definite.factors[system]) is None:
                raise self._error(values, system, _failed_pivot(definite, system, values.dtype))
            factors[system] = factor
        return triangles, factors

    def _unfit(self, values: Tensor, system: int, diagonal: Tensor) -> str:
        """Why a finite matrix was not even factored."""
        survey = survey_of(self.form, values)
        if survey.broken_rows[system]:
            return "A is non-finite: the sum of a row's entries overflows. Rescale A"
        if survey.asymmetric_rows[system]:
            symmetric = symmetric_in_words(values.dtype)
            return f"A is not {symmetric}, nor triangular. If the difference is only noise, pass (A + A.mH) / 2"
        if survey.filled_rows[system] < self.n:
            return "A is singular: a row is empty or all zeros. Put a 1 on the diagonal for an unknown that is not used"
        row = _first((diagonal.real <= 0).cpu().numpy())
        return f"A is not positive definite: the diagonal entry in row {row} is not positive. {_SCOPE}"

    def _error(self, values: Tensor, system: int, cause: str) -> SolveError:
        place = self._fold.fitted(len(values) * self.members, 1).describe(system, 0).partition(", column")[0]
        return SolveError(f"logdet failed{place and f' for {place}'}: {cause}.")


def _first(mask: Mask) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _failed_pivot(definite: Definite, system: int, dtype: torch.dtype) -> str:
    if not interruptibly(functools.partial(definite.is_semidefinite, system)):
        return f"A is not positive definite: it has a negative eigenvalue. {_SCOPE}"
    precision = ", or use double precision" if is_single(dtype) else ""
    return f"A is singular to working precision, so not positive definite. {REMEDY_FOR_SINGULAR}{precision}"


def _invert(factors: "dict[int, Cholesky]", bounds: list[int], result: np.ndarray, cancelled: threading.Event) -> None:
    for system, factor in factors.items():
        copy, member = divmod(system, len(bounds) - 1)
        result[copy, bounds[member] : bounds[member + 1]] = factor.inverse_at_entries(cancelled).conj()
