"""Read the key of `A[key]` as torch reads it, and work out the shape of the result.

An integer removes its axis. The index tensors broadcast against each other, and a mask stands for the indices of its
True elements. Their common shape takes their place in the result if they are adjacent once the integers are removed,
and goes first otherwise.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch.capture import refuse_capture
from .._torch.internals import assume, is_mapped
from .indices.subscripts import COMPARED_ON_THE_HOST, out_of_range
from .operands import broadcast_batches

Term = int | slice | Tensor | bool | None
"""None and a bool add a dimension. Any other term indexes one axis, and a tensor holds integers."""

_MASKS = torch.bool, torch.uint8


class Layout(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[Any, ...]
    """As `Subscript` takes them."""
    last_terms: tuple[int, ...]
    """For each dimension of the result, the last of the terms that it comes from."""


def has_axis(term: Term) -> bool:
    return not (term is None or isinstance(term, bool))


def is_advanced(term: Term) -> bool:
    return isinstance(term, bool) or (isinstance(term, Tensor) and term.ndim > 0)


def is_whole(term: Term) -> bool:
    return isinstance(term, slice) and term.start is None and term.stop is None and term.step is None


def read(key: Any, shape: Sequence[int], device: torch.device) -> list[Term]:
    """The terms for all the axes, without masks or an ellipsis."""
    if isinstance(key, list) and key and not isinstance(key[0], (int, float, np.generic)):
        raise IndexError(
            "a nested list is ambiguous as an index: write A[rows, cols] for several, or make it a tensor for one"
        )
    items = [_as_item(item, device) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum([_axes_of(item) for item in items])
    if spare < 0:
        raise IndexError(f"too many indices for a matrix of shape {tuple(shape)}")
    terms: list[Term] = []
    axis = 0
    for item in [*items, ...]:
        if item is ...:
            terms, axis, spare = terms + [slice(None)] * spare, axis + spare, 0
            continue
        sizes = tuple(shape[axis : axis + _axes_of(item)])
        if isinstance(item, Tensor) and item.dtype in _MASKS:
            terms += _indices_of(item, sizes)
        elif has_axis(item) and not isinstance(item, (Tensor, slice)) and not -sizes[0] <= item < sizes[0]:
            raise out_of_range(item, axis - len(shape), sizes[0])
        else:
            terms.append(item)
        axis += len(sizes)
    return terms


def _as_item(item: Any, device: torch.device) -> Any:
    if item is None or item is ... or isinstance(item, (int, slice, torch.SymInt)):
        return item
    if isinstance(item, np.integer):
        return int(item)
    if isinstance(item, (list, tuple, range)):
        item = torch.tensor(item, dtype=None if len(item) else torch.int64, device="cpu")
    elif isinstance(item, np.ndarray):
        is_typed = item.size or item.dtype.kind == "b"  # NumPy's empty arrays are floating point by default.
        item = torch.as_tensor(item.copy(), dtype=None if is_typed else torch.int64, device="cpu")
    if not isinstance(item, Tensor) or item.layout != torch.strided or item.is_floating_point() or item.is_complex():
        kind = f"a {item.layout} tensor of {item.dtype}" if isinstance(item, Tensor) else type(item).__name__
        raise IndexError(f"an index must be an integer, a slice, None, ..., or integers or a mask, got {kind}")
    if item.device.type != "cpu" and item.device != device:
        raise ValueError(f"the index is on {item.device} but the matrix is on {device}")
    if not torch.compiler.is_compiling() and is_mapped(item):
        raise ValueError("vmap cannot map over an index of a sparse matrix; map over its values")
    if item.dtype in _MASKS:
        return item if item.ndim else bool(item)
    return item.long()


def _axes_of(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in _MASKS:
        return item.ndim
    return int(item is not ... and has_axis(item))


def _indices_of(mask: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    if tuple(mask.shape) != sizes:
        raise IndexError(f"a mask of shape {tuple(mask.shape)} does not fit dimensions of sizes {sizes}")
    if not torch.compiler.is_compiling():
        refuse_capture(mask.device, COMPARED_ON_THE_HOST)
    indices = mask.nonzero()
    if mask.numel() < 2**31:  # A compiled graph must choose the result's index dtype before it knows the count.
        assume(indices.shape[0] < 2**31)
    return list(indices.unbind(1))


def layout(terms: Sequence[Term], source: Sequence[int]) -> Layout:
    # The terms that give the result dimensions. None of them is an integer.
    giving = [at for at, term in enumerate(terms) if term is None or isinstance(term, slice) or is_advanced(term)]
    advanced = [at for at in giving if is_advanced(terms[at])]
    basic = [at for at in giving if at not in advanced]
    block = _broadcast([terms[at] for at in advanced])
    are_adjacent = bool(advanced) and not any(advanced[0] < at < advanced[-1] for at in basic)
    before = giving.index(advanced[0]) if are_adjacent else 0
    last_terms = basic[:before] + advanced[-1:] * len(block) + basic[before:]

    shape = [1] * before + list(block) + [1] * (len(basic) - before)
    axes: list[Any] = []
    for at, term in enumerate(terms):
        if isinstance(term, slice):
            dim = last_terms.index(at)
            start, step, shape[dim] = _bounds(term, source[len(axes)])
            axes.append((dim, start, step))
        elif isinstance(term, Tensor):
            leading = before + len(block) - term.ndim
            axes.append(term.reshape([1] * leading + list(term.shape) + [1] * (len(basic) - before)))
        elif term is not None and has_axis(term):
            axes.append((None, term + source[len(axes)] if term < 0 else term, 1))
    return Layout(tuple(shape), tuple(axes), tuple(last_terms))


def _broadcast(terms: Sequence[Any]) -> tuple[int, ...]:
    shapes = [tuple(term.shape) if isinstance(term, Tensor) else (int(term),) for term in terms]
    block = shapes[0] if shapes else ()
    try:
        for shape in shapes[1:]:
            block = broadcast_batches(block, shape, "the indices")
    except ValueError:
        raise IndexError(
            f"indices of shapes {', '.join(map(str, shapes))} do not broadcast. "
            "For a submatrix, write A[rows][:, cols] or A[rows[:, None], cols]"
        ) from None
    return block


def _bounds(term: slice, size: int) -> tuple[int, int, int]:
    """Start, step and length. `slice.indices` would tie a compiled graph to one size."""

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = _integer(bound)
        return max(bound + size, 0) if bound < 0 else min(bound, size)

    if is_whole(term):
        return 0, 1, size
    step = 1 if term.step is None else _integer(term.step)
    if step <= 0:
        raise ValueError(f"a slice's step must be positive, as in torch, got {step}. Index with a tensor to reverse")
    start, stop = clamped(term.start, 0), clamped(term.stop, size)
    return start, step, max((stop - start + step - 1) // step, 0)


def _integer(bound: Any) -> Any:
    return bound if isinstance(bound, (int, torch.SymInt)) else operator.index(bound)
