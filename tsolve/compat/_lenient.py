"""A solve that returns whatever it reached, with a warning where `tsolve.solve` would raise."""

import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

import tsolve

BUDGET_SPENT, ROUNDING_FLOOR, ITERATION_LIMIT = 1, 2, 3
"""Codes of `info.status`. From the last one up they are failures."""


_is_one_pass = ContextVar("is_one_pass", default=False)


class Outcome(NamedTuple):
    x: Tensor
    status: Tensor
    iterations: Tensor
    residual: Tensor


def solve_or_warn(A: Any, b: Tensor, *, log: Callable[[Any], None] | None = None, **options: Any) -> Outcome:
    """`solve_ex` itself warns of the rounding floor and of a failure in the backward pass."""
    is_judged = not _is_one_pass.get()
    x, info = tsolve.solve_ex(A, b, **(options if is_judged else options | {"atol": 0.0}))
    if log is not None:
        log(info)
    if is_judged and (info.status >= ITERATION_LIMIT).any():
        message = f"the solve did not converge, so its result and its gradients are inexact: {info}"
        warnings.warn(message, RuntimeWarning, stacklevel=_levels_to_user())
    return Outcome(x, info.status, info.iterations, info.residual)


def as_one_pass(solver: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A built-in solver as the callable method of an outer solve, which calls it again on what it leaves.

    So only the outer solve warns, and only it applies atol, which would erase a small residual or gradient here.
    """

    def one_pass(*args: Any, **kwargs: Any) -> Tensor:
        token = _is_one_pass.set(True)
        try:
            return solver(*args, **kwargs)
        finally:
            _is_one_pass.reset(token)

    return one_pass


def _levels_to_user() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("tsolve.", "torch.")):
        level, frame = level + 1, frame.f_back
    return level


def refuse(reason: str, **is_set: bool) -> None:
    if names := [name for name, given in is_set.items() if given]:
        raise ValueError(f"{', '.join(names)} cannot take effect: {reason}")
