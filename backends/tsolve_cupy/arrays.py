"""CuPy's arrays and torch's, on the same memory."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import torch
from cupyx.scipy import sparse
from torch import Tensor

from tsolve.backend import Matrix


@contextmanager
def on_torch_stream(device: torch.device) -> Iterator[None]:
    """With one stream for both libraries, their work is in order without an event, and so is the reuse of memory:
    CuPy, like torch, keeps a pool for each stream."""
    with torch.cuda.device(device.index), cupy.cuda.Stream.from_external(torch.cuda.current_stream(device.index)):
        yield


def csr_around(A: Matrix) -> Any:
    """CuPy's constructor waits for the device to check the indices, so it is called once for a pattern. It narrows
    them to 32 bits where they fit, as tsolve has done already."""
    if (template := A.kept.get(__name__)) is None:
        with on_torch_stream(A.values.device):
            no_values = cupy.broadcast_to(cupy.zeros(1), A.cols.shape)
            template = sparse.csr_matrix((no_values, from_torch(A.cols), from_torch(A.crow)), shape=A.shape)
            template.has_canonical_format, A.kept[__name__] = True, template
    matrix = copy.copy(template)
    with torch.cuda.device(A.values.device.index):
        matrix.data = from_torch(A.values)
    return matrix


def from_torch(tensor: Tensor) -> Any:
    """For use on torch's stream, so the two libraries need not negotiate one, which takes longer than the exchange."""
    return cupy.from_dlpack(tensor.__dlpack__(stream=-1))


def to_torch(array: Any) -> Tensor:
    return torch.from_dlpack(array)
