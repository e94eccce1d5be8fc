"""What follows from some structures alone is worked out once, and forgotten as soon as one of them dies.

Operands are known by the identity of their row-major orientation, which a transposed view shares. Nothing kept
here refers to an operand, so there is no cycle, and memory is returned at once.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..._torch.untracked import untracked
from .structure import Orientation, Structure
from .symbolic import Operation

T = TypeVar("T")

# Living operands alone do not bound what is kept. A loop over `A.tril(k)` would keep a result for each k,
_MAX_RESULTS = 16
# and in a loop over `B = B @ A`, A would keep A², which would keep A³, and so on.
_MAX_GENERATIONS = 32


class _Record(NamedTuple):
    watchers: list["weakref.ref[Orientation]"]
    results: dict[Hashable, Any]


_records: dict[tuple[int, ...], _Record] = {}
_parents: "weakref.WeakKeyDictionary[Orientation, weakref.ref[Orientation]]" = weakref.WeakKeyDictionary()


def _results_for(operands: Sequence[Structure]) -> dict[Hashable, Any]:
    key = tuple(id(operand.by_rows) for operand in operands)
    if key not in _records:
        forget = functools.partial(_records.pop, key)  # The dead reference arrives as pop's default.
        _records.setdefault(key, _Record([weakref.ref(operand.by_rows, forget) for operand in operands], {}))
    return _records[key].results


def _recall(results: dict[Hashable, Any], name: Hashable) -> Any:
    """The result moves to the end, so that one which every step of a loop needs is never the oldest."""
    result = results.pop(name, None)
    return None if result is None else results.setdefault(name, result)


def _keep(results: dict[Hashable, Any], name: Hashable, result: T) -> T:
    for oldest in list(results)[: 1 - _MAX_RESULTS]:
        results.pop(oldest, None)
    return results.setdefault(name, result)


def once(function: Callable[..., T], *operands: Structure, key: Hashable = None) -> T:
    """function(*operands), which must not refer to them. It is kept under the key, or else under the function."""
    results, key = _results_for(operands), key or function
    if (result := results.get(key)) is None:
        with untracked(operands[0].rows.device):
            result = function(*operands)
        result = _keep(results, key, result)
    operands[0].by_rows.kernels.keep_for_replay(result)
    return result


def structure(operation: Operation, operands: Sequence[Structure], settings: Sequence[Hashable]) -> Structure:
    """The result's structure. If it equals an operand it is that operand, so `A = A + B` soon makes nothing new."""
    results, name = _results_for(operands), (operation, *settings)
    if (result := _recall(results, name)) is None:
        with untracked(operands[0].rows.device):
            found = operation(*operands, *settings)
            result = next((at for at, operand in enumerate(operands) if found.describes(operand)), None)
            result = Structure.from_coordinates(*found) if result is None else result
        if isinstance(result, Structure):
            parent = max((operand.by_rows for operand in operands), key=_living_ancestors)
            if _living_ancestors(parent) >= _MAX_GENERATIONS:
                return result
            _parents[result.by_rows] = _parents[result.by_cols] = weakref.ref(parent)
        result = _keep(results, name, result)
    return result if isinstance(result, Structure) else operands[result]


def _living_ancestors(orientation: Orientation) -> int:
    parent = _parents[orientation]() if orientation in _parents else None
    return 0 if parent is None else 1 + _living_ancestors(parent)
