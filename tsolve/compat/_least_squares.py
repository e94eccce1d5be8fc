"""A user's `lstsq` and `transpose_lstsq`, as one callable method for a square system.

With T the tall one of A and Aᴴ, and γ its largest entry, that system is

    γ r + T x = f,    Tᴴ r = g.

Least squares is g = 0, and the shortest solution of a wide system is f = 0. So `tsolve.solve` checks the user's
results and differentiates them.
"""

from typing import Any

import torch
from torch import Tensor

import tsolve

from ._callables import Method, solve_with


def lstsq_with(A: Any, B: Tensor, forward: Method, adjoint: Method) -> Tensor:
    """`forward` solves with A and `adjoint` with Aᴴ, each in the sense of least squares."""
    matrix = tsolve.as_sparse(A)
    if len(matrix.shape) != 2 or B.ndim not in (1, 2) or len(B) != matrix.shape[0]:
        shapes = f"A is {tuple(matrix.shape)} and B is {tuple(B.shape)}"
        raise ValueError(f"a lstsq of your own takes an (m, n) A and an (m,) or (m, k) B, but {shapes}")
    is_wide = matrix.shape[0] < matrix.shape[1]
    tall, fit, shortest = (matrix.mH, adjoint, forward) if is_wide else (matrix, forward, adjoint)
    height, width = tall.shape
    fixed = tall.with_values(tall.values.detach().to(torch.result_type(tall.values, B)))
    gamma = (float(fixed.values.abs().max()) if fixed.pattern.nnz else 0) or 1.0

    def method(_: tsolve.SparseMatrix, side: Tensor) -> Tensor:
        f, g = side.split((height, width))
        z = shortest(fixed.mH, g) if g.any() else 0
        x = fit(fixed, f - gamma * z)
        return torch.cat(((f - fixed @ x) / gamma, x))

    zeros = B.new_zeros(matrix.shape[1], *B.shape[1:])
    solution = solve_with(_augmented(tall, gamma), torch.cat((zeros, B) if is_wide else (B, zeros)), method)
    return solution[:height] if is_wide else solution[height:]


def _augmented(tall: "tsolve.SparseMatrix", gamma: float) -> "tsolve.SparseMatrix":
    (height, width), values = tall.shape, tall.values
    diagonal = torch.arange(height, device=tall.device)
    rows = tall.pattern.rows
    cols = tall.pattern.cols.long() + height
    return tsolve.SparseMatrix.from_coo(
        torch.cat((diagonal, rows, cols)),
        torch.cat((diagonal, cols, rows)),
        torch.cat((values.new_full((height,), gamma), values, values.conj())),
        (height + width, height + width),
    )
