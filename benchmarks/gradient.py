"""The time to a gradient: a forward and a backward pass to 1e-8 in float64, with default options.

    python -m benchmarks.gradient --matrices FOLDER

grids     beside the fastest peers, on a known pattern and on a new one
growth    from 1M to 16M unknowns, and in 3D (GPU only)
matrices  "auto" beside torch-sla's default and each explicit choice, on the square matrices in the folder
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tsolve

from .harness import Work, median_seconds, race, seconds, start
from .problems import from_files, laplacian

TOLERANCE = 1e-8


class Inversion:
    """One step of an inverse problem. Both right-hand sides have a solution of modest size."""

    def __init__(self, A: tsolve.SparseMatrix, *, from_solutions: bool = False) -> None:
        generator = torch.Generator(A.device).manual_seed(0)
        b, weights = torch.randn(2, A.shape[0], dtype=A.dtype, device=A.device, generator=generator)
        self.b, self.weights = (A @ b, A.mH @ weights) if from_solutions else (b, weights)
        self.A, self.values, self.rows, self.cols = A, A.values.clone().requires_grad_(), A.pattern.rows, A.pattern.cols
        self.info: Any = None

    def _gradient(self, x: Tensor) -> Tensor:
        return torch.autograd.grad(x, self.values, self.weights)[0]

    def ours(self, *, is_new: bool = False, **options: Any) -> Tensor:
        pattern = tsolve.Pattern(self.rows, self.cols, self.A.shape) if is_new else self.A.pattern
        x, self.info = tsolve.solve_ex(tsolve.SparseMatrix(pattern, self.values), self.b, **options)
        return self._gradient(x) if self.info.converged else x

    @property
    def has_converged(self) -> bool:
        return bool(self.info.converged and self.info.adjoint.converged)

    def account(self) -> str:
        title = " with ".join(filter(None, (self.info.method, self.info.preconditioner)))
        return f"{title}, {int(self.info.iterations)} + {int(self.info.adjoint.iterations)} steps"

    def torch_sla(self, **options: Any) -> Work:
        from torch_sla import spsolve

        indices = self.rows.long(), self.cols.long()
        return lambda: self._gradient(spsolve(self.values, *indices, tuple(self.A.shape), self.b, **options))

    def torchsparsegradutils(self) -> Work:
        from torchsparsegradutils import sparse_generic_solve, utils

        A, diagonal = self.A.to_torch().requires_grad_(), self.A.diagonal()[:, None]
        options = {"tolerance": TOLERANCE, "max_iter": 50_000, "preconditioner": lambda r: r / diagonal}
        solve = partial(sparse_generic_solve, A, self.b, solve=utils.linear_cg, **options)
        return lambda: torch.autograd.grad(solve(), A, self.weights)[0].values()

    def _with_solver(self, prepare: Callable[[], Callable[[Any], Any]]) -> Work:
        """For a symmetric matrix: one set-up, two solves, and the gradient at the entries."""

        def work() -> Tensor:
            solve = prepare()
            x, adjoint = (torch.from_numpy(solve(side.numpy())) for side in (self.b, self.weights))
            return -adjoint[self.rows] * x[self.cols]

        return work

    def pyamg(self) -> Work:
        from pyamg import smoothed_aggregation_solver

        A = self.A.to_scipy()
        return self._with_solver(lambda: partial(smoothed_aggregation_solver(A).solve, tol=TOLERANCE, accel="cg"))

    def superlu(self) -> Work:
        from scipy.sparse.linalg import splu

        symmetric = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        A = self.A.to_scipy("csc")
        return self._with_solver(lambda: splu(A, **symmetric).solve)


def _known_and_new(case: Inversion) -> dict[str, Callable[[], Work]]:
    return {"tsolve": lambda: case.ours, "tsolve, new pattern": lambda: partial(case.ours, is_new=True)}


def grids(device: str) -> None:
    name = "1M" if device == "cuda" else "512²"
    case = Inversion(laplacian(name, torch.float64, device).matrix())
    if device == "cuda":
        limits = {"atol": TOLERANCE * float(case.b.norm()), "tol": TOLERANCE, "maxiter": 50_000}
        jacobi_cg = partial(case.torch_sla, backend="pytorch", method="cg", **limits)
        peers = {"torch-sla, Jacobi CG": jacobi_cg, "torchsparsegradutils, Jacobi CG": case.torchsparsegradutils}
    else:
        peers = {"tsolve, multigrid": lambda: partial(case.ours, preconditioner="amg"), "PyAMG": case.pyamg}
        peers["SuperLU, symmetric mode"] = case.superlu
    race(name, _known_and_new(case) | peers, rounds=2 if device == "cuda" else 5)
    case.ours()
    print(f"  {case.account()}")


def growth(device: str) -> None:
    problems = {
        name: lambda name=name: laplacian(name, torch.float64, device).matrix() for name in ("wide", "1M", "16M")
    }
    for name, make in (
        problems | {"Poisson on 128³": partial(tsolve.gallery.poisson, (128,) * 3, device=device)}
    ).items():
        case = Inversion(make())
        jacobi = (
            {} if name == "16M" else {"tsolve, Jacobi": lambda case=case: partial(case.ours, preconditioner="jacobi")}
        )
        race(name, _known_and_new(case) | jacobi, rounds=3)
        case.ours()
        print(f"  {case.account()}")


def _best_explicit(case: Inversion, allowed: float) -> tuple[str, float]:
    """Each choice gets four times the steps of its last try, until it converges or takes longer than `allowed`."""
    choices: dict[str, dict[str, Any]] = {"direct": {"method": "direct"}}
    for method, incomplete in {"cg": "ic0", "minres": "ic0", "bicgstab": "ilu0", "gmres": "ilu0"}.items():
        for preconditioner in (None, "jacobi", incomplete, "amg"):
            options = {"method": method, "preconditioner": preconditioner}
            for limit in (4**k for k in range(2, 9)):
                attempt = partial(case.ours, max_iterations=limit, **options)
                if (taken := seconds(attempt)) > allowed:  # Unless that was the compiler's time.
                    taken = seconds(attempt)
                if case.has_converged:
                    choices[" with ".join(filter(None, (method, preconditioner)))] = options | {"max_iterations": limit}
                if case.has_converged or taken > allowed or case.info.status > 3:
                    break
    times = median_seconds({name: partial(case.ours, **options) for name, options in choices.items()}, rounds=2)
    return min(times.items(), key=lambda item: item[1])


def matrices(device: str, folder: str | None) -> None:
    print(f"\n{'ms':16}{'auto':>8}{'new':>8}{'torch-sla':>10}{'best':>8}")
    totals = [0.0] * 3
    for name, A in from_files(folder, device):
        if A.shape[0] != A.shape[1] or bool((A.values == 1).all()):
            continue
        case = Inversion(A, from_solutions=True)
        if not tsolve.solve_ex(A, torch.ones_like(case.b).cumsum(0).sin(), rtol=1e-4)[1].converged:
            print(f"{name:16}singular")
            continue
        case.ours()
        account = case.account() if case.has_converged else "FAILED"
        contenders = {
            "auto": case.ours,
            "new": partial(case.ours, is_new=True),
        }
        times = [*median_seconds(contenders, rounds=3).values(), *median_seconds({"": case.torch_sla()}, 1).values()]
        best, its_time = _best_explicit(case, times[0]) if device == "cpu" else ("", math.nan)
        totals = [total + time for total, time in zip(totals, times, strict=True)]
        figures = f"{times[0] * 1e3:8.1f}{times[1] * 1e3:8.1f}{times[2] * 1e3:10.1f}{its_time * 1e3:8.1f}"
        print(f"{name:16}{figures}  {best:22} auto: {account}", flush=True)
    print(f"{'total':16}{totals[0] * 1e3:8.1f}{totals[1] * 1e3:8.1f}{totals[2] * 1e3:10.1f}")


def main() -> None:
    args = start(__doc__, ["grids", "growth", "matrices"])
    if "grids" in args.parts:
        grids(args.device)
    if "growth" in args.parts and args.device == "cuda":
        growth(args.device)
    if "matrices" in args.parts and args.matrices:
        matrices(args.device, args.matrices)


if __name__ == "__main__":
    main()
