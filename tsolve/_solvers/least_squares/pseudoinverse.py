"""Apply M⁺ or M⁺ᴴ: by LSMR on the scaled matrix, and by elimination where bad scaling leaves that short."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import FIRST_FAILURE, Counts, Mask, Reals, Status
from ..._kernels.portable.residuals import unit_of, widen
from ..._kernels.probes import probe
from ..._operators.damped import DampedOperator
from ..goal import highest_floor
from ..options import Options
from .elimination import Elimination
from .error_bound import by_lsmr, where
from .scaling import Scaling

# The limits of elimination: m n² for one matrix, and m n for the whole batch.
_MOST_WORK, _MOST_ENTRIES = 2**30, 2**24

# Elimination is accurate in all units at once. So it serves every very stiff system, if m n² and n, summed over the
# batch, are below these.
_LITTLE_WORK, _FEW_STEPS = 2**25, 2**9

# Beyond this condition number a stiff system is very stiff: one run of LSMR leaves too few digits in the residual of
# heavy rows for the gradient for A.
_STIFF_CONDITION = 2**10

# By this factor the second elimination is readier to call an entry zero, and the error may exceed the difference.
_MARGIN = 8


class Fit(NamedTuple):
    x: Tensor
    r: Tensor
    """The residual, in a solve with M."""
    status: Counts
    iterations: Counts
    error: Reals

    @classmethod
    def of_zero(cls, b: Tensor, shape_of_x: torch.Size) -> "Fit":
        status, iterations = np.zeros((2, *(tasks := b.shape[:2])), np.int64)
        return cls(b.new_zeros(shape_of_x), b, status, iterations, np.zeros(tasks))


class Pseudoinverse:
    """It lives as long as M's values, and so serves the derivatives too. It keeps no reference to M."""

    def __init__(self, M: DampedOperator, options: Options, *, may_eliminate: bool = True) -> None:
        self._options, self._scaling, self._may_eliminate = options, Scaling(M, options), may_eliminate
        self._eliminations: dict[int, tuple[Elimination, Elimination]] = {}
        self._is_direct = np.zeros((len(M.scale), 1), bool)
        """Whether elimination has met the tolerance, so that LSMR need not be tried again."""
        self._rank_table: Reals | None = None
        smallest, largest = self._scaling.prior.spectrum
        self._is_very_stiff = self._scaling.prior.is_stiff & (largest > _STIFF_CONDITION * smallest)

    def apply(self, M: DampedOperator, b: Tensor, *, adjoint: bool, exact_residual: bool = False) -> Fit:
        """M⁺b or M⁺ᴴb. With `exact_residual`, that of each row is accurate in the row's own units."""
        # These elements of b do not affect x, so they must not affect its tolerance.
        if (is_idle := self._scaling.is_empty.get(adjoint)) is None:
            return self._apply(M, b, adjoint, exact_residual)
        fit = self._apply(M, b.masked_fill(is_idle, 0), adjoint, exact_residual)
        return fit._replace(r=b.where(is_idle, fit.r))

    def _apply(self, M: DampedOperator, b: Tensor, adjoint: bool, exact_residual: bool) -> Fit:
        scaling = self._scaling
        if not (scaling.is_uneven.any() and b.any()):
            run = by_lsmr(M, b, self._options, adjoint=adjoint)
            return Fit(run.x, run.r, run.status, run.iterations, run.error)

        fit, (height, width) = self._by_scaled_lsmr(M, b, adjoint, exact_residual), M.shape
        if self._may_eliminate and height * width**2 <= _MOST_WORK and len(b) * height * width <= _MOST_ENTRIES:
            is_cheap = len(b) * height * width**2 <= _LITTLE_WORK and len(b) * width <= _FEW_STEPS
            is_wanted = (scaling.is_uneven & (fit.status > 0)) | (self._is_very_stiff & is_cheap)
            systems = np.flatnonzero(is_wanted.any(1)).tolist()
            self._eliminate(M, [system for system in systems if system not in self._eliminations])
            for system in systems:
                self._improve(M, fit, b, system, adjoint=adjoint)
        return fit

    def _by_scaled_lsmr(self, M: DampedOperator, b: Tensor, adjoint: bool, exact_residual: bool) -> Fit:
        scaling, D = self._scaling, self._scaling.factors
        MD, side = M.with_scaled_columns(D), D * b if adjoint else b
        is_skipped: Mask = ((scaling.status > 0) | self._is_direct) & b.any(-1).cpu().numpy()
        unit = where(scaling.is_uneven, unit_of(side.abs().amax(-1, keepdim=True)), 1)
        side = where(~is_skipped, side * unit, 0)
        run = by_lsmr(MD, side, self._options, scaling.prior, scaling.units[adjoint], adjoint=adjoint)

        r, is_coarse = where(scaling.is_uneven, run.s, run.r), self._is_very_stiff & (run.status < FIRST_FAILURE)
        if exact_residual and is_coarse.any():
            # A second projection takes its errors from the size of b's rounding to that of its own.
            budget = Options(rtol=0, max_iterations=int(run.iterations.max()))
            r = where(is_coarse, by_lsmr(MD, where(is_coarse, r, 0), budget, adjoint=adjoint).s, r)
        return Fit(
            (run.x if adjoint else D * run.x) / unit,
            r / unit,
            np.where(is_skipped, np.where(self._is_direct, Status.SINGULAR, scaling.status), run.status),
            np.where(is_skipped, scaling.iterations, run.iterations),
            np.where(is_skipped, np.inf, run.error),
        )

    def _eliminate(self, M: DampedOperator, systems: list[int]) -> None:
        """Factorise each matrix, and a copy whose entries are changed at the level of rounding."""
        if not systems:
            return
        identity = torch.eye(M.shape[1], dtype=torch.promote_types(M.dtype, torch.float64), device=M.scale.device)
        matrices, noise = M(identity.expand(len(M.scale), -1, -1))[systems].mT.cpu(), 4 * torch.finfo(M.dtype).eps
        for system, matrix in zip(systems, matrices, strict=True):
            change = M.eps * probe(matrix.real.new_empty(matrix.numel()), 0).view(matrix.shape)
            changed = Elimination(matrix * (1 + change), _MARGIN * noise)
            self._eliminations[system] = Elimination(matrix, noise), changed

    def _improve(self, M: DampedOperator, fit: Fit, b: Tensor, system: int, *, adjoint: bool) -> None:
        """Put elimination's results in the place of those that are no better. The copy's results show their errors."""
        side, D = b[system].cpu(), self._scaling.factors[system].cpu()
        (x, r), (other, _) = (factors.solve(side, adjoint=adjoint) for factors in self._eliminations[system])
        pair = torch.stack((x, x - other))
        pair = pair[..., : M.layout.long_side] if adjoint else pair / D.where(D > 0, 1)
        b_norm, error = (D * side if adjoint else side).norm(dim=-1), np.zeros(len(side))
        for E in (torch.ones_like(D[:, :1]), *(E[system].cpu() for E in self._scaling.units[adjoint].required)):
            # As in LSMR's bound, x has no digits to get right where b is all but orthogonal to the range.
            size, difference = (E * pair).norm(dim=-1)
            size = size.maximum(E.min() * b_norm / M.shape[0] ** 0.5)
            error = np.maximum(error, (_MARGIN * difference / size).where(difference != 0, 0).numpy())

        rtol = self._options.tolerances(M.dtype, derivative=False)[0]
        rules = [error <= rtol, error < highest_floor(M.dtype)]
        status = np.select(rules, [Status.CONVERGED, Status.ROUNDING_FLOOR], Status.SINGULAR)
        is_closer = (status < FIRST_FAILURE) & ((fit.status[system] >= FIRST_FAILURE) | (error < fit.error[system]))
        tasks = np.flatnonzero((status == Status.CONVERGED) | (is_closer & (fit.status[system] > 0))).tolist()
        self._is_direct[system] |= (status == Status.CONVERGED).all()
        fit.x[system, tasks], fit.r[system, tasks] = x[tasks].to(b.device), r[tasks].to(b.device)
        fit.status[system, tasks], fit.error[system, tasks] = status[tasks], error[tasks]

    def test_rank(self, M: DampedOperator) -> Reals:
        """For each system, SINGULAR if M's columns are dependent. Then Mᴴy = g has no solution for a random g.

        A column without entries does no harm, since it stays zero. A damp that is more than rounding rules it out.
        """
        if self._rank_table is None:
            scaled, stored = M.with_scaled_columns(self._scaling.factors), M.stored_columns()
            in_doubt = stored & (scaled.damp.abs() < torch.finfo(M.dtype).eps ** 0.5)
            in_doubt[list(self._eliminations)] = False
            g = widen(probe(M.scale.new_empty(M.shape[1], dtype=M.dtype), 0)) * in_doubt
            fit = by_lsmr(scaled, g, dataclasses.replace(self._options, rtol=None), adjoint=True)
            is_deficient = (fit.status < FIRST_FAILURE) & ~fit.is_consistent
            for system, (factors, _) in self._eliminations.items():
                is_deficient[system] = factors.rank < int(stored[system].sum())
            self._rank_table = np.array(
                (np.where(is_deficient, Status.SINGULAR, fit.status), fit.iterations, fit.error)
            )
        return self._rank_table
