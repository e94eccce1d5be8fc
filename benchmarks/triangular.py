"""Triangular solves with two columns, forward and backward, beside torchsparsegradutils.

python -m benchmarks.triangular --device cuda [--parts wide others] [--matrices FOLDER]
"""

from functools import partial

import torch
from torch import Tensor

import tsolve

from .harness import race, seconds, start
from .problems import from_files, laplacian, power_law
from .products import with_gradients


def theirs(A: Tensor, b: Tensor) -> Tensor:
    import torchsparsegradutils

    return torchsparsegradutils.sparse_triangular_solve(A, b, upper=False)


def measure(name: str, A: tsolve.SparseMatrix, rounds: int = 2) -> None:
    lower = A.tril()
    b, upstream = torch.randn(2, A.shape[0], 2, dtype=A.dtype, device=A.device)
    rows, cols, csr = lower.pattern.rows, lower.pattern.cols, lower.to_torch()

    def known(values: Tensor, b: Tensor) -> Tensor:
        return tsolve.solve_triangular(lower.with_values(values), b, upper=False)

    def new(values: Tensor, b: Tensor) -> Tensor:
        return tsolve.solve_triangular(tsolve.SparseMatrix(tsolve.Pattern(rows, cols, A.shape), values), b, upper=False)

    entrants = {
        "tsolve": (known, lower.values),
        "tsolve, given torch's CSR": (partial(tsolve.solve_triangular, upper=False), csr),
        "tsolve, first call on a pattern": (new, lower.values),
        "torchsparsegradutils": (theirs, csr),
    }
    work = {entrant: partial(with_gradients, *given, b, upstream) for entrant, given in entrants.items()}
    first = seconds(work["tsolve"]())
    race(
        f"lower triangle of {name}, {A.dtype}. The first call, with loading its kernels, took {first:.2f} s",
        work,
        rounds,
    )


if __name__ == "__main__":
    args = start(__doc__, ["wide", "others"])
    if "wide" in args.parts:
        measure("wide", laplacian("wide", torch.float32, args.device).matrix(), rounds=7)
    if "others" in args.parts:
        measure("1M", laplacian("1M", torch.float64, args.device).matrix())
        measure("a power-law graph", power_law(2**20, torch.float64, args.device))
    for title, matrix in from_files(args.matrices, args.device):
        if matrix.shape[0] == matrix.shape[1] and (matrix.diagonal().real > 0).all():
            measure(title, matrix)
