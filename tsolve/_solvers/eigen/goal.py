"""What an eigensolver is asked for, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._kernels.interface import Status

# A gap of this share of the distance from the shift is wide enough for a count, and for the derivative's solve.
_WIDE_GAP = 1e-3

SolveOutside = Callable[["Pairs", Tensor, Tensor, float], tuple[Tensor, bool]]
"""(pairs, λ, B, rtol) -> Z with (A − λⱼM) zⱼ = bⱼ in the complement of the vectors, and whether that converged."""


class Goal(NamedTuple):
    k: int
    target: float | None
    """The k eigenvalues nearest to it are wanted, or without it the smallest."""
    rtol: float
    max_iterations: int | None

    @property
    def most(self) -> int:
        """The pairs that are found, at most, in order to complete a cluster."""
        return self.k + max(self.k // 2, 12)


@dataclass
class Pairs:
    """The wanted pairs and some more, up to a gap in the spectrum. They ascend."""

    values: Tensor
    vectors: Tensor
    residuals: Tensor
    """The backward errors."""
    status: Status
    steps: int
    error: float
    """An estimate of the vectors' relative error."""
    beyond: Tensor
    """Estimates of the next eigenvalues."""
    solve_outside: SolveOutside
    is_unconfirmed: bool = False
    """Whether the factors that should have counted the eigenvalues were too inaccurate to do so."""

    @property
    def rank(self) -> tuple[Status, bool]:
        """Lower for a better result."""
        return self.status, self.is_unconfirmed

    def limit_accuracy(self, error: float, rtol: float) -> None:
        """For a relative error of the eigenvalues that the residuals do not show."""
        if error > rtol:
            self.error = max(self.error, error)
            self.status = max(self.status, Status.ROUNDING_FLOOR if error <= 0.01 else Status.BREAKDOWN)


def count_up_to_gap(distances: Tensor, least: int, most: int, resolution: float) -> int | None:
    """How many of these ascending distances to keep so that a gap follows. None if there is no gap in that range."""
    if least >= len(distances):
        return len(distances)
    kept = distances[least - 1 : most + 1]
    gaps = (kept.diff() - resolution) / kept[1:].clamp(max=2 * kept[:-1] + 2 * resolution)
    if (is_wide := gaps > _WIDE_GAP).any():
        return least + int(is_wide.byte().argmax())
    if most >= len(distances):
        return len(distances)
    return least + int(gaps.argmax()) if len(gaps) and gaps.max() > 1e-9 else None
