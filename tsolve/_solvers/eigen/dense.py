"""The small dense eigenproblems, which the host solves."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

# Up to this order further threads gain little. LAPACK has them meet for each column, so if another process wants one of
# their cores, as a data loader does, they can take forty times as long as one.
_MOST_FOR_ONE_THREAD = 1024


def eigh(matrix: Tensor, triangle: Literal["L", "U"] = "L") -> tuple[Tensor, Tensor]:
    """As `torch.linalg.eigh`."""
    from ..._kernels.multifrontal.host.blas_threads import one_blas_thread

    if len(matrix) > _MOST_FOR_ONE_THREAD:
        return torch.linalg.eigh(matrix, triangle)
    with one_blas_thread():
        values, vectors = np.linalg.eigh(matrix.numpy(force=True), triangle)
    return torch.from_numpy(values), torch.from_numpy(vectors)
