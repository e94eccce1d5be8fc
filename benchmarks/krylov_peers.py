"""Other libraries' Krylov solvers, unpreconditioned and set to take a fixed number of steps.

Each function converts the problem to its library's format, outside the timing, and returns the call to time.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .problems import Problem

Solve = Callable[[], Tensor]

UNREACHABLE = 1e-30
RESTART = 30


def _cycles(method: str, steps: int, **options: object) -> dict[str, object]:
    """SciPy and JAX count GMRES in cycles."""
    return {"restart": RESTART, "maxiter": steps // RESTART, **options} if method == "gmres" else {"maxiter": steps}


def scipy(problem: Problem, method: str, steps: int) -> Solve:
    from scipy.sparse import csr_array, linalg

    A = csr_array((problem.values.numpy(), problem.cols.numpy(), problem.crow.numpy()), shape=problem.shape)
    solver = partial(getattr(linalg, method), rtol=UNREACHABLE, **_cycles(method, steps))
    return lambda: torch.from_numpy(solver(A, problem.b.numpy())[0])


def cupy(problem: Problem, method: str, steps: int) -> Solve:
    from cupy import from_dlpack
    from cupyx.scipy.sparse import csr_matrix, linalg

    A = csr_matrix(tuple(map(from_dlpack, (problem.values, problem.cols, problem.crow))), problem.shape)
    b, options = from_dlpack(problem.b), {"tol" if method == "minres" else "rtol": UNREACHABLE}
    options |= {"restart": RESTART} if method == "gmres" else {}
    return lambda: torch.from_dlpack(getattr(linalg, method)(A, b, maxiter=steps, **options)[0])


def jax(problem: Problem, method: str, steps: int, *, cusparse: bool = False) -> Solve:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jax.experimental.sparse import BCSR

    jax.config.update("jax_enable_x64", True)
    *arrays, b = (jax.dlpack.from_dlpack(t) for t in (problem.values, problem.cols, problem.crow, problem.b))
    A = BCSR(tuple(arrays), shape=problem.shape, indices_sorted=True, unique_indices=True)
    solver = partial(
        getattr(jax.scipy.sparse.linalg, method), tol=0.0, **_cycles(method, steps, solve_method="incremental")
    )
    jax.config.update("jax_bcoo_cusparse_lowering", cusparse)
    compiled = jax.jit(lambda A, b: solver(lambda x: A @ x, b)[0]).lower(A, b).compile()
    return lambda: torch.from_dlpack(compiled(A, b).block_until_ready())


def torchsparsegradutils(problem: Problem, method: str, steps: int) -> Solve:
    from torchsparsegradutils import sparse_generic_solve, utils

    A = problem.torch_csr()
    options = {
        "cg": {"solve": utils.linear_cg, "tolerance": UNREACHABLE, "max_iter": steps},
        "bicgstab": {"solve": utils.bicgstab, "settings": utils.BICGSTABSettings(2 * steps, 0, UNREACHABLE)},
        # Its loop runs two steps beyond the limit.
        "minres": {"solve": utils.minres, "settings": utils.MINRESSettings(steps - 2, UNREACHABLE)},
    }[method]
    return lambda: sparse_generic_solve(A, problem.b, **options)


def torch_sla(problem: Problem, method: str, steps: int) -> Solve:
    from torch_sla import spsolve

    operands = problem.values, problem.rows.long(), problem.cols.long(), problem.shape, problem.b
    limits = {"atol": UNREACHABLE, "tol": UNREACHABLE, "maxiter": steps}
    return lambda: spsolve(*operands, backend="pytorch", method=method, preconditioner="none", **limits)


def peers(device: str, method: str) -> dict[str, Callable[[Problem, str, int], Solve]]:
    """JAX has no MINRES, and torchsparsegradutils no GMRES."""
    native = {"SciPy": scipy} if device == "cpu" else {"CuPy": cupy}
    jitted = {"JAX": jax} | ({} if device == "cpu" else {"JAX on cuSPARSE": partial(jax, cusparse=True)})
    on_torch = {"torchsparsegradutils": torchsparsegradutils, "torch-sla": torch_sla}
    if method == "gmres":
        return native | jitted
    return native | on_torch | ({} if method == "minres" else jitted)
