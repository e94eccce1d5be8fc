"""What the user can tell multigrid about a system of equations."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._operators.ranks import Ranks
from ...protocol import check_count


@dataclass(frozen=True, eq=False)
class AMG:
    """`preconditioner=AMG(...)` is "amg" for a system of equations, such as elasticity.

    Its tensors get no gradient, since they do not change the solution.

    Attributes:
        near_nullspace: (n,) or (n, m), the vectors that A nearly annihilates, such as the rigid motions. By default
            a constant in each of a node's unknowns.
        block_size: the unknowns of a node, which are numbered one after another.
        coordinates: (nodes, 2) or (nodes, 3), if the unknowns are the nodes' displacements. They imply the rigid
            motions and the block size.
    """

    near_nullspace: Tensor | None = None
    block_size: int = 1
    coordinates: Tensor | None = None

    def __post_init__(self) -> None:
        check_count("block_size", self.block_size, 1)
        for name, given in (("near_nullspace", self.near_nullspace), ("coordinates", self.coordinates)):
            if given is not None and (not isinstance(given, Tensor) or given.layout != torch.strided):
                raise TypeError(f"{name} must be a dense torch tensor, got {type(given).__name__}")
        if (vectors := self.near_nullspace) is not None and (vectors.ndim not in (1, 2) or 0 in vectors.shape[1:]):
            raise ValueError(f"near_nullspace must have shape (n,) or (n, m), got {tuple(vectors.shape)}")
        if (points := self.coordinates) is None:
            return
        if points.shape[1:] not in ((2,), (3,)):
            raise ValueError(f"coordinates must have shape (nodes, 2) or (nodes, 3), got {tuple(points.shape)}")
        if points.is_complex() or points.dtype == torch.bool:
            raise TypeError(f"coordinates must be real, got {points.dtype}")
        if vectors is not None or self.block_size not in (1, points.shape[1]):
            raise ValueError("coordinates imply near_nullspace and block_size, so give them alone")
        object.__setattr__(self, "block_size", points.shape[1])


def check_fit(options: AMG, A: Any, rows: int) -> None:
    if (points := options.coordinates) is not None and points.numel() != rows:
        raise ValueError(
            f"coordinates of shape {tuple(points.shape)} do not fit the {rows} unknowns. Leave out the nodes whose "
            "unknowns were deleted, or keep a node that is held in only some directions by `dirichlet`"
        )
    if rows % options.block_size:
        raise ValueError(f"block_size={options.block_size} does not divide the {rows} unknowns")
    for name, given in (("near_nullspace is", options.near_nullspace), ("coordinates are", points)):
        if given is not None and given.device != A.device:
            raise ValueError(f"{name} on {given.device} but A is on {A.device}")
    if (vectors := options.near_nullspace) is None:
        return
    if len(vectors) != rows:
        raise ValueError(f"near_nullspace of shape {tuple(vectors.shape)} does not fit the {rows} unknowns")
    if vectors.is_complex() and not A.dtype.is_complex:
        raise TypeError(f"near_nullspace is {vectors.dtype} but A is real")


def source_of(options: AMG) -> Tensor | None:
    """The tensor from which the near-nullspace follows."""
    given = options.near_nullspace if options.coordinates is None else options.coordinates
    return None if given is None else given.detach()


def near_nullspace_of(options: AMG, ranks: Ranks) -> Tensor | None:
    """(n, m), for the rank's unknowns."""
    if (given := source_of(options)) is None:
        return None
    with ranks.together():
        if not given.isfinite().all():
            raise ValueError("near_nullspace has a non-finite value (NaN or Inf), or the coordinates have one")
    if options.coordinates is not None:
        return _rigid_motions(given.double(), ranks)
    return given[:, None] if given.ndim == 1 else given


def _rigid_motions(points: Tensor, ranks: Ranks) -> Tensor:
    """The turns are about the body's centre and in units of its size. Otherwise rounding could make them shifts."""
    points, axes = points - ranks.total(points.sum(0)) / int(ranks.count(len(points))), range(points.shape[1])
    points = points / ranks.largest(points.flatten()).clamp(min=torch.finfo(points.dtype).tiny)
    unit = torch.eye(len(axes), dtype=points.dtype, device=points.device)
    turns = [points[:, a, None] * unit[b] - points[:, b, None] * unit[a] for a, b in itertools.combinations(axes, 2)]
    return torch.stack([motion.expand_as(points) for motion in (*unit, *turns)], -1).flatten(0, 1)
