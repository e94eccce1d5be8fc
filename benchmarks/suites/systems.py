"""Many small systems, and many right-hand sides."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

import tsolve

from ..harness import Bench, Work
from ..problems import Problem, laplacian
from ..solvers import SYMMETRIC_SUPERLU, Limits, Solve


def fixed_cg(A: tsolve.SparseMatrix, b: Tensor, steps: int) -> Work:
    options = {"method": "cg", "preconditioner": None, "rtol": 0, "max_iterations": steps}
    return lambda: tsolve.solve(A.with_values(A.values), b, **options)


def copies_of_small(count: int, device: str) -> tuple[Problem, Tensor, Tensor]:
    """Each is D A D for a diagonal D of its own."""
    one = laplacian("small", torch.float64, device)
    scale, b = torch.randn(2, count, len(one.b), dtype=torch.float64, device=device)
    scale = (0.1 * scale).exp()
    return one, one.values * scale[:, one.rows] * scale[:, one.cols], b


def block_diagonal(one: Problem, values: Tensor, b: Tensor) -> Problem:
    members = torch.arange(len(b), dtype=torch.int32, device=b.device)[:, None]
    crow = torch.cat((one.crow[:1], (one.crow[1:] + members * len(one.values)).flatten()))
    rows, cols = ((indices + members * len(one.b)).flatten() for indices in (one.rows, one.cols))
    return Problem((b.numel(), b.numel()), crow, rows, cols, values.flatten(), b.flatten())


def jax_vmap(one: Problem, values: Tensor, b: Tensor, steps: int) -> Work:
    import jax
    from jax.experimental.sparse import BCSR

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_bcoo_cusparse_lowering", False)
    cols, crow, *operands = (jax.dlpack.from_dlpack(t.clone()) for t in (one.cols, one.crow, values, b))

    def solve(data: jax.Array, rhs: jax.Array) -> jax.Array:
        A = BCSR((data, cols, crow), shape=one.shape, indices_sorted=True, unique_indices=True)
        return jax.scipy.sparse.linalg.cg(lambda x: A @ x, rhs, tol=0.0, maxiter=steps)[0]

    compiled = jax.jit(jax.vmap(solve)).lower(*operands).compile()
    return lambda: torch.from_dlpack(compiled(*operands).block_until_ready())


def systems_on_the_gpu(bench: Bench, steps: int = 100) -> None:
    """A block-diagonal solve shares its step lengths among the members, so it ends somewhere else."""
    one, values, b = copies_of_small(1024, "cuda")
    whole = block_diagonal(one, values, b)
    entrants = {"tsolve": partial(fixed_cg, one.matrix().with_values(values), b, steps)}
    entrants["JAX, vmap"] = partial(jax_vmap, one, values, b, steps)
    entrants |= {
        f"{name}, as one": peer for name, peer in Solve(whole, "cg", Limits(steps)).peers_at_their_best().items()
    }
    bench.race(f"{len(b)} copies of small with different values, {steps} steps of CG", entrants)


def systems_on_the_cpu(bench: Bench) -> None:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import splu

    one, values, b = copies_of_small(64, "cpu")
    A, upstream = one.matrix().with_values(values.requires_grad_()), torch.randn_like(b)
    crow, rows, cols, *arrays = (t.detach().numpy() for t in (one.crow, one.rows, one.cols, values, b, upstream))

    def superlu(**options: object) -> Tensor:
        gradients = []
        for data, rhs, x_bar in zip(*arrays, strict=True):
            factors = splu(csr_array((data, cols, crow), shape=one.shape).T, **options)  # It is symmetric.
            gradients.append(-factors.solve(x_bar, "T")[rows] * factors.solve(rhs)[cols])
        return torch.from_numpy(np.stack(gradients))

    entrants = {
        "tsolve": lambda: lambda: torch.autograd.grad(tsolve.solve(A.with_values(values), b), values, upstream)[0],
        "SuperLU loop": lambda: superlu,
        "SuperLU loop, symmetric mode": lambda: partial(superlu, **SYMMETRIC_SUPERLU),
    }
    bench.race(f"{len(b)} copies of small with different values, to 1e-8, forward and backward", entrants)


def columns(bench: Bench, count: int = 16) -> None:
    device = bench.device
    steps = 300 if device == "cuda" else 30
    for dtype in (torch.float64, torch.float32):
        A = laplacian("wide", dtype, device).matrix()
        b = torch.randn(A.shape[0], count, dtype=dtype, device=device)
        together = fixed_cg(A, b, steps)
        entrants = {"one column": partial(fixed_cg, A, b[:, 0].clone(), steps)}
        entrants[f"{count} columns"] = lambda together=together: lambda: together()[:, 0]
        bench.race(f"{steps} steps of CG on wide, {dtype}", entrants)


def run(bench: Bench) -> None:
    systems_on_the_gpu(bench) if bench.device == "cuda" else systems_on_the_cpu(bench)
    columns(bench)
