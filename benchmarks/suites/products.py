"""A sparse matrix times 128 columns, forward and backward, in every format."""

import operator
from functools import partial

import torch
from torch import Tensor

import tsolve

from .. import formats
from ..harness import Bench, Entrant, Pass, differentiated, distance_from, variants
from ..problems import Problem

COLUMNS = 128


def sparse_mm(A: Tensor, x: Tensor) -> Tensor:
    import torchsparsegradutils

    return torchsparsegradutils.sparse_mm(A, x)


def ours(A: tsolve.SparseMatrix, x: Tensor, upstream: Tensor, backend: str) -> Pass:
    return differentiated(lambda v, x: tsolve.matmul(A.with_values(v), x, backend=backend), A.values, x, upstream)


def on_one_matrix(problem: Problem, layout: str, x: Tensor, upstream: Tensor) -> dict[str, Entrant]:
    """The libraries whose best way with a batch is also one matrix, with the members along its diagonal."""

    def torch_sla() -> Pass:
        from torch_sla import SparseTensor

        given = *formats.torch_sla(problem, layout), problem.shape
        return differentiated(lambda values, x: SparseTensor(values, *given) @ x, problem.values, x, upstream)

    def without_gradients() -> Pass:
        A, operand = formats.scipy_or_cupy(problem, layout)[0], formats.as_array(x)
        if x.is_cuda:  # CuPy would make this copy in every call.
            operand = operand.copy(order="F")
        return Pass(lambda: torch.from_dlpack(A @ operand))

    return {
        "torch.sparse": lambda: differentiated(torch.sparse.mm, formats.torch_sparse(problem, layout), x, upstream),
        "torch-sla": torch_sla,
        formats.array_library(x.device.type): without_gradients,
    } | formats.jax_entrants(x.device.type, partial(formats.in_jax, operator.matmul, problem, layout, x, upstream))


def entrants(problem: Problem, layout: str, x: Tensor, upstream: Tensor) -> dict[str, Entrant]:
    def on_backend(backend: str) -> Pass:
        return ours(formats.ours(problem, layout), x, upstream, backend)

    def on_torch_sparse(function: object) -> Pass:
        return differentiated(function, formats.torch_sparse(problem, layout), x, upstream)

    return (
        {name: partial(on_backend, backend) for name, backend in formats.backends(x.device.type).items()}
        | {"tsolve, given torch's tensor": partial(on_torch_sparse, tsolve.matmul)}
        | {"dense torch": lambda: differentiated(torch.mm, formats.torch_dense(problem), x, upstream)}
        | {"torchsparsegradutils": partial(on_torch_sparse, sparse_mm)}
        | on_one_matrix(problem, layout, x, upstream)
    )


def run(bench: Bench) -> None:
    upstream, x = (bench.matrix.values.new_empty(size, COLUMNS).normal_() for size in bench.matrix.shape)
    error = distance_from(bench.matrix.torch_csr() @ x)
    for variant in variants(bench.matrix):
        problem, dense = bench.matrix.converted(*variant[1:]), (x.to(variant.dtype), upstream.to(variant.dtype))
        case = f"{bench.matrix_name} × {COLUMNS} columns"
        bench.race(case, entrants(problem, variant.layout, *dense), variant, error=error)
