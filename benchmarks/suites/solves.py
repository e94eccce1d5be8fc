"""Krylov solves and their gradients under torchsparsegradutils' protocol, in every format.

That is rtol 1e-5, atol 1e-8, at most 1,000 iterations and no preconditioner. A format bears only on the product, so CG
runs in all of them and the other methods in one.
"""

from functools import partial

import torch

from .. import formats
from ..harness import Bench, Entrant, Pass, Unsupported, variants
from ..solvers import Limits, Solve

PROTOCOL = Limits(steps=1000, rtol=1e-5, atol=1e-8)


def without_a_method(solve: Solve) -> dict[str, Entrant]:
    """Those that the protocol's method and limit do not bind."""

    def torch_sparse() -> Pass:
        if not solve.problem.b.is_cuda or solve.layout != "CSR":
            raise Unsupported("spsolve takes only CSR on a GPU")
        return Pass(partial(torch.sparse.spsolve, solve.problem.torch_csr(), solve.problem.b))

    return {
        "tsolve, its own choice": partial(solve.tsolve, choose=True),
        "dense torch": lambda: solve.through(torch.linalg.solve, formats.torch_dense(solve.problem)),
        "torch.sparse": torch_sparse,
    }


def run(bench: Bench) -> None:
    if not bench.matrix.is_square:
        return print(f"\n{bench.matrix_name} is not square, so it has no solves")
    upstream = torch.randn_like(bench.matrix.b)
    for method in ("cg", "bicgstab", "minres"):
        for variant in variants(bench.matrix):
            if method != "cg" and variant[:2] != ("CSR", torch.int32):
                continue
            problem = bench.matrix.converted(*variant[1:])
            solve = Solve(problem, method, PROTOCOL, variant.layout, upstream.to(variant.dtype))
            entrants = {name: partial(solve.tsolve, each) for name, each in formats.backends(bench.device).items()}
            entrants |= solve.peers() | without_a_method(solve) if method == "cg" else solve.peers_at_their_best()
            bench.race(f"{method} on {bench.matrix_name}", entrants, variant, error=problem.relative_residual)
