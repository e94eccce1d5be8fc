"""Where the entries of a result are. Each operation takes its operands' structures and then its settings.

Values play no part, so an entry that cancels keeps its place. `members` is the number of matrices in the batch.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._kernels.indexing import expand_starts
from .members import Coordinates, in_row_major_order, join, split
from .positions import distinct_entries, equal_pairs, flattened, scipy_graph, unflattened
from .structure import Structure

Operation = Callable[..., Coordinates]

# Each multiplication of a chunk takes about 50 bytes while the chunk is sorted.
_CHUNK = 2**23


def broadcast(operand: Structure, *sizes: int) -> Coordinates:
    """`sizes` is the operand's batch, padded with ones, and then the result's whole shape."""
    rank = len(sizes) // 2 - 1
    own, batch, (height, width) = sizes[:rank], sizes[rank:-2], sizes[-2:]
    copied = [axis for axis in range(rank) if own[axis] == 1]
    places = torch.arange(math.prod(batch), device=operand.rows.device).view(batch)
    places = places.movedim(copied, list(range(len(copied))))
    places = places.reshape(math.prod(batch[axis] for axis in copied), math.prod(own))
    member, rows, cols = split(operand.rows, operand.cols, height, width)
    copies = len(places)
    return join(places[:, member].flatten(), rows.repeat(copies), cols.repeat(copies), math.prod(batch), height, width)


def _member_shape(structure: Structure, members: int) -> tuple[int, int]:
    return structure.shape[0] // max(members, 1), structure.shape[1] // max(members, 1)


def distinct(operand: Structure, members: int) -> Coordinates:
    return Coordinates(*distinct_entries(operand), operand.shape, members)


def union(a: Structure, b: Structure, members: int) -> Coordinates:
    if a.by_rows is b.by_rows:
        return Coordinates(a.rows, a.cols, a.shape, a.members)
    positions = torch.cat([flattened(*distinct_entries(operand), operand.shape) for operand in (a, b)])
    return unflattened(positions.unique(), a.shape, members)


def intersection(a: Structure, b: Structure, members: int) -> Coordinates:
    left, right = (flattened(*distinct_entries(operand), operand.shape) for operand in (a, b))
    return unflattened(left[torch.isin(left, right, assume_unique=True)], a.shape, members)


def product(a: Structure, b: Structure, members: int) -> Coordinates:
    return (product_by_scipy if a.rows.device.type == "cpu" else product_by_sorting)(a, b, members)


def product_by_scipy(a: Structure, b: Structure, members: int) -> Coordinates:
    """Gustavson's algorithm on the host. Booleans cannot cancel, so SciPy drops nothing."""
    product = scipy_graph(a) @ scipy_graph(b)
    product.sort_indices()
    starts, cols = torch.from_numpy(product.indptr), torch.from_numpy(product.indices)
    return Coordinates(expand_starts(starts, len(cols)), cols, (a.shape[0], b.shape[1]), members)


def product_by_sorting(a: Structure, b: Structure, members: int, chunk: int = _CHUNK) -> Coordinates:
    """On any device: list the position of each multiplication, a few rows at a time, and drop the repeats.

    A row is never split, so a chunk may exceed its size by as many multiplications as b has entries.
    """
    shape, (rows, inner), (b_starts, b_cols) = (a.shape[0], b.shape[1]), distinct_entries(a), b.by_rows.sorting.csr
    lengths = b_starts.diff()[inner].long()
    before = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    a_starts = a.by_rows.sorting.csr.starts
    marks = torch.arange(0, int(before[-1]) + 1, chunk, device=rows.device)
    cuts = [*a_starts[torch.searchsorted(before[a_starts], marks)].tolist(), len(rows)]

    def positions(first: int, last: int) -> Tensor:
        entry = first + torch.repeat_interleave(lengths[first:last])
        step = torch.arange(len(entry), device=rows.device) + before[first] - before[entry]
        return flattened(rows[entry], b_cols[b_starts[inner[entry]] + step], shape).unique()

    return unflattened(torch.cat(list(itertools.starmap(positions, itertools.pairwise(cuts)))), shape, members)


def triangle(operand: Structure, members: int, offset: int, upper: int) -> Coordinates:
    rows, cols = distinct_entries(operand)
    _, within_rows, within_cols = split(rows, cols, *_member_shape(operand, members))
    kept = within_cols - within_rows >= offset if upper else within_cols - within_rows <= offset
    return Coordinates(rows[kept], cols[kept], operand.shape, members)


def diagonal(operand: Structure, members: int, offset: int, length: int) -> Coordinates:
    """Every place on it, whether the operand has an entry there or not."""
    places = torch.arange(members * length, device=operand.rows.device)
    member, step = places // max(length, 1), places % max(length, 1)
    return join(member, step - min(offset, 0), step + max(offset, 0), members, *_member_shape(operand, members))


def placed(*arguments: Any) -> Coordinates:
    """The blocks' entries one after another, each in its own order. A corner is a block's first row and column."""
    *blocks, members, shape, corners = arguments
    parts = []
    for block, (top, left) in zip(blocks, corners, strict=True):
        member, rows, cols = split(block.rows.long(), block.cols.long(), *_member_shape(block, members))
        parts.append((member, rows + top, cols + left))
    member, rows, cols = (torch.cat(indices) for indices in zip(*parts, strict=True))
    return join(member, rows, cols, members, *shape)


def kronecker(a: Structure, b: Structure, members: int) -> Coordinates:
    """An entry for each pair of entries that are in the same member."""
    (m, n), (p, q) = _member_shape(a, members), _member_shape(b, members)
    member, a_rows, a_cols = map(Tensor.long, split(*distinct_entries(a), m, n))
    b_member, b_rows, b_cols = map(Tensor.long, split(*distinct_entries(b), p, q))
    i, j = equal_pairs(member, b_member)
    rows, cols = a_rows[i] * p + b_rows[j], a_cols[i] * q + b_cols[j]
    return in_row_major_order(join(member[i], rows, cols, members, m * p, n * q))


def kronecker_origins(result: Structure, members: int, shapes: Any, side: int) -> Coordinates:
    """For each entry of A ⊗ B, the position of its factor in A (side 0) or in B (side 1)."""
    (m, n), (p, q) = shapes
    member, rows, cols = split(result.rows.long(), result.cols.long(), m * p, n * q)
    (a_rows, b_rows), (a_cols, b_cols) = (rows // max(p, 1), rows % max(p, 1)), (cols // max(q, 1), cols % max(q, 1))
    return join(member, b_rows, b_cols, members, p, q) if side else join(member, a_rows, a_cols, members, m, n)
