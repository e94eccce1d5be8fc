"""Recognise indices that were seen before, so that a loop which rebuilds its matrix sorts only once."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.capture import refuse_capture
from ..._torch.internals import outside_transforms
from ..._torch.untracked import untracked, unwrap
from .notations import Notation, read, shared
from .structure import Structure

_MAX_STRUCTURES = 8

# Structures beyond this many entries in all are remembered only while something else keeps them alive.
_MAX_KEPT_ENTRIES = 2**24


class _Seen(NamedTuple):
    structure: "weakref.ref[Structure]"
    kept: Structure | None


class _Spelling(NamedTuple):
    """What a structure was last read from. It passed the checks then, so its equal needs none."""

    measures: tuple[object, ...]
    indices: list[Tensor]


# Most recent first. Replaced whole, never edited, so that threads and forks need no lock.
_recent: tuple[_Seen, ...] = ()

_spellings: "weakref.WeakKeyDictionary[Structure, dict[Notation, _Spelling]]" = weakref.WeakKeyDictionary()


def recognise(notation: Notation, indices: Sequence[Tensor], sizes: Sequence[int]) -> Structure:
    """A hit costs one comparison for each tensor of indices, as it was given."""
    indices, device = [unwrap(given) for given in indices], indices[0].device
    refuse_capture(device, "indices are checked and compared on the host. Make the Pattern once, before capture")
    measures = *sizes, *(given.shape for given in indices)
    candidates = [known for known in _alive() if known.rows.device == device]
    with outside_transforms():
        for known in candidates:
            spelling = _spellings[known].get(notation)
            if spelling and spelling.measures == measures and all(map(torch.equal, spelling.indices, indices)):
                return _remember(known)
    with untracked(device):
        found = read(notation, indices, sizes)
        structure = next((known for known in candidates if found.describes(known)), None)
        structure = structure or Structure.from_coordinates(*found)
        spelling = _Spelling(measures, [_copy(given, structure) for given in indices])
    _spellings.setdefault(structure, {})[notation] = spelling
    return _remember(structure)


def _copy(given: Tensor, structure: Structure) -> Tensor:
    """In as little new memory as will do. Checked indices fit the structure's dtype."""
    one = shared(given)
    essence = given if one is None else one
    own = next((t for t in (structure.cols, structure.rows) if torch.equal(t, essence)), None)
    return (essence.to(structure.rows.dtype, copy=True) if own is None else own).expand(given.shape)


def _alive() -> list[Structure]:
    return [structure for seen in _recent if (structure := seen.structure()) is not None]


def _remember(newest: Structure) -> Structure:
    global _recent
    if _recent and _recent[0].structure() is newest:
        return newest
    others = [structure for structure in _alive() if structure is not newest]
    room, remembered = _MAX_KEPT_ENTRIES, []
    for structure in [newest, *others][:_MAX_STRUCTURES]:
        size = structure.entries + sum(structure.shape)
        remembered.append(_Seen(weakref.ref(structure), structure if size <= room else None))
        room -= size if size <= room else 0
    _recent = tuple(remembered)
    return newest
