"""What the kernels for matrices of dense blocks take and return.

Such a matrix is the int32 pattern of its blocks, with (systems, blocks, height, width) values in double precision.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .indexing import Csr, some_rows


class ProductPattern(NamedTuple):
    """It holds all the blocks that a product can have."""

    csr: Csr
    rows: Tensor
    """Of each block."""
    width: int
    longest_row: int


class Lumping(NamedTuple):
    """F is A with some entries moved to the diagonal, so that F v = A v. Its blocks are single numbers."""

    places: Tensor
    """Of each entry of A among F's, or −1."""
    entries: int
    vector: Tensor
    """v, at each system's columns."""


class Relaxation(NamedTuple):
    """With dᵢ = Σⱼ |aᵢⱼ| √|aᵢᵢ / aⱼⱼ|, no eigenvalue of D⁻¹ A exceeds 1, however the unknowns are scaled. A zero on
    A's diagonal counts as 1 there."""

    roots: Tensor
    """D^½, for each system's rows."""
    scales: Tensor
    """D^-½, or zero for an empty row."""
    step: Tensor | None
    """The values of I − ω D⁻¹ A, unless ω is zero. With a `Lumping`, the entries in both A and D are F's."""


def tile_for(height: int, width: int) -> int:
    """The size of the square tiles into which kernels cut such a block."""
    return next(size for size in (3, 2, 1) if height % size == width % size == 0)


def tiled(csr: Csr, down: int, across: int) -> Csr:
    """The pattern in which each entry has become that many."""
    if down == across == 1:
        return csr
    (starts, cols), _ = some_rows(csr, torch.arange(len(csr.starts) - 1).repeat_interleave(down).to(csr.cols))
    return Csr(across * starts, (across * cols[:, None] + torch.arange(across).to(cols)).flatten())


def pattern_of_blocks(csr: Csr, size: int) -> Csr:
    """From one that is made of dense, aligned blocks of that size."""
    if size == 1:
        return csr
    top_rows = torch.arange(0, len(csr.starts) - 1, size, device=csr.cols.device)
    (starts, cols), _ = some_rows(Csr(csr.starts // size, csr.cols[::size]), top_rows)
    return Csr(starts, cols // size)
