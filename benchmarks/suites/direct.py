"""A factorisation and one solve beside SuperLU and CHOLMOD, logdet and cholesky, and the gain from threads.

CHOLMOD needs scikit-sparse 0.5 or later. tsolve's times include its checks of the matrix and of the residual.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import splu
from torch import Tensor

import tsolve
from tsolve import SparseMatrix

from .. import field
from ..harness import Bench, Pass, Work
from ..problems import from_files
from ..solvers import SYMMETRIC_SUPERLU
from .field import ours

GRIDS = {"a 512² grid": (512, 512), "a 40³ grid": (40, 40, 40)}


def on_grid(shape: tuple[int, ...], device: str) -> SparseMatrix:
    return tsolve.gallery.poisson(shape, torch.randn(shape, dtype=torch.float64, device=device).exp())


def solves(bench: Bench, name: str, A: SparseMatrix) -> None:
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

    entrants = {
        "tsolve, known pattern": lambda: lambda: tsolve.solve(A, b, method="direct"),
        "tsolve, first call on a pattern": lambda: first_call,
        "CHOLMOD, known pattern": lambda: cholmod(known=True),
        "CHOLMOD, first call on a pattern": lambda: cholmod(known=False),
        "SuperLU, symmetric mode": lambda: lambda: solved(splu(matrix, **SYMMETRIC_SUPERLU)),
    }
    bench.race(f"a direct solve on {name}", entrants)


def log_determinants(bench: Bench, name: str, A: SparseMatrix) -> None:
    logdet = partial(tsolve.logdet, A.with_values(A.values.detach().requires_grad_()))
    bench.race(f"logdet of {name}", {"tsolve": lambda: Pass(logdet, Tensor.backward)})


def cholesky_factors(bench: Bench, name: str, A: SparseMatrix) -> None:
    A = A.with_values(A.values.detach().requires_grad_())
    work = Pass(lambda: tsolve.cholesky(A)[0].values.sum(), Tensor.backward)
    bench.race(f"cholesky of {name}", {"tsolve": lambda: work})


def many_columns(bench: Bench) -> None:
    A = on_grid((70, 70), bench.device)
    b = torch.randn(4900, 1000, dtype=A.dtype, device=A.device)
    entrants = {
        f'tsolve, "{name}"': lambda name=name: partial(tsolve.solve, A, b, method=name) for name in ("auto", "direct")
    }
    bench.race("1,000 columns on a 70² grid", entrants)


def thread_scaling(bench: Bench, name: str) -> None:
    if not bench.wants(case := f"threads on {name}"):
        return
    system, most = field.SYSTEMS[name](np.random.default_rng(0), 0.25), torch.get_num_threads()
    for threads in sorted({1, most}):
        torch.set_num_threads(threads)
        bench.race(f"{threads} {case}", {"tsolve": partial(ours, system, "cpu", method="direct")})


def is_positive_definite(A: SparseMatrix) -> bool:
    try:
        tsolve.cholesky(A)
    except (tsolve.SolveError, ValueError):
        return False
    return True


def run(bench: Bench) -> None:
    for name, grid in GRIDS.items():
        solves(bench, name, A := on_grid(grid, bench.device))
        log_determinants(bench, name, A)
        cholesky_factors(bench, name, A)
    many_columns(bench)
    if bench.wants("logdet of plate"):
        plate = field.plate(np.random.default_rng(0), 1).member(0)
        log_determinants(bench, "plate", tsolve.as_sparse(plate).to(bench.device))
    for name in ("plate", "simp3d") if bench.device == "cpu" else ():
        thread_scaling(bench, name)
    for name, A in from_files(bench.folder, bench.device):
        if is_positive_definite(A):
            solves(bench, name, A)
