"""The user's options, checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._sparse.backends import NATIVE, Library, check_name, library_named

METHODS = ("cg", "bicgstab", "minres", "gmres", "direct")
PRECONDITIONERS = ("auto", "jacobi", "ic0", "ilu0", "amg")


def highest_floor(dtype: torch.dtype) -> float:
    """At the rounding floor, a larger relative residual means that the matrix is singular to working precision."""
    return 0.1 if is_single(dtype) else 1e-4


def is_single(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.complex64)


def _check_count(name: str, value: Any, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, got {value}")


def check_tolerance(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, np.floating, np.integer)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def _check_name(option: str, name: Any, known: tuple[str, ...], others: str = "") -> None:
    if not isinstance(name, str) or name not in known:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"unknown {option} {name!r}: choose from {', '.join(map(repr, known))}{others}")


@dataclass(frozen=True)
class GMRES:
    """`method=GMRES(restart=m)` keeps m vectors for each right-hand side. A larger m stagnates less."""

    restart: int = 30

    def __post_init__(self) -> None:
        _check_count("restart", self.restart, 1)


@dataclass(frozen=True, eq=False)
class AMG:
    """`preconditioner=AMG(...)` is "amg" for a system of equations, such as elasticity.

    Attributes:
        near_nullspace: (n,) or (n, m), the vectors that A nearly annihilates, such as the rigid motions. By default
            a constant in each of a node's unknowns. It gets no gradient, since it does not change the solution.
        block_size: the unknowns of a node, which are numbered one after another.
    """

    near_nullspace: Tensor | None = None
    block_size: int = 1

    def __post_init__(self) -> None:
        _check_count("block_size", self.block_size, 1)
        if (vectors := self.near_nullspace) is None:
            return
        if not isinstance(vectors, Tensor) or vectors.layout != torch.strided:
            raise TypeError(f"near_nullspace must be a dense torch tensor, got {type(vectors).__name__}")
        if vectors.ndim not in (1, 2) or 0 in vectors.shape[1:]:
            raise ValueError(f"near_nullspace must have shape (n,) or (n, m), got {tuple(vectors.shape)}")

    def _check_fit(self, values: Tensor, n: int) -> None:
        if n % self.block_size:
            raise ValueError(f"block_size={self.block_size} does not divide the {n} unknowns")
        if (vectors := self.near_nullspace) is None:
            return
        if len(vectors) != n:
            raise ValueError(f"near_nullspace of shape {tuple(vectors.shape)} does not fit the {n} unknowns")
        if vectors.device != values.device:
            raise ValueError(f"near_nullspace is on {vectors.device} but A is on {values.device}")
        if vectors.is_complex() and not values.is_complex():
            raise TypeError(f"near_nullspace is {vectors.dtype} but A is real")


@dataclass(frozen=True)
class BlockJacobi:
    """`preconditioner=BlockJacobi(k)` inverts the k × k blocks along the diagonal. The last may be smaller."""

    block_size: int

    def __post_init__(self) -> None:
        _check_count("block_size", self.block_size, 1)


Preconditioner = str | AMG | BlockJacobi | Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class Options:
    method: str | GMRES | Callable[..., Tensor]
    preconditioner: Preconditioner
    rtol: float | None
    atol: float
    max_iterations: int | None
    backend: str
    history: bool = False
    progress: bool = False

    def check(self, *, matrix_free: bool) -> None:
        """All but what depends on another library, which a graph cannot ask while it is traced."""
        method, preconditioner = self.method, self.preconditioner
        check_name(self.backend)
        if isinstance(method, type):
            raise TypeError(f"method must be an instance, such as GMRES(restart=50), not the class {method.__name__}")
        if not (isinstance(method, GMRES) or callable(method) or (isinstance(method, str) and self.backend != NATIVE)):
            _check_name("method", method, ("auto", *METHODS), ", GMRES(restart=...) or a callable (A, b) -> x")
        if isinstance(preconditioner, type):
            raise TypeError(f"preconditioner must be an instance, not the class {preconditioner.__name__}")
        if not (preconditioner is None or callable(preconditioner) or isinstance(preconditioner, (AMG, BlockJacobi))):
            others = ", None, AMG(...), BlockJacobi(...) or a callable r -> z"
            _check_name("preconditioner", preconditioner, PRECONDITIONERS, others)
        if self.rtol is not None:
            check_tolerance("rtol", self.rtol)
        check_tolerance("atol", self.atol)
        if self.max_iterations is not None:
            _check_count("max_iterations", self.max_iterations, 0)
        for option, value in (("history", self.history), ("progress", self.progress)):
            if not isinstance(value, (bool, np.bool_)):
                raise TypeError(f"{option} must be True or False, got {value!r}")
            if value and self.backend != NATIVE:
                raise ValueError(
                    f"backend={self.backend!r} does not report its residuals, so it takes no {option}=True"
                )

        if callable(method) or method == "direct":
            name = "a callable method" if callable(method) else "method='direct'"
            if self.has_preconditioner:
                raise ValueError(f"{name} takes no preconditioner")
            if self.max_iterations is not None:
                raise ValueError(f"{name} takes no max_iterations")
        if matrix_free and (method == "direct" or (self.has_preconditioner and not callable(preconditioner))):
            name = "method='direct'" if method == "direct" else self._preconditioner_in_words
            raise ValueError(f"{name} needs the matrix's entries, and a LinearOperator has none")

    def library(self, *, matrix_free: bool) -> Library | None:
        """The back end's library if it can honour these options, and None for the native one."""
        if self.backend == NATIVE:
            return None
        library, method = library_named(self.backend), self.method
        if callable(method):
            raise ValueError(f"a callable method does the solve itself, so {library} would have no effect")
        offered, name = ("auto", *library.backend.methods), "gmres" if isinstance(method, GMRES) else method
        if name not in offered:
            raise ValueError(f"{library} has no method {name!r}: choose from {', '.join(map(repr, offered))}")
        if not library.backend.takes_functions:
            if matrix_free:
                raise ValueError(f"{library} cannot call a torch function, so it takes no LinearOperator")
            if self.has_preconditioner and self.preconditioner != "jacobi":
                name = self._preconditioner_in_words
                raise ValueError(f"{library} takes no {name}: choose from 'auto', 'jacobi' or None")
        return library

    @property
    def has_preconditioner(self) -> bool:
        """Whether the user asked for one."""
        return self.preconditioner is not None and self.preconditioner != "auto"

    @property
    def asks_to_iterate(self) -> bool:
        return self.has_preconditioner or self.max_iterations is not None

    @property
    def is_native(self) -> bool:
        return self.backend == NATIVE

    @property
    def _preconditioner_in_words(self) -> str:
        chosen = self.preconditioner
        if callable(chosen):
            return "callable preconditioner"
        return f"preconditioner={chosen!r}" if isinstance(chosen, str) else f"{type(chosen).__name__} preconditioner"

    @property
    def is_fixed_budget(self) -> bool:
        return self.rtol == 0 and self.atol == 0 and self.max_iterations is not None

    def tolerances(self, dtype: torch.dtype, *, derivative: bool) -> tuple[float, float]:
        """(rtol, atol). atol is in b's units, so in a derivative's solve it would turn a small gradient into
        zero. There only rtol applies, at its default if atol was the sole tolerance."""
        default = 1e-5 if is_single(dtype) else 1e-8
        rtol = default if self.rtol is None else float(self.rtol)
        if derivative:
            return default if rtol == 0 and self.atol > 0 else rtol, 0.0
        return rtol, float(self.atol)
