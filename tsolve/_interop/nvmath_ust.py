"""nvmath-python's Universal Sparse Tensor.

Its format is a tree with one level for each stored coordinate, and the values at the leaves. Its own conversion visits
the leaves one by one in Python, on the host. Here the tree is descended a whole level at a time, on its own device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from nvmath.sparse.ust import LevelFormat
from nvmath.sparse.ust import Tensor as UniversalSparseTensor
from torch import Tensor

from .._sparse.algebra import Stored
from .._sparse.indices.validation import check_range, check_starts
from . import is_matrix, read_matrix, reading


class _Nodes(NamedTuple):
    parents: Tensor
    """Which of the nodes one level up each is under."""
    coordinates: Tensor
    positions: Tensor
    """Where each is in the next level's arrays, or in the values."""


def read(A: Any) -> Stored:
    if is_matrix(A.base) and not isinstance(A.base, UniversalSparseTensor):  # A view of another library's matrix.
        return read_matrix(A.base)
    shape = tuple(A.extents)
    reading.check_matrix_shape(shape)
    if A._binary_metadata is not None:
        raise ValueError(f"a {A.tensor_format.name} tensor made with binary=True cannot be read: convert without it")
    stored = _borrow(A.val).flatten()
    levels = [level if isinstance(level, tuple) else (level, None) for level in A.tensor_format.levels.values()]
    positions, coordinates = stored.new_zeros(1, dtype=torch.int64), list[Tensor]()
    for number, (kind, parameter) in enumerate(levels):
        parents, own, positions = _descend(A, number, kind, parameter, positions)
        coordinates = [*(above[parents] for above in coordinates), own]
    indices = torch.stack(A.tensor_format.lvl2dim(coordinates))
    if any(kind == LevelFormat.RANGE for kind, _ in levels):  # Diagonals run over the edges.
        inside = ((indices >= 0) & (indices < indices.new_tensor(shape)[:, None])).all(0)
        indices, positions = indices[:, inside], positions[inside]
    values = _take("val", reading.numbers(stored), positions)
    for axis, size in enumerate(shape):  # Narrowing could bring a bad index into range. The wait ends the borrowing.
        check_range(f"indices[{axis}]", indices[axis], size)
    is_narrow = np.dtype(A.index_type).itemsize <= 4 and max(shape) <= torch.iinfo(torch.int32).max
    return reading.coo(values, (indices.int() if is_narrow else indices).unbind(), shape)


def _borrow(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if isinstance(array, np.ndarray):
        return reading.from_host(array)
    from .cupy_sparse import borrow

    return borrow(array)


def _descend(A: Any, number: int, kind: Any, parameter: Any, above: Tensor) -> _Nodes:
    """The children, in the level of that number, of the nodes at these positions."""
    pos, crd = (above[:0] if array is None else _borrow(array).long() for array in (A.pos(number), A.crd(number)))
    size, pos_name, crd_name = A.levels[number], f"pos({number})", f"crd({number})"
    if not len(above):
        return _Nodes(above, above, above)
    if kind in (LevelFormat.DENSE, LevelFormat.BATCH, LevelFormat.RANGE):
        parents, steps = _children(torch.full_like(above, size))
        is_compact = kind == LevelFormat.RANGE and not parameter
        firsts = _take(pos_name, pos, above) if is_compact else above * size
        return _Nodes(parents, steps, firsts[parents] + steps)
    if kind in (LevelFormat.SINGLETON, LevelFormat.STRUCTURED):
        count = parameter if kind == LevelFormat.STRUCTURED else 1
        parents, steps = _children(torch.full_like(above, count))
        positions = above[parents] * count + steps
        return _Nodes(parents, _take(crd_name, crd, positions), positions)

    # The other kinds have pointers, which in a batch start again from zero for each member.
    is_listed = kind in (LevelFormat.COMPRESSED, LevelFormat.DELTA)
    check_starts(pos_name, pos, max(pos.shape[-1] - 1, 0), crd.shape[-1] if is_listed else int(pos[-1]))
    counts = pos.diff().flatten()
    parents, steps = _children(_take(pos_name, counts, above))
    positions = (counts.cumsum(0) - counts)[above][parents] + steps
    if kind == LevelFormat.COMPRESSED:
        return _Nodes(parents, crd.flatten()[positions], positions)
    if kind == LevelFormat.DELTA:  # Each is the gap after the sibling before it.
        gaps = torch.nn.functional.pad(crd.cumsum(0), (1, 0))
        return _Nodes(parents, gaps[positions + 1] - gaps[positions - steps] + steps, positions)
    if kind == LevelFormat.CONST_OFFSET:
        return _Nodes(parents, parameter + steps, positions)
    if kind == LevelFormat.VAR_OFFSET:
        return _Nodes(parents, _take(crd_name, crd, above)[parents] + steps, positions)
    raise ValueError(f"level {number} has the format {kind!r}, which tsolve cannot read: convert the tensor to COO")


def _children(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For parents with this many children: each child's parent, and its place among its siblings."""
    parents = torch.repeat_interleave(counts)
    return parents, torch.arange(len(parents), device=counts.device) - (counts.cumsum(0) - counts)[parents]


def _take(name: str, array: Tensor, positions: Tensor) -> Tensor:
    if bool(((positions < 0) | (positions >= len(array))).any()):
        raise ValueError(f"{name} is too short for the levels above it, which point outside it")
    return array[positions]
