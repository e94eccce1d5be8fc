"""Other libraries' matrices, read as a pattern with its values and written from one.

Each library has a module with `read` and, if it is exported to, `write`. Only torch's is imported with tsolve.
"""

import importlib
import sys
from typing import Any

from torch import Tensor

from .._sparse.algebra import Stored
from . import torch_tensors

# For each of our modules: the library's module, and the classes there from which its sparse matrices derive.
_LIBRARIES = {
    "scipy_sparse": ("scipy.sparse", ("sparray", "spmatrix")),
    "cupy_sparse": ("cupyx.scipy.sparse", ("sparray", "spmatrix")),
    "jax_sparse": ("jax.experimental.sparse", ("BCOO", "BCSR", "COO", "CSR", "CSC")),
    "nvmath_ust": ("nvmath.sparse.ust", ("Tensor",)),
}


def _reader_of(A: Any) -> str | None:
    """If a library has not been imported, A cannot be one of its matrices."""
    for reader, (module, classes) in _LIBRARIES.items():
        library = sys.modules.get(module)
        if library is not None and any(isinstance(A, getattr(library, name, ())) for name in classes):
            return reader
    return None


def is_matrix(A: Any) -> bool:
    return isinstance(A, Tensor) or _reader_of(A) is not None


def read_matrix(A: Any) -> Stored:
    if isinstance(A, Tensor):
        return torch_tensors.read(A)
    if (reader := _reader_of(A)) is not None:
        return importlib.import_module(f".{reader}", __name__).read(A)
    remedy = ". Make a dense array a tensor first, with torch.from_dlpack" if hasattr(A, "__dlpack__") else ""
    if hasattr(type(A), "matrix"):
        remedy = ". Pass its .matrix"
    raise TypeError(
        "expected a SparseMatrix, a torch tensor, or a CuPy, JAX, nvmath or SciPy sparse matrix, "
        f"got {type(A).__name__}{remedy}"
    )
