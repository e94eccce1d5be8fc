"""The matrices that the benchmarks run on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import tsolve


class Grid(NamedTuple):
    side: int
    reach: int
    """A point is joined to all within this many steps along both axes, or to its four neighbours if 0."""


GRIDS = {"small": Grid(32, 0), "wide": Grid(351, 2), "512²": Grid(512, 0), "1M": Grid(1024, 0), "16M": Grid(4096, 0)}


class Problem(NamedTuple):
    """Distinct entries in row-major order, and a right-hand side."""

    shape: tuple[int, int]
    crow: Tensor
    rows: Tensor
    cols: Tensor
    values: Tensor
    b: Tensor

    @staticmethod
    def of(A: tsolve.SparseMatrix, *columns: int) -> "Problem":
        """With int32 indices and a standard normal b."""
        A, generator = A.coalesce(), torch.Generator(A.device).manual_seed(0)
        b = torch.randn(A.shape[0], *columns, dtype=A.dtype, device=A.device, generator=generator)
        problem = Problem(tuple(A.shape), A.to_torch().crow_indices(), A.pattern.rows, A.pattern.cols, A.values, b)
        return problem.converted(torch.int32)

    @property
    def is_square(self) -> bool:
        return self.shape[0] == self.shape[1]

    def converted(self, index: torch.dtype, dtype: torch.dtype | None = None) -> "Problem":
        return Problem(self.shape, *(t.to(index) for t in self[1:4]), *(t.to(dtype) for t in self[4:]))

    def torch_csr(self) -> Tensor:
        return torch.sparse_csr_tensor(self.crow, self.cols, self.values, self.shape, check_invariants=False)

    def matrix(self) -> tsolve.SparseMatrix:
        return tsolve.SparseMatrix(tsolve.Pattern(self.rows, self.cols, self.shape), self.values)

    def relative_residual(self, x: Tensor) -> float:
        """The true one, by torch in double precision."""
        wide = self.converted(self.cols.dtype, torch.promote_types(self.values.dtype, torch.float64))
        return float((wide.b - wide.torch_csr() @ x.to(wide.b).reshape(wide.b.shape)).norm() / wide.b.norm())


def laplacian(name: str, dtype: torch.dtype, device: str) -> Problem:
    """The weighted graph Laplacian of a square grid, with a Dirichlet rim and log-normal weights."""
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
    return Problem((n, n), crow, point.expand_as(inside)[inside], neighbour[inside], -weights[inside].to(dtype), b)


def power_law(n: int, dtype: torch.dtype, device: str) -> tsolve.SparseMatrix:
    """The identity plus the Laplacian of a graph with 8 n edges, whose degrees follow a power law of exponent 2.3."""
    generator = torch.Generator(device).manual_seed(0)
    ends = (n * torch.rand(2, 8 * n, dtype=torch.float64, device=device, generator=generator) ** (1.3 / 0.3)).long()
    i, j = torch.randperm(n, device=device, generator=generator)[ends].int()
    return _shifted_laplacian(i, j, n, dtype)


def arrow(n: int, dtype: torch.dtype, device: str) -> tsolve.SparseMatrix:
    """The same for a path with a hub, whose row and column are full."""
    others = torch.arange(n - 1, dtype=torch.int32, device=device)
    return _shifted_laplacian(others.repeat(2), torch.cat((others + 1, torch.full_like(others, n - 1))), n, dtype)


def _shifted_laplacian(i: Tensor, j: Tensor, n: int, dtype: torch.dtype) -> tsolve.SparseMatrix:
    nodes, ones = torch.arange(n, dtype=i.dtype, device=i.device), torch.ones_like(i, dtype=dtype)
    values = torch.cat((-ones, -ones, ones, ones, ones.new_ones(n)))
    rows, cols = torch.cat((i, j, i, j, nodes)), torch.cat((j, i, i, j, nodes))
    return tsolve.SparseMatrix(tsolve.Pattern(rows, cols, (n, n)), values).coalesce()


def from_files(folder: Path | None, device: str) -> Iterator[tuple[str, tsolve.SparseMatrix]]:
    for path in sorted(folder.glob("*.mtx*")) if folder else ():
        yield path.name.split(".")[0], tsolve.io.read(path).to(device).coalesce()
