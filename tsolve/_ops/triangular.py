"""The public triangular solve."""

from typing import Any

import torch
from torch import Tensor

from .._operators.matrix_free import LinearOperator
from .._solvers.external.triangular import LibrarySubstitution
from .._solvers.options import Options
from .._solvers.request import RAISE
from .._solvers.triangular import Substitution
from .._sparse.backends import NATIVE, check_name
from .._sparse.matrix import square_matrix
from .._sparse.pattern import Pattern
from .solve import context_for, solve_in


def solve_triangular(A: Any, b: Any, *, upper: bool, unitriangular: bool = False, backend: str = "torch") -> Tensor:
    """The x with T x = b, where T is one triangle of A. Differentiable in A and b to any order.

    Entries outside the triangle are ignored, and their gradient is zero. For the transposed or the adjoint system,
    pass `A.mT` or `A.mH` and the other value of `upper`.

    Args:
        A: a square matrix or a batch of them, as anything that `as_sparse` takes.
        b: of shape (n,), (n, k), (*batch, n) or (*batch, n, k), as in `solve`.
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
    # With the other entries at zero, the derivative rules of a solve on the whole pattern are those of the triangle.
    values = _zero_outside(A.pattern, A.values, upper, unitriangular)
    A = A if values is A.values else A.with_values(values)
    solver = Substitution if backend == NATIVE else LibrarySubstitution
    return solve_in(A, context_for(A, solver, Options(backend=backend), upper, unitriangular), b, None, RAISE)[0]


def _zero_outside(pattern: Pattern, values: Tensor, upper: bool, unit: bool) -> Tensor:
    if torch.compiler.is_compiling():
        above = pattern.cols - pattern.rows
        return values.where((above if upper else -above) >= int(unit), 0)
    inside = pattern._structure.by_rows.inside_triangle(upper=upper, unit=unit)
    return values if inside is None else values.where(inside, 0)
