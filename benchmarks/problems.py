"""Weighted graph Laplacians of a square grid, with a Dirichlet rim and log-normal weights."""

from typing import NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    side: int
    reach: int
    """A point is joined to all within this many steps along both axes, or to its four neighbours if 0."""


GRIDS = {"small": Grid(32, 0), "wide": Grid(351, 2), "1M": Grid(1024, 0), "16M": Grid(4096, 0)}


class Problem(NamedTuple):
    """Entries in row-major order, with int32 indices."""

    crow: Tensor
    rows: Tensor
    cols: Tensor
    values: Tensor
    b: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), len(self.b)

    def torch_csr(self) -> Tensor:
        return torch.sparse_csr_tensor(self.crow, self.cols, self.values, self.shape, check_invariants=False)

    def relative_residual(self, x: Tensor) -> float:
        b = self.b.double()
        return float((b - self.torch_csr().double() @ x.double().flatten()).norm() / b.norm())


def laplacian(name: str, dtype: torch.dtype, device: str) -> Problem:
    side, reach = GRIDS[name]
    n, generator = side * side, torch.Generator(device).manual_seed(0)
    span = range(-reach, reach + 1)
    moves = [(i, j) for i in span for j in span] if reach else [(-1, 0), (0, -1), (0, 0), (0, 1), (1, 0)]
    down, across = torch.tensor(moves, dtype=torch.int32, device=device).T
    point = torch.arange(n, dtype=torch.int32, device=device)[:, None]
    i, j = point // side + down, point % side + across
    inside = (i >= 0) & (i < side) & (j >= 0) & (j < side)
    neighbour, centre = (i * side + j).where(inside, 0), len(moves) // 2

    # An edge's weight is drawn at its lower end, and read from there at the other.
    weights = torch.empty(n, len(moves), dtype=torch.float64, device=device).log_normal_(0, 1, generator=generator)
    for move in range(centre):
        weights[:, move] = weights[neighbour[:, move], -1 - move]
    weights[:, centre] = 0
    weights *= inside
    rim = ((i[:, centre] % (side - 1) == 0) | (j[:, centre] % (side - 1) == 0)).double()
    weights[:, centre] = -(weights.sum(1) + rim)

    crow = torch.nn.functional.pad(inside.sum(1).cumsum(0), (1, 0)).int()
    b = torch.randn(n, dtype=dtype, device=device, generator=generator)
    return Problem(crow, point.expand_as(inside)[inside], neighbour[inside], -weights[inside].to(dtype), b)
