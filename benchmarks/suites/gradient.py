"""The time to a gradient: a forward and a backward pass to 1e-8 in float64, with default options.

With `--matrices`, "auto" is also set beside torch-sla's default and the best explicit choice on each square matrix.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tsolve

from ..harness import Bench, Entrant, Pass
from ..problems import from_files, laplacian
from ..solvers import SYMMETRIC_SUPERLU, account
from ..timing import seconds

TOLERANCE = 1e-8


class Inversion:
    """One step of an inverse problem. Both right-hand sides have a solution of modest size."""

    def __init__(self, A: tsolve.SparseMatrix, *, from_solutions: bool = False) -> None:
        generator = torch.Generator(A.device).manual_seed(0)
        b, weights = torch.randn(2, A.shape[0], dtype=A.dtype, device=A.device, generator=generator)
        self.b, self.weights = (A @ b, A.mH @ weights) if from_solutions else (b, weights)
        self.A, self.values, self.rows, self.cols = A, A.values.clone().requires_grad_(), A.pattern.rows, A.pattern.cols
        self.info: Any = None

    def residual(self, x: Tensor) -> float:
        return float((self.b - self.A.to_torch() @ x).norm() / self.b.norm())

    def _gradient(self, x: Tensor) -> Tensor:
        return torch.autograd.grad(x, self.values, self.weights)[0]

    def _solve(self, *, is_new: bool = False, **options: Any) -> Tensor:
        pattern = tsolve.Pattern(self.rows, self.cols, self.A.shape) if is_new else self.A.pattern
        x, self.info = tsolve.solve_ex(tsolve.SparseMatrix(pattern, self.values), self.b, **options)
        return x

    def ours(self, **options: Any) -> None:
        x = self._solve(**options)
        if self.info.converged:
            self._gradient(x)

    @property
    def has_converged(self) -> bool:
        return bool(self.info.converged and self.info.adjoint.converged)

    def entrant(self, **options: Any) -> Entrant:
        infos = []

        def backward(x: Tensor) -> None:
            self._gradient(x)
            infos[:] = [self.info]

        return lambda: Pass(partial(self._solve, **options), backward, lambda: account(infos[0]))

    def torch_sla(self, **options: Any) -> Pass:
        from torch_sla import spsolve

        given = self.values, self.rows.long(), self.cols.long(), tuple(self.A.shape), self.b
        return Pass(partial(spsolve, *given, **options), self._gradient)

    def torchsparsegradutils(self) -> Pass:
        from torchsparsegradutils import sparse_generic_solve, utils

        A, diagonal = self.A.to_torch().requires_grad_(), self.A.diagonal()[:, None]
        options = {"tolerance": TOLERANCE, "max_iter": 50_000, "preconditioner": lambda r: r / diagonal}
        solve = partial(sparse_generic_solve, A, self.b, solve=utils.linear_cg, **options)
        return Pass(solve, lambda x: torch.autograd.grad(x, A, self.weights))

    def _with_solver(self, set_up: Callable[[], Callable[[Any], Any]]) -> Pass:
        """For a symmetric matrix: one set-up, two solves, and the gradient at the entries."""
        solvers = []

        def forward() -> Tensor:
            solvers.append(set_up())
            return torch.from_numpy(solvers[0](self.b.numpy()))

        return Pass(forward, lambda x: -torch.from_numpy(solvers.pop()(self.weights.numpy()))[self.rows] * x[self.cols])

    def pyamg(self) -> Pass:
        from pyamg import smoothed_aggregation_solver

        A = self.A.to_scipy()
        return self._with_solver(lambda: partial(smoothed_aggregation_solver(A).solve, tol=TOLERANCE, accel="cg"))

    def superlu(self) -> Pass:
        from scipy.sparse.linalg import splu

        A = self.A.to_scipy("csc")
        return self._with_solver(lambda: splu(A, **SYMMETRIC_SUPERLU).solve)


def _on_grid(bench: Bench, name: str) -> None:
    A = tsolve.gallery.poisson((128,) * 3, device=bench.device) if "³" in name else None
    case = Inversion(A or laplacian(name, torch.float64, bench.device).matrix())
    entrants = {"tsolve": case.entrant(), "tsolve, new pattern": case.entrant(is_new=True)}
    if bench.device == "cpu":
        entrants |= {"tsolve, multigrid": case.entrant(preconditioner="amg")}
        entrants |= {"PyAMG": case.pyamg, "SuperLU, symmetric mode": case.superlu}
    elif name != "16M":
        entrants |= {"tsolve, Jacobi": case.entrant(preconditioner="jacobi")}
    if name == "1M":
        limits = {"atol": TOLERANCE * float(case.b.norm()), "tol": TOLERANCE, "maxiter": 50_000}
        entrants["torch-sla, Jacobi CG"] = partial(case.torch_sla, backend="pytorch", method="cg", **limits)
        entrants["torchsparsegradutils, Jacobi CG"] = case.torchsparsegradutils
    bench.race(f"a gradient on {name}", entrants, error=case.residual)


def _best_explicit(case: Inversion, allowed: float) -> dict[str, Any]:
    """Each choice gets four times the steps of its last try, until it converges or takes longer than `allowed`."""
    choices: list[dict[str, Any]] = [{"method": "direct"}]
    for method, incomplete in {"cg": "ic0", "minres": "ic0", "bicgstab": "ilu0", "gmres": "ilu0"}.items():
        for preconditioner in (None, "jacobi", incomplete, "amg"):
            options = {"method": method, "preconditioner": preconditioner}
            for limit in (4**k for k in range(2, 9)):
                attempt = partial(case.ours, max_iterations=limit, **options)
                if (taken := seconds(attempt)) > allowed:  # Unless that was the compiler's time.
                    taken = seconds(attempt)
                if case.has_converged:
                    choices.append(options | {"max_iterations": limit})
                if case.has_converged or taken > allowed or case.info.status > 3:
                    break
    return min(choices, key=lambda each: statistics.median(seconds(partial(case.ours, **each)) for _ in range(3)))


def _on_files(bench: Bench) -> None:
    totals: dict[str, float] = {}
    for name, A in from_files(bench.folder, bench.device):
        if A.shape[0] != A.shape[1] or bool((A.values == 1).all()) or not bench.wants(f"a gradient on {name}"):
            continue
        case = Inversion(A, from_solutions=True)
        if not tsolve.solve_ex(A, torch.ones_like(case.b).cumsum(0).sin(), rtol=1e-4)[1].converged:
            print(f"\n{name} is singular")
            continue
        entrants = {"tsolve": case.entrant(), "tsolve, new pattern": case.entrant(is_new=True)}
        if bench.device == "cpu":
            case.ours()
            entrants["tsolve, best explicit choice"] = case.entrant(**_best_explicit(case, seconds(case.ours)))
        entrants["torch-sla"] = case.torch_sla
        for library, taken in bench.race(f"a gradient on {name}", entrants, error=case.residual).items():
            totals[library] = totals.get(library, 0) + taken
    for library, total in totals.items():
        print(f"  {library:34}{total * 1e3:11.1f} ms on all files")


def run(bench: Bench) -> None:
    for name in ["512²"] if bench.device == "cpu" else ["wide", "1M", "16M", "Poisson's 128³"]:
        if bench.wants(f"a gradient on {name}"):
            _on_grid(bench, name)
    _on_files(bench)
