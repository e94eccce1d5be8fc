"""128 matrices on different patterns times 64 columns each, forward and backward, in every format."""

from functools import partial

import torch
from torch import Tensor

import tsolve

from .. import formats
from ..harness import Bench, Entrant, Pass, Unsupported, differentiated, distance_from, variants
from ..problems import Problem
from .products import on_one_matrix, ours, sparse_mm

MEMBERS, N, ENTRIES, COLUMNS = 128, 1024, 4096, 64


def along_the_diagonal(device: str) -> Problem:
    places = torch.stack([torch.randperm(N * N, device=device)[:ENTRIES] for _ in range(MEMBERS)])
    offsets = N * torch.arange(MEMBERS, device=device)[:, None]
    rows, cols = (places // N + offsets).flatten(), (places % N + offsets).flatten()
    values = torch.randn(len(rows), dtype=torch.float64, device=device)
    return Problem.of(tsolve.SparseMatrix.from_coo(rows, cols, values, (MEMBERS * N,) * 2))


def entrants(problem: Problem, layout: str, x: Tensor, upstream: Tensor) -> dict[str, Entrant]:
    def batch() -> tsolve.SparseMatrix:
        pattern = tsolve.Pattern(problem.rows % N, problem.cols % N, (MEMBERS, N, N), problem.rows // N)
        return tsolve.SparseMatrix(pattern, problem.values)

    def on_torch_sparse(function: object) -> Pass:
        if (layout, problem.cols.dtype) == ("COO", torch.int32):
            raise Unsupported("torch's COO has only int64")
        A = batch().to_torch(torch.sparse_coo if layout == "COO" else torch.sparse_csr)
        return differentiated(function, A, x, upstream)

    def on_backend(backend: str) -> Pass:
        return ours(batch(), x, upstream, backend)

    return (
        {name: partial(on_backend, backend) for name, backend in formats.backends(x.device.type).items()}
        | {"tsolve, given torch's tensor": partial(on_torch_sparse, tsolve.matmul)}
        | {"dense torch": lambda: differentiated(torch.bmm, batch().to_dense(), x, upstream)}
        | {"torchsparsegradutils": partial(on_torch_sparse, sparse_mm)}
        | on_one_matrix(problem, layout, x.flatten(0, 1), upstream.flatten(0, 1))
    )


def run(bench: Bench) -> None:
    whole = along_the_diagonal(bench.device)
    x, upstream = whole.values.new_empty(2, MEMBERS, N, COLUMNS).normal_()
    error = distance_from(whole.torch_csr() @ x.flatten(0, 1))
    case = f"{MEMBERS} patterns of {N:,}² with {ENTRIES:,} entries × {COLUMNS} columns"
    for variant in variants(whole):
        dense = x.to(variant.dtype), upstream.to(variant.dtype)
        bench.race(case, entrants(whole.converted(*variant[1:]), variant.layout, *dense), variant, error=error)
