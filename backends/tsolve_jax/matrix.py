"""A sparse matrix as an argument of jitted functions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import torch
from jax.experimental import sparse

from tsolve.backend import Matrix

from .arrays import from_torch, own_settings

# From this many entries cuSPARSE is faster. Below, XLA gains more by replaying a loop's own kernels as a graph.
_MANY_ENTRIES = 2**20

# Rows are even if padding them to one length leaves at most this many times the entries.
_EVEN = 1.5


def _take(array: Any, places: Any) -> Any:
    """Zeros for the places beyond its end."""
    return array.at[places].get(mode="fill", fill_value=0)


_spread_out = jax.jit(_take)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """Even rows on a GPU, as (longest row, rows) tables. XLA fuses their product with a vector and the updates
    around it, which makes a step of CG faster than on any of JAX's own formats."""

    values: Any
    cols: Any

    def __matmul__(self, x: Any) -> Any:
        return (self.values * _take(x, self.cols)).sum(0)


def _padded_indices(A: Matrix) -> tuple[Any, Any] | None:
    lengths, entries = A.crow.diff(), len(A.cols)
    if (longest := int(lengths.max())) * len(lengths) > _EVEN * entries:
        return None
    number = torch.arange(longest, dtype=lengths.dtype, device=lengths.device)[:, None]
    sources = (A.crow[:-1] + number).where(number < lengths, entries)
    cols = torch.nn.functional.pad(A.cols, (0, 1), value=A.shape[1])[sources]
    return from_torch(sources), from_torch(cols)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Csr:
    values: Any
    cols: Any
    crow: Any
    rows: Any
    """Each entry's row for XLA's own product, or None for cuSPARSE's."""
    shape: tuple[int, int] = field(metadata={"static": True})
    is_on_cpu: bool = field(metadata={"static": True})

    def __matmul__(self, x: Any) -> Any:
        if x.ndim == 2 and self.is_on_cpu:  # There BCSR has a kernel of its own, which is slow for one column.
            return sparse.BCSR((self.values, self.cols, self.crow), shape=self.shape) @ x
        if self.rows is None:
            # JAX's CSR always calls cuSPARSE. Its BCSR does so only under a global setting.
            matrix = sparse.CSR((self.values, self.cols, self.crow), shape=self.shape)
            return (sparse.csr_matvec if x.ndim == 1 else sparse.csr_matmat)(matrix, x)
        if x.ndim == 2:  # Column by column, or the terms of all would be held at once.
            return jax.lax.map(self.__matmul__, x.T).T
        terms = self.values * x.at[self.cols].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True)


Operator = Padded | Csr


class Loaded:
    """Each form is made when it is first needed."""

    def __init__(self, A: Matrix) -> None:
        self._A = A

    @cached_property
    def csr(self) -> Csr:
        """On torch's own memory."""
        A = self._A
        if Csr not in A.kept:
            on_cusparse = A.cols.is_cuda and len(A.cols) >= _MANY_ENTRIES
            rows = None if on_cusparse else from_torch(torch.repeat_interleave(A.crow.diff(), output_size=len(A.cols)))
            A.kept[Csr] = from_torch(A.cols), from_torch(A.crow), rows
        cols, crow, rows = A.kept[Csr]
        return Csr(from_torch(A.values), cols, crow, rows, A.shape, A.cols.is_cpu)

    @cached_property
    def for_loops(self) -> Operator:
        A = self._A
        if Padded not in A.kept:
            A.kept[Padded] = _padded_indices(A) if A.cols.is_cuda else None
        if A.kept[Padded] is None:
            return self.csr
        sources, cols = A.kept[Padded]
        with own_settings():  # The wait is for torch, which may reuse the values' memory once they are dropped.
            return Padded(_spread_out(from_torch(A.values), sources).block_until_ready(), cols)
