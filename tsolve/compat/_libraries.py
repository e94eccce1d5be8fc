"""sparse_solve_c4t and sparse_solve_j4t. A solver known by name runs on a back end, and any other as a callable."""

import contextlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import tsolve

from ._callables import USUAL_TOLERANCE, Method, either_way, solution_like, solve_with, transposed
from ._lenient import as_one_pass, refuse, solve_or_warn

_C4T_SOLVERS = ("cg", "cgs", "minres", "gmres", "spsolve")
_JAX_SOLVERS = ("cg", "bicgstab", "gmres")
_COMMON_OPTIONS = {"tol", "rtol", "atol", "maxiter", "x0", "restart"}
_USUAL_RESTART = 20


def sparse_solve_c4t(
    A: Tensor,
    B: Tensor,
    solve: str | Callable[..., Any] | None = None,
    transpose_solve: str | Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Tensor:
    """Solve A X = B with CuPy for CUDA tensors, and with SciPy for CPU ones.

    Args:
        solve: "cg", "cgs", "minres", "gmres", "spsolve", or solve(A, b, **kwargs) on that library's matrix and
            array. By default it is "spsolve".
        transpose_solve: the same for Aᵀ y = g. A callable gets A itself. By default it is `solve` if that is a
            name, and "spsolve" otherwise.
        kwargs: for a name, `tol` or `rtol`, `atol`, `maxiter`, `x0`, `M` and GMRES's `restart`.
    """
    matrix = tsolve.as_sparse(A)
    backend = "cupy" if matrix.device.type == "cuda" else "scipy"
    for solver in (solve, transpose_solve):
        if not (solver is None or callable(solver) or solver in _C4T_SOLVERS):
            names = ", ".join(map(repr, _C4T_SOLVERS))
            raise ValueError(f"unknown solver {solver!r}: choose from {names} or a callable")
    if not callable(solve) and transpose_solve in (None, solve or "spsolve"):
        return _named(solve or "spsolve", backend, kwargs)(matrix, B)

    def method(solver: str | Callable[..., Any] | None) -> Method:
        if callable(solver):
            return _on_scipy_arrays(solver, kwargs, coo=_is_coo(A))
        return as_one_pass(_named(solver, backend, kwargs) if solver else _named("spsolve", backend, {}))

    if transpose_solve == solve:
        return solve_with(matrix, B, method(solve))
    adjoint = either_way(transposed(method(transpose_solve))) if callable(transpose_solve) else method(transpose_solve)
    has_name = isinstance(solve, str) or isinstance(transpose_solve, str)
    return solve_with(matrix, B, method(solve), adjoint, **(_tolerances_in(kwargs) if has_name else {}))


def sparse_solve_j4t(
    A: Tensor,
    B: Tensor,
    solve: Callable[..., Any] | None = None,
    transpose_solve: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Tensor:
    """Solve A X = B with JAX, in the tensors' precision whatever JAX's settings are.

    Args:
        solve: `cg`, `bicgstab` or `gmres` of `jax.scipy.sparse.linalg`, or any solve(A, b, **kwargs) -> (x, info) on
            JAX's COO or CSR matrix. By default it is `bicgstab`.
        transpose_solve: the same for the backward pass, where it gets Aᴴ. By default it is `solve`.
        kwargs: passed to both.
    """
    # If JAX is missing, this says how to install it. A solver of the user's would otherwise start it on its own terms.
    import_module("tsolve_jax.arrays").start()
    from jax.scipy.sparse import linalg

    # The back end has no place for a preconditioner on JAX's arrays, nor for GMRES's `solve_method`.
    names = _JAX_SOLVERS if kwargs.keys() <= _COMMON_OPTIONS else ()

    def named(solver: Callable[..., Any]) -> Method | None:
        return next((_named(name, "jax", kwargs) for name in names if solver is getattr(linalg, name)), None)

    def method(solver: Callable[..., Any]) -> Method:
        built_in = named(solver)
        return as_one_pass(built_in) if built_in else _on_jax_arrays(solver, kwargs, coo=_is_coo(A))

    solve = solve or linalg.bicgstab
    if transpose_solve is not None and transpose_solve != solve:
        tolerances = _tolerances_in(kwargs) if named(solve) or named(transpose_solve) else {}
        return solve_with(A, B, method(solve), either_way(method(transpose_solve)), **tolerances)
    if on_back_end := named(solve):
        return on_back_end(tsolve.as_sparse(A), B)
    return solve_with(A, B, method(solve))


def _tolerances_in(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that are given, under tsolve's names."""
    names = {"rtol": "rtol", "tol": "rtol", "atol": "atol"}
    return {name: kwargs[option] for option, name in names.items() if kwargs.get(option) is not None}


def _named(name: str, backend: str, kwargs: dict[str, Any]) -> Method:
    given = {option: value for option, value in kwargs.items() if value is not None}
    known = _COMMON_OPTIONS - (set() if name == "gmres" else {"restart"}) | {"M"}
    refuse(f"tsolve has no such option for {name}", **{option: option not in known for option in given})
    refuse("it is another name for tol, which is given too", rtol={"tol", "rtol"} <= given.keys())

    method: str | tsolve.GMRES = name
    tolerances: dict[str, Any] = {"rtol": None if name == "spsolve" else USUAL_TOLERANCE} | _tolerances_in(given)
    limit = given.get("maxiter")
    if name == "spsolve":  # It does not iterate, so it is within any limit.
        method, limit = "direct", None
    elif name == "gmres":
        method = tsolve.GMRES(given.get("restart", _USUAL_RESTART))
        if limit is not None and backend != "cupy":  # SciPy and JAX count restart cycles.
            limit *= method.restart

    def precondition(r: Tensor) -> Tensor:
        return solution_like(r, given["M"] @ _numpy_like(r))

    def solve(M: tsolve.SparseMatrix, b: Tensor) -> Tensor:
        return solve_or_warn(
            M,
            b,
            method=method,
            preconditioner=precondition if "M" in given else None,
            max_iterations=limit,
            x0=_guess_like(b, given["x0"]) if "x0" in given else None,
            backend=backend,
            **tolerances,
        ).x

    return solve


def _guess_like(b: Tensor, x0: Any) -> Tensor:
    """As in SciPy, it may be a list of numbers."""
    if isinstance(x0, (list, tuple)):
        try:
            x0 = torch.tensor(x0, dtype=b.dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"x0 is not an array of {b.dtype}: {error}") from None
    if not hasattr(x0, "__dlpack__"):
        raise TypeError(f"x0 must be a tensor, an array or a list of numbers, got {type(x0).__name__}")
    return solution_like(b, x0)


def _is_coo(A: Any) -> bool:
    return isinstance(A, Tensor) and A.layout == torch.sparse_coo


def _stored_arrays(M: "tsolve.SparseMatrix", *, coo: bool) -> tuple[Tensor, ...]:
    """Coalesced copies, in the order in which all three libraries' constructors take them."""
    T = M.to_torch(torch.sparse_coo if coo else torch.sparse_csr)
    return (T.values(), *T.indices()) if coo else (T.values(), T.col_indices(), T.crow_indices())


def _numpy_like(tensor: Tensor) -> Any:
    return import_module("cupy").from_dlpack(tensor.detach()) if tensor.is_cuda else tensor.numpy(force=True)


def _on_scipy_arrays(solver: Callable[..., Any], kwargs: dict[str, Any], *, coo: bool) -> Method:
    """Or on CuPy's. The solver gets a matrix type, for which `*` is the product, as it is not for a sparse array."""

    def solve(M: tsolve.SparseMatrix, b: Tensor) -> Tensor:
        sparse = import_module("cupyx.scipy.sparse" if b.is_cuda else "scipy.sparse")
        values, *indices = map(_numpy_like, _stored_arrays(M, coo=coo))
        kind, arrays = (sparse.coo_matrix, (values, tuple(indices))) if coo else (sparse.csr_matrix, (values, *indices))
        return solution_like(b, solver(kind(arrays, shape=tuple(M.shape)), _numpy_like(b), **kwargs))

    return solve


def _on_jax_arrays(solver: Callable[..., Any], kwargs: dict[str, Any], *, coo: bool) -> Method:
    import jax
    from jax.experimental.sparse import COO, CSR

    def solve(M: tsolve.SparseMatrix, b: Tensor) -> Tensor:
        # JAX's context holds for one thread, and the backward pass may run in another.
        with jax.enable_x64(True) if b.real.dtype == torch.float64 else contextlib.nullcontext():
            side, *arrays = (jax.numpy.from_dlpack(t.contiguous()) for t in (b, *_stored_arrays(M, coo=coo)))
            matrix = (COO if coo else CSR)(tuple(arrays), shape=tuple(M.shape))
            return solution_like(b, solver(matrix, side, **kwargs))

    return solve
