"""Substitution in torch operations, a level at a time."""

import torch
from torch import Tensor

from ..indexing import as_systems
from ..interface import UNIT_PIVOT, Status, Triangle
from .devices import refuse_captured_solve, require_double_precision

Level = tuple[Tensor, Tensor, Tensor]
"""Rows that depend only on earlier levels, their entries, and for each of those its row's place in the level."""


def schedule(triangle: Triangle) -> tuple[Triangle, list[Level]]:
    lengths = (triangle.ends - triangle.begins).long()
    owners = torch.repeat_interleave(lengths)
    entries = (
        torch.arange(len(owners), device=owners.device) + (triangle.begins - (lengths.cumsum(0) - lengths))[owners]
    )
    unsolved, levels = torch.ones_like(lengths, dtype=torch.bool), []
    while unsolved.any():
        is_ready = unsolved.index_fill(0, owners[unsolved[triangle.cols[entries]]], False)
        own = is_ready[owners]
        levels.append((is_ready.nonzero().squeeze(1), entries[own], is_ready.cumsum(0)[owners[own]] - 1))
        unsolved &= ~is_ready
    return triangle, levels


def substitute(schedule: tuple[Triangle, list[Level]], values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    require_double_precision(b.device)
    refuse_captured_solve(b.device)
    (triangle, levels), result = schedule, torch.empty_like(b)
    values, b, x = torch.atleast_2d(values), b.view(shape := as_systems(b.shape)), result.view(shape)
    pivots, is_stored = (triangle.pivots == UNIT_PIVOT).to(values.dtype).repeat(len(values), 1), triangle.pivots >= 0
    pivots[:, is_stored] = values[:, triangle.pivots[is_stored]]
    for rows, entries, places in levels:
        terms = values[:, triangle.sources[entries], None] * x[:, triangle.cols[entries]]
        x[:, rows] = b[:, rows].index_add_(1, places, terms, alpha=-1) / pivots[:, rows, None]
    is_finite = x.isfinite().all() & pivots.isfinite().all()
    return result, (~is_finite).double().view(1, 1, 1) * Status.NON_FINITE
