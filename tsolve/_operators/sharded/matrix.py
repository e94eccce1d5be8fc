"""The public ShardedMatrix."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._sparse.matrix import SparseMatrix, as_sparse
from ..._sparse.operands import Fold, broadcast_batches, check_dense, common_dtype, converted, folded_values
from ..._sparse.products import product
from ..._torch.autocast import factors, upcast
from ..._torch.autograd import has_tangent
from ..._torch.capture import refuse_capture
from ..._torch.compile import eagerly
from ..._torch.internals import is_transforming
from ..ranks import Terms
from . import dtensors
from .group import Group
from .shard import Shard

NEEDS_THE_HOST = "the ranks of a ShardedMatrix check one another on the host"


def _derivatives_of(tensor: Tensor) -> str:
    """A rank that wanted other derivatives than the rest would miss their exchanges."""
    is_dual = not is_transforming() and has_tangent(tensor)
    return f"{tensor.requires_grad and torch.is_grad_enabled()}{' with a tangent' if is_dual else ''}"


class ShardedMatrix:
    """A square matrix, of which each rank of a group holds a block of rows. `solve`, `solve_ex`, `Solver` and `@` take
    it with that rank's rows of the dense operand, and return its rows of the result.

    Every call on it is collective, and so is `backward`. An error on one rank is raised on all.

    Args:
        local_rows: this rank's rows, as anything that `as_sparse` takes, of shape (*batch, rows here, n). Its rows
            count from 0 and its columns are those of the whole matrix. The blocks follow in the order of the ranks,
            and may have any heights that add up to n, even 0. It is converted once, here: when the values of a torch
            sparse tensor change, or for a second backward pass to it, make a new matrix or use `with_values`.
        group: by default all ranks. Gloo carries CPU tensors, and NCCL CUDA tensors.
    """

    __array_ufunc__ = None

    def __init__(self, local_rows: Any, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        if torch.compiler.is_compiling():
            eagerly(ShardedMatrix.__init__, self, local_rows, group)
            return
        ranks = Group(group, getattr(local_rows, "device", None))
        with ranks.together() as terms:
            A = as_sparse(local_rows)
            check_sendable(A, ranks)
            terms.update({"the number of columns": A.shape[-1], "the kind of device": A.device.type})
        heights, entries = ranks.listed([A.shape[-2], A.pattern.nnz]).T
        if heights.sum() != A.shape[-1]:
            rows = " + ".join(map(str, heights))
            raise ValueError(f"a ShardedMatrix must be square, but the ranks give {rows} rows of {A.shape[-1]} columns")
        self._shard = Shard.from_rows(A.pattern._structure, np.append(0, heights.cumsum()), ranks)
        self._values, self._all_entries = A.values, int(entries.sum())

    @property
    def values(self) -> Tensor:
        """This rank's, in the order given. Their gradient arrives in the same order."""
        return self._values

    @property
    def shape(self) -> torch.Size:
        """Of the whole matrix: (*batch, n, n)."""
        return torch.Size((*self._values.shape[:-1], self._shard.n, self._shard.n))

    @property
    def own_rows(self) -> slice:
        """Which rows of the whole matrix, and of every vector, this rank holds."""
        return slice(self._shard.first_row, self._shard.first_row + self._shard.height)

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def with_values(self, values: Tensor) -> "ShardedMatrix":
        """The same pattern, with its analysis and its plan of communication."""
        if torch.compiler.is_compiling():
            return eagerly(ShardedMatrix.with_values, self, values)
        refuse_capture(self.device, NEEDS_THE_HOST)
        with self._shard.ranks.together() as terms:
            terms["the call"] = "with_values"
            check_dense("values", values, allow_half=True)
            if values.shape[-1] != self._shard.entries:
                raise ValueError(f"values has shape {tuple(values.shape)}, but there are {self._shard.entries} entries")
            if values.device != self.device:
                raise ValueError(f"values is on {values.device} but the pattern is on {self.device}")
        return self._holding(values)

    def _holding(self, values: Tensor) -> "ShardedMatrix":
        other = object.__new__(ShardedMatrix)
        vars(other).update(vars(self), _values=values)
        return other

    def _upcast(self, *, always: bool = False) -> "ShardedMatrix":
        """Under autocast, or always, the matrix with half-precision values in float32."""
        values = upcast(self._values, always=always)
        return self if values is self._values else self._holding(values)

    def __matmul__(self, x: Tensor) -> Tensor:
        """By `torch.matmul`'s rules, for this rank's rows of a dense x or a DTensor that is sharded by rows."""
        if torch.compiler.is_compiling():
            return eagerly(ShardedMatrix.__matmul__, self, x)
        refuse_capture(self.device, NEEDS_THE_HOST)
        with self._shard.ranks.together() as terms:
            axis, batch = -1 if getattr(x, "ndim", 1) == 1 else -2, self._values.shape[:-1]
            values, local = factors(self._values, self._own_rows_of("the dense operand", x, axis, allow_half=True))
            dtype = common_dtype("the matrix", values, "the dense operand", local)
            columns = None if axis == -1 else local.shape[-1]
            fold = Fold(batch, broadcast_batches(batch, local.shape[:-2], "the operands"), columns)
            terms.update(self._terms("a product", "the dense operand", local, fold))
        y = product(self._shard, folded_values(converted(values, dtype)), fold.dense(converted(local, dtype)))
        return self._like(x, fold.unfold(y), fold)

    def _own_rows_of(self, name: str, operand: Any, axis: int, *, allow_half: bool = False) -> Tensor:
        check_dense(name, operand, allow_half=allow_half)
        if operand.ndim < -axis:
            raise ValueError(f"{name} of shape {tuple(operand.shape)} has too few dimensions")
        if dtensors.is_dtensor(operand):
            return dtensors.own_rows(name, operand, self._shard, axis)
        if operand.shape[axis] != self._shard.height:
            shape, rows = tuple(operand.shape), self._shard.height
            raise ValueError(f"{name} of shape {shape} does not fit the {rows} rows of A that this rank holds")
        return operand

    def _axis_of_side(self, b: Any) -> int:
        """Where its rows are, by `torch.linalg.solve`'s rule for the whole of b. A rank whose block could be either
        columns or a batch of vectors follows the others."""
        with self._shard.ranks.together() as terms:
            terms["the call"] = "reading b"
            check_dense("b", b)
        rows = self._shard.n if dtensors.is_dtensor(b) else self._shard.height
        has_columns = b.ndim > 1 and b.shape != (*self._values.shape[:-1], rows)
        elsewhere = self._shard.ranks.anywhere(has_columns)
        return -2 if has_columns or (elsewhere and b.ndim > 1 and b.shape[-2] == rows) else -1

    def _like(self, operand: Tensor, result: Tensor, fold: Fold) -> Tensor:
        if not dtensors.is_dtensor(operand):
            return result
        return dtensors.like(operand, result, self._shard, -1 if fold.columns is None else -2)

    def _terms(self, call: str, name: str, operand: Tensor, fold: Fold) -> Terms:
        return {
            "the call": call,
            "the matrix": f"{tuple(self.shape)} with {self._all_entries} entries",
            "the dtype of the values": self.dtype,
            "requires_grad of the values": _derivatives_of(self._values),
            f"the dtype of {name}": operand.dtype,
            f"requires_grad of {name}": _derivatives_of(operand),
            "the batch shape": fold.batch,
            "the number of columns": fold.columns,
        }

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ShardedMatrix belongs to running processes: save each rank's local_rows, or its values")

    def __repr__(self) -> str:
        shard, rows = self._shard, self.own_rows
        part = f"rank={shard.ranks.rank}/{shard.ranks.size}, rows={rows.start}:{rows.stop}, nnz={shard.entries}"
        kind = f"halo={len(shard.halo.ghosts)}, dtype={self.dtype}, device='{self.device}'"
        return f"ShardedMatrix(shape={tuple(self.shape)}, {part}, {kind})"


def check_sendable(A: SparseMatrix, ranks: Group) -> None:
    if A.pattern._batch:
        raise ValueError("the members of a sharded batch must share one pattern")
    ranks.check_carries(A.device)
