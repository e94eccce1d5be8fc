"""Dense operands: their checks, the dtype in which an operation runs, and the shapes that the primitives take."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.autocast import HALF_DTYPES, is_autocast

SOLVABLE_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)

_REAL_PART = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def is_single(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.complex64)


def is_dense(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.layout == torch.strided


def check_dense(name: str, operand: Any, *, allow_half: bool = False) -> None:
    if not is_dense(operand):
        kind = f"a {operand.layout} tensor" if isinstance(operand, Tensor) else type(operand).__name__
        raise TypeError(f"{name} must be a dense torch tensor, got {kind}")
    if operand.dtype not in SOLVABLE_DTYPES and not (allow_half and operand.dtype in HALF_DTYPES):
        halves = "float16, bfloat16, " if allow_half else ""
        raise TypeError(f"{name} must be {halves}float32, float64, complex64 or complex128, got {operand.dtype}")
    if operand.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")


def common_dtype(first_name: str, first: Tensor, second_name: str, second: Tensor) -> torch.dtype:
    """Real meets complex by promotion. Devices never mix, nor do precisions, except that under autocast half
    precision counts as single."""
    if first.device != second.device:
        raise ValueError(f"{first_name} is on {first.device} but {second_name} is on {second.device}")
    if _REAL_PART.get(first.dtype, first.dtype) != _REAL_PART.get(second.dtype, second.dtype):
        single = torch.float32, torch.complex64, *HALF_DTYPES
        if first.dtype in single and second.dtype in single and is_autocast(first.device):
            return torch.promote_types(accumulator_dtype(first.dtype), accumulator_dtype(second.dtype))
        raise TypeError(
            f"{first_name} is {first.dtype} but {second_name} is {second.dtype}: "
            "convert one of them to the other's precision with .to(dtype)"
        )
    return first.dtype if first.dtype.is_complex else second.dtype


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """tensor.to(dtype), without the microseconds that takes to find that there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


def check_square(shape: Sequence[int]) -> None:
    if shape[-2] != shape[-1]:
        raise ValueError(f"A must be square, got shape {tuple(shape)}")


def broadcast_batches(first: Sequence[int], second: Sequence[int], names: str) -> tuple[int, ...]:
    if not first and not second:
        return ()
    rank = max(len(first), len(second))
    pairs = list(zip(_padded(first, rank), _padded(second, rank), strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(f"the batch shapes of {names}, {tuple(first)} and {tuple(second)}, do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size == 1 or size == full for size, full in sizes)


def _padded(batch: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(batch)) + tuple(batch)


class Fold:
    """The map between the user's shapes in one call and the (systems, n, columns) that the primitives take.

    Batch dimensions along which the matrix varies become systems. Those along which it is broadcast become further
    columns, so the matrix is never copied, factored twice or given a batch of gradients.
    """

    def __init__(self, matrix_batch: Sequence[int], batch: Sequence[int], columns: int | None) -> None:
        """`batch` is the broadcast batch shape, and `columns` is None for vectors."""
        self.matrix_batch, self.batch, self.columns = tuple(matrix_batch), tuple(batch), columns
        if not batch:
            self.tasks = 1, 1 if columns is None else columns
            return
        rank, sizes = len(batch), _padded(matrix_batch, len(batch))
        own = [axis for axis in range(rank) if sizes[axis] != 1]
        shared = [axis for axis in range(rank) if sizes[axis] == 1]
        self._order = (*own, rank, *shared, rank + 1)
        self._own_shape = tuple(batch[axis] for axis in own)
        self._shared_shape = (*(batch[axis] for axis in shared), 1 if columns is None else columns)
        self.tasks = math.prod(self._own_shape), math.prod(self._shared_shape)

    def fitted(self, systems: int, columns: int) -> "Fold":
        """Under vmap there are more tasks than the user's shapes account for."""
        return self if (systems, columns) == self.tasks else Fold((systems,), (systems,), columns)

    def dense(self, b: Tensor) -> Tensor:
        if not self.batch:
            return b.reshape(1, b.shape[0], self.tasks[1])
        b = b.unsqueeze(-1) if self.columns is None else b
        b = b.expand(*self.batch, *b.shape[-2:])
        return b.permute(self._order).reshape(self.tasks[0], b.shape[-2], self.tasks[1])

    def unfold(self, x: Tensor) -> Tensor:
        n = x.shape[1]
        if not self.batch:
            return x.reshape(n) if self.columns is None else x.reshape(n, self.columns)
        x = x.reshape(*self._own_shape, n, *self._shared_shape)
        x = x.permute([self._order.index(axis) for axis in range(len(self._order))]).contiguous()
        return x.squeeze(-1) if self.columns is None else x

    def describe(self, system: int, column: int) -> str:
        """A task as the user would index it, such as "system 2, column 0". Empty if there is only b."""
        if not self.batch:
            return "" if self.columns is None else f"column {column}"
        own, shared = np.unravel_index(system, self._own_shape), np.unravel_index(column, self._shared_shape)
        folded: tuple[Any, ...] = *own, 0, *shared
        *member, _, column = (int(folded[self._order.index(axis)]) for axis in range(len(folded)))
        parts = [f"system {member[0] if len(member) == 1 else tuple(member)}"]
        return ", ".join(parts if self.columns is None else [*parts, f"column {column}"])


def fold_for(shape: Sequence[int], b: Tensor, *, has_columns: bool = False) -> Fold:
    """`has_columns` is for a part of a b that has them, though the part may look like a batch of vectors."""
    is_vector = not has_columns and (b.ndim == 1 or tuple(b.shape) == tuple(shape[:-1]))
    if b.shape[-1 if is_vector else -2] != shape[-2]:
        raise ValueError(f"b of shape {tuple(b.shape)} does not fit A of shape {tuple(shape)}")
    batch = broadcast_batches(shape[:-2], b.shape[: -1 if is_vector else -2], "A and b")
    return Fold(shape[:-2], batch, None if is_vector else b.shape[-1])


def folded_values(values: Tensor) -> Tensor:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
