"""The exception and the warning of the numerical contract."""

from typing import Any

import torch
from torch import Tensor


class SolveError(torch.linalg.LinAlgError):  # type: ignore[name-defined]
    """A solve did not reach its tolerance. The message names the cause and what to try.

    Attributes:
        x: the result as far as it got. Systems and columns that did converge hold their solutions.
        info: what `solve_ex` would have returned with it.
    """

    def __init__(self, message: str, x: Tensor | None = None, info: Any = None) -> None:
        super().__init__(message)
        self.x, self.info = x, info

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.x, self.info)


class PrecisionWarning(RuntimeWarning):
    """The result is as accurate as its dtype allows, which is short of the tolerance."""
