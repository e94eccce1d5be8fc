"""Subspaces that a null space can be, with their orthogonal projections.

Vectors are (systems, columns, n), in double precision. A subspace is shared by all systems until it is rescaled.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._kernels import kernels_for
from .._operators.protocol import SquareOperator
from .._operators.ranks import ALONE, Ranks
from .._sparse.indices import derived, members
from .._sparse.indices.positions import scipy_graph
from .._sparse.indices.structure import Structure


class Subspace(ABC):
    ranks: Ranks = ALONE

    has_parts = False
    """Whether it is known to have several vectors on separate sets of rows."""

    @abstractmethod
    def projection(self, vectors: Tensor) -> Tensor: ...

    def removed_from(self, vectors: Tensor) -> Tensor:
        return vectors - self.projection(vectors)

    @abstractmethod
    def __truediv__(self, factors: Tensor) -> "Subspace":
        """The same in other units, from (systems, n) factors."""

    @abstractmethod
    def is_moved_by(self, A: SquareOperator) -> Tensor:
        """For each system, whether A fails to annihilate it."""

    @property
    @abstractmethod
    def dimension(self) -> Tensor:
        """For each system, or one for all."""

    @abstractmethod
    def pivots(self, system: int) -> NDArray[np.int64]:
        """As many rows as it has dimensions, in which none of its vectors is all zeros."""


def tolerance_for(like: Tensor) -> float:
    """How inexact a null vector may be. In double precision, that allows for a file with twelve digits."""
    return max(32 * torch.finfo(like.dtype).eps, 4e-11)


def _is_moved(A: SquareOperator, vectors: Tensor, noise: Tensor, tolerance: float) -> Tensor:
    """Whether A times the vectors exceeds the tolerance times |A| times `noise`, in some row."""
    systems, dtype = max(1, len(A.like)), A.like.dtype
    vectors, noise = (t.to(dtype).expand(systems, -1, -1).contiguous() for t in (vectors, noise))
    is_wrong = (A(vectors).abs() > tolerance * A.magnitudes(noise)) | ~vectors.isfinite()
    return A.ranks.total(is_wrong.sum((1, 2))) > 0


class Span(Subspace):
    """That of (systems, m, n) vectors, each of which is right to a relative `tolerance`."""

    def __init__(self, vectors: Tensor, ranks: Ranks, tolerance: float) -> None:
        self._vectors, self.ranks, self._tolerance = vectors, ranks, tolerance

    @cached_property
    def _normalised(self) -> Tensor:
        largest = self.ranks.largest(self._vectors)[..., None]
        return self._vectors / largest.where(largest != 0, 1)

    @cached_property
    def _basis(self) -> Tensor:
        """Orthonormal, by Gram-Schmidt done twice. A vector that depends on the earlier ones becomes zero."""
        basis = self._normalised.clone(memory_format=torch.contiguous_format)
        for k, vector in enumerate(basis.split(1, 1)):
            rest = vector
            for _ in range(2 if k else 0):
                rest = rest - self._projection(basis[:, :k], rest)
            before, after = self.ranks.total(torch.stack((vector, rest)).abs().square().sum(-1, keepdim=True)).sqrt()
            vector.copy_((rest / after).where(after > self._tolerance * before, 0))
        return basis

    def _projection(self, basis: Tensor, vectors: Tensor) -> Tensor:
        return self.ranks.total(vectors @ basis.mH) @ basis

    def projection(self, vectors: Tensor) -> Tensor:
        return self._projection(self._basis, vectors)

    def __truediv__(self, factors: Tensor) -> "Span":
        return Span(self._vectors / factors[:, None], self.ranks, self._tolerance)

    def is_moved_by(self, A: SquareOperator) -> Tensor:
        # A computed null vector has noise where it should have zeros.
        return _is_moved(A, self._normalised, torch.ones_like(self._vectors[:, :1]), self._tolerance)

    @property
    def dimension(self) -> Tensor:
        return (self.ranks.largest(self._basis) > 0).sum(1)

    def pivots(self, system: int) -> NDArray[np.int64]:
        from scipy.linalg import qr

        basis = self._basis[system % len(self._basis)].numpy(force=True)
        return qr(basis, mode="r", pivoting=True)[1][: basis.any(1).sum()]


def _connected_parts(structure: Structure) -> Structure:
    """The pattern with a row for each part, whose entries are the part's unknowns in their order."""
    from scipy.sparse.csgraph import connected_components

    count, labels = connected_components(scipy_graph(structure), directed=False)
    parts = torch.from_numpy(labels).to(structure.rows.device)
    unknowns = torch.arange(len(parts), device=parts.device)
    return Structure.from_coordinates(parts, unknowns, (count, len(parts)))


class Constants(Subspace):
    """The multiples of one (systems, n) vector on each connected part of a pattern. It starts as all ones."""

    def __init__(self, parts: Structure, vector: Tensor) -> None:
        self._parts, self._vector = parts, vector
        self.has_parts = parts.shape[0] > parts.entries // vector.shape[1]

    @cached_property
    def _basis(self) -> Tensor:
        """The values, on the pattern of the parts, of a matrix with orthonormal rows."""
        parts, vector = self._parts, self._vector.reshape(-1, self._parts.entries)
        squares = parts.product(vector, vector[..., None]).squeeze(-1)
        return vector * parts.by_rows.take(squares, parts.rows).rsqrt()

    def projection(self, vectors: Tensor) -> Tensor:
        parts, basis, (systems, _, n) = self._parts, self._basis.to(vectors.dtype), vectors.shape
        components = parts.product(basis, members.stacked(vectors.mT, len(basis), parts.entries // n))
        return members.unstacked(parts.transposed().product(basis, components), systems, n).mT

    def __truediv__(self, factors: Tensor) -> "Constants":
        return Constants(self._parts, self._vector / factors)

    def is_moved_by(self, A: SquareOperator) -> Tensor:
        vector = self._basis.view(self._vector.shape)[:, None]
        return _is_moved(A, vector, vector, tolerance_for(A.like))

    @property
    def dimension(self) -> Tensor:
        """The labels of each member's parts are consecutive."""
        labels = self._parts.rows.view(-1, self._vector.shape[1])
        return (labels.amax(1) - labels.amin(1) + 1).repeat(len(self._vector) // len(labels))

    def pivots(self, system: int) -> NDArray[np.int64]:
        """The largest element of each part."""
        n = self._vector.shape[1]
        labels = self._parts.rows.view(-1, n)[system % (self._parts.entries // n)].cpu().numpy()
        order = np.argsort(-self._vector[system].cpu().numpy(), kind="stable")
        return order[np.unique(labels[order], return_index=True)[1]]


def constants_of(A: SquareOperator) -> Subspace:
    """One for each connected part of the pattern, where one process has it all, and otherwise a single one."""
    like = A.like
    if A.entries is None or A.ranks is not ALONE:
        ones = like.new_ones(1, 1, like.shape[-1], dtype=torch.promote_types(like.dtype, torch.float64))
        return Span(ones, A.ranks, tolerance_for(like))
    parts = derived.once(_connected_parts, A.entries.given)
    kernels_for(like.device).keep_for_replay(parts)
    return Constants(parts, torch.ones_like(like, dtype=torch.float64))
