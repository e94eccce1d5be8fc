"""Many small systems, and many right-hand sides.

python -m benchmarks.batches --device cuda [--parts systems columns storage]
"""

import os
from functools import partial

import numpy as np
import torch
from torch import Tensor

import tsolve

from . import krylov_peers
from .harness import Work, race, start
from .problems import Problem, arrow, laplacian, power_law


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
    return Problem(crow, rows, cols, values.flatten(), b.flatten())


def jax_vmap(one: Problem, values: Tensor, b: Tensor, steps: int) -> Work:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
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


def systems_on_the_gpu(steps: int = 100) -> None:
    """A block-diagonal solve shares its step lengths among the members, so it ends somewhere else."""
    one, values, b = copies_of_small(1024, "cuda")
    whole = block_diagonal(one, values, b)
    entrants = {"tsolve": partial(fixed_cg, one.matrix().with_values(values), b, steps)}
    entrants["JAX, vmap"] = partial(jax_vmap, one, values, b, steps)
    for name, peer in krylov_peers.peers("cuda", "cg").items():
        entrants[f"{name}, as one"] = partial(peer, whole, "cg", steps)
    race(f"{len(b)} copies of small with different values, {steps} steps of CG", entrants, rounds=3)


def systems_on_the_cpu() -> None:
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

    symmetric = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    entrants = {
        "tsolve": lambda: lambda: torch.autograd.grad(tsolve.solve(A.with_values(values), b), values, upstream)[0],
        "SuperLU loop": lambda: superlu,
        "SuperLU loop, symmetric mode": lambda: partial(superlu, **symmetric),
    }
    race(f"{len(b)} copies of small with different values, to 1e-8, forward and backward", entrants)


def columns(device: str, count: int = 16) -> None:
    steps = 300 if device == "cuda" else 30
    for dtype in (torch.float64, torch.float32):
        A = laplacian("wide", dtype, device).matrix()
        b = torch.randn(A.shape[0], count, dtype=dtype, device=device)
        together = fixed_cg(A, b, steps)
        entrants = {"one column": partial(fixed_cg, A, b[:, 0].clone(), steps)}
        entrants[f"{count} columns"] = lambda together=together: lambda: together()[:, 0]
        race(f"wide, {dtype}, {steps} steps of CG", entrants, rounds=3)


def storage(device: str, steps: int = 50) -> None:
    matrices = {
        "elasticity 48³": partial(tsolve.gallery.elasticity, (48, 48, 48), device=device),
        "power law": partial(power_law, 2**20, torch.float64, device),
        "arrow": partial(arrow, 2**20, torch.float64, device),
    }
    for name, make in matrices.items():
        A = make()
        csr, b = A.to_torch(), torch.randn(A.shape[0], dtype=A.dtype, device=device)
        problem = Problem(csr.crow_indices().int(), A.pattern.rows.int(), A.pattern.cols.int(), A.values, b)
        peer, prepare = next(iter(krylov_peers.peers(device, "cg").items()))
        entrants = {"tsolve": partial(fixed_cg, A, b, steps), peer: partial(prepare, problem, "cg", steps)}
        race(f"{name}, {steps} steps of CG", entrants, rounds=2)
        print(f"  {A}")


if __name__ == "__main__":
    args = start(__doc__, ["systems", "columns", "storage"])
    if "systems" in args.parts:
        systems_on_the_gpu() if args.device == "cuda" else systems_on_the_cpu()
    if "columns" in args.parts:
        columns(args.device)
    if "storage" in args.parts:
        storage(args.device)
