"""Apply M⁺ or M⁺ᴴ with the Cholesky factors of MᴴM, and refinement on the augmented system (Björck, 1967).

By themselves the normal equations lose twice the digits that the condition of M accounts for. But they only have to
solve for corrections to r + M x = b and Mᴴ r = g, whose residuals come from M itself. While κ² ε is small, each pass
gains that factor, and the result is as accurate as that of a QR factorisation.
"""

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Reals, Status
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.probes import probe
from ..._operators.damped import DampedOperator
from ..._sparse.constructors import diags
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Structure
from ..._sparse.matrix import SparseMatrix
from ..direct import cost
from ..direct.analysis import Matching, analysis_for
from ..direct.multifrontal import Multifrontal
from ..goal import highest_floor
from ..protocol import Workload
from .pseudoinverse import Fit

# MᴴM is not formed if that takes more multiplications for each of M's entries, nor factored if that takes longer than
# this many products with it.
_MOST_MULTIPLICATIONS, _MOST_PRODUCTS = 200, 5000

# Of MᴴM with a unit diagonal. With a smaller pivot, or a pass that leaves more of an error, M's rank is in doubt.
_LEAST_PIVOT, _SLOWEST_CONTRACTION = 1e-12, 1e-3

# Rows whose sizes differ more can hide some unknowns in every norm that is measured here.
_MOST_SPREAD = 2.0**24

# At the rounding floor a correction is only a sample of the error.
_MARGIN, _MOST_PASSES = 4, 8


def _multiplications(structure: Structure) -> int:
    return int(structure.rows.bincount().square().sum())


def _is_affordable(N: SparseMatrix) -> bool:
    workload = Workload(N.shape[-1], N.pattern.nnz, len(N.values), 1, N.dtype.is_complex, N.values.is_cpu)
    return cost.cholesky_time(N.pattern._structure, N.values, workload) <= _MOST_PRODUCTS * workload.product_time()


def _norms(*vectors: Tensor) -> Reals:
    return torch.linalg.vector_norm(torch.stack(vectors), dim=-1).cpu().numpy()


class NormalEquations:
    """It keeps no reference to M. A batch of different patterns is factored as one matrix."""

    def __init__(self, M: DampedOperator, N: SparseMatrix, is_used: Tensor, rows: Tensor, rtol: float) -> None:
        squares, structure = N.diagonal().real, N.pattern._structure
        inverse_sizes, shape = squares.rsqrt(), (len(M.scale), 1, -1)
        values = N.values * inverse_sizes[:, structure.rows] * inverse_sizes[:, structure.cols]
        self._factors = Multifrontal(analysis_for(structure, None, Matching.NONE), Kind.DEFINITE, structure, values)
        self._sizes, self._inverse_sizes = squares.sqrt().view(shape) * is_used, inverse_sizes.view(shape) * is_used
        self._row_sizes, self._rtol = rows, rtol

    @staticmethod
    def of(M: DampedOperator, rtol: float) -> "NormalEquations | None":
        """None if they are too dear, or if they cannot show that M has full rank."""
        tall, rows = M.tall_matrix(), next(M.rough_sizes(of_rows=True))
        if derived.once(_multiplications, tall.pattern._structure) > _MOST_MULTIPLICATIONS * tall.pattern.nnz:
            return None
        if not (rows.amax(-1) <= _MOST_SPREAD * rows.where(rows > 0, torch.inf).amin(-1)).all():
            return None
        # A column without entries gets a unit pivot, and its unknown stays zero.
        is_used, N = M.stored_columns() | (M.damp != 0), tall.mH @ tall
        if M.layout.is_damped or not is_used.all():
            N = N + diags((M.damp.square() + ~is_used).to(N.dtype).view(len(N.values), -1))
        if not _is_affordable(N):
            return None
        rows = torch.cat((rows, M.damp.abs().expand(len(rows), 1, M.layout.lengths[1])), -1)
        equations = NormalEquations(M, N, is_used, rows, rtol)
        return equations if equations._has_full_rank(M) else None

    def _solve(self, b: Tensor) -> Tensor:
        copies, (systems, columns, n) = len(self._factors.given), b.shape
        side = (b * self._inverse_sizes).view(copies, -1, columns, n).transpose(1, 2).reshape(copies, columns, -1)
        x = self._factors.solve(side, np.ones(copies, bool), adjoint=False)
        return x.view(copies, columns, -1, n).transpose(1, 2).reshape(systems, columns, n) * self._inverse_sizes

    def _has_full_rank(self, M: DampedOperator) -> bool:
        """What a pass leaves of a random error is mostly its part along the worst direction. So it takes two."""
        if not (self._factors.numbers.pivots.real >= _LEAST_PIVOT).all():
            return False
        errors = [(probe(self._sizes, 0) * self._inverse_sizes).to(self._factors.given.dtype)]
        for _ in range(2):
            errors.append(errors[-1] - self._solve(M.adjoint_product(M(errors[-1]))))
        first, second, third = _norms(*(error * self._sizes for error in errors))
        return bool(((second <= _SLOWEST_CONTRACTION * first) & (third <= _SLOWEST_CONTRACTION * second)).all())

    def apply(self, M: DampedOperator, b: Tensor, *, adjoint: bool) -> Fit | None:
        """As `Pseudoinverse.apply`, or None if refinement ends too far from the tolerance.

        M⁺b is the x for g = 0, and M⁺ᴴg is the r for b = 0. r is an unknown of its own, so that in a heavy row it does
        not keep the rounding errors of b − M x.
        """
        tasks, (side, g) = b.shape[:2], (0, b) if adjoint else (b, 0)
        x = self._solve(-b if adjoint else M.adjoint_product(b))
        r, error, passes = side - M(x), np.full(tasks, np.inf), 1
        while True:
            left = side - M(x) - r
            dx = self._solve(M.adjoint_product(left) + (M.adjoint_product(r) - g))
            dr = left - M(dx)
            x, r, passes, before = x + dx, r + dr, passes + 1, error
            error = _MARGIN * (_change(r, dr, self._row_sizes) if adjoint else self._change_of_x(b, x, dx))
            if passes == _MOST_PASSES or ((error <= self._rtol) | ~(error < before / 2)).all():
                break
        if not (error < max(highest_floor(M.dtype), self._rtol)).all():
            return None
        status = np.where(error <= self._rtol, Status.CONVERGED, Status.ROUNDING_FLOOR)
        return Fit(*((r, torch.zeros_like(b)) if adjoint else (x, r)), status, np.full(tasks, passes), error)

    def _change_of_x(self, b: Tensor, x: Tensor, dx: Tensor) -> Reals:
        """Where b is all but orthogonal to the range, x has no digits to get right. M's norm is about 1."""
        return _change(x, dx, self._sizes, least=_norms(b)[0])


def _change(x: Tensor, dx: Tensor, units: Tensor, least: Reals | float = 0.0) -> Reals:
    """The size of dx relative to x, in the worse of the user's units and the equilibrated ones."""
    norms = _norms(dx, units * dx, x, units * x)
    return np.where(norms[:2] == 0, 0, norms[:2] / np.maximum(norms[2:], least)).max(0)
