"""Block Lanczos with full reorthogonalisation and thick restarts (Wu and Simon, 2000), on (A − σM)⁻¹ M.

That operator is self-adjoint in the inner product of M. Its eigenvalues are θ = 1 / (λ − σ), so those nearest to the
shift are its largest, and converge first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .basis import combined, orthonormalised, whole_space
from .dense import eigh
from .inverse import Inverse
from .pencil import Pencil, new_block


class RitzPairs(NamedTuple):
    """On the host, with the nearest to the shift first."""

    offsets: Tensor
    """λ − σ."""
    errors: Tensor
    """The norm of each residual, over |θ|."""
    coefficients: Tensor


class Lanczos:
    def __init__(self, pencil: Pencil, inverse: Inverse, start: Tensor, capacity: int) -> None:
        self._pencil, self._inverse = pencil, inverse
        self.size, self._coupled_from = 0, 0
        if capacity + start.shape[1] >= pencil.n:
            self._next, capacity = whole_space(pencil), pencil.n
        else:
            self._next = orthonormalised(pencil, start.clone(), start[:, :0])[0]
        self._basis = new_block(start, capacity, pencil.n).mT
        self._projection = torch.zeros(capacity, capacity, dtype=start.dtype, device="cpu")
        self._coupling = self._projection.new_zeros(1, self._next.shape[1])

    @property
    def is_full(self) -> bool:
        return self.size + self._next.shape[1] > self._basis.shape[1]

    def step(self) -> None:
        pencil, start, end = self._pencil, self.size, self.size + self._next.shape[1]
        self._basis[:, start:end], basis = self._next, self._basis[:, :end]
        W = self._inverse.apply(pencil.mass(self._next)).mul_(pencil.scale)  # That keeps θ and its square in range.
        if end == pencil.n:
            self._projection = (basis.mH @ pencil.mass(W)).cpu()
        else:
            self._next, H, self._coupling = orthonormalised(pencil, W, basis, self._coupled_from)
            self._projection[:end, start:end] = H
        self.size, self._coupled_from = end, start

    def ritz_pairs(self) -> RitzPairs:
        thetas, vectors = eigh(self._projection[: self.size, : self.size], "U")
        order = thetas.abs().argsort(descending=True)
        thetas, vectors = thetas[order], vectors[:, order]
        residuals = torch.linalg.vector_norm(self._coupling @ vectors[-self._coupling.shape[1] :], dim=0)
        # An outlier's θ is lost in rounding, and may be zero.
        offsets = self._pencil.scale / thetas.abs().clamp(min=self._pencil.eps**2 * thetas[0].abs()).copysign(thetas)
        return RitzPairs(offsets, (residuals / thetas.abs()).nan_to_num(), vectors)

    def vectors(self, coefficients: Tensor) -> Tensor:
        return combined(self._basis[:, : self.size], coefficients)

    def restart(self, ritz: RitzPairs, kept: int) -> None:
        self._basis[:, :kept] = self.vectors(ritz.coefficients[:, :kept])
        self._projection.zero_().diagonal()[:kept] = self._pencil.scale / ritz.offsets[:kept]
        self.size, self._coupled_from = kept, 0
