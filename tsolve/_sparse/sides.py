"""A right-hand side or a first guess, from whatever the user has, as a dense tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.autocast import upcast
from .._torch.capture import refuse_capture
from .matrix import SparseMatrix, as_sparse, is_sparse
from .operands import accumulator_dtype, check_dense, is_dense


def as_side(name: str, b: Any, like: Tensor | None) -> Tensor:
    """A tensor or a SparseMatrix keeps its dtype and device. Anything else gets the precision and the device of `like`,
    which holds the matrix's numbers if it has any."""
    if isinstance(b, (Tensor, SparseMatrix)):
        b = upcast(b if is_dense(b) else _densified(b))
    elif isinstance(b, (list, tuple, np.ndarray)) or is_sparse(b):
        if like is not None and not torch.compiler.is_compiling():
            refuse_capture(like.device, f"{name} would be copied from the host. Give it as a tensor on the device")
        tensor = _densified(b) if is_sparse(b) else _from_host(name, b)
        b = _fitted(name, tensor, like, has_dtype=not isinstance(b, (list, tuple)))
    else:
        kinds = "a tensor, a NumPy array, a list or a sparse matrix"
        remedy = ". Make it a tensor with torch.from_dlpack" if hasattr(b, "__dlpack__") else ""
        raise TypeError(f"{name} must be {kinds}, got {type(b).__name__}{remedy}")
    check_dense(name, b)
    return b


def _densified(b: Any) -> Tensor:
    if len(b.shape) > 1:
        return as_sparse(b).to_dense()
    return b.to_dense() if isinstance(b, Tensor) else as_sparse(b.reshape((1, b.shape[0]))).to_dense()[0]


def _from_host(name: str, b: Any) -> Tensor:
    """A copy in double precision or less, whatever the strides and the byte order."""
    if np.ma.is_masked(b):
        raise ValueError(f"{name} has masked elements: say what they stand for with {name}.filled(...)")
    if _holds_tensors(b):
        raise TypeError(f"{name} is a list of tensors, whose gradients would be lost: join them with torch.stack")
    try:
        array = np.array(b, order="C")
    except ValueError:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length") from None
    if array.dtype.char not in "?bBhHiIlLqQefdFD":
        raise TypeError(f"{name} must hold numbers of at most double precision, got {array.dtype}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _holds_tensors(b: Any) -> bool:
    return isinstance(b, Tensor) or (isinstance(b, (list, tuple)) and any(map(_holds_tensors, b)))


def _fitted(name: str, b: Tensor, like: Tensor | None, *, has_dtype: bool) -> Tensor:
    if like is None:
        is_own = has_dtype and (b.is_floating_point() or b.is_complex())
        like = b if is_own else torch.empty(0)
    real = accumulator_dtype(like.real.dtype)
    fitted = b.to(torch.promote_types(real, torch.complex64) if b.is_complex() else real)
    if fitted.itemsize < b.itemsize and not torch.compiler.is_compiling():
        has_vanished = fitted.any(0) != b.any(0) if b.ndim == 2 else fitted.any() != b.any()
        if has_vanished.any() or (fitted.isinf() != b.isinf()).any():
            raise ValueError(
                f"{name} is outside the range of {fitted.dtype}: rescale it, or give A in double precision"
            )
    return fitted.to(like.device)
