"""Which eigenvalues count as repeated, and the linearised eigenproblem in which each such cluster moves as a whole."""

import torch
from torch import Tensor

from ..._sparse.operands import is_single
from .goal import Goal, Pairs
from .pencil import Pencil


def _margins(pencil: Pencil, pairs: Pairs, precision: torch.dtype) -> Tensor:
    """How far rounding, of the user's numbers or in the solver, could have moved each eigenvalue."""
    rounding = pencil.rounding_of(pairs.values, pairs.vectors)
    margins = 32 * torch.finfo(torch.float64).eps * rounding + 1e-9 * pairs.values.abs() + pencil.eps * pencil.scale
    if is_single(precision):  # Without a limit, all the lowest eigenvalues of a fine mesh would be one cluster.
        largest = torch.cat((pairs.values, pairs.beyond)).abs().max()
        margins += (torch.finfo(precision).eps * rounding).clamp(max=1e-3 * largest)
    return margins


class Clusters:
    """`values` and `vectors` are the k wanted pairs. `labels` number their clusters, and are negative for one that has
    further members."""

    def __init__(self, pencil: Pencil, pairs: Pairs, goal: Goal, precision: torch.dtype) -> None:
        values, margins = pairs.values, _margins(pencil, pairs, precision)
        # The k nearest begin after each value that is farther from the target than the one k places above it.
        first = 0 if goal.target is None else int((values[: -goal.k] + values[goal.k :] < 2 * goal.target).sum())
        self._pairs, self.wanted = pairs, slice(first, first + goal.k)
        self.values, self.vectors = values[self.wanted], pairs.vectors[:, self.wanted]
        self._rtol = max(min(goal.rtol, 1e-5) / 10, 10 * pencil.eps)

        is_apart = values.diff() > margins[1:] + margins[:-1]
        numbers = torch.cat((is_apart.new_ones(1), is_apart)).cumsum(0)
        own, goes_on = numbers[self.wanted], ((values[:, None] - pairs.beyond).abs() <= 2 * margins[:, None]).any(1)
        self._is_inside = numbers[:, None] == own
        self._is_endless = torch.isin(own, numbers[goes_on])
        is_cut = self._is_endless | (self._is_inside.sum(0) > self._is_inside[self.wanted].sum(0))
        self.labels = torch.where(is_cut, -own, own)

    def solve(self, B: Tensor, D: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Ẋ and Λ̇ with A Ẋ − M Ẋ Λ − M X Λ̇ = B, where −XᴴM Ẋ = D within clusters and Λ̇ = D between them. Also whether
        that converged. Along the known eigenvectors it is explicit, and the rest needs a solve unless B is zero."""
        pairs, wanted, is_inside = self._pairs, self.wanted, self._is_inside
        gaps, along = pairs.values[:, None] - self.values, pairs.vectors.mH @ B
        weights = (along / gaps.where(~is_inside, 1)) * ~is_inside
        weights[wanted] -= D * is_inside[wanted]
        vectors, block = pairs.vectors @ weights, torch.where(is_inside[wanted], (gaps * weights - along)[wanted], D)
        if len(pairs.values) == len(B) or not (rest := B * ~self._is_endless).any():
            return vectors, block, True
        outside, has_converged = pairs.solve_outside(pairs, self.values, rest, self._rtol)
        return vectors + outside, block, has_converged
