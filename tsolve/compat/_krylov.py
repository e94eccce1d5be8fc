"""linear_cg, minres and bicgstab: translate their options, and their closures' shapes."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import tsolve

from ._lenient import BUDGET_SPENT, ITERATION_LIMIT, ROUNDING_FLOOR, Outcome, refuse, solve_or_warn

Closure = Callable[[Tensor], Tensor]
Reason = Literal["converged", "recursive_converged", "mean_converged", "stopped_updating", "max_iter"]

_MINRES_EPS = 1e-25
_SILENT = logging.Logger("bicgstab")
_SILENT.disabled = True


class LinearCGSettings(NamedTuple):
    max_cg_iterations: int = 1000
    max_lanczos_quadrature_iterations: int = 20
    cg_tolerance: float = 1e-5
    terminate_cg_by_size: bool = False
    verbose_linalg: bool = False


class MINRESSettings(NamedTuple):
    max_cg_iterations: int = 1000
    minres_tolerance: float = 1e-4
    verbose_linalg: bool = False


class BICGSTABSettings(NamedTuple):
    matvec_max: int | None = None
    abstol: float = 1e-8
    reltol: float = 1e-6
    precon: Tensor | Closure | None = None
    logger: logging.Logger = _SILENT


_CG_DEFAULTS, _MINRES_DEFAULTS, _BICGSTAB_DEFAULTS = LinearCGSettings(), MINRESSettings(), BICGSTABSettings()


@dataclass(frozen=True)
class CGInfo:
    """What `linear_cg` did. The tensors have shape (*batch, columns), and a vector is one column.

    Attributes:
        iterations: of the column that took the most.
        matvecs: one for each iteration and one for the final check. Restarts and probes are not counted.
        recursive_relative_residual: the same as the true one, on which tsolve stops.
        reason: "converged", "max_iter", "recursive_converged" at the rounding floor, or "stopped_updating" after
            any other failure.
    """

    iterations: int
    matvecs: int
    converged: Tensor
    recursive_relative_residual: Tensor
    true_relative_residual: Tensor
    tolerance: float
    reason: Reason


def linear_cg(
    matmul_closure: Tensor | Closure,
    rhs: Tensor,
    n_tridiag: int = 0,
    tolerance: float | None = None,
    eps: float | None = None,
    stop_updating_after: float | None = None,
    max_iter: int | None = None,
    max_tridiag_iter: int | None = None,
    initial_guess: Tensor | None = None,
    preconditioner: Closure | None = None,
    settings: LinearCGSettings = _CG_DEFAULTS,
    convergence_reduction: Literal["all", "mean"] = "all",
    min_iter: int = 0,
    return_info: bool = False,
) -> Any:
    """CG until ‖b − Ax‖ ≤ tolerance ‖b‖ in every column. Returns x, or (x, CGInfo) with `return_info`.

    `rhs` is (n,) or (*batch, n, k). A closure or a preconditioner gets one column at a time, as (*batch, n, 1).
    """
    tolerance = settings.cg_tolerance if tolerance is None else tolerance
    refuse(
        "tsolve's CG forms no Lanczos tridiagonal matrix",
        n_tridiag=n_tridiag != 0,
        max_tridiag_iter=max_tridiag_iter is not None,
        max_lanczos_quadrature_iterations=(
            settings.max_lanczos_quadrature_iterations != _CG_DEFAULTS.max_lanczos_quadrature_iterations
        ),
    )
    refuse(
        "each column stops as soon as its own true residual meets the tolerance",
        stop_updating_after=stop_updating_after not in (None, tolerance),
        convergence_reduction=convergence_reduction != "all",
        min_iter=min_iter != 0,
    )
    refuse("tsolve's test for a breakdown has no threshold to set", eps=eps is not None)

    limit = settings.max_cg_iterations if max_iter is None else max_iter
    outcome = _solve_hermitian(
        matmul_closure,
        rhs,
        initial_guess,
        preconditioner,
        method="cg",
        rtol=tolerance,
        max_iterations=min(limit, _height(rhs)) if settings.terminate_cg_by_size else limit,
        log=print if settings.verbose_linalg else None,
    )
    return (outcome.x, _cg_info(outcome, tolerance)) if return_info else outcome.x


def minres(
    matmul_closure: Tensor | Closure,
    rhs: Tensor,
    eps: float = _MINRES_EPS,
    shifts: Tensor | None = None,
    value: float | None = None,
    max_iter: int | None = None,
    preconditioner: Closure | None = None,
    settings: MINRESSettings = _MINRES_DEFAULTS,
) -> Tensor:
    """MINRES on (value A) x = b, until the relative residual of every column is within `minres_tolerance`.

    Shapes are as in `linear_cg`.
    """
    refuse("solve with A + shift * tsolve.eye(n) for each shift", shifts=shifts is not None)
    refuse("tsolve's test for a breakdown has no threshold to set", eps=eps != _MINRES_EPS)
    return _solve_hermitian(
        matmul_closure,
        rhs if value is None else rhs / value,
        None,
        preconditioner,
        method="minres",
        rtol=settings.minres_tolerance,
        max_iterations=settings.max_cg_iterations if max_iter is None else max_iter,
        log=print if settings.verbose_linalg else None,
    ).x


def bicgstab(
    matmul_closure: Tensor | Closure,
    rhs: Tensor,
    initial_guess: Tensor | None = None,
    settings: BICGSTABSettings = _BICGSTAB_DEFAULTS,
) -> Tensor:
    """BiCGSTAB until ‖b − Ax‖ ≤ max(reltol ‖b‖, abstol) in every column.

    `rhs` is (n,) or (n, k), and a closure or a preconditioner gets vectors of shape (n,). An iteration spends two of
    `matvec_max`, which is 2n by default.
    """
    A, n, precon = _operand(matmul_closure), _height(rhs), settings.precon
    if settings.matvec_max is not None and settings.matvec_max < 0:
        raise ValueError(f"matvec_max must be at least 0, got {settings.matvec_max}")
    return solve_or_warn(
        tsolve.LinearOperator(A, (n, n)) if callable(A) else A,
        rhs,
        method="bicgstab",
        preconditioner=precon if precon is None or callable(precon) else tsolve.as_sparse(precon).__matmul__,
        rtol=settings.reltol,
        atol=settings.abstol,
        max_iterations=n if settings.matvec_max is None else settings.matvec_max // 2,
        x0=initial_guess,
        log=settings.logger.info,
    ).x


def tolerances_in(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those among the arguments of any of the three, under tsolve's names."""
    settings, rtol = kwargs.get("settings"), kwargs.get("tolerance")
    for field in ("cg_tolerance", "minres_tolerance", "reltol"):
        rtol = getattr(settings, field, None) if rtol is None else rtol
    return {"rtol": rtol, "atol": getattr(settings, "abstol", 0.0)}


def _operand(matmul_closure: Any) -> Any:
    """The tensor behind `A.matmul`, since a matrix gets the compiled loops and a gradient, and a closure neither."""
    owner = getattr(matmul_closure, "__self__", None)
    return owner if isinstance(owner, Tensor) and matmul_closure.__name__ == "matmul" else matmul_closure


def _height(rhs: Tensor) -> int:
    return _as_columns(rhs).shape[-2]


def _as_columns(vectors: Tensor) -> Tensor:
    if not isinstance(vectors, Tensor) or vectors.ndim == 0:
        raise TypeError(f"a right-hand side or a first guess must be a tensor of vectors, got {vectors!r}")
    return vectors[:, None] if vectors.ndim == 1 else vectors


def _solve_hermitian(
    matmul_closure: Any, rhs: Tensor, guess: Tensor | None, preconditioner: Closure | None, **options: Any
) -> Outcome:
    """tsolve calls a function on one vector, without saying whose. A closure may treat each member of a batch
    differently, so with one the members are solved in turn."""
    A, n = _operand(matmul_closure), _height(rhs)
    A = A if callable(A) or isinstance(A, tsolve.LinearOperator) else tsolve.as_sparse(A)
    if guess is not None and _as_columns(guess).shape != _as_columns(rhs).shape:
        raise ValueError(f"initial_guess has shape {tuple(guess.shape)}, but rhs has {tuple(rhs.shape)}")
    batch = rhs.shape[:-2] if callable(A) or preconditioner is not None else torch.Size()
    if 0 in batch:  # There is no member to call a closure on, and any matrix gives the empty result.
        return solve_or_warn(tsolve.eye(n, dtype=rhs.dtype, device=rhs.device) if callable(A) else A, rhs, **options)

    def solve_member(member: tuple[int, ...]) -> Outcome:
        def restricted(closure: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def apply(vector: Tensor, *params: Tensor) -> Tensor:
                columns = vector.new_zeros(*batch, n, 1)
                columns[member] = vector[:, None]
                return closure(columns, *params)[member].squeeze(-1)

            return apply

        operator = A
        if callable(A):
            operator = tsolve.LinearOperator(restricted(A), (n, n), hermitian=True)
        elif batch and len(A.shape) > 2:
            operator = tsolve.LinearOperator(
                restricted(lambda X, values: A.with_values(values) @ X), (n, n), [A.values]
            )
        return solve_or_warn(
            operator,
            rhs[member],
            x0=None if guess is None else guess.reshape(rhs.shape)[member],
            preconditioner=None if preconditioner is None else restricted(preconditioner),
            **options,
        )

    outcomes = [solve_member(member) for member in itertools.product(*map(range, batch))]
    return Outcome(*(torch.stack(parts).view(batch + parts[0].shape) for parts in zip(*outcomes, strict=True)))


def _cg_info(outcome: Outcome, tolerance: float) -> CGInfo:
    reasons: dict[int, Reason] = {
        0: "converged",
        BUDGET_SPENT: "max_iter",
        ROUNDING_FLOOR: "recursive_converged",
        ITERATION_LIMIT: "max_iter",
    }
    iterations, worst = (max(counts.flatten().tolist(), default=0) for counts in (outcome.iterations, outcome.status))
    converged, residual = torch.atleast_1d(outcome.status == 0, outcome.residual.to(outcome.x.real.dtype))
    reason = reasons.get(worst, "stopped_updating")
    return CGInfo(iterations, iterations + 1, converged, residual, residual, tolerance, reason)
