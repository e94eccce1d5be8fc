"""What an adapter costs: a solve on wide through tsolve, beside the same library called directly.

Both take the same number of unpreconditioned steps. The direct call has its matrix converted beforehand.
"""

from functools import partial

import torch

from .. import formats
from ..harness import Bench
from ..problems import laplacian
from ..solvers import Limits, Solve

STEPS = 300
METHODS = {
    "scipy": ["cg", "cgs", "bicgstab", "minres", "gmres"],
    "cupy": ["cg", "cgs", "minres", "gmres"],
    "jax": ["cg", "bicgstab", "gmres"],
}


def run(bench: Bench) -> None:
    problem = laplacian("wide", torch.float64, bench.device)
    for name, backend in formats.backends(bench.device).items():
        for method in METHODS.get(backend, ()):
            solve = Solve(problem, method, Limits(STEPS))
            direct = {formats.array_library(bench.device): solve.scipy_or_cupy}
            direct = formats.jax_entrants(bench.device, solve.jax) if backend == "jax" else direct
            times = bench.race(
                f"{STEPS} steps of {method} on {backend}", {name: partial(solve.tsolve, backend)} | direct
            )
            if name in times and len(times) > 1:
                print(f"  the adapter costs {times.pop(name) / min(times.values()) - 1:+.1%}")
