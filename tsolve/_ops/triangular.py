"""The public triangular solve."""

from typing import Any

import torch
from torch import Tensor

from .._operators.linear_operator import LinearOperator
from .._solvers.triangular import Substitution
from .._sparse.backends import check_name
from .._sparse.operands import check_dense, common_dtype, converted
from .._sparse.pattern import Pattern
from .._sparse.sides import fold_for, folded_values, square_matrix, stacked, unstacked
from .._torch.internals import is_transforming
from . import solve_rule as primitive


def solve_triangular(A: Any, b: Tensor, *, upper: bool, unitriangular: bool = False, backend: str = "torch") -> Tensor:
    """The x with T x = b, where T is one triangle of A. Differentiable in A and b to any order.

    Entries outside the triangle are ignored, and their gradient is zero. For the transposed or the adjoint system,
    pass `A.mT` or `A.mH` and the other value of `upper`.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes.
        b: of shape (n,), (n, k), (*batch, n) or (*batch, n, k), read as `torch.linalg.solve` reads it.
        upper: whether T is the upper triangle or the lower.
        unitriangular: whether T has ones on its diagonal, whatever A has there.
        backend: "torch", "cupy" or "scipy".

    Raises:
        SolveError: if a diagonal entry is zero or missing, or T, b or x is not finite, here or in the backward pass.
    """
    check_name(backend)
    for name, flag in (("upper", upper), ("unitriangular", unitriangular)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if isinstance(A, LinearOperator):
        raise TypeError("a triangular solve needs the matrix's entries, and a LinearOperator has none")
    A = square_matrix(A)
    check_dense("b", b)
    fold, dtype, pattern = fold_for(A.shape, b), common_dtype("A", A.values, "b", b), A.pattern
    # With the other entries at zero, the derivative rules of a solve on the whole pattern are those of the triangle.
    values, b = _zero_outside(pattern, converted(A.values, dtype), upper, unitriangular), converted(b, dtype)
    is_traced = torch.compiler.is_compiling()
    # For one system, the views that folding takes would cost a GPU's host as much as the solve does.
    is_folded = bool(fold.batch) or is_traced or is_transforming()
    if is_folded:
        values, b = folded_values(values), fold.dense(b)
        b = stacked(b, values, pattern._count) if pattern._batch else b

    if is_traced:
        from . import traced_solve as _traced_solve

        shapes = fold.matrix_batch, fold.batch, fold.columns
        x = _traced_solve.substitute(pattern._description, shapes, upper, unitriangular, backend, b, values)
    else:
        substitution = Substitution(pattern._structure, fold, upper=upper, unit=unitriangular, backend=backend)
        x, _ = primitive.solve(substitution, b, None, (values,))
    return fold.unfold(unstacked(x, fold, A.shape[-1]) if pattern._batch else x) if is_folded else x


def _zero_outside(pattern: Pattern, values: Tensor, upper: bool, unit: bool) -> Tensor:
    if torch.compiler.is_compiling():
        above = pattern.cols - pattern.rows
        return values.where((above if upper else -above) >= int(unit), 0)
    inside = pattern._structure.by_rows.inside_triangle(upper=upper, unit=unit)
    return values if inside is None else values.where(inside, 0)
