"""A factorisation and one solve with positive definite matrices, beside SuperLU and CHOLMOD, and logdet's cost.

python -m benchmarks.direct --device cpu [--parts grids logdet] [--matrices FOLDER]

CHOLMOD needs scikit-sparse 0.5 or later. tsolve's times include its checks of the matrix and of the residual.
"""

from typing import Any

import torch
from scipy.sparse.linalg import splu
from torch import Tensor

import tsolve
from tsolve import SparseMatrix

from .harness import Work, race, start
from .problems import from_files

GRIDS = {"a 512² grid": (512, 512), "a 40³ grid": (40, 40, 40)}


def on_grid(shape: tuple[int, ...], device: str) -> SparseMatrix:
    return tsolve.gallery.poisson(shape, torch.randn(shape, dtype=torch.float64, device=device).exp())


def solves(name: str, A: SparseMatrix, rounds: int) -> None:
    b = A @ torch.randn(A.shape[0], dtype=A.dtype, device=A.device)
    matrix, on_host = A.to_scipy("csc"), b.cpu().numpy()

    def solved(factors: Any) -> Tensor:
        return torch.from_numpy(factors.solve(on_host)).to(A.device)

    def first_call() -> Tensor:
        fresh = SparseMatrix(tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.shape), A.values)
        return tsolve.solve(fresh, b, method="direct")

    def cholmod(*, known: bool) -> Work:
        from sksparse.cholmod import CholeskyFactor

        # scikit-sparse takes a factor's supernodes apart once it is made, and refactoring that is many times slower.
        analysis = CholeskyFactor(matrix)

        def work() -> Tensor:
            factors = analysis.copy() if known else CholeskyFactor(matrix)
            factors.factorize(matrix)
            return solved(factors)

        return work

    symmetric = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    entrants = {
        "tsolve, known pattern": lambda: lambda: tsolve.solve(A, b, method="direct"),
        "tsolve, first call on a pattern": lambda: first_call,
        "CHOLMOD, known pattern": lambda: cholmod(known=True),
        "CHOLMOD, first call on a pattern": lambda: cholmod(known=False),
        "SuperLU, symmetric mode": lambda: lambda: solved(splu(matrix, **symmetric)),
    }
    race(f"{name}, {A.shape[0]:,} unknowns", entrants, rounds)


def log_determinants(name: str, A: SparseMatrix) -> None:
    def with_gradient() -> Tensor:
        result = tsolve.logdet(A.with_values(A.values.detach().requires_grad_()))
        result.backward()
        return result

    race(f"logdet of {name}", {"value": lambda: lambda: tsolve.logdet(A), "and gradient": lambda: with_gradient}, 3)


def is_positive_definite(A: SparseMatrix) -> bool:
    try:
        return A.shape[0] == A.shape[1] and bool(tsolve.logdet(A).isfinite())
    except tsolve.SolveError:
        return False


if __name__ == "__main__":
    args = start(__doc__, ["grids", "logdet"])
    torch.manual_seed(0)
    for title, grid in GRIDS.items():
        if "grids" in args.parts:
            solves(title, on_grid(grid, args.device), rounds=2)
        if "logdet" in args.parts:
            log_determinants(title, on_grid(grid, args.device))
    for title, given in from_files(args.matrices, args.device):
        if is_positive_definite(given):
            solves(title, given, rounds=3)
