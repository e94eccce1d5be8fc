"""A solve that returns whatever it reached, with a warning where `tsolve.solve` would raise."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

import tsolve

BUDGET_SPENT, ROUNDING_FLOOR, ITERATION_LIMIT = 1, 2, 3
"""Codes of `info.status`. From the last one up they are failures."""


class Outcome(NamedTuple):
    x: Tensor
    status: Tensor
    iterations: Tensor
    residual: Tensor


def solve_or_warn(A: Any, b: Tensor, *, log: Callable[[Any], None] | None = None, **options: Any) -> Outcome:
    """`solve_ex` itself warns of the rounding floor and of a failure in the backward pass."""
    x, info = tsolve.solve_ex(A, b, **options)
    if log is not None:
        log(info)
    if (info.status >= ITERATION_LIMIT).any():
        message = f"the solve did not converge, so its result and its gradients are inexact: {info}"
        warnings.warn(message, RuntimeWarning, stacklevel=_levels_to_user())
    return Outcome(x, info.status, info.iterations, info.residual)


def _levels_to_user() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("tsolve.", "torch.")):
        level, frame = level + 1, frame.f_back
    return level


def refuse(reason: str, **is_set: bool) -> None:
    if names := [name for name, given in is_set.items() if given]:
        raise ValueError(f"{', '.join(names)} cannot take effect: {reason}")
