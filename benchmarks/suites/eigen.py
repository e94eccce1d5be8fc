"""The lowest eigenpairs of Poisson's matrix, beside SciPy's shift-invert.

Both factor anew in each call, and work to 1e-8. SciPy runs on the host, with SuperLU in its symmetric mode. The error
is the largest of ‖Ax − λx‖ / λ.
"""

from functools import partial

import scipy.sparse.linalg
import torch
from torch import Tensor

import tsolve

from ..harness import Bench, Work

SIDE, RTOL = 512, 1e-8


def _ours(A: tsolve.SparseMatrix, k: int) -> Work:
    return lambda: tsolve.eigsh(A, k).eigenvectors


def _scipy(A: tsolve.SparseMatrix, k: int) -> Work:
    matrix = A.to_scipy().tocsc()

    def work() -> Tensor:
        factors = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        inverse = scipy.sparse.linalg.LinearOperator(matrix.shape, factors.solve, dtype=matrix.dtype)
        return torch.from_numpy(scipy.sparse.linalg.eigsh(matrix, k, sigma=0, OPinv=inverse, tol=RTOL)[1])

    return work


def _error(A: tsolve.SparseMatrix, X: Tensor) -> float:
    X = X.to(A.device)
    values = (X * (AX := A @ X)).sum(0)
    return float(((AX - X * values).norm(dim=0) / values).max())


def run(bench: Bench) -> None:
    A = tsolve.gallery.poisson((SIDE, SIDE), dtype=torch.float64, device=bench.device)
    for k in (10, 128):
        entrants = {"tsolve": partial(_ours, A, k), "SciPy": partial(_scipy, A, k)}
        bench.race(f"{k} pairs on {SIDE}²", entrants, error=partial(_error, A))
