"""The Cholesky factor from the panels of L D Lᴴ, and its derivatives (Smith, 1995; Murray, 2016).

Everything here but A's values is in the layout of a side, with a spare element at the end. For each front,

    L₁₁ L₁₁ᴴ = F₁₁,    L₂₁ = F₂₁ L₁₁⁻ᴴ,    and the update is    F₂₂ − L₂₁ L₂₁ᴴ.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..analysis import Analysis
from .batches import Batch, levels_of, walk_down, walk_up
from .invert import at_pivots


def _halved_triangle(M: Tensor) -> Tensor:
    """The Φ(M) for which Φ + Φᴴ is a Hermitian M."""
    M = M.tril()
    M.diagonal(dim1=-2, dim2=-1).mul_(0.5)
    return M


def _hermitian_part(M: Tensor) -> Tensor:
    return (M + M.mH).mul_(0.5)


def _parts_of(batch: Batch, factor: Tensor) -> tuple[Tensor, Tensor]:
    """L₁₁, with ones on the diagonal of its padding, and L₂₁."""
    L11, L21 = batch.read(factor).tensor_split([batch.width], -2)
    return L11 + batch.is_padding[:, : batch.width].diag_embed(), L21


def factor_from(analysis: Analysis, panels: Tensor, pivots: Tensor) -> Tensor:
    """A definite matrix has had no pivoting, so H₀ᵀ is the inverse of a unit triangle, and Z₀ is L₂₁ √D."""
    factor = panels.new_empty(len(panels), analysis.entries + 1)
    for batch in (batch for level in levels_of(analysis, panels.device) for batch in level):
        own, roots = batch.read(panels), at_pivots(batch, pivots.real).sqrt_()[..., None, :]
        for block, _ in batch.blocks:
            D = roots[..., 0, block].square().diag_embed().to(own.dtype)
            own[..., block, block] = solve_triangular(own[..., block, block].mT, D, upper=False, unitriangular=True)
        batch.write(factor, own.div_(roots))
    return factor


def tangent(analysis: Analysis, factor: Tensor, values_dot: Tensor) -> Tensor:
    """L̇, for the Hermitian part of Ȧ."""
    factor_dot = torch.empty_like(factor)
    for batch, front in walk_up(analysis, values_dot):
        (L11, L21), width, F = _parts_of(batch, factor), batch.width, _hermitian_part(front)
        reduced = solve_triangular(L11.mH, F[..., :width], upper=True, left=False)
        half = _halved_triangle(solve_triangular(L11, reduced[..., :width, :], upper=False))
        L21_dot = reduced[..., width:, :] - L21 @ half.mH
        front[..., width:, width:] -= 2 * L21_dot @ L21.mH  # The parent takes the Hermitian part.
        batch.write(factor_dot, torch.cat((L11 @ half, L21_dot), -2))
    return factor_dot


def gradient(analysis: Analysis, factor: Tensor, factor_bar: Tensor) -> Tensor:
    """The Hermitian Ā at A's entries. This is the adjoint of `tangent`."""
    result = factor.new_empty(len(factor), analysis.given_entries)
    for batch, X in walk_down(analysis, result):
        (L11, L21), width = _parts_of(batch, factor), batch.width
        L11_bar, L21_bar = batch.read(factor_bar).tensor_split([width], -2)
        X21 = solve_triangular(L11, 0.5 * L21_bar - X[..., width:, width:] @ L21, upper=False, left=False)
        half = _halved_triangle(L11.mH @ (L11_bar - 2 * X21.mH @ L21))
        X11 = solve_triangular(L11, solve_triangular(L11.mH, half, upper=True), upper=False, left=False)
        X[..., :width, :width], X[..., width:, :width], X[..., :width, width:] = _hermitian_part(X11), X21, X21.mH
    return result
