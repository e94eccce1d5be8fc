"""A sparse matrix as an argument of jitted functions."""

from dataclasses import dataclass, field
from typing import Any

import jax
import torch
from jax.experimental import sparse

from tsolve.backend import Matrix

from .arrays import from_torch

# From this many entries cuSPARSE is faster. Below, XLA gains more by replaying a loop's own kernels as a graph.
_MANY_ENTRIES = 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Csr:
    values: Any
    cols: Any
    crow: Any
    rows: Any
    """Each entry's row for XLA's own product, or None for cuSPARSE's."""
    shape: tuple[int, int] = field(metadata={"static": True})

    @staticmethod
    def around(A: Matrix) -> "Csr":
        if (indices := A.kept.get(__name__)) is None:
            on_cusparse = A.cols.is_cuda and len(A.cols) >= _MANY_ENTRIES
            rows = None if on_cusparse else from_torch(torch.repeat_interleave(A.crow.diff(), output_size=len(A.cols)))
            indices = A.kept[__name__] = from_torch(A.cols), from_torch(A.crow), rows
        cols, crow, rows = indices
        return Csr(from_torch(A.values), cols, crow, rows, A.shape)

    def __matmul__(self, x: Any) -> Any:
        if self.rows is None:
            # JAX's CSR always calls cuSPARSE. Its BCSR does so only under a global setting.
            matrix = sparse.CSR((self.values, self.cols, self.crow), shape=self.shape)
            return (sparse.csr_matvec if x.ndim == 1 else sparse.csr_matmat)(matrix, x)
        if x.ndim == 2:  # Column by column, or the terms of all would be held at once.
            return jax.lax.map(self.__matmul__, x.T).T
        terms = self.values * x.at[self.cols].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True)
