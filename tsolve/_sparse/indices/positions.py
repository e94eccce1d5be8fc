"""The positions of a pattern's distinct entries: as pairs, as a graph, or as numbers that rise in row-major order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from .members import Coordinates
from .structure import Structure


def can_be_numbered(shape: tuple[int, int]) -> bool:
    return shape[0] * shape[1] <= torch.iinfo(torch.int64).max


def flattened(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Tensor:
    if not can_be_numbered(shape):
        raise ValueError(f"a matrix of shape {shape} has more positions than int64 can number")
    return rows.long() * shape[1] + cols


def unflattened(positions: Tensor, shape: tuple[int, int], members: int) -> Coordinates:
    width = max(shape[1], 1)
    return Coordinates(positions // width, positions % width, shape, members)


def distinct_entries(structure: Structure) -> tuple[Tensor, Tensor]:
    """Rows and columns in row-major order, without duplicates."""
    starts, cols = structure.by_rows.sorting.csr
    return expand_starts(starts, len(cols)), cols


def equal_pairs(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """All (i, j) with left[i] = right[j]."""
    right, order = right.sort(stable=True)
    first = torch.searchsorted(right, left)
    starts = torch.nn.functional.pad((torch.searchsorted(right, left, right=True) - first).cumsum(0), (1, 0))
    i = expand_starts(starts, int(starts[-1]))
    return i, order[first[i] + torch.arange(len(i), device=i.device) - starts[i]]


def scipy_graph(structure: Structure) -> Any:
    """A boolean CSR array on the host."""
    from scipy.sparse import csr_array

    starts, cols = (indices.cpu().numpy() for indices in structure.by_rows.sorting.csr)
    return csr_array((np.ones(len(cols), bool), cols, starts), shape=structure.shape)
