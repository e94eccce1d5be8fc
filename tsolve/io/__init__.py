"""Matrices in files: Matrix Market, plain or gzipped, and SciPy's .npz."""

import gzip
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._sparse.matrix import SparseMatrix, as_sparse
from . import _atomic as atomic
from . import _market as market
from . import _npz as npz

__all__ = ["read", "write"]


def __dir__() -> list[str]:
    """Without what this module only imports."""
    return __all__


def read(
    path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: torch.device | str | int | None = None
) -> SparseMatrix | Tensor:
    """The matrix or vector in a file. The format is told from the content, whatever the name.

    Args:
        path: a Matrix Market file, plain or gzipped, or a file from `scipy.sparse.save_npz`.
        dtype: a floating-point or complex dtype. By default float64 or complex128, except that an .npz keeps
            its precision. An integer or pattern matrix becomes float64.
        device: by default the CPU.

    Returns:
        A SparseMatrix for a coordinate matrix or an .npz. A dense tensor for an array file or a vector file, with
        one dimension if it is a vector or a single column.

    Raises:
        ValueError: if the file is malformed or truncated, or `dtype` cannot hold its values.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point or complex torch dtype, got {dtype!r}")
    with Path(path).open("rb") as file:
        try:
            A = npz.read(file) if file.peek().startswith(npz.MAGIC) else market.read(file)
            if dtype is not None:
                A = _converted(A, dtype) if isinstance(A, Tensor) else A.with_values(_converted(A.values, dtype))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
    return A.to(device=device)


def write(path: str | os.PathLike[str], A: Any, *, overwrite: bool = False) -> None:
    """Store a matrix or a vector so that `read` gives back exactly its values. The file appears whole or not at all.

    Args:
        path: ends in .mtx, .mtx.gz or .npz, which picks the format.
        A: anything that `as_sparse` takes, but no batch, or a dense vector. A dense tensor becomes a Matrix Market
            array file. An .npz holds only sparse matrices, so a dense matrix goes there as `as_sparse(A)`.
        overwrite: whether to replace a file that exists.

    Raises:
        FileExistsError: if the file exists and `overwrite` is false.
    """
    path = Path(path)
    name = path.name.lower()
    if not name.endswith((".mtx", ".mtx.gz", ".npz")):
        raise ValueError(f"{path}: the name must end in .mtx, .mtx.gz or .npz")
    is_array = isinstance(A, Tensor) and A.layout == torch.strided and not name.endswith(".npz")
    contents = _as_columns(A) if is_array else _as_coordinates(as_sparse(A))
    with atomic.create(path, overwrite=overwrite) as file:
        if name.endswith(".npz"):
            npz.write(file, contents)
        elif name.endswith(".gz"):
            # Without a name and a time, the same matrix always gives the same bytes.
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressed:
                market.write(compressed, contents)
        else:
            market.write(file, contents)


def _converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.is_complex() and not dtype.is_complex:
        raise ValueError(f"the values are complex, and {dtype} would drop their imaginary parts")
    converted = values.to(dtype)
    overflowed = values[converted.isinf() & values.isfinite()]
    if len(overflowed):
        raise ValueError(f"the value {overflowed[0].item()} is too large for {dtype}")
    return converted


def _as_columns(A: Tensor) -> Any:
    if A.ndim not in (1, 2):
        raise ValueError(f"a file holds one vector or one matrix, got shape {tuple(A.shape)}")
    columns = A.unsqueeze(1) if A.ndim == 1 else A
    return columns.cpu().to(torch.complex128 if A.is_complex() else torch.float64).numpy(force=True)


def _as_coordinates(A: SparseMatrix) -> Any:
    """Unlike `to_scipy`, this keeps the entries' order and adds nothing up, so the values come back as they are."""
    from scipy.sparse import coo_array

    if len(A.shape) != 2:
        raise ValueError(f"a file holds one matrix, got a batch of shape {tuple(A.shape)}")
    values = A.values.to(torch.promote_types(A.dtype, torch.float32))  # SciPy has no half precision.
    data, rows, cols = (t.numpy(force=True) for t in (values, A.pattern.rows, A.pattern.cols))
    return coo_array((data, (rows, cols)), shape=tuple(A.shape))
