"""Which entries an index selects, and where they go. These are operations like those of `symbolic.py`.

Indexing maps each place of the result to a place of the source. `origins` and `every_origin` apply that map, and
`selected` inverts it for the source's entries.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.capture import refuse_capture
from ..._torch.internals import outside_transforms
from ..._torch.untracked import unwrap
from .members import Coordinates, in_row_major_order, join, split, unravel
from .positions import distinct_entries, equal_pairs, flattened
from .structure import Structure

COMPARED_ON_THE_HOST = "the host compares an index with earlier ones. Use slices, or keep the index on the CPU"


class Progression(NamedTuple):
    """The source's index is start + step · p, where p counts along a dimension of the result. An integer has none."""

    dim: int | None
    start: int
    step: int


class Subscript:
    """An index in normal form. Two are equal if their contents are, so one can be the key of a derived pattern.

    For each axis of the source it has a Progression, or a table of indices that broadcasts to the result's shape.
    """

    def __init__(self, source: Sequence[int], shape: Sequence[int], axes: Sequence[Any]) -> None:
        self.source, self.shape = tuple(source), tuple(shape)
        self.progressions = {at: Progression(*axis) for at, axis in enumerate(axes) if not isinstance(axis, Tensor)}
        self.tables = {at: _own_copy(axis) for at, axis in enumerate(axes) if isinstance(axis, Tensor)}
        kinds = ((table.shape, table.device) for table in self.tables.values())
        self._measures = self.source, self.shape, *self.progressions.items(), *kinds

    def __hash__(self) -> int:
        return hash(self._measures)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Subscript) or self._measures != other._measures:
            return False
        with outside_transforms():
            return all(map(torch.equal, self.tables.values(), other.tables.values()))

    def checked_tables(self, device: torch.device) -> dict[int, Tensor]:
        """With negative indices counted from the end."""
        for axis, table in self.tables.items():
            size = self.source[axis]
            if (outside := table[(table < -size) | (table >= size)]).numel():
                raise out_of_range(int(outside[0]), axis - len(self.source), size)
        return {axis: table.to(device) % max(self.source[axis], 1) for axis, table in self.tables.items()}


def out_of_range(index: int, dim: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of range for dimension {dim}, which has size {size}")


def _own_copy(table: Tensor) -> Tensor:
    """The user may change the original in place."""
    refuse_capture(table.device, COMPARED_ON_THE_HOST)
    with outside_transforms():
        return unwrap(table).to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def selected(source: Structure, subscript: Subscript) -> Coordinates:
    """The entries of a result that is a matrix, in row-major order.

    This is a relational join of the source's entries with each table in turn. So the work depends on the numbers of
    entries and of indices, and not on the size of the result, which is k² for `A[i[:, None], i]`.
    """
    shape, tables = subscript.shape, subscript.checked_tables(source.rows.device)
    at = _places(*distinct_entries(source), subscript.source)
    # For each candidate: the entry of the source that it is, and its place along those dimensions that are settled.
    entry, place = torch.arange(len(at[0]) if all(shape) else 0, device=source.rows.device), dict[int, Tensor]()

    def keep(which: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        return entry[which], {dim: known[which] for dim, known in place.items()}

    for axis, (dim, start, step) in subscript.progressions.items():
        offset, length = at[axis][entry] - start, 1 if dim is None else shape[dim]
        steps = offset if step == 1 else offset // step
        if dim is not None:
            place[dim] = steps
        if length < subscript.source[axis]:
            entry, place = keep(((offset >= 0) & (steps * step == offset) & (steps < length)).nonzero().squeeze(1))

    # Tables of one shape are joined at once, or each entry would first meet every pair (i, j) that is in its row.
    for sizes in dict.fromkeys(table.shape for table in tables.values()):
        own = unravel(torch.arange(sizes.numel(), device=entry.device), sizes)
        alike = [axis for axis, table in tables.items() if table.shape == sizes]
        columns = [(at[axis][entry], tables[axis].flatten(), subscript.source[axis]) for axis in alike]
        columns += [(known, own[dim], shape[dim]) for dim, known in place.items() if sizes[dim] != 1]
        wanted, offered, bounds = zip(*columns, strict=True)
        candidate, match = equal_pairs(_numbered(wanted, bounds), _numbered(offered, bounds))
        entry, place = keep(candidate)
        place |= {dim: own[dim][match] for dim, size in enumerate(sizes) if size != 1}

    zeros = torch.zeros_like(entry)
    places = [place.get(dim, zeros) for dim in range(len(shape))]
    return in_row_major_order(_coordinates(places, shape))


def origins(result: Structure, subscript: Subscript) -> Coordinates:
    """For each entry that `selected` gave, its position in the source."""
    return _origins(_places(result.rows, result.cols, subscript.shape), result.rows, subscript)


def every_origin(source: Structure, subscript: Subscript) -> Coordinates:
    """For each element of a dense result, its position in the source, whether there is an entry or not."""
    elements = torch.arange(math.prod(subscript.shape), device=source.rows.device)
    return _origins(unravel(elements, subscript.shape), elements, subscript)


def _origins(place: Sequence[Tensor], like: Tensor, subscript: Subscript) -> Coordinates:
    zeros, at = torch.zeros_like(like, dtype=torch.int64), {}
    for axis, (dim, start, step) in subscript.progressions.items():
        at[axis] = start + step * (zeros if dim is None else place[dim])
    for axis, table in subscript.checked_tables(like.device).items():
        at[axis] = table.expand(subscript.shape)[tuple(place)] + zeros
    return _coordinates([at[axis] for axis in sorted(at)], subscript.source)


def _places(rows: Tensor, cols: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """The index along each dimension of (*batch, rows, columns)."""
    member, rows, cols = split(rows.long(), cols.long(), *shape[-2:])
    return [*unravel(member, shape[:-2]), rows, cols]


def _coordinates(places: Sequence[Tensor], shape: Sequence[int]) -> Coordinates:
    member = _numbered([torch.zeros_like(places[-1]), *places[:-2]], [1, *shape[:-2]])
    return join(member, places[-2], places[-1], math.prod(shape[:-2]), shape[-2], shape[-1])


def _numbered(places: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Each tuple of indices as its number in row-major order."""
    number = places[0]
    for axis in range(1, len(places)):
        number = flattened(number, places[axis], (math.prod(sizes[:axis]), sizes[axis]))
    return number
