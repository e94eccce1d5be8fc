"""Tensors that stand for Python objects, which is how those pass through a compiled graph."""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .internals import outside_transforms


class _Cell(np.ndarray):
    payload: Any


_cells: "weakref.WeakValueDictionary[int, _Cell]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


def handle_for(payload: Any) -> Tensor:
    """The tensor's storage owns the array, and the array the object, so it lives as long as any graph needs it."""
    cell = _Cell(1, np.int64)
    cell[0] = number = next(_serial_numbers)
    cell.payload, _cells[number] = payload, cell
    with outside_transforms():
        handle = torch.from_numpy(cell)
    vars(handle)["_cell"] = cell  # Quicker to reach, while the handle is this very Python object.
    return handle


def resolve(handle: Tensor) -> Any:
    cell = None if torch.compiler.is_dynamo_compiling() else handle.__dict__.get("_cell")
    return (_cells[int(handle)] if cell is None else cell).payload
