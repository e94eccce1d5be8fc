"""torchsparsegradutils 0.2.7's functions on tsolve, so that a program moves over by changing its imports.

The signatures are that library's. Gradients are those of the true Aᴴ, a solve that falls short returns its result with
a RuntimeWarning, and an option that cannot take effect raises ValueError. docs/migrating.md lists the differences.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tsolve

from .._ops.lstsq import lstsq_or_warn
from ._callables import Method, either_way, solution_like, solve_with, transposed
from ._krylov import (
    BICGSTABSettings,
    CGInfo,
    LinearCGSettings,
    MINRESSettings,
    bicgstab,
    linear_cg,
    minres,
    tolerances_in,
)
from ._least_squares import lstsq_with
from ._lenient import as_one_pass, solve_or_warn
from ._libraries import sparse_solve_c4t, sparse_solve_j4t

__all__ = [
    "BICGSTABSettings",
    "CGInfo",
    "LinearCGSettings",
    "MINRESSettings",
    "bicgstab",
    "linear_cg",
    "minres",
    "sparse_block_diag",
    "sparse_block_diag_split",
    "sparse_generic_lstsq",
    "sparse_generic_solve",
    "sparse_mm",
    "sparse_solve_c4t",
    "sparse_solve_j4t",
    "sparse_triangular_solve",
]

# Stored files then name the public place, which stays when private modules move.
for _public in (BICGSTABSettings, CGInfo, LinearCGSettings, MINRESSettings):
    _public.__module__ = __name__
for _function in (bicgstab, linear_cg, minres, sparse_solve_c4t, sparse_solve_j4t):
    _function.__module__ = __name__

_LAYOUTS = torch.sparse_coo, torch.sparse_csr
_BUILT_IN = linear_cg, bicgstab, minres


def __dir__() -> list[str]:
    """Without what this module only imports."""
    return __all__


def sparse_mm(A: Tensor, B: Tensor) -> Tensor:
    """A @ B for a sparse A and a dense B, or for a batch of each. A's gradient is on its entries only."""
    return tsolve.as_sparse(A) @ B


def sparse_triangular_solve(
    A: Tensor, B: Tensor, upper: bool = True, unitriangular: bool = False, transpose: bool = False
) -> Tensor:
    """Solve A X = B, or Aᵀ X = B with `transpose`. Either way, `upper` describes A.

    Raises:
        SolveError: if a diagonal entry is zero or missing, or the result is not finite.
    """
    matrix = tsolve.as_sparse(A)
    if transpose:
        matrix, upper = matrix.mT, not upper
    return tsolve.solve_triangular(matrix, B, upper=upper, unitriangular=unitriangular)


def sparse_generic_solve(
    A: Tensor,
    B: Tensor,
    solve: Callable[..., Tensor] | None = None,
    transpose_solve: Callable[..., Tensor] | None = None,
    **kwargs: Any,
) -> Tensor:
    """Solve A X = B, with B of shape (n,) or (n, k).

    Args:
        solve: `linear_cg`, `bicgstab`, `minres`, or any solve(A, b, **kwargs) on torch's sparse tensors. By default
            it is `transpose_solve`. With neither, it is `minres` if there are kwargs, and otherwise tsolve's choice.
        transpose_solve: transpose_solve(A, g, **kwargs) gets A itself and solves Aᵀ y = g. Without one, or if it is
            `solve` again, `solve` gets Aᴴ in the backward pass.
        kwargs: passed to both.
    """
    solver = solve or transpose_solve
    if solver is None:
        return minres(A, B, **kwargs) if kwargs else solve_or_warn(A, B).x
    if solver in _BUILT_IN and transpose_solve in (None, solver):
        return solver(A, B, **kwargs)
    layout = _layout_of(A)

    def method(function: Callable[..., Tensor]) -> Method:
        function = as_one_pass(function) if function in _BUILT_IN else function
        return lambda M, b: solution_like(b, function(M.to_torch(layout), b, **kwargs))

    if solve is None:
        return solve_with(A, B, either_way(method(solver)))
    if transpose_solve is None or transpose_solve == solve:
        return solve_with(A, B, method(solve))
    tolerances = tolerances_in(kwargs) if solve in _BUILT_IN or transpose_solve in _BUILT_IN else {}
    return solve_with(A, B, method(solve), either_way(transposed(method(transpose_solve))), **tolerances)


def sparse_generic_lstsq(
    A: Tensor,
    B: Tensor,
    lstsq: Callable[[Tensor, Tensor], Tensor] | None = None,
    transpose_lstsq: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """The X that minimises ‖A X − B‖, with B of shape (m,) or (m, k). For a wide A, the shortest such X.

    Args:
        lstsq: lstsq(A, b) on torch's sparse tensors. By default it is `tsolve.lstsq`.
        transpose_lstsq: transpose_lstsq(A, g) gets A itself and does the same for Aᵀ y = g, with the same default.
    """
    if lstsq is None and transpose_lstsq is None:
        return lstsq_or_warn(A, B)
    layout = _layout_of(A)

    def method(function: Callable[[Tensor, Tensor], Tensor], axis: int) -> Method:
        return lambda M, b: solution_like(b.new_empty(M.shape[axis], *b.shape[1:]), function(M.to_torch(layout), b))

    forward = lstsq_or_warn if lstsq is None else method(lstsq, 1)
    adjoint = lstsq_or_warn if transpose_lstsq is None else transposed(method(transpose_lstsq, 0))
    return lstsq_with(A, B, forward, adjoint)


def sparse_block_diag(*sparse_tensors: Tensor) -> Tensor:
    """The matrices along the diagonal of one, in the layout that they share. Differentiable."""
    if len({_layout_of(block) for block in sparse_tensors}) > 1:
        raise ValueError("the blocks must be all COO or all CSR")
    whole = tsolve.block_diag(*sparse_tensors).to_torch(sparse_tensors[0].layout)
    # tsolve holds integer and boolean matrices as float64.
    return whole.to(functools.reduce(torch.promote_types, (block.dtype for block in sparse_tensors)))


def sparse_block_diag_split(sparse_block_diag_tensor: Tensor, *shapes: tuple[int, int]) -> tuple[Tensor, ...]:
    """The diagonal blocks of these shapes, in the matrix's layout. Entries outside them are dropped. Differentiable."""
    layout, dtype = _layout_of(sparse_block_diag_tensor), sparse_block_diag_tensor.dtype
    whole = tsolve.as_sparse(sparse_block_diag_tensor).coalesce()
    if any(len(shape) != 2 for shape in shapes) or tuple(map(sum, zip(*shapes, strict=True))) != whole.shape:
        raise ValueError(f"blocks of shapes {shapes} do not add up to a matrix of shape {tuple(whole.shape)}")
    tops, lefts = ([0, *itertools.accumulate(sizes)] for sizes in zip(*shapes, strict=True))
    entries = whole.pattern.rows, whole.pattern.cols, whole.values
    counts = torch.searchsorted(entries[0], entries[0].new_tensor(tops)).diff().tolist()
    parts = zip(*(tensor.split(counts) for tensor in entries), strict=True)

    blocks = []
    for shape, top, left, (rows, cols, values) in zip(shapes, tops, lefts, parts, strict=False):
        inside = (left <= cols) & (cols < left + shape[1])
        block = tsolve.SparseMatrix(tsolve.Pattern(rows[inside] - top, cols[inside] - left, shape), values[inside])
        blocks.append(block.to_torch(layout).to(dtype))
    return tuple(blocks)


def _layout_of(A: Tensor) -> torch.layout:
    if not isinstance(A, Tensor) or A.layout not in _LAYOUTS:
        raise TypeError(f"expected a torch COO or CSR tensor, got {getattr(A, 'layout', type(A).__name__)}")
    return A.layout
