"""Gradients across the border with torch's sparse tensors, in memory proportional to the entries."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._sparse.indices.notations import expand_blocks
from .._sparse.indices.structure import Structure
from .._torch.internals import coo_indices, coo_values


def compressed_indices(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        return matrix.crow_indices(), matrix.col_indices()
    return matrix.ccol_indices(), matrix.row_indices()


def _refilled(matrix: Tensor, values: Tensor) -> Tensor:
    """A sparse tensor with the same indices, layout and index dtype."""
    if matrix.layout == torch.sparse_coo:
        stacked, coalesced = coo_indices(matrix), matrix.is_coalesced()
        return torch.sparse_coo_tensor(stacked, values, matrix.shape, is_coalesced=coalesced, check_invariants=False)
    indices = compressed_indices(matrix)
    return torch.sparse_compressed_tensor(*indices, values, matrix.shape, layout=matrix.layout, check_invariants=False)


class StoredValues(torch.autograd.Function):
    """A copy of a sparse tensor's values. A view would not do: editing the tensor that they came from does not
    change the sparse tensor's version, so autograd would not notice."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, structure: Structure) -> Tensor:
        ctx.save_for_backward(matrix)
        ctx.structure, ctx.is_leaf = structure, matrix.is_leaf
        return _values(matrix).clone()

    @staticmethod
    def backward(ctx: Any, values_bar: Tensor) -> tuple[Tensor, None]:
        (matrix,) = ctx.saved_tensors
        if torch.is_grad_enabled() and not ctx.is_leaf:
            warnings.warn(
                "second derivatives through torch's sparse tensor constructors can be silently wrong. "
                "Build the matrix with tsolve.SparseMatrix, whose values are a dense tensor.",
                RuntimeWarning,
                stacklevel=1,
            )
        if matrix.layout == torch.sparse_coo and not matrix.is_coalesced():
            # The gradient is a matrix too, in which duplicates would add up. Keep one copy of each.
            _, order, runs = ctx.structure.by_rows.sorting
            if runs is not None:
                first_copies = order[runs[:-1]].long()
                values_bar = torch.zeros_like(values_bar).index_copy(0, first_copies, values_bar[first_copies])
        values_bar = values_bar.resolve_conj().contiguous()
        if torch.is_grad_enabled():
            return Refill.apply(values_bar, matrix.detach()), None
        return _refilled(matrix, values_bar), None


class Refill(torch.autograd.Function):
    """Put values into the indices of a sparse tensor. torch's own constructors make the gradient dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, template: Tensor) -> Tensor:
        ctx.template = template
        return _refilled(template, values.detach().resolve_conj())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sample.apply(gradient, ctx.template), None


class _Sample(torch.autograd.Function):
    """A matrix of any layout at the entries of a sparse tensor. The transpose of `Refill`."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, template: Tensor) -> Tensor:
        ctx.template, ctx.layout = template, matrix.layout
        positions = _positions(template)
        if matrix.layout == torch.strided:
            return matrix[tuple(positions)].reshape(_values(template).shape)
        wanted, present = _flattened(positions, matrix.shape), _flattened(_positions(matrix), matrix.shape)
        places, slots = torch.cat((wanted, present)).unique(return_inverse=True)
        sums = _values(matrix).new_zeros(len(places))
        sums.index_put_((slots[len(wanted) :],), _values(matrix).flatten(), accumulate=True)
        return sums[slots[: len(wanted)]].reshape(_values(template).shape)

    @staticmethod
    def backward(ctx: Any, values_bar: Tensor) -> tuple[Tensor, None]:
        gradient = Refill.apply(values_bar.contiguous(), ctx.template)
        return gradient.to_dense() if ctx.layout == torch.strided else gradient, None


def _values(matrix: Tensor) -> Tensor:
    return coo_values(matrix) if matrix.layout == torch.sparse_coo else matrix.values()


def _flattened(positions: Tensor, shape: torch.Size) -> Tensor:
    flat = torch.zeros_like(positions[0])
    for indices, size in zip(positions, shape, strict=True):
        flat = flat * size + indices
    return flat


def _positions(matrix: Tensor) -> Tensor:
    """The (dimensions, entries) index of each stored value, in the order of storage."""
    if matrix.layout == torch.sparse_coo:
        return coo_indices(matrix)
    starts, others = compressed_indices(matrix)
    members = torch.ones_like(others, dtype=torch.bool).nonzero().mT[:-1]
    lines = torch.repeat_interleave(starts.diff().flatten().long()) % (starts.shape[-1] - 1)
    by_rows = matrix.layout in (torch.sparse_csr, torch.sparse_bsr)
    rows, cols = (lines, others.flatten()) if by_rows else (others.flatten(), lines)
    block = matrix.values().shape[others.ndim :]
    if block:
        rows, cols = expand_blocks(rows, cols, block)
        members = members.repeat_interleave(block.numel(), 1)
    return torch.cat((members, torch.stack((rows, cols))))
