"""M⁺ from dense Gaussian elimination with complete pivoting (the method of Peters and Wilkinson), on the host.

It gives M = L Δ Uᴴ with a diagonal Δ, and L and U of full column rank with entries of modulus at most 1. The scales of
M's rows and columns all end up in Δ, so L and U are well conditioned, and M⁺ = U⁺ᴴ Δ⁻¹ L⁺ is accurate in any units.

The rank is judged entry by entry. An entry of the Schur complement counts as zero if it is at the level of rounding
compared with the terms that were summed to make it, and that ratio does not depend on the scaling.
"""

import torch
from torch import Tensor

_EPS = torch.finfo(torch.float64).eps

# Rounding errors in double precision, relative to the sum of the moduli of an entry's terms. A whole row or column is
# allowed more, since it is not small by chance.
_ENTRY_NOISE, _LINE_NOISE = 16 * _EPS, 1024 * _EPS


class _Trapezoid:
    """The matrix [I; H] T with permuted rows, where T is a unit lower triangle. Its vectors are columns."""

    def __init__(self, entries: Tensor, order: Tensor) -> None:
        rank = entries.shape[1]
        self._order, self._places, self._T = order, order.argsort(), entries[:rank]
        self._H = torch.linalg.solve_triangular(self._T, entries[rank:], upper=False, left=False, unitriangular=True)
        gram = self._H.mH @ self._H
        gram.diagonal().add_(1)
        self._cholesky = torch.linalg.cholesky_ex(gram).L

    def least_squares(self, b: Tensor) -> tuple[Tensor, Tensor]:
        """x and the residual. That of a pivot row is found directly, where subtracting from b would cancel."""
        head, tail = b[self._order].tensor_split([len(self._T)])
        tail = tail - self._H @ head
        shift = torch.cholesky_solve(self._H.mH @ tail, self._cholesky)
        x = torch.linalg.solve_triangular(self._T, head + shift, upper=False, unitriangular=True)
        return x, torch.cat((-shift, tail - self._H @ shift))[self._places]

    def shortest(self, b: Tensor) -> Tensor:
        """The solution of least norm, with the adjoint matrix."""
        head = torch.linalg.solve_triangular(self._T.mH, b, upper=True, unitriangular=True)
        head = torch.cholesky_solve(head, self._cholesky)
        return torch.cat((head, self._H @ head))[self._places]


def _drop_noise(schur: Tensor, terms: Tensor, line_noise: float, scratch: Tensor) -> Tensor:
    """Set the entries that are only rounding errors to zero, and return the largest modulus in each row."""
    moduli, excess = (array[: schur.numel()].view(schur.shape) for array in scratch)
    torch.sub(torch.abs(schur, out=moduli), terms, alpha=line_noise, out=excess)
    if len(rows := (excess.amin(1) < 0).nonzero()[:, 0]):
        is_in_small_line = (excess.amax(0) <= 0) | (excess[rows].amax(1, keepdim=True) <= 0)
        is_zero = is_in_small_line | (moduli[rows] <= _ENTRY_NOISE * terms[rows])
        for array in (schur, moduli, terms):
            array[rows] = array[rows].masked_fill_(is_zero, 0)
    return moduli.amax(1)


def _as_term(entries: Tensor, terms: Tensor, noise: float) -> Tensor:
    """The moduli. An entry that may be all rounding passes on the size of its own terms, as its products may be too."""
    return entries.abs().where(entries.abs() > noise * terms, terms)


class Elimination:
    """The factors of one tall matrix in double precision, whose entries have the relative uncertainty `noise`."""

    def __init__(self, M: Tensor, noise: float) -> None:
        M = M.clone(memory_format=torch.contiguous_format)
        terms, self.rank = M.abs(), 0
        rows, cols = (torch.arange(length, device=M.device) for length in M.shape)
        scratch, noise = terms.new_empty(2, M.numel()), max(noise, _LINE_NOISE)
        for k in range(M.shape[1]):
            i = k + int(_drop_noise(M[k:, k:], terms[k:, k:], noise, scratch).argmax())
            j = k + int(M[i, k:].abs().argmax())
            if M[i, j] == 0:
                break
            for array in (M, terms, rows):
                array[[k, i]] = array[[i, k]]
            for array in (M.T, terms.T, cols):
                array[[k, j]] = array[[j, k]]
            column, row, pivot = M[k + 1 :, k, None], M[k, k + 1 :], M[k, k].item()
            terms[k + 1 :, k + 1 :].addcmul_(
                _as_term(column, terms[k + 1 :, k, None], noise) / abs(pivot), _as_term(row, terms[k, k + 1 :], noise)
            )
            M[k + 1 :, k + 1 :].addcmul_(column.div_(pivot), row, value=-1)
            self.rank += 1
        self._pivots = M.diagonal()[: self.rank, None]
        self._L = _Trapezoid(M[:, : self.rank], rows)
        self._U = _Trapezoid((M[: self.rank].triu() / self._pivots).mH, cols)

    def solve(self, b: Tensor, *, adjoint: bool) -> tuple[Tensor, Tensor]:
        """M⁺b or M⁺ᴴb, and the residual, for each row of b."""
        first, pivots, last = (self._U, self._pivots.conj(), self._L) if adjoint else (self._L, self._pivots, self._U)
        y, r = first.least_squares(b.T)
        return last.shortest(y / pivots).T, r.T
