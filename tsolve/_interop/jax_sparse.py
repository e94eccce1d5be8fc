"""JAX's BCOO and BCSR, and its older COO, CSR and CSC.

JAX gives each member of a batch the same number of entries. It pads with indices beyond the shape, and with entries
beyond the last row pointer.
"""

from collections.abc import Sequence
from typing import Any

from tsolve_jax import arrays  # If JAX is missing, this says how to install it.

# isort: split
import jax
import torch
from jax.experimental import sparse
from torch import Tensor

from .._sparse.algebra import Stored, coalesce
from .._sparse.indices.notations import shared
from .._sparse.indices.validation import check_starts
from . import reading, writing

_FORMATS = ("bcsr", "bcoo")


def read(A: Any) -> Stored:
    reading.check_matrix_shape(A.shape)
    if dense := getattr(A, "n_dense", 0):
        raise ValueError(
            f"a sparse array with dense dimensions is not a matrix, and this one has n_dense={dense}: "
            "convert it with BCOO's update_layout(n_dense=0)"
        )
    if isinstance(A, sparse.CSC):
        return writing.transposed(read(A.T))
    if isinstance(A, sparse.BCOO):
        data, stacked = _borrow(A.data, A.indices)
        indices = reading.widened(stacked).unbind(-1)
    elif isinstance(A, sparse.COO):
        data, rows, cols = _borrow(A.data, A.row, A.col)
        indices = reading.widened(rows), reading.widened(cols)
    else:
        data, starts, cols = _borrow(A.data, A.indptr, A.indices)
        indices = _rows(reading.widened(starts), A.shape[-2], cols.shape[-1]), reading.widened(cols)
    if any(index.shape[-1] != data.shape[-1] for index in indices):
        raise ValueError(f"data has {data.shape[-1]} entries but the indices have {[i.shape[-1] for i in indices]}")
    return _unpadded(reading.numbers(data), indices, A.shape)


def _borrow(*buffers: Any) -> list[Tensor]:
    if any(isinstance(buffer, jax.core.Tracer) for buffer in buffers):
        raise TypeError("this JAX matrix is being traced, so it has no values yet: read it outside jit, grad and vmap")
    if any(isinstance(buffer, jax.Array) and len(buffer.devices()) > 1 for buffer in buffers):
        raise ValueError("this JAX matrix is spread over several devices: gather it on one with jax.device_put")
    # After `jax.device_get`, a matrix holds NumPy's arrays.
    tensors = [arrays.to_torch(b) if isinstance(b, jax.Array) else reading.from_host(b) for b in buffers]
    if strays := [tensor.device for tensor in tensors if tensor.device != tensors[0].device]:
        raise ValueError(f"data is on {tensors[0].device} but the indices are on {strays[0]}")
    return tensors


def _rows(starts: Tensor, height: int, entries: int) -> Tensor:
    """The row of each entry, which is `height` for those beyond the last pointer."""
    check_starts("indptr", starts, height, entries, padded=True)
    places = torch.arange(entries, dtype=starts.dtype, device=starts.device).repeat(*starts.shape[:-1], 1)
    return torch.searchsorted(starts[..., 1:].contiguous(), places, right=True, out_int32=starts.dtype == torch.int32)


def _unpadded(data: Tensor, indices: Sequence[Tensor], shape: Sequence[int]) -> Stored:
    """The indices are along the last dimensions. The others are JAX's batch, to which they and the data broadcast."""
    full = *shape[: len(shape) - len(indices)], data.shape[-1]
    if len(indices) == 2 and (rows := shared(indices[0])) is not None and (cols := shared(indices[1])) is not None:
        (kept,) = ((rows < shape[-2]) & (cols < shape[-1])).nonzero(as_tuple=True)
        return reading.coo(data.expand(full).index_select(-1, kept), (rows[kept], cols[kept]), shape[-2:])
    inside = torch.ones(full, dtype=torch.bool, device=data.device)
    for index, size in zip(indices, shape[len(full) - 1 :], strict=True):
        inside &= index < size
    kept_at = inside.nonzero(as_tuple=True)
    leading = [index.to(indices[0].dtype if indices else torch.int32) for index in kept_at[:-1]]
    return reading.coo(data.expand(full)[kept_at], leading + [index.expand(full)[kept_at] for index in indices], shape)


def write(matrix: Stored, format: str) -> Any:
    writing.check_format(format, _FORMATS, "JAX")
    shape, dtype, has_x64 = matrix.shape(), matrix.values.dtype, jax.config.jax_enable_x64
    remedy = "turn it on with jax.config.update('jax_enable_x64', True)"
    if dtype in (torch.float64, torch.complex128) and not has_x64:
        raise TypeError(
            f"JAX would narrow {dtype} without its x64 mode: {remedy}, or narrow the matrix with .to(dtype)"
        )
    values, rows, cols = _padded(coalesce(writing.detached(matrix)))
    fits = max(*shape[-2:], cols.shape[-1]) <= torch.iinfo(torch.int32).max
    if not (fits or has_x64):
        raise TypeError(f"a matrix of shape {shape} needs int64 indices, and so JAX's x64 mode: {remedy}")
    index_dtype = torch.int64 if not fits else matrix.pattern._index_dtype if has_x64 else torch.int32
    if format == "bcoo":
        kind, indices = sparse.BCOO, [torch.stack((rows, cols), -1)]
    else:
        every_row = torch.arange(shape[-2] + 1, dtype=rows.dtype, device=rows.device).repeat(*rows.shape[:-1], 1)
        kind, indices = sparse.BCSR, [cols, torch.searchsorted(rows, every_row)]
    # JAX lets a batch share its indices, but `vmap` does not take such a matrix.
    indices = [index.to(index_dtype).expand(*shape[:-2], *index.shape[rows.ndim - 1 :]) for index in indices]
    with jax.ensure_compile_time_eval():
        buffers = tuple(_to_jax(tensor) for tensor in (values, *indices))
        return kind(buffers, shape=shape, indices_sorted=True, unique_indices=True)


def _padded(matrix: Stored) -> tuple[Tensor, Tensor, Tensor]:
    """Values, rows and columns of a coalesced matrix, with each member's as long as the longest's."""
    pattern, values = matrix
    members, rows, cols = pattern._indices()
    if members is None:
        return values, rows, cols
    bounds = torch.searchsorted(members, torch.arange(pattern._count + 1, dtype=members.dtype, device=members.device))
    longest = int(bounds.diff().max()) if pattern._count else 0
    places = bounds[:-1, None] + torch.arange(longest, device=members.device)
    places = places.where(places < bounds[1:, None], pattern.nnz).view(*pattern._batch, longest)

    def spread(entries: Tensor, padding: int) -> Tensor:
        return torch.cat((entries, entries.new_full((*entries.shape[:-1], 1), padding)), -1)[..., places]

    return spread(values, 0), spread(rows, pattern._shape[0]), spread(cols, pattern._shape[1])


def _to_jax(tensor: Tensor) -> Any:
    """A copy in JAX's own memory. Memory of torch's would be reused, once dropped, without regard to JAX's stream."""
    source = arrays.from_torch(tensor.contiguous())
    return source.copy().block_until_ready()
