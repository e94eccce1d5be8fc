"""The public SparseMatrix."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from .._interop import is_matrix, read_matrix, torch_tensors
from .._torch import autocast
from .._torch.compile import eagerly
from .._torch.shortcuts import may_autocast
from . import algebra as _algebra
from .backends import NATIVE
from .dense_products import dense_times, times_dense
from .indexing import index
from .operands import check_dense, check_square, is_dense
from .pattern import Pattern
from .shortcuts import repeat_product

TORCH_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""What each of torch's functions does with a SparseMatrix. `_ops/torch_functions.py` fills it."""


def is_sparse(operand: Any) -> bool:
    return isinstance(operand, SparseMatrix) or (not is_dense(operand) and is_matrix(operand))


def _is_known(operand: Any) -> bool:
    """An operand of any other type gets its turn at the operator."""
    return isinstance(operand, (SparseMatrix, *_algebra.NUMBERS, np.generic, np.ndarray)) or is_matrix(operand)


def _combined(operation: _algebra.Elementwise, a: Any, b: Any) -> "SparseMatrix":
    if not (_is_known(a) and _is_known(b)):
        return NotImplemented
    return SparseMatrix(*_algebra.combine(operation, as_sparse(a)._stored, as_sparse(b)._stored))


# By the name of a function of torch's, the one of tsolve's that does its job with other arguments or results.
_COUNTERPARTS = {
    "kron": "kron",
    "cat": "block",
    "linalg_lstsq": "lstsq",
    "linalg_cholesky": "cholesky",
    "linalg_eigh": "eigsh",
    "linalg_eigvalsh": "eigsh",
}


def _decline(function: Any, types: Any, args: Sequence[Any]) -> Any:
    if not all(issubclass(kind, (SparseMatrix, Tensor)) for kind in types):
        return NotImplemented
    if function.__name__ == "mul_" and any(size != 1 for size in args[0].shape[-2:]):
        # Otherwise `tensor *= A` would bind the name to a new matrix, and leave the tensor as it was.
        raise ValueError("a tensor cannot be multiplied in place by a SparseMatrix: use A.to_dense(), or tensor * A")
    # In an operator such as `tensor @ A`, torch takes a TypeError to mean that the right operand gets its turn.
    ours = _COUNTERPARTS.get(name := function.__name__)
    remedy = f"use tsolve.{ours}" if ours else "apply it to A.values, A.to_dense() or A.to_torch()"
    raise TypeError(f"torch's {name} takes no SparseMatrix: {remedy}")


class SparseMatrix:
    """A pattern with values: one matrix, or a batch of them.

    It is not a tensor, so a `torch.nn.Module` neither trains, moves nor saves one that it holds as an attribute. Use
    `tsolve.nn.SparseParameter` for that.

    Args:
        pattern: where the entries are.
        values: an ordinary dense tensor of shape (*batch, entries), in the order in which the pattern's entries
            were given. It is not copied, and its gradient arrives in the same order. If the pattern has a batch
            of its own, the entries are those of all its members, and its dimensions follow those of the values.
    """

    __array_ufunc__ = None  # Keeps NumPy from treating the matrix as a scalar in `array @ A`.
    __iter__ = None  # Python would iterate through `__getitem__`, so `tuple(A)` would silently make every row dense.

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"pattern must be a tsolve.Pattern, got {type(pattern).__name__}")
        check_dense("values", values, allow_half=True)
        if values.shape[-1] != pattern.nnz:
            raise ValueError(f"values has shape {tuple(values.shape)}, but the pattern has {pattern.nnz} entries")
        if values.device != pattern.device:
            raise ValueError(f"values is on {values.device} but the pattern is on {pattern.device}")
        self._pattern, self._values = pattern, values

    @classmethod
    def from_coo(cls, rows: Tensor, cols: Tensor, values: Tensor, shape: Sequence[int]) -> "SparseMatrix":
        """From coordinates in any order. Duplicates add up."""
        return cls(Pattern._recognised(rows, cols, shape), values)

    @classmethod
    def from_csr(cls, crow: Tensor, cols: Tensor, values: Tensor, shape: Sequence[int]) -> "SparseMatrix":
        """From row pointers. A row's columns may be in any order, and duplicates add up."""
        return cls(Pattern._recognised(crow, cols, shape, compressed=True), values)

    @property
    def pattern(self) -> Pattern:
        return self._pattern

    @property
    def values(self) -> Tensor:
        return self._values

    @property
    def shape(self) -> torch.Size:
        """(*batch, rows, columns)."""
        return self._values.shape[:-1] + self._pattern.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def ndim(self) -> int:
        return self._values.ndim + len(self._pattern._batch) + 1

    @property
    def nnz(self) -> int:
        """The number of entries, which is the length of `values`. It counts duplicates and stored zeros."""
        return self._pattern.nnz

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    @property
    def T(self) -> "SparseMatrix":
        """The transpose of one matrix. For a batch, use `mT`."""
        if self.ndim > 2:
            raise ValueError(f"T is for one matrix, but this is a batch of shape {tuple(self.shape)}: use mT")
        return self.mT

    @property
    def mT(self) -> "SparseMatrix":
        """The transpose. It shares the values, and the analysis of the pattern."""
        return SparseMatrix(self._pattern._transposed(), self._values)

    @property
    def mH(self) -> "SparseMatrix":
        """The conjugate transpose."""
        return SparseMatrix(self._pattern._transposed(), self._values.conj())

    @property
    def _stored(self) -> _algebra.Stored:
        return _algebra.Stored(self._pattern, self._values)

    def with_values(self, values: Tensor) -> "SparseMatrix":
        return SparseMatrix(self._pattern, values)

    def to(self, *args: Any, **kwargs: Any) -> "SparseMatrix":
        """Change the device or the values' dtype. Takes what `Tensor.to` takes."""
        return self._moved(self._values.to(*args, **kwargs))

    def _moved(self, values: Tensor) -> "SparseMatrix":
        return SparseMatrix(self._pattern.to(values.device), values)

    def cpu(self) -> "SparseMatrix":
        return self._moved(self._values.cpu())

    def cuda(self, device: torch.device | str | int | None = None, non_blocking: bool = False) -> "SparseMatrix":
        return self._moved(self._values.cuda(device, non_blocking))

    def float(self) -> "SparseMatrix":
        return self.with_values(self._values.float())

    def double(self) -> "SparseMatrix":
        return self.with_values(self._values.double())

    def detach(self) -> "SparseMatrix":
        """The same values, outside the autograd graph."""
        return self.with_values(self._values.detach())

    def clone(self) -> "SparseMatrix":
        """A copy of the values. The pattern never changes, so it is shared."""
        return self.with_values(self._values.clone())

    def conj(self) -> "SparseMatrix":
        return self.with_values(self._values.conj())

    def abs(self) -> "SparseMatrix":
        """The modulus of each element, on the pattern of `coalesce`, since duplicates must be summed first."""
        pattern, values = _algebra.coalesce(self._stored)
        return SparseMatrix(pattern, values.abs())

    __abs__ = abs

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        """The sum along these dimensions, or of all elements, as a dense tensor."""
        return _algebra.total(self._stored, dim, keepdim)

    def coalesce(self) -> "SparseMatrix":
        """The same matrix with its entries in row-major order and duplicates summed. Stored zeros stay."""
        pattern, values = _algebra.coalesce(self._stored)
        return self if values is self._values else SparseMatrix(pattern, values)

    def diagonal(self, offset: int = 0) -> Tensor:
        """A dense (*batch, length) copy of a diagonal, with zeros where nothing is stored. A positive offset is above
        the main one."""
        return _algebra.diagonal(self._stored, offset)

    def tril(self, diagonal: int = 0) -> "SparseMatrix":
        """The entries on and below a diagonal, as in `torch.tril`."""
        return SparseMatrix(*_algebra.triangle(self._stored, diagonal, upper=False))

    def triu(self, diagonal: int = 0) -> "SparseMatrix":
        """The entries on and above a diagonal, as in `torch.triu`."""
        return SparseMatrix(*_algebra.triangle(self._stored, diagonal, upper=True))

    def to_dense(self) -> Tensor:
        return _algebra.dense(self._stored)

    def to_torch(self, layout: torch.layout = torch.sparse_csr, blocksize: Sequence[int] | None = None) -> Tensor:
        """A coalesced copy as a torch COO, CSR, CSC, BSR or BSC tensor, through which gradients flow.

        The compressed layouts keep the index dtype, and need as many entries or blocks in each member of a batch.
        torch's COO has only int64. BSR and BSC need a `blocksize` of (rows, columns), and fill blocks with zeros.
        """
        return torch_tensors.write(self._stored, layout, blocksize)

    def to_scipy(self, format: str = "csr") -> Any:
        """A coalesced copy as a SciPy sparse array, on the host and without gradients.

        `format` is "csr", "csc", "coo", "bsr", "dia", "lil" or "dok". Only "coo" holds a batch.
        """
        from .._interop import scipy_sparse

        return scipy_sparse.write(self._stored, format)

    def to_cupy(self, format: str = "csr") -> Any:
        """A coalesced copy as a CuPy sparse array, without gradients. The matrix must be on a GPU, where it stays.

        `format` is "csr", "csc" or "coo".
        """
        from .._interop import cupy_sparse

        return cupy_sparse.write(self._stored, format)

    def to_jax(self, format: str = "bcsr") -> Any:
        """A coalesced copy as a JAX sparse array, on the same device and without gradients.

        `format` is "bcsr" or "bcoo", and both hold any batch. Unless JAX's x64 mode is on, double precision is
        refused and the indices are int32.
        """
        from .._interop import jax_sparse

        return jax_sparse.write(self._stored, format)

    def __getitem__(self, key: Any) -> Any:
        """As on a tensor. A matrix or a batch of them is a SparseMatrix, and any other result is a dense tensor."""
        result = index(self._stored, key)
        return result if isinstance(result, Tensor) else SparseMatrix(*result)

    def __add__(self, other: Any) -> "SparseMatrix":
        return _combined(operator.add, self, other)

    def __radd__(self, other: Any) -> "SparseMatrix":
        if isinstance(other, int) and other == 0:  # Where Python's `sum` starts.
            return self
        return _combined(operator.add, other, self)

    def __sub__(self, other: Any) -> "SparseMatrix":
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: Any) -> "SparseMatrix":
        return _combined(operator.sub, other, self)

    def __neg__(self) -> "SparseMatrix":
        return SparseMatrix(self._pattern, -self._values)

    def __mul__(self, c: Any) -> "SparseMatrix":
        """Element by element, with a number, a dense tensor that broadcasts, or another sparse matrix."""
        if is_sparse(c):
            return SparseMatrix(*_algebra.hadamard(self._stored, as_sparse(c)._stored))
        return SparseMatrix(*_algebra.scale(operator.mul, self._stored, c)) if _is_known(c) else NotImplemented

    def __rmul__(self, c: Any) -> "SparseMatrix":
        if is_sparse(c) and not isinstance(c, (SparseMatrix, Tensor)):  # SciPy's matrices and its arrays differ.
            raise TypeError(f"{type(c).__name__} * SparseMatrix is ambiguous: write B @ A, or tsolve.as_sparse(B) * A")
        return self.__mul__(c)

    def __truediv__(self, c: complex | Tensor) -> "SparseMatrix":
        return SparseMatrix(*_algebra.scale(operator.truediv, self._stored, c)) if _is_known(c) else NotImplemented

    @overload
    def __matmul__(self, x: "SparseMatrix") -> "SparseMatrix": ...
    @overload
    def __matmul__(self, x: Any) -> Any: ...
    def __matmul__(self, x: Any) -> Any:
        """By `torch.matmul`'s rules: a 1-D x is a vector, and batch dimensions broadcast. Sparse if x is."""
        may_repeat = not (self._pattern._batch or torch.compiler.is_compiling() or may_autocast())
        if may_repeat and (y := repeat_product(self._pattern._structure, self._values, x)) is not None:
            return y
        return self._times(x, NATIVE)

    def __rmatmul__(self, x: Any) -> Any:
        return self._left_times(x, NATIVE)

    def _times(self, x: Any, backend: str) -> Any:
        if is_sparse(x):
            return SparseMatrix(*_algebra.multiply(self._stored, as_sparse(x)._stored, backend))
        check_dense("the dense operand", x, allow_half=True)
        if x.shape[max(0, x.ndim - 2)] != self._pattern._shape[1]:
            raise ValueError(f"cannot multiply shapes {tuple(self.shape)} and {tuple(x.shape)}")
        return times_dense(self._pattern, *autocast.factors(self._values, x), backend)

    def _left_times(self, x: Any, backend: str) -> Any:
        if is_sparse(x):
            return SparseMatrix(*_algebra.multiply(as_sparse(x)._stored, self._stored, backend))
        check_dense("the dense operand", x, allow_half=True)
        if x.shape[-1] != self._pattern._shape[0]:
            raise ValueError(f"cannot multiply shapes {tuple(x.shape)} and {tuple(self.shape)}")
        x, values = autocast.factors(x, self._values)
        return dense_times(x, self._pattern, values, backend)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in TORCH_FUNCTIONS:
            return TORCH_FUNCTIONS[function](*args, **(kwargs or {}))
        # An exception would make Dynamo give up the whole frame, where a break costs only this operation.
        if torch.compiler.is_compiling():
            return eagerly(_decline, function, types, args)
        return _decline(function, types, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMatrix, (self._pattern, self._values)

    def __repr__(self) -> str:
        size = f"shape={tuple(self.shape)}, nnz={self._pattern.nnz}"
        kind = f"dtype={self.dtype}, device='{self.device}'"
        return f"SparseMatrix({size}, {kind}, storage={self._pattern._structure.storage!r})"


def as_sparse(A: Any) -> SparseMatrix:
    """A as a SparseMatrix. Integer and boolean matrices become float64.

    Args:
        A: a SparseMatrix, which is returned as it is; a torch COO, CSR, CSC, BSR or BSC tensor, whose gradient comes
            back in its own layout; a sparse array or matrix of SciPy, CuPy or JAX, or nvmath's Universal Sparse
            Tensor, which is copied on its own device; or a dense tensor. The entries of a dense tensor are its
            nonzeros, or all its elements if it is being differentiated. The members of a sparse batch may have
            different patterns.
    """
    return A if isinstance(A, SparseMatrix) else SparseMatrix(*read_matrix(A))


def solvable_matrix(A: Any) -> SparseMatrix:
    """In single or double precision. Under autocast, half precision becomes single."""
    A = as_sparse(A)
    if A.dtype in autocast.HALF_DTYPES:
        A = A.with_values(autocast.upcast(A.values))
    check_dense("A", A.values)
    return A


def square_matrix(A: Any) -> SparseMatrix:
    A = solvable_matrix(A)
    check_square(A.shape)
    return A
