"""Spectrum slicing, for wanted eigenvalues whose sizes differ too much for one shift, as a penalty's and the others do.

The real line is cut into bands of a few decades. Bisection on the inertia finds a tight interval around the wanted
eigenvalues of each band, and shift-invert finds those as the nearest to its middle.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._sparse.errors import SolveError
from .goal import Goal, Pairs, SolveOutside
from .inverse import count_below
from .pencil import Pencil
from .shift_invert import nearest

# The middle band reaches to this multiple of the pencil's scale, and each further one is so many times as far out.
_MIDDLE_BAND, _BAND_RATIO = 100 * math.pi, 1e4

# Where in an interval to count. Any of these may fail by being an eigenvalue.
_PLACES = (0.493, 0.382, 0.641)

# Eigenvalues that agree to this share count as repeated. Static pivots may not tell them apart below the second.
_REPEATED, _NEARLY_REPEATED = 1e-10, 1e-6

# So many unwanted eigenvalues may remain at each end of an interval.
_SPARE = 6

_NO_COUNT = "their sizes differ too much for one shift, and the factors cannot separate them. Ask for fewer"


class _Point(NamedTuple):
    at: float
    below: int
    """The number of eigenvalues."""


class _Inertia:
    """The counts that have been made, in ascending order."""

    def __init__(self, pencil: Pencil) -> None:
        self._pencil = pencil
        self.points: list[_Point] = []

    def first_of(self, places: Iterable[float], margin: float) -> _Point | None:
        """Counts at the first of these places where the factors are stable."""
        for at in filter(math.isfinite, places):
            if (below := count_below(self._pencil, at, margin)) is not None:
                bisect.insort(self.points, point := _Point(at, below))
                return point
        return None

    def beside(self, origin: float, step: float) -> _Point:
        if (point := self.first_of((origin + step * factor for factor in (1, 1.7, 11, 97)), abs(step) / 100)) is None:
            raise SolveError(_NO_COUNT)
        return point

    def bracket(self, index: int) -> tuple[_Point, _Point]:
        """The nearest points on either side of that eigenvalue."""
        return next(pair for pair in itertools.pairwise(self.points) if pair[1].below > index)

    def has_halved(self, low: _Point, high: _Point) -> bool:
        width = high.at - low.at
        if width <= _REPEATED * abs(low.at) + 64 * self._pencil.eps * self._pencil.scale:
            return False
        return self.first_of((low.at + place * width for place in _PLACES), width / 100) is not None

    def is_isolated(self, low: _Point, high: _Point) -> bool:
        """Whether no other eigenvalue is within the interval's width of it."""
        width = high.at - low.at
        is_clear_below = any(p.below == low.below and p.at <= low.at - width for p in self.points)
        return is_clear_below and any(p.below == high.below and p.at >= high.at + width for p in self.points)


def sliced(pencil: Pencil, goal: Goal) -> Pairs:
    inertia, wanted = _Inertia(pencil), range(goal.k)
    if goal.target is not None:  # The nearest are among the k on either side.
        step = _NEARLY_REPEATED * (abs(goal.target) + pencil.scale)
        low, high = inertia.beside(goal.target, -step), inertia.beside(goal.target, step)
        wanted = range(max(low.below - goal.k, 0), min(high.below + goal.k, pencil.n))

    edges = [inertia.beside(0, sign * _MIDDLE_BAND * pencil.scale) for sign in (-1, 1)]
    while edges[0].below > wanted.start:
        edges.insert(0, inertia.beside(0, _BAND_RATIO * edges[0].at))
    while edges[-1].below < wanted.stop:
        edges.append(inertia.beside(0, _BAND_RATIO * edges[-1].at))

    slices = []
    for low, high in itertools.pairwise(edges):
        if indices := range(max(low.below, wanted.start), min(high.below, wanted.stop)):
            slices.append(_within(_slice(pencil, goal, inertia, indices), low.at, high.at, len(indices)))
    return _joined(slices)


def _slice(pencil: Pencil, goal: Goal, inertia: _Inertia, indices: range) -> Pairs:
    """The pairs with these indices, and a few of their neighbours."""
    while True:
        lower, upper = inertia.bracket(indices[0]), inertia.bracket(indices[-1])
        low, high = lower[0], upper[1]
        spare = indices.start - low.below, high.below - indices.stop
        allowed = math.inf if inertia.is_isolated(low, high) else (high.at - low.at) / 8
        loose = (end for end, more in zip((lower, upper), spare, strict=True) if more > _SPARE or _width(end) > allowed)
        if not any(inertia.has_halved(*end) for end in loose):
            break
    # More than the spare ones remain only where an end is a repeated eigenvalue, of which any copies will do.
    cut = {end for end, more in zip((lower, upper), spare, strict=True) if more > _SPARE}
    if len(cut) > 1 or any(_width(end) > _NEARLY_REPEATED * (abs(end[0].at) + pencil.scale) for end in cut):
        raise SolveError(_NO_COUNT)
    goal = goal._replace(k=len(indices) + sum(more for more in spare if more <= _SPARE))
    return nearest(pencil.at_scale(max(pencil.scale, low.at, -high.at)), goal, (low.at + high.at) / 2, None)


def _width(bracket: tuple[_Point, _Point]) -> float:
    return bracket[1].at - bracket[0].at


def _within(pairs: Pairs, low: float, high: float, least: int) -> Pairs:
    """Without the pairs that belong to another band."""
    is_kept = (low < pairs.values) & (pairs.values < high)
    if int(is_kept.sum()) < least:
        raise SolveError(_NO_COUNT)
    pairs.values, pairs.residuals = pairs.values[is_kept], pairs.residuals[is_kept]
    pairs.vectors, pairs.beyond = pairs.vectors[:, is_kept], pairs.beyond[(low < pairs.beyond) & (pairs.beyond < high)]
    return pairs


def _joined(slices: list[Pairs]) -> Pairs:
    return Pairs(
        values=torch.cat([each.values for each in slices]),
        vectors=torch.cat([each.vectors for each in slices], 1),
        residuals=torch.cat([each.residuals for each in slices]),
        status=max(each.status for each in slices),
        steps=sum(each.steps for each in slices),
        error=max(each.error for each in slices),
        beyond=torch.cat([each.beyond for each in slices]),
        solve_outside=functools.partial(_solve_outside, [(each.values, each.solve_outside) for each in slices]),
        is_unconfirmed=any(each.is_unconfirmed for each in slices),
    )


def _solve_outside(
    slices: list[tuple[Tensor, SolveOutside]], pairs: Pairs, values: Tensor, B: Tensor, rtol: float
) -> tuple[Tensor, bool]:
    """Each column with the factors of its own slice."""
    Z, have_converged = torch.zeros_like(B), True
    for own_values, solve in slices:
        if (is_own := torch.isin(values, own_values)).any():
            Z[:, is_own], has_converged = solve(pairs, values[is_own], B[:, is_own], rtol)
            have_converged &= has_converged
    return Z, have_converged
