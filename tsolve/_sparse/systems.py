"""A batch, as the separate matrices that a back end takes."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._torch.untracked import untracked
from ..backend import Matrix
from .indices.canonical import Canonical


class Systems:
    def __init__(self, canonical: Canonical, values: Tensor, width: int, device: torch.device, *, split: bool) -> None:
        """
        Args:
            values: (copies, entries), distinct and in row-major order.
            device: where the matrices are wanted.
            split: whether the members of a batch with different patterns are systems, and not blocks of one.
        """
        self._values, self._members = values.to(device), canonical.members if split else 1
        self._shape = canonical.height // self._members, width // self._members
        if (key := (Systems, device, self._members)) not in canonical.kept:
            with untracked(device):
                starts, cols = (t.to(device) for t in canonical.sorting.csr)
                indices = _indices(starts, cols, self._members, *self._shape)
            canonical.kept[key] = indices
        self._indices, self._kernels = canonical.kept[key], canonical.kernels

    def __len__(self) -> int:
        return len(self._values) * self._members

    def __getitem__(self, system: int) -> Matrix:
        crow, cols, entries, kept = self._indices[system % self._members]
        if crow.is_cuda:
            self._kernels.in_use(crow, cols)
        return Matrix(crow, cols, self._values[system // self._members, entries], self._shape, kept)


def _indices(
    starts: Tensor, cols: Tensor, members: int, height: int, width: int
) -> list[tuple[Tensor, Tensor, slice, dict[Any, Any]]]:
    if members == 1:
        return [(starts, cols, slice(None), {})]
    bounds = starts[::height].tolist()
    parts = [slice(begin, end) for begin, end in itertools.pairwise(bounds)]
    return [
        (starts[at * height : (at + 1) * height + 1] - part.start, cols[part] - at * width, part, {})
        for at, part in enumerate(parts)
    ]
