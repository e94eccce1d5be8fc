"""A batch as the separate CSR matrices that a back end or a factorisation takes."""

from typing import Any

import torch
from torch import Tensor

from .._torch.untracked import untracked
from ..backend import Matrix
from .indices.members import split_csr
from .indices.structure import Orientation


class CsrPatterns:
    """The indices of each matrix on one device. They are kept with the pattern, and so is each one's `kept`."""

    def __init__(self, orientation: Orientation, width: int, device: torch.device, count: int) -> None:
        self._device, self._shape = device, (orientation.height // count, width // count)
        with untracked(device):
            starts, cols = (indices.to(device) for indices in orientation.sorting.csr)
            self._each = [(*indices, dict[Any, Any]()) for indices in split_csr(starts, cols, count)]
        self._kernels = orientation.kernels

    @classmethod
    def of(cls, orientation: Orientation, width: int, device: torch.device, *, split: bool) -> "CsrPatterns":
        """`split` says that the members of a batch with different patterns are matrices, and not blocks of one."""
        count = orientation.members if split else 1
        if (key := (cls, device, count)) not in orientation.kept:
            orientation.kept.setdefault(key, cls(orientation, width, device, count))
        return orientation.kept[key]

    def with_values(self, values: Tensor) -> "CsrMatrices":
        """From (copies, entries) values that are distinct and in row-major order."""
        return CsrMatrices(self, values.to(self._device))

    def __len__(self) -> int:
        return len(self._each)

    def matrix(self, values: Tensor, system: int) -> Matrix:
        copy, member = divmod(system, len(self))
        crow, cols, entries, kept = self._each[member]
        if crow.is_cuda:
            self._kernels.in_use(crow, cols)
        return Matrix(crow, cols, values[copy, entries], self._shape, kept)


class CsrMatrices:
    """A sequence of matrices, each of which is cut from the values when it is asked for."""

    def __init__(self, patterns: CsrPatterns, values: Tensor) -> None:
        self._patterns, self._values = patterns, values

    def __len__(self) -> int:
        return len(self._values) * len(self._patterns)

    def __getitem__(self, system: int) -> Matrix:
        return self._patterns.matrix(self._values, system)
