"""Shift-invert: Lanczos finds the pairs, their true residuals check them, and inertia shows that none is missing."""

import functools
import math

import torch
from torch import Tensor

from ..._kernels.interface import Status
from . import complement, shifts
from .basis import rayleigh_ritz
from .goal import Goal, Pairs, count_up_to_gap
from .inverse import Inverse, count_below
from .lanczos import Lanczos, RitzPairs
from .pencil import Pencil, new_block

_DEFAULT_STEPS, _MOST_SHIFTS, _MOST_CORRECTIONS, _MOST_SEARCHES = 2000, 8, 4, 4

# Where in a gap to count. Any of these may fail by being an eigenvalue of a part of the matrix.
_PLACES_IN_GAP = (0.382, 0.211, 0.573)

# One shift serves eigenvalues whose sizes differ by this factor.
WIDEST_RANGE = 1e6

# Relative to the pencil's scale: far enough from an eigenvalue for static pivots to be accurate.
_ASIDE = math.e * 1e-5


def nearest(pencil: Pencil, goal: Goal, target: float, guess: Tensor | None) -> Pairs:
    """Beside an eigenvalue that parts of the matrix share, as on a lattice, the factors have a large growth."""
    goal, inverse = goal._replace(target=target), shifts.near(pencil, target)
    pairs = ShiftInvert(pencil, goal, inverse).run(guess)
    if inverse.is_exact or pairs.status == Status.ITERATION_LIMIT or pairs.rank == (Status.CONVERGED, False):
        return pairs
    second = ShiftInvert(pencil, goal, shifts.near(pencil, target + _ASIDE * (pencil.scale + abs(target)))).run(guess)
    return min(pairs, second, key=lambda each: each.rank)


def _width_for(pencil: Pencil, k: int) -> int:
    """A block finds no more copies of an eigenvalue than it has columns. So without inertia to show that one is
    missing, it has a column for every pair. Otherwise a wider block needs more columns in all, but each is cheaper."""
    if not pencil.has_entries:
        return k + 2
    return (6 if pencil.like.is_cpu else 8) * (1 if k < 64 else 2)


class ShiftInvert:
    def __init__(self, pencil: Pencil, goal: Goal, inverse: Inverse) -> None:
        self._pencil, self._goal, self._inverse = pencil, goal, inverse
        self._steps, self._shifts_left = 0, _MOST_SHIFTS * pencil.has_entries
        self._budget = _DEFAULT_STEPS if goal.max_iterations is None else goal.max_iterations

    @property
    def _resolution(self) -> float:
        """Of the distances from the shift."""
        return 64 * self._pencil.eps * (self._pencil.scale + abs(self._inverse.shift))

    def _are_level(self, nearer: float, farther: float) -> bool:
        return farther - nearer <= self._resolution + 1e-9 * nearer

    def run(self, guess: Tensor | None) -> Pairs:
        pencil, goal = self._pencil, self._goal
        width = _width_for(pencil, goal.k)
        for _ in range(_MOST_SEARCHES):
            offsets, X, has_converged = self._search(self._start(guess, width))
            pairs = self._refined(offsets, X)
            if not has_converged:
                pairs.status = Status.ITERATION_LIMIT
            if pairs.status > Status.ROUNDING_FLOOR or not pencil.has_entries:
                return pairs
            missing = self._missing(offsets, X.shape[1])
            if not missing:
                pairs.is_unconfirmed = missing is None
                return pairs
            guess, width = pairs.vectors, max(2 * width, min(X.shape[1] + missing, goal.most) + 2)
        pairs.status = Status.STAGNATED
        return pairs

    def _start(self, guess: Tensor | None, width: int) -> Tensor:
        """A few random columns, and mixtures of the guess. Their Krylov space soon separates it again."""
        start = self._pencil.random(width := min(width, self._pencil.n))
        if guess is not None and (guess.shape[1] > width - 2 or guess.shape[1] < self._goal.k):
            mixed = guess @ self._pencil.mixtures(guess.shape[1], width)
            return mixed if guess.shape[1] >= self._goal.k else torch.cat((mixed[:, :1], start[:, 1:]), 1)
        if guess is not None:
            start[:, : guess.shape[1]] = guess
        return start

    def _search(self, start: Tensor) -> tuple[Tensor, Tensor, bool]:
        """λ − σ for all Ritz pairs from the nearest on, the vectors of those to keep, and whether they converged."""
        pencil, goal, width = self._pencil, self._goal, start.shape[1]
        capacity = max(4 * goal.k + 12 * width, goal.most + 6 * width)
        lanczos, due = Lanczos(pencil, self._inverse, start, capacity), goal.k + 2 * width
        while True:
            lanczos.step()
            self._steps += 1
            is_spent = self._steps >= self._budget and lanczos.size >= goal.k
            if not (lanczos.size >= due or lanczos.is_full or is_spent):
                continue
            ritz = lanczos.ritz_pairs()
            count, has_converged = self._progress(ritz)
            is_spent |= self._is_out_of_range(ritz)
            if not is_spent and self._has_moved_shift(ritz, count, has_converged):
                lanczos, due = Lanczos(pencil, self._inverse, start, capacity), goal.k + 2 * width
            elif has_converged or is_spent:
                return ritz.offsets, lanczos.vectors(ritz.coefficients[:, :count]), has_converged
            else:
                if lanczos.is_full:
                    lanczos.restart(ritz, min((count + capacity - width) // 2, capacity - 2 * width))
                due = max(lanczos.size * 21 // 20, 2 * goal.k)

    def _progress(self, ritz: RitzPairs) -> tuple[int, bool]:
        """How many pairs to keep, and whether they have converged. The next one must show where the gap ends."""
        goal, distances, least = self._goal, ritz.offsets.abs(), self._least_count(ritz.offsets)
        count = count_up_to_gap(distances, least, least + goal.most - goal.k, self._resolution) or least
        # Errors are relative to the distance, which an outlier can make far larger than the other eigenvalues.
        sizes = (self._inverse.shift + ritz.offsets).abs() + self._pencil.scale
        allowed = (goal.rtol / 4 * (sizes / distances).clamp(max=1)).clamp(min=self._pencil.eps)
        has_converged = bool((ritz.errors <= allowed)[:count].all())
        if count == len(distances):
            return count, count == self._pencil.n
        gap = 1 - float(distances[count - 1] / distances[count])
        return count, has_converged and bool(ritz.errors[count] <= max(gap / 4, goal.rtol, self._pencil.eps))

    def _is_out_of_range(self, ritz: RitzPairs) -> bool:
        """Whether a wanted eigenvalue is so much smaller than the shift that further steps cannot resolve it."""
        pencil, shift = self._pencil, self._inverse.shift
        least = float((shift + ritz.offsets[: self._goal.k]).abs().min())
        return pencil.has_entries and abs(shift) > WIDEST_RANGE * (least + pencil.scale)

    def _least_count(self, offsets: Tensor) -> int:
        """The shift may be beside the target. Then the pairs must include the k nearest to the target, and all that are
        nearer to the shift than some point as near to the target as those."""
        goal = self._goal
        if goal.target is None:
            return goal.k
        aside = goal.target - self._inverse.shift
        radius = (from_target := (offsets - aside).abs()).kthvalue(goal.k).values
        last_wanted = (from_target <= radius + self._resolution).nonzero()[goal.k - 1]
        return max(int(last_wanted) + 1, int((offsets.abs() < radius + abs(aside) - self._resolution).sum()))

    def _has_moved_shift(self, ritz: RitzPairs, count: int, has_converged: bool) -> bool:
        is_interior = self._goal.target is not None
        if not self._shifts_left or (has_converged and not shifts.is_too_near(ritz, count)):
            return False
        if (better := shifts.better(self._pencil, self._inverse.shift, ritz, count, is_interior=is_interior)) is None:
            return False
        self._inverse, self._shifts_left = better, self._shifts_left - 1
        return True

    def _refined(self, offsets: Tensor, X: Tensor) -> Pairs:
        """(A − σM)⁻¹ times a pair's true residual estimates its error in any units, and also corrects it."""
        pencil, inverse, rtol = self._pencil, self._inverse, self._goal.rtol
        values, beyond = (inverse.shift + offsets.to(X.device)).tensor_split([X.shape[1]])
        edge = offsets[X.shape[1] - 1 :][:2].abs().tolist()
        if pencil.has_entries and pencil.largest_scale * pencil.eps > pencil.scale + abs(inverse.shift):
            # A penalty's rows of X must be far below rounding. A correction would cancel only 16 digits of them.
            X = inverse.apply(pencil.mass(X)) * offsets[: X.shape[1]].to(X.device)
        X, error, is_endless = new_block(X).copy_(X), math.inf, len(edge) == 2 and self._are_level(*edge)
        for _ in range(_MOST_CORRECTIONS):
            MX = pencil.mass(X)
            correction = new_block(X).copy_(inverse.apply((pencil.A @ X).addcmul_(MX, values, value=-1)))
            outside = torch.addmm(correction, X, MX.mH @ correction, alpha=-1, out=new_block(X))
            errors = pencil.mass_norms(outside)
            if is_endless:  # Rounding may turn a vector within its cluster, and that is no error.
                errors = errors * (errors * (values - inverse.shift).abs() > self._resolution)
            before, error = error, float(errors.max())
            diverges = not error < min(max(before, 1), pencil.eps**-2)
            values, X = rayleigh_ritz(pencil, X if diverges else X.sub_(correction))
            residuals = pencil.backward_errors(values, X)
            is_stable = float(residuals.max()) <= max(rtol, 1000 * pencil.eps)
            if diverges or (is_stable and (error <= rtol or error > before / 2)):
                break
        status = Status.CONVERGED if error <= rtol else Status.ROUNDING_FLOOR
        status = status if is_stable and error <= max(rtol, 0.01) else Status.BREAKDOWN
        solve_outside = functools.partial(complement.with_inverse, pencil, inverse)
        return Pairs(values, X, residuals, status, self._steps, error, beyond[:2], solve_outside)

    def _are_at_target(self, offsets: Tensor) -> bool:
        """Then none can be nearer."""
        goal, shift = self._goal, self._inverse.shift
        return (
            goal.target is not None and int(((offsets + shift - goal.target).abs() <= self._resolution).sum()) >= goal.k
        )

    def _missing(self, offsets: Tensor, count: int) -> int | None:
        """How many more eigenvalues than were found lie as near to the shift. None if the factors cannot tell."""
        pencil, shift, distances = self._pencil, self._inverse.shift, [0.0, *offsets.abs().tolist()]
        if count == pencil.n or self._are_at_target(offsets):
            return 0
        # In a cluster without end, any of its vectors will do. So count what comes before it.
        while count and self._are_level(distances[count], distances[count + 1]):
            count -= 1
        inner = distances[count]
        outer = min(distances[count + 1], 2 * inner + pencil.scale) if count else distances[1]
        for place in _PLACES_IN_GAP if count else (0.999, 0.99):
            radius = inner + place * (outer - inner)
            upper = count_below(pencil, shift + radius)
            lower = 0 if self._goal.target is None else count_below(pencil, shift - radius)
            if upper is not None and lower is not None and upper - lower >= count:
                return upper - lower - count
        # No eigenvalue can be noticeably nearer than a cluster that is all but at the shift.
        return 0 if not count and outer <= 1e6 * self._resolution else None
