"""Recognise indices that were seen before, so that a loop which rebuilds its matrix sorts only once."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.indexing import expand_starts
from .structure import Structure
from .untracked import untracked, unwrap
from .validation import check_starts

_MAX_STRUCTURES = 8

# Structures beyond this many entries in all are remembered only while something else keeps them alive.
_MAX_KEPT_ENTRIES = 2**24


class _Seen(NamedTuple):
    structure: "weakref.ref[Structure]"
    kept: Structure | None


# Most recent first. Replaced whole, never edited, so that threads and forks need no lock.
_recent: tuple[_Seen, ...] = ()


def _remember(newest: Structure) -> Structure:
    global _recent
    others = [s for seen in _recent if (s := seen.structure()) is not None and s is not newest]
    room, remembered = _MAX_KEPT_ENTRIES, []
    for structure in [newest, *others][:_MAX_STRUCTURES]:
        size = structure.entries + sum(structure.shape)
        remembered.append(_Seen(weakref.ref(structure), structure if size <= room else None))
        room -= size if size <= room else 0
    _recent = tuple(remembered)
    return newest


def from_coordinates(rows: Tensor, cols: Tensor, shape: tuple[int, int]) -> Structure:
    rows, cols = unwrap(rows), unwrap(cols)
    with untracked(rows.device):
        for seen in _recent:
            known = seen.structure()
            if known is None or (known.shape, known.entries, known.rows.device) != (shape, len(rows), rows.device):
                continue
            if torch.equal(known.cols, cols) and torch.equal(known.rows, rows):
                return _remember(known)
    return _remember(Structure.from_coordinates(rows, cols, shape))


def from_starts(starts: Tensor, cols: Tensor, shape: tuple[int, int]) -> Structure:
    starts = unwrap(starts)
    with untracked(starts.device):
        check_starts("crow", starts, shape[0], len(cols))
        return from_coordinates(expand_starts(starts, len(cols)), cols, shape)
