"""Share out a matrix that one rank holds."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import plain
from .._operators.sharded.group import Group
from .._operators.sharded.matrix import ShardedMatrix, check_sendable
from .._sparse.matrix import SparseMatrix, square_matrix
from .._sparse.pattern import Pattern
from ._partition import chunk_starts, order_for_halos


class Split(NamedTuple):
    matrix: ShardedMatrix
    rows: Tensor
    """Which unknowns of the given matrix this rank now has. Its block of b is b[rows]."""
    entries: Tensor
    """Which of the given entries it has. Its values are values[..., entries]."""


def split(A: Any, group: "torch.distributed.ProcessGroup | None" = None, *, reorder: bool = True) -> Split:
    """Send each rank of the group a block of rows, of the sizes that `torch.chunk` and DTensor use.

    Args:
        A: on the group's first rank, a square matrix as anything that `as_sparse` takes. The others' is not read, and
            may be None. They get the same kind of device: with CUDA, their current one.
        reorder: whether to renumber the unknowns, rows and columns alike, where that shrinks the halos.

    Returns:
        (matrix, rows, entries). The solution's block is x[rows].
    """
    ranks = Group(group, getattr(A, "device", None))
    parts, description = [], None
    with ranks.together():
        if ranks.rank == 0:
            A = _checked(A, ranks)
            parts = _parts_of(A, ranks.size, reorder=reorder)
            counts = [len(part[1]) for part in parts]
            description = json.dumps((A.device.type, str(A.dtype).removeprefix("torch."), A.shape, counts))
    kind, dtype, (*batch, _, n), counts = json.loads(str(ranks.first(description)))

    if ranks.rank:
        height, count = int(np.diff(chunk_starts(n, ranks.size))[ranks.rank]), counts[ranks.rank]
        indices = [torch.empty(size, dtype=torch.int64, device=kind) for size in (height, count, count, count)]
        parts = [(*indices, torch.empty(*batch, count, dtype=getattr(torch, dtype), device=kind))]
    for field, own in enumerate(parts[0]):
        outgoing = {peer: part[field] for peer, part in enumerate(parts) if peer}
        ranks.exchange(outgoing, {0: own} if ranks.rank else {})()
    unknowns, entries, rows, cols, values = parts[0]
    local_rows = SparseMatrix(Pattern(rows, cols, (len(unknowns), n)), values)
    return Split(ShardedMatrix(local_rows, group), unknowns, entries)


def _checked(A: Any, ranks: Group) -> SparseMatrix:
    A = square_matrix(A)
    check_sendable(A, ranks)
    if A.values.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "split sends copies, through which no gradient returns: detach the values, "
            "then give each rank its own with matrix.with_values(values[..., entries])"
        )
    return A


def _parts_of(A: SparseMatrix, count: int, *, reorder: bool) -> list[tuple[Tensor, ...]]:
    """For each rank: its unknowns and its entries in A, then those entries' new rows, new columns and values."""
    n, structure = A.shape[-1], A.pattern._structure
    starts, unknowns = chunk_starts(n, count), torch.arange(n, device=A.device)
    if reorder:
        order = order_for_halos(structure.rows.cpu().numpy(), structure.cols.cpu().numpy(), starts)
        unknowns = torch.from_numpy(order).to(A.device)
    renumbered = unknowns.argsort()
    rows, cols = renumbered[structure.rows], renumbered[structure.cols]
    by_row = rows.argsort(stable=True)
    ends = torch.searchsorted(rows[by_row], torch.from_numpy(starts).to(A.device)).tolist()
    parts: list[tuple[Tensor, ...]] = []
    for rank in range(count):
        first, end, entries = int(starts[rank]), int(starts[rank + 1]), by_row[ends[rank] : ends[rank + 1]].clone()
        values = plain(A.values[..., entries])
        parts.append((unknowns[first:end].clone(), entries, rows[entries] - first, cols[entries], values))
    return parts
