"""Factors in a CUDA graph. It cannot look at them, so it repeats what served the pattern in its warm-up."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._kernels.multifrontal.layout import Kind
from ..._kernels.readback import Reader
from ..._operators.stored import StoredOperator
from ..._torch.capture import NOT_WARMED_UP, refuse_capture
from .analysis import Matching, latest_analysis
from .multifrontal import LARGEST_ERROR, Multifrontal
from .placing import HOST, Variant, itemsize_for, place_to_factor

_ON_HOST = "the host has factored"


class Choice(NamedTuple):
    kind: Kind
    matching: Matching
    variant: Variant
    passes: int
    """Inexact factors have one to spare, for the values of a replay."""


def remember(reader: Reader, choice: Choice | None) -> None:
    """A step may solve with several matrices on one pattern, so the most general choice is kept."""
    reader.remember(_ON_HOST, choice is None)
    if choice is not None:
        (known,) = reader.recall(Choice)[-1:] or (choice,)
        widest = choice if choice.kind <= known.kind else known
        if choice.kind != known.kind and widest.kind is Kind.SYMMETRIC:  # The other is Hermitian.
            widest = widest._replace(kind=Kind.GENERAL)
        reader.remember(Choice, widest._replace(passes=max(choice.passes, known.passes)))


class CapturedFactors:
    """They live while one call and its derivatives are captured."""

    fallbacks = ()

    def __init__(self, A: StoredOperator) -> None:
        structure, values, reader = A.given, A.given_values, A.reader
        if any(reader.recall(_ON_HOST)):
            refuse_capture(
                values.device, "the host made the factors in a recent solve on the pattern. Name a Krylov method"
            )
        if not reader.recall(Choice):
            refuse_capture(values.device, NOT_WARMED_UP)
        kind, matching, variant, self._passes = reader.recall(Choice)[-1]
        analysis, itemsize = latest_analysis(structure, matching), itemsize_for(values, variant)
        if (place := place_to_factor(analysis, kind, len(values), itemsize, values.device)) == HOST:
            refuse_capture(values.device, "the factors do not fit in the GPU's free memory")
        factors = Multifrontal(analysis, kind, structure, values, variant=variant, place=place)
        self._factors, self._every = factors, np.ones(len(values) * structure.members, bool)
        is_useless = (
            factors.least_pivots(self._every)[:, None].expand(-1, structure.members).flatten() < kind.zero_pivot
        )
        if self._passes > 1:
            is_slow = ~(factors.contraction(self._every) ** self._passes <= LARGEST_ERROR)
            is_useless = is_slow if variant is Variant.SINGLE else is_useless & is_slow
        self._is_useless = is_useless[:, None, None]

    def solve(self, b: Tensor, states: Tensor, *, adjoint: bool) -> Tensor:
        """As `Multifrontal.refined_solve`, for the tasks that are still running."""
        factors, options = self._factors, {"states": states} if self._factors.structure.members == 1 else {}
        x = factors.solve(b, self._every, adjoint=adjoint, **options)
        for _ in range(1, self._passes):
            x += factors.solve(b - factors.product(x, adjoint=adjoint), self._every, adjoint=adjoint, **options)
        return x.masked_fill_(self._is_useless, 0)
