"""What an adapter costs: a solve on wide through tsolve, beside the same library called directly.

    python -m benchmarks.backends

Both take the same number of unpreconditioned steps. The direct call has its matrix converted and compiled beforehand.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tsolve

from . import krylov_peers
from .harness import race, start
from .problems import Problem, laplacian

STEPS = 300
METHODS = {
    "scipy": ["cg", "cgs", "bicgstab", "minres", "gmres"],
    "cupy": ["cg", "cgs", "minres", "gmres"],
    "jax": ["cg", "bicgstab", "gmres"],
}


def directly(backend: str, device: str) -> dict[str, Callable[[Problem, str, int], krylov_peers.Solve]]:
    if backend != "jax":
        return {backend: getattr(krylov_peers, backend)}
    lowered = {"jax on cuSPARSE": partial(krylov_peers.jax, cusparse=True)} if device == "cuda" else {}
    return {"jax": krylov_peers.jax} | lowered


def iterations(problem: Problem, backend: str, device: str) -> None:
    A, steps = problem.matrix(), STEPS
    for method in METHODS[backend]:
        options = {"method": method, "preconditioner": None, "rtol": 0, "max_iterations": steps, "backend": backend}
        ours = {"through tsolve": lambda options=options: partial(tsolve.solve, A, problem.b, **options)}
        theirs = {name: partial(peer, problem, method, steps) for name, peer in directly(backend, device).items()}
        report(race(f"{backend}, {method}, {steps} steps", ours | theirs))


def substitution(problem: Problem, backend: str) -> None:
    A = problem.matrix().tril()

    def library() -> Callable[[], Tensor]:
        if backend == "scipy":
            from scipy.sparse.linalg import spsolve_triangular

            T, b = A.to_scipy(), problem.b.numpy()
            return lambda: torch.from_numpy(spsolve_triangular(T, b))
        from cupy import from_dlpack
        from cupyx.scipy.sparse.linalg import spsolve_triangular

        T, b = A.to_cupy(), from_dlpack(problem.b)
        return lambda: torch.from_dlpack(spsolve_triangular(T, b))

    ours = partial(tsolve.solve_triangular, A, problem.b, upper=False, backend=backend)
    report(race(f"{backend}, lower triangle", {"through tsolve": lambda: ours, backend: library}))


def report(times: dict[str, float]) -> None:
    ours, *theirs = times.values()
    print(f"  the adapter costs {ours / min(theirs) - 1:+.1%}")


def main() -> None:
    args = start(__doc__, list(METHODS))
    problem = laplacian("wide", torch.float64, args.device)
    for backend in args.parts:
        if backend != {"cpu": "cupy", "cuda": "scipy"}[args.device]:
            iterations(problem, backend, args.device)
            if backend != "jax":
                substitution(problem, backend)


if __name__ == "__main__":
    main()
