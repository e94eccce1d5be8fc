"""Regular grids: fields of coefficients on them, and the matrix of a stencil."""

import functools
import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import kernels_for
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import SOLVABLE_DTYPES, broadcast_batches
from .._sparse.pattern import Pattern
from .._torch.autocast import upcast
from .._torch.internals import assert_in_graph, bare, outside_transforms
from .._torch.untracked import untracked

Grid = tuple[int, ...]
Offsets = tuple[tuple[int, ...], ...]
Device = torch.device | str | int | None

_MAX_LAYOUTS = 8


def as_grid(shape: Sequence[int], min_axes: int = 1) -> Grid:
    if not isinstance(shape, (tuple, list)) or not all(isinstance(size, numbers.Integral) for size in shape):
        raise TypeError(f"shape must be a tuple of integers such as (64, 64), got {shape!r}")
    if not min_axes <= len(shape) <= 3 or min(shape) < 1:
        raise ValueError(f"shape must hold {min_axes} to 3 positive sizes, got {tuple(shape)}")
    return tuple(int(size) for size in shape)


def as_fields(
    grid: Grid,
    coefficients: dict[str, complex | Tensor],
    dtype: torch.dtype | None,
    device: Device,
    *,
    allow_complex: bool = False,
) -> list[Tensor]:
    """The named coefficients as tensors of one shape (*batch, *grid), on one device and in one precision."""
    coefficients = {name: upcast(coefficient) for name, coefficient in coefficients.items()}
    dtypes = [known for known in SOLVABLE_DTYPES if allow_complex or not known.is_complex]
    if dtype is not None and dtype not in dtypes:
        raise TypeError(f"dtype must be {' or '.join(map(str, dtypes))}, got {dtype!r}")
    for name, coefficient in coefficients.items():
        if not isinstance(coefficient, numbers.Complex if allow_complex else numbers.Real):
            _check_field(name, coefficient, grid, dtypes)

    tensors = {name: tensor for name, tensor in coefficients.items() if isinstance(tensor, Tensor)}
    if dtype is None:
        precisions = {name: tensor.real.dtype for name, tensor in tensors.items()}
        if len(set(precisions.values())) > 1:
            raise TypeError(f"the coefficients differ in precision, {precisions}: choose one with dtype=")
        dtype = next(iter(precisions.values()), torch.float64)
    if device is None:
        devices = {name: tensor.device for name, tensor in tensors.items()}
        if len(set(devices.values())) > 1:
            raise ValueError(f"the coefficients are on different devices, {devices}: choose one with device=")
        device = next(iter(devices.values()), None)
    shape = tuple(grid)
    for tensor in tensors.values():
        shape = broadcast_batches(shape, tensor.shape, f"the coefficients {' and '.join(tensors)}")
    return [_converted(coefficient, dtype, device).expand(shape) for coefficient in coefficients.values()]


def _check_field(name: str, field: object, grid: Grid, dtypes: list[torch.dtype]) -> None:
    if not isinstance(field, Tensor) or field.layout != torch.strided:
        kind = f"a {field.layout} tensor" if isinstance(field, Tensor) else type(field).__name__
        number = "a number" if torch.complex128 in dtypes else "a real number"
        raise TypeError(f"{name} must be {number} or a dense torch tensor, got {kind}")
    if field.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {field.dtype}")
    # Too few dimensions could mean a batch of constants as well as a profile along the last axis.
    sizes = zip(field.shape[-len(grid) :], grid, strict=True)
    if field.ndim > 0 and (field.ndim < len(grid) or any(size not in (1, full) for size, full in sizes)):
        raise ValueError(f"{name} must be a scalar or end in the grid's shape {grid}, got shape {tuple(field.shape)}")


def _converted(coefficient: complex | Tensor, dtype: torch.dtype, device: Device) -> Tensor:
    complex_dtype = torch.promote_types(dtype, torch.complex64)
    if isinstance(coefficient, Tensor):
        return coefficient.to(device=device, dtype=complex_dtype if coefficient.is_complex() else dtype)
    if isinstance(coefficient, numbers.Real):
        return torch.full((), float(coefficient), dtype=dtype, device=device)
    return torch.full((), complex(coefficient), dtype=complex_dtype, device=device)


def checked_between(name: str, field: Tensor, low: float, high: float = math.inf) -> Tensor:
    rule = f"{name} must lie strictly between {low} and {high}"
    if torch.compiler.is_compiling():
        assert_in_graph(((low < field) & (field < high)).all(), rule)
        return field
    if kernels_for(field.device).is_capturing(field.device):  # A replay cannot raise, so such a value becomes NaN.
        return field + torch.where((low < field) & (field < high), 0, torch.nan)
    # vmap lets no code branch on the values it maps over, so look at the whole batch beneath it.
    with outside_transforms():
        inside = (low < bare(field)) & (bare(field) < high)
        if not inside.all():
            raise ValueError(f"{rule}, got {bare(field)[~inside][0].item():g}")
    return field


def window(field: Tensor, corner: Sequence[int], grid: Grid) -> Tensor:
    """The part of a (..., *points, components) field that starts at `corner` and has the shape of `grid`."""
    for axis, (start, size) in enumerate(zip(corner, grid, strict=True)):
        field = field.narrow(axis - len(grid) - 1, start, size)
    return field


def stencil_matrix(grid: Grid, offsets: Offsets, weights: Tensor) -> SparseMatrix:
    """The matrix that couples each point of the grid to those at `offsets` from it, where they exist.

    `weights` is (*batch, *grid, components, offsets, components). With the offsets in lexicographic order, the
    entries come out distinct and in row-major order, so nothing is ever sorted.
    """
    stencil = grid, offsets, weights.shape[-1], weights.device
    # A compiled graph cannot look into the cache. It makes the indices each time, and they are recognised as it runs.
    if torch.compiler.is_compiling():
        pattern, inside = _layout(*stencil)
    else:
        pattern, inside = _kept_layout(*stencil)
        kernels_for(inside.device).in_use(inside)
    return SparseMatrix(pattern, weights.flatten(-len(grid) - 3).index_select(-1, inside))


@functools.lru_cache(maxsize=_MAX_LAYOUTS)
def _kept_layout(grid: Grid, offsets: Offsets, components: int, device: torch.device) -> tuple[Pattern, Tensor]:
    with untracked(device):
        return _layout(grid, offsets, components, device)


def _layout(grid: Grid, offsets: Offsets, components: int, device: torch.device) -> tuple[Pattern, Tensor]:
    """The pattern, and where each of its entries is among the flattened weights."""
    n = math.prod(grid) * components
    unknowns = torch.arange(n, device=device).view(*grid, components)
    rimmed = torch.nn.functional.pad(unknowns, (0, 0) + (1, 1) * len(grid), value=-1)
    neighbours = torch.stack([window(rimmed, [1 + step for step in offset], grid) for offset in offsets], dim=-2)
    rows, cols = (t.flatten() for t in torch.broadcast_tensors(unknowns[..., None, None], neighbours.unsqueeze(-3)))
    pairs = sum(math.prod([size - abs(step) for size, step in zip(grid, offset, strict=True)]) for offset in offsets)
    inside = torch.nonzero_static(cols >= 0, size=pairs * components**2).squeeze(1)
    return Pattern._recognised(rows[inside], cols[inside], (n, n)), inside
