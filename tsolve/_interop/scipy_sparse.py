"""SciPy's sparse arrays and matrices."""

from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from .._sparse.algebra import Stored
from . import reading, writing
from .reading import from_host

_FORMATS = ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")


def read(A: Any) -> Stored:
    reading.check_matrix_shape(A.shape)
    if A.format not in ("csr", "csc", "coo", "bsr", "dia"):
        A = A.tocoo()
    values = reading.numbers(from_host(A.data))
    if A.format == "coo":
        return reading.coo(values, [from_host(index) for index in A.coords], A.shape)
    if A.format == "dia":
        return reading.dia(values, from_host(A.offsets), A.shape)
    compressed = {"csr": reading.csr, "csc": reading.csc, "bsr": reading.bsr}[A.format]
    return compressed(values, from_host(A.indptr), from_host(A.indices), A.shape)


def write(matrix: Stored, format: str) -> Any:
    writing.check_format(format, _FORMATS, "SciPy")
    shape = matrix.shape()
    if len(shape) > 2 and format != "coo":
        raise ValueError(
            f"SciPy has no batches of {format.upper()} matrices, and this one has shape {shape}: use format='coo'"
        )
    direct = format if format in ("csc", "coo") else "csr"
    return writing.like_scipy(matrix, sparse, direct, _to_host).asformat(format)


def _to_host(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", copy=True).numpy()
