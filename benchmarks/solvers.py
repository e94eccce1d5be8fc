"""Each library's Krylov solvers, without a preconditioner, under the same limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tsolve
from tsolve._sparse.backends import library_named

from . import formats
from .harness import Entrant, Pass, Unsupported, differentiated
from .problems import Problem

UNREACHABLE, RESTART = 1e-30, 30

SYMMETRIC_SUPERLU = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


class Limits(NamedTuple):
    steps: int
    rtol: float = UNREACHABLE
    atol: float = 0.0


@dataclass(frozen=True)
class Solve:
    """Each method that bears a library's name is an entrant."""

    problem: Problem
    method: str
    limits: Limits
    layout: str = "CSR"
    upstream: Tensor | None = None
    """The gradient of x, if there is to be a backward pass."""

    def through(self, function: Callable[[Tensor, Tensor], Tensor], matrix: Tensor) -> Pass:
        if self.upstream is None:
            return Pass(partial(function, matrix, self.problem.b))
        return differentiated(function, matrix, self.problem.b, self.upstream)

    def tsolve(self, backend: str = "torch", *, choose: bool = False) -> Pass:
        """With `choose`, only the tolerances are given."""
        A, (steps, rtol, atol), infos = formats.ours(self.problem, self.layout), self.limits, []
        options: dict[str, Any] = {"rtol": 0 if rtol == UNREACHABLE else rtol, "atol": atol, "backend": backend}
        options |= {} if choose else {"method": self.method, "preconditioner": None, "max_iterations": steps}
        if backend != "torch" and self.method not in library_named(backend).backend.methods:
            raise Unsupported(f"it has no {self.method}")

        def solve(values: Tensor, b: Tensor) -> Tensor:
            if rtol == UNREACHABLE:
                return tsolve.solve(A.with_values(values), b, **options)
            x, info = tsolve.solve_ex(A.with_values(values), b, **options)
            infos[:] = [info]
            return x

        return self.through(solve, A.values)._replace(remark=lambda: account(infos[0]) if infos else "")

    def _cycles(self) -> dict[str, int]:
        """SciPy and JAX count GMRES in cycles."""
        steps = self.limits.steps
        return {"restart": RESTART, "maxiter": steps // RESTART} if self.method == "gmres" else {"maxiter": steps}

    def scipy_or_cupy(self) -> Pass:
        """They have no gradients."""
        (A, linalg), b = formats.scipy_or_cupy(self.problem, self.layout), formats.as_array(self.problem.b)
        on_gpu, (steps, rtol, atol) = self.problem.b.is_cuda, self.limits
        options = {"tol" if on_gpu else "rtol": rtol} if self.method == "minres" else {"rtol": rtol, "atol": atol}
        options |= self._cycles() | ({"maxiter": steps} if on_gpu else {})
        solver = getattr(linalg, self.method)
        return Pass(lambda: torch.from_dlpack(solver(A.tocsr(), b, **options)[0]))

    def jax(self, *, cusparse: bool) -> Pass:
        from jax.scipy.sparse import linalg

        if self.method == "minres":
            raise Unsupported("it has no minres")
        options = {"tol": self.limits.rtol, "atol": self.limits.atol} | self._cycles()
        options |= {"solve_method": "incremental"} if self.method == "gmres" else {}

        def solve(A: Any, b: Any) -> Any:
            return getattr(linalg, self.method)(lambda x: A @ x, b, **options)[0]

        return formats.in_jax(solve, self.problem, self.layout, self.problem.b, self.upstream, cusparse=cusparse)

    def torchsparsegradutils(self) -> Pass:
        from torchsparsegradutils import sparse_generic_solve, utils

        steps, rtol, atol = self.limits
        options = {
            "cg": {"solve": utils.linear_cg, "tolerance": rtol, "max_iter": steps},
            "bicgstab": {"solve": utils.bicgstab, "settings": utils.BICGSTABSettings(2 * steps, atol, rtol)},
            # Its loop runs two steps beyond the limit.
            "minres": {"solve": utils.minres, "settings": utils.MINRESSettings(steps - 2, rtol)},
        }
        if self.method not in options:
            raise Unsupported(f"it has no {self.method}")
        solve = partial(sparse_generic_solve, **options[self.method])
        return self.through(solve, formats.torch_sparse(self.problem, self.layout))

    def torch_sla(self) -> Pass:
        from torch_sla import spsolve

        if self.method == "gmres":
            raise Unsupported("its spsolve takes no restart length")
        (steps, rtol, atol), given = self.limits, (*formats.torch_sla(self.problem, self.layout), self.problem.shape)
        options = {"backend": "pytorch", "method": self.method, "preconditioner": "none", "maxiter": steps}
        options |= {"atol": max(atol, rtol * float(self.problem.b.norm())), "tol": rtol}
        return self.through(lambda values, b: spsolve(values, *given, b, **options), self.problem.values)

    def peers(self) -> dict[str, Entrant]:
        device = self.problem.b.device.type
        on_torch = {"torchsparsegradutils": self.torchsparsegradutils, "torch-sla": self.torch_sla}
        return on_torch | {formats.array_library(device): self.scipy_or_cupy} | formats.jax_entrants(device, self.jax)

    def jax_in_each_format(self) -> dict[str, Entrant]:
        """It is faster on COO on some devices."""
        device = self.problem.b.device.type
        on_coo = formats.jax_entrants(device, replace(self, layout="COO").jax)
        return formats.jax_entrants(device, self.jax) | {f"{name}, COO": entrant for name, entrant in on_coo.items()}

    def peers_at_their_best(self) -> dict[str, Entrant]:
        """Where the format is not part of the question."""
        for_sla = replace(self, layout="COO", problem=self.problem.converted(torch.int64))
        return self.peers() | self.jax_in_each_format() | {"torch-sla": for_sla.torch_sla}


def account(info: Any) -> str:
    steps = " + ".join(str(int(each.iterations.max())) for each in (info, info.adjoint) if each is not None)
    return f"{' with '.join(filter(None, (info.method, info.preconditioner)))}, {steps} steps"
