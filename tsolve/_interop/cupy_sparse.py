"""CuPy's sparse arrays and matrices.

The two libraries' current streams may differ. DLPack makes the reader's stream wait for the owner's. Nothing makes the
owner wait for the reader, so the host does, before the source can be freed or overwritten.
"""

from typing import Any

import tsolve_cupy  # noqa: F401 (if CuPy is missing, this says how to install it)

# isort: split
import cupy
import torch
from cupyx.scipy import sparse
from torch import Tensor

from .._sparse.algebra import Stored
from . import reading, writing

_FORMATS = ("csr", "csc", "coo")

_INDICES = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("row", "col"), "dia": ("offsets",)}


def borrow(array: Any) -> Tensor:
    """On the array's memory, unless that is strided: torch cannot take negative strides."""
    with array.device:
        return torch.from_dlpack(cupy.ascontiguousarray(array))


def read(A: Any) -> Stored:
    reading.check_matrix_shape(A.shape)
    data, *indices = (borrow(getattr(A, name)) for name in ("data", *_INDICES[A.format]))
    if strays := [index.device for index in indices if index.device != data.device]:
        raise ValueError(f"data is on {data.device} but the indices are on {strays[0]}")
    values = reading.numbers(data.clone())
    torch.cuda.current_stream(data.device).synchronize()  # Checking the indices waits for them, too.
    if A.format == "coo":
        return reading.coo(values, indices, A.shape)
    if A.format == "dia":
        return reading.dia(values, indices[0], A.shape)
    return (reading.csr if A.format == "csr" else reading.csc)(values, indices[0], indices[1], A.shape)


def write(matrix: Stored, format: str) -> Any:
    writing.check_format(format, _FORMATS, "CuPy")
    values, shape = matrix.values, matrix.shape()
    if len(shape) > 2:
        raise ValueError(f"CuPy has no batches of sparse matrices, and this one has shape {shape}")
    if not values.is_cuda:
        raise ValueError(f"CuPy's matrices are on a GPU, but this one is on {values.device}: move it with .to(device)")
    with torch.cuda.device(values.device), cupy.cuda.Device(values.device.index):
        return writing.like_scipy(matrix, sparse, format, _to_cupy)


def _to_cupy(tensor: Tensor) -> Any:
    """A copy in CuPy's own pool. Memory of torch's would be reused, once dropped, without regard to CuPy's stream."""
    source = cupy.from_dlpack(tensor.contiguous())
    copy = source.copy()
    cupy.cuda.get_current_stream().synchronize()
    return copy
