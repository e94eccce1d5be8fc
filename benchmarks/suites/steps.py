"""The time of one step on a matrix-free operator, and of one step of LSMR, from whole calls with a fixed number."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
import torch
from torch import Tensor

import tsolve

from ..harness import Bench, Work
from ..problems import laplacian


def five_point(u: Any, side: int, pad: Callable[[Any], Any]) -> Any:
    """The Laplacian on a square grid, for the arrays of any library. `pad` puts a rim of zeros around the grid."""
    u = pad(u.reshape(side, side))
    return (4 * u[1:-1, 1:-1] - u[:-2, 1:-1] - u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]).reshape(-1)


def _matrix_free(bench: Bench, case: str, side: int, steps: int) -> None:
    b = torch.randn(side**2, dtype=torch.float64).to(bench.device)

    def matvec(x: Tensor) -> Tensor:
        return five_point(x, side, lambda u: torch.nn.functional.pad(u, (1, 1, 1, 1)))

    def refuses_capture(x: Tensor) -> Tensor:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this function is to be called at every step")
        return matvec(x)

    def by_tsolve(function: Callable[[Tensor], Tensor]) -> Work:
        A = tsolve.LinearOperator(function, (side**2, side**2), hermitian=True)
        return lambda: tsolve.solve(A, b, method="cg", rtol=0, max_iterations=steps)

    def products() -> Tensor:
        for _ in range(steps):
            matvec(b)
        return torch.zeros_like(b)

    def by_jax() -> Work:
        import jax

        jax.config.update("jax_enable_x64", True)

        def product(x: Any) -> Any:
            return five_point(x, side, lambda u: jax.numpy.pad(u, 1))

        solve = jax.jit(lambda b: jax.scipy.sparse.linalg.cg(product, b, tol=0, maxiter=steps)[0])
        return lambda: torch.from_dlpack(solve(jax.dlpack.from_dlpack(b)).block_until_ready())

    entrants = {
        "tsolve": lambda: by_tsolve(matvec),
        **({"tsolve, not replayed": lambda: by_tsolve(refuses_capture)} if b.is_cuda else {}),
        "its matvec alone": lambda: products,
        "JAX under jit": by_jax,
    }
    bench.race(case, entrants, divided_by=steps)


def _lsmr(bench: Bench, case: str, steps: int) -> None:
    square = laplacian("wide", torch.float64, "cpu").matrix().to_scipy()
    matrix = sp.vstack((square, sp.eye_array(square.shape[1]))).tocsr()
    A, b = tsolve.as_sparse(matrix).to(bench.device), np.random.default_rng(0).standard_normal(matrix.shape[0])
    side = torch.from_numpy(b).to(bench.device)

    def by_scipy() -> Tensor:
        x = scipy.sparse.linalg.lsmr(matrix, b, atol=0, btol=0, conlim=0, maxiter=steps)[0]
        return torch.from_numpy(x).to(bench.device)

    def by_cupy() -> Work:
        import cupy
        import cupyx.scipy.sparse.linalg

        operands = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(b)
        solve = partial(cupyx.scipy.sparse.linalg.lsmr, *operands, atol=0, btol=0, conlim=0, maxiter=steps)
        return lambda: torch.from_dlpack(solve()[0])

    peer = {"CuPy": by_cupy} if side.is_cuda else {"SciPy": lambda: by_scipy}
    entrants = {"tsolve": lambda: lambda: tsolve.lstsq(A, side, rtol=0, max_iterations=steps), **peer}
    bench.race(case, entrants, divided_by=steps)


def run(bench: Bench) -> None:
    """The longer runs show a step with less of the call's fixed cost in it."""
    for side, steps in (64, 200), (256, 200), (256, 1000):
        if bench.wants(case := f"one of {steps:,} matrix-free steps of cg on {side**2:,} unknowns"):
            _matrix_free(bench, case, side, steps)
    for steps in 100, 1000:
        if bench.wants(case := f"one of {steps:,} steps of lsmr on wide above the identity"):
            _lsmr(bench, case, steps)
