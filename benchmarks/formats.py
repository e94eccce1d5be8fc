"""A problem's matrix in each library's own format. A library that would change the index type does not take part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tsolve

from .harness import Entrant, Pass, Unsupported
from .problems import Problem


def backends(device: str) -> dict[str, str]:
    """tsolve's name in a race for each of them."""
    host = {"tsolve on SciPy": "scipy"} if device == "cpu" else {"tsolve on CuPy": "cupy"}
    return {"tsolve": "torch"} | host | {"tsolve on JAX": "jax"}


def array_library(device: str) -> str:
    return "SciPy" if device == "cpu" else "CuPy"


def ours(problem: Problem, layout: str) -> tsolve.SparseMatrix:
    if layout == "CSR":
        return tsolve.SparseMatrix.from_csr(problem.crow, problem.cols, problem.values, problem.shape)
    return problem.matrix()


def torch_sparse(problem: Problem, layout: str) -> Tensor:
    if layout == "CSR":
        return problem.torch_csr()
    if problem.cols.dtype != torch.int64:
        raise Unsupported("torch's COO has only int64")
    indices = torch.stack((problem.rows, problem.cols))
    return torch.sparse_coo_tensor(indices, problem.values, problem.shape, is_coalesced=True, check_invariants=False)


def torch_dense(problem: Problem) -> Tensor:
    return problem.values.new_zeros(problem.shape).index_put_((problem.rows, problem.cols), problem.values)


def torch_sla(problem: Problem, layout: str) -> tuple[Tensor, Tensor]:
    if (layout, problem.cols.dtype) != ("COO", torch.int64):
        raise Unsupported("it keeps only COO with int64")
    return problem.rows, problem.cols


def as_array(tensor: Tensor) -> Any:
    """NumPy's on the CPU, and CuPy's on a GPU."""
    if tensor.is_cpu:
        return tensor.numpy()
    import cupy

    return cupy.from_dlpack(tensor)


def scipy_or_cupy(problem: Problem, layout: str) -> tuple[Any, Any]:
    """The matrix, and the library's `linalg`."""
    if problem.values.is_cpu:
        from scipy.sparse import coo_array as coo
        from scipy.sparse import csr_array as csr
        from scipy.sparse import linalg
    else:
        from cupyx.scipy.sparse import coo_matrix as coo
        from cupyx.scipy.sparse import csr_matrix as csr
        from cupyx.scipy.sparse import linalg
    values, rows, cols, crow = map(as_array, (problem.values, problem.rows, problem.cols, problem.crow))
    A = csr((values, cols, crow), problem.shape) if layout == "CSR" else coo((values, (rows, cols)), problem.shape)
    if (A.indices if layout == "CSR" else A.col).dtype != cols.dtype:
        raise Unsupported("it narrows the indices")
    A.has_canonical_format = True
    return A, linalg


def in_jax(
    function: Callable[[Any, Any], Any],
    problem: Problem,
    layout: str,
    dense: Tensor,
    upstream: Tensor | None,
    *,
    cusparse: bool,
) -> Pass:
    """function(A, dense) under jit. The first call compiles it. Without `upstream` there is no backward pass."""
    import jax
    from jax.experimental.sparse import BCOO, BCSR

    jax.config.update("jax_enable_x64", True)
    given = (problem.cols, problem.crow) if layout == "CSR" else (torch.stack((problem.rows, problem.cols), 1),)
    values, operand, *indices = (jax.dlpack.from_dlpack(t.clone()) for t in (problem.values, dense, *given))
    kind, promises = BCSR if layout == "CSR" else BCOO, {"indices_sorted": True, "unique_indices": True}

    @jax.jit
    def traced(values: Any, operand: Any, indices: Any) -> Any:
        def result(values: Any, operand: Any) -> Any:
            return function(kind((values, *indices), shape=problem.shape, **promises), operand)

        return (result(values, operand), None) if upstream is None else jax.vjp(result, values, operand)

    pull, pullbacks = jax.jit(lambda pullback, y_bar: pullback(y_bar)), []

    def forward() -> Tensor:
        jax.config.update("jax_bcoo_cusparse_lowering", cusparse)
        y, pullback = traced(values, operand, indices)
        pullbacks[:] = [pullback]
        return torch.from_dlpack(y.block_until_ready())

    if upstream is None:
        return Pass(forward)
    y_bar = jax.dlpack.from_dlpack(upstream.clone())
    return Pass(forward, lambda _: jax.block_until_ready(pull(pullbacks.pop(), y_bar)))


def jax_entrants(device: str, prepare: Callable[..., Pass]) -> dict[str, Entrant]:
    """prepare(cusparse=...). On a GPU, either lowering may be the faster."""
    lowered = {"JAX on cuSPARSE": lambda: prepare(cusparse=True)} if device == "cuda" else {}
    return {"JAX": lambda: prepare(cusparse=False)} | lowered
