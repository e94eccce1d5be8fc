"""A few eigenpairs of a Hermitian matrix: the entry points. `eigenproblem.py` has their equation."""

import functools
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.portable import widen
from .._kernels.portable.devices import require_double_precision
from .._operators.matrix_free import LinearOperator
from .._operators.sharded.matrix import ShardedMatrix
from .._solvers.eigen.goal import Goal
from .._solvers.eigen.pencil import Matrix
from .._solvers.info import Info, Record
from .._solvers.options import Options, check_tolerance
from .._solvers.protocol import check_count
from .._sparse.errors import SolveError
from .._sparse.matrix import SparseMatrix, square_matrix
from .._sparse.operands import Fold, broadcast_batches, check_dense, check_square, common_dtype
from .._sparse.pattern import Pattern
from .._torch import autograd
from .._torch.autocast import upcast, without_autocast
from .._torch.capture import refuse_capture
from .._torch.compile import eagerly
from .._torch.internals import is_transforming
from .eigenproblem import Eigenproblem, Unknowns, hermitian_product, params_of
from .implicit import Implicit
from .invariance import Guard


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigsh(
    A: Any,
    k: int,
    *,
    M: Any = None,
    which: str = "smallest",
    sigma: float | None = None,
    rtol: float | None = None,
    max_iterations: int | None = None,
    x0: Tensor | None = None,
) -> Eigenpairs:
    """k pairs of A x = λ M x, differentiable in A and M. The eigenvalues ascend, and the vectors are M-orthonormal.

    Their shapes are (*batch, k) and (*batch, n, k). At a repeated eigenvalue, a loss may depend only on the space that
    its vectors span. One that has no derivative raises RuntimeError in the backward pass.

    Args:
        A: a Hermitian matrix or a batch of them, as anything that `as_sparse` takes, or a LinearOperator.
        k: from 1 to n.
        M: the same, and positive definite. By default it is the identity.
        which: "smallest" or "largest", by value and not by modulus.
        sigma: asks for the k eigenvalues nearest to it instead.
        rtol: for the residuals. By default it is 1e-8 in double and 1e-5 in single precision.
        max_iterations: the most steps, each on a block of vectors.
        x0: a guess at some of the vectors, such as the last result, of shape (n, j) or (*batch, n, j).

    Raises:
        SolveError: if the pairs were not found.
        ValueError: if A or M is not Hermitian, or M is not positive definite.

    Warns:
        PrecisionWarning: if the pairs are as accurate as rounding allows, but that is short of the tolerance.
    """
    return Eigenpairs(*_eigsh(A, k, M, which, sigma, rtol, max_iterations, x0, True)[:2])


def eigsh_ex(
    A: Any,
    k: int,
    *,
    M: Any = None,
    which: str = "smallest",
    sigma: float | None = None,
    rtol: float | None = None,
    max_iterations: int | None = None,
    x0: Tensor | None = None,
) -> tuple[Tensor, Tensor, Info]:
    """As `eigsh`, but returns (eigenvalues, eigenvectors, info) and leaves a numerical failure to be found in `info`.

    Its tensors have the shape of the eigenvalues, and its residual is ‖Ax − λMx‖ relative to the size of its terms.
    """
    return _eigsh(A, k, M, which, sigma, rtol, max_iterations, x0, False)


def _eigsh(
    A: Any, k: int, M: Any, which: str, sigma: Any, rtol: Any, max_iterations: Any, x0: Tensor | None, raises: bool
) -> tuple[Tensor, Tensor, Info]:
    if torch.compiler.is_compiling():
        return eagerly(_eigsh, A, k, M, which, sigma, rtol, max_iterations, x0, raises)
    A, M = _checked_matrix("A", A), None if M is None else _checked_matrix("M", M)
    x0 = upcast(x0)
    n, batch = _checked_shapes(A, M, x0)
    dtype, device = _place(A, M, x0)
    require_double_precision(device)
    refuse_capture(device, "the host runs each step of an eigensolver, and decides when to stop")
    goal = _checked_goal(k, n, which, sigma, rtol, max_iterations, dtype)

    # Factors are in double precision in any case, and the smallest eigenvalues need its digits.
    is_stored = not isinstance(A, LinearOperator) and not isinstance(M, LinearOperator)
    like = torch.empty(n, dtype=torch.promote_types(dtype, torch.float64) if is_stored else dtype, device=device)
    guess = like.new_empty(n, 0) if x0 is None else x0.detach().to(like.dtype)
    guess = guess.flip(-1) if which == "largest" else guess
    record, results, complaints = Record(), [], []
    for index in itertools.product(*map(range, batch)):
        own_A, own_M = _member(A, batch, index, like.dtype), None if M is None else _member(M, batch, index, like.dtype)
        problem = Eigenproblem(own_A, own_M, goal, -1 if which == "largest" else 1, like, dtype, record, raises=raises)
        own_guess = guess.expand(*batch, n, -1)[index]
        with without_autocast(device):
            results.append(_pairs_of(problem, own_guess, (*params_of(own_A), *params_of(own_M)), k, dtype))
        if problem.complaint:
            complaints.append(
                f" of system {index[0] if len(index) == 1 else index}" * bool(index) + f": {problem.complaint}"
            )

    shapes = ((k,), dtype.to_real()), ((n, k), dtype), ((3, k), torch.float64)
    values, vectors, report = (
        _stacked([result[at] for result in results], like.new_empty(0, *shape, dtype=kind)).reshape(*batch, *shape)
        for at, (shape, kind) in enumerate(shapes)
    )
    if which == "largest":
        values, vectors, report = -values.flip(-1), vectors.flip(-1), report.flip(-1)
    info = Info(report.reshape(math.prod(batch), 3, k), Fold(batch, batch, k), record)
    if raises and complaints:
        raise SolveError(f"eigsh did not find the eigenpairs{complaints[0]}.", vectors.detach(), info)
    return values, vectors, info


def _stacked(parts: Sequence[Tensor], empty: Tensor) -> Tensor:
    return empty if not parts else parts[0] if len(parts) == 1 else torch.stack(list(parts))


def _pairs_of(
    problem: Eigenproblem, guess: Tensor, params: Sequence[Tensor], k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    packed, report = Implicit.apply(problem, guess, *params)
    unknowns = Unknowns.of(packed, len(guess), k)
    values, X = unknowns.block.diagonal().real.to(dtype.to_real(), copy=True), unknowns.vectors
    if not (autograd.is_recorded(*params) or is_transforming()):
        return values, X.to(dtype), report
    # The equation fixes the vectors' lengths only against a constant. This changes their derivatives, not their values.
    M = problem.matrices(params)[1]
    # It is done in double precision, which a backward pass under autocast does not round.
    MX, X = widen(X if M is None else hermitian_product(M, X)), widen(X)
    gram = (X.mH @ MX) * unknowns.in_one_cluster
    X = X @ torch.linalg.inv_ex(torch.linalg.cholesky_ex(gram).L).inverse.mH
    return *Guard(problem.site)(values, X.to(dtype), unknowns.clusters), report


def _checked_matrix(name: str, A: Any) -> Matrix:
    if isinstance(A, ShardedMatrix):
        raise TypeError(f"eigsh runs in one process, so {name} cannot be a ShardedMatrix")
    if not isinstance(A, LinearOperator):
        return square_matrix(A)
    check_square(A.shape)
    return A._upcast()


def _checked_shapes(A: Matrix, M: Matrix | None, x0: Tensor | None) -> tuple[int, tuple[int, ...]]:
    n, batch = A.shape[-1], tuple(A.shape[:-2])
    if M is not None:
        if M.shape[-1] != n:
            raise ValueError(f"M of shape {tuple(M.shape)} does not fit A of shape {tuple(A.shape)}")
        batch = broadcast_batches(batch, M.shape[:-2], "A and M")
    if x0 is not None:
        check_dense("x0", x0)
        if x0.ndim < 2 or x0.shape[-2] != n or x0.shape[-1] > n or tuple(x0.shape[:-2]) not in ((), batch):
            rows = ", ".join(map(str, (*batch, n)))
            raise ValueError(f"x0 must have shape ({rows}, j), with j ≤ {n} vectors as columns, got {tuple(x0.shape)}")
    return n, batch


def _place(A: Matrix, M: Matrix | None, x0: Tensor | None) -> tuple[torch.dtype, torch.device]:
    """Those of the stored values, or else of x0, or else of the operators' params, or else torch's defaults."""
    named = {name: each.values for name, each in (("A", A), ("M", M)) if isinstance(each, SparseMatrix)}
    params = [param for param in (*params_of(A), *params_of(M)) if param.is_floating_point() or param.is_complex()]
    first_name, first = next(iter(named.items()), ("x0", x0 if x0 is not None else next(iter(params), torch.empty(0))))
    dtypes = [common_dtype(first_name, first, name, tensor) for name, tensor in named.items()]
    dtype = functools.reduce(torch.promote_types, dtypes, first.dtype)
    for operator in (A, M):
        if isinstance(operator, LinearOperator):
            dtype = operator._working_dtype(first.new_empty(0, dtype=dtype))
    if x0 is not None and common_dtype("x0", x0, "A", first.new_empty(0, dtype=dtype)) != dtype:
        raise TypeError(f"x0 is {x0.dtype} but the problem is real")
    return dtype, first.device


def _checked_goal(k: int, n: int, which: str, sigma: Any, rtol: Any, max_iterations: Any, dtype: torch.dtype) -> Goal:
    check_count("k", k, 1)
    if k > n:
        raise ValueError(f"k must be at most {n}, the size of A, got {k}")
    if which not in ("smallest", "largest"):
        raise ValueError(
            f"which must be 'smallest' or 'largest', got {which!r}. For the nearest to a number, give sigma"
        )
    if sigma is not None:
        sigma = sigma.item() if isinstance(sigma, Tensor) and sigma.numel() == 1 else sigma
        if isinstance(sigma, bool) or not isinstance(sigma, numbers.Real):
            raise TypeError(f"sigma must be a real number, got {sigma!r}")
        if not math.isfinite(sigma):
            raise ValueError(f"sigma must be finite, got {sigma}")
        if which == "largest":
            raise ValueError("sigma asks for the nearest eigenvalues, so it does not go with which='largest'")
    if rtol is not None:
        check_tolerance("rtol", rtol)
    if max_iterations is not None:
        check_count("max_iterations", max_iterations, 0)
    tolerance = Options(rtol=rtol).tolerances(dtype, derivative=False)[0]
    return Goal(int(k), None if sigma is None else float(sigma), tolerance, max_iterations)


def _member(A: Matrix, batch: Sequence[int], index: tuple[int, ...], dtype: torch.dtype) -> Matrix:
    """The matrix at that place in the batch."""
    if isinstance(A, LinearOperator):
        return A
    pattern, values = A.pattern, A.values.to(dtype)
    copies = len(batch) - len(pattern._batch)
    values = values.expand(*batch[:copies], -1)[index[:copies]]
    if pattern.members is None:
        return SparseMatrix(pattern, values)
    member = torch.arange(pattern._count).view(pattern._batch).expand(batch[copies:])[index[copies:]]
    entries = (pattern.members == int(member)).nonzero()[:, 0]
    return SparseMatrix(
        Pattern._recognised(pattern.rows[entries], pattern.cols[entries], A.shape[-2:]), values[entries]
    )
