"""The factors of all copies of a pattern, on a device for which tsolve has no kernels.

The layout is that of the other devices, but torch's dense factorisations diagonalise each block of pivots.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..analysis import Analysis
from ..layout import PERTURBED_PIVOT, Array, Kind
from .batches import levels_of, walk_up, working_entries
from .invert import at_pivots, both_sides, scaled_values, transposed_inverse


def _inverse_of(triangle: Tensor, *, upper: bool) -> Tensor:
    """With ones in place of its diagonal."""
    identity = torch.eye(triangle.shape[-1], dtype=triangle.dtype, device=triangle.device)
    return solve_triangular(triangle, identity, upper=upper, unitriangular=True)


def _replaced(pivots: Tensor, zero_pivot: float) -> Tensor:
    return pivots.where(pivots.abs() >= zero_pivot, PERTURBED_PIVOT)


def _by_elimination(F: Tensor, padding: Tensor, zero_pivot: float) -> tuple[Tensor, Tensor, Tensor]:
    """H₀, H₁ and D from F = P L U. The first pivot takes the sign of P, so that det H₀ = 1."""
    P, L, U = torch.linalg.lu(F + padding)
    pivots = U.diagonal(dim1=-2, dim2=-1)
    signs = torch.ones_like(pivots)
    signs[..., 0] = torch.linalg.det(P)
    H = P @ _inverse_of(L, upper=False).mT * signs[..., None, :]
    return H, _inverse_of(U / _replaced(pivots, zero_pivot)[..., None], upper=True), pivots * signs


def _by_congruence(F: Tensor, padding: Tensor, zero_pivot: float) -> tuple[Tensor, Tensor, Tensor]:
    """The same for a Hermitian F: by Cholesky's method if it is definite, and otherwise from its eigenvectors."""
    sign = 1 - 2 * (F[..., :1, :1].real < 0)
    L, failures = torch.linalg.cholesky_ex(sign * F + padding)
    roots = L.diagonal(dim1=-2, dim2=-1)
    H, pivots = _inverse_of(L / roots[..., None, :], upper=False).mH.resolve_conj(), sign[..., 0] * roots**2
    if (is_indefinite := failures > 0).any():
        beyond = 1 + 2 * F.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)  # So the padding's eigenvalues come last.
        eigenvalues, H[is_indefinite] = torch.linalg.eigh((F + beyond * padding)[is_indefinite].nan_to_num(0, 0, 0))
        pivots[is_indefinite] = eigenvalues.to(F.dtype)
    return H.conj(), H, pivots


class PortableFactors:
    """As `HostFactors`, but a complex symmetric matrix must be given as a general one."""

    def __init__(self, analysis: Analysis, kind: Kind, values: Tensor, scales: Tensor) -> None:
        self._analysis, self._kind, self._given_scales = analysis, kind, scales
        self._values, (copies, _, n) = scaled_values(analysis, values, scales), scales.shape
        self.orders = torch.from_numpy(analysis.tree.orders).to(values.device, torch.int64)
        self._scales = scales.gather(2, self.orders.expand_as(scales))
        # Each ends with an element for the padding.
        self._panels, self._pivots = (
            values.new_zeros(copies, kind.sides, analysis.entries + 1),
            values.new_ones(2, copies, n + 1),
        )
        self.panels, (self.pivots, self.inverse_pivots) = self._panels[..., :-1], self._pivots[..., :-1]

    @staticmethod
    def working_entries(analysis: Analysis, kind: Kind, copies: int) -> int:
        return copies * working_entries(analysis)

    def factor(self, copies: Array, is_cancelled: Array) -> None:
        """All copies are factored, since they share every launch."""
        kind = self._kind
        diagonalise = _by_congruence if kind.is_hermitian else _by_elimination
        for batch, F in walk_up(self._analysis, self._values):
            own = F.new_zeros(len(F), 2, *F.shape[1:3], batch.width)
            for block, rest in batch.blocks:
                padding = batch.is_padding[:, block].diag_embed()
                H0, H1, pivots = diagonalise(F[..., block, block], padding, kind.zero_pivot)
                inverses = _replaced(pivots, kind.zero_pivot).reciprocal()
                Z0, Z1 = F[..., rest, block] @ H1, F[..., block, rest].mT @ H0
                F[..., rest, rest] -= Z0 * inverses[..., None, :] @ Z1.mT
                own[..., block, block], own[..., rest, block] = torch.stack((H0, H1), 1), torch.stack((Z0, Z1), 1)
                self._pivots[:, :, batch.rows[:, block]] = torch.stack((pivots, inverses))
            batch.write(self._panels, own[:, : kind.sides])

    def solve(self, copies: Array, b: Tensor, *, transposed: bool) -> Tensor:
        """As `host/solve.py` describes it."""
        side, levels = int(transposed), levels_of(self._analysis, b.device)
        y = torch.nn.functional.pad(b[..., self.orders[side]] * self._scales[:, side, None], (0, 1)).mT.contiguous()
        every = torch.arange(len(b), device=b.device)[:, None, None]
        for batch in (batch for level in reversed(levels) for batch in level):
            panel, inverses = both_sides(batch, self.panels, self._kind)[side], at_pivots(batch, self.inverse_pivots)
            v = y[:, batch.rows].masked_fill_(batch.is_padding[..., None], 0)
            v[..., batch.width :, :] = 0
            for block, rest in batch.blocks:
                v[..., block, :] = inverses[..., block, None] * (panel[..., block, block].mT @ v[..., block, :])
                v[..., rest, :] -= panel[..., rest, block] @ v[..., block, :]
            y[:, batch.pivots] = v[..., : batch.width, :]
            y.index_put_((every, batch.rows[:, batch.width :]), v[..., batch.width :, :], accumulate=True)
        for batch in (batch for level in levels for batch in level):
            panel, inverses = (
                both_sides(batch, self.panels, self._kind)[1 - side],
                at_pivots(batch, self.inverse_pivots),
            )
            v = y[:, batch.rows].masked_fill_(batch.is_padding[..., None], 0)
            for block, rest in reversed(batch.blocks):
                reduced = v[..., block, :] - inverses[..., block, None] * (panel[..., rest, block].mT @ v[..., rest, :])
                v[..., block, :] = panel[..., block, block] @ reduced
            y[:, batch.pivots] = v[..., : batch.width, :]
        return torch.empty_like(b).index_copy_(2, self.orders[1 - side], y[:, :-1].mT * self._scales[:, 1 - side, None])

    @staticmethod
    def entries_to_invert(analysis: Analysis, copies: int) -> int:
        for_each_copy = working_entries(analysis) + 3 * analysis.given_entries
        return copies * for_each_copy + 2 * analysis.given_entries + 6 * analysis.rows

    def transposed_inverse(self, is_cancelled: Array) -> Tensor:
        """It is R Y C, where Y is that of the scaled matrix."""
        Y = transposed_inverse(self._analysis, self._kind, self.panels, self.inverse_pivots)
        return scaled_values(self._analysis, Y, self._given_scales)
