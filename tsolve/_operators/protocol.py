"""What the solvers and the derivative rules need of a linear map, whatever its kind.

A `Form` is the map without its numbers, and *params* are the tensors that hold those. Together they make an `Operator`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Mask, Residual, Scaling
from .._kernels.portable import widen
from .._kernels.readback import Reader
from .functions import LinearMap
from .ranks import ALONE, Ranks

if TYPE_CHECKING:
    from .stored import StoredOperator


class Symmetry(IntEnum):
    """What a matrix is, or what a method needs it to be. Each implies those before it."""

    GENERAL = 0
    HERMITIAN = 1
    DEFINITE = 2
    """As far as one can tell beforehand, which is that the diagonal has one sign."""


class Form(ABC):
    """The way in which A depends on its params. It is made for one call, or lives as long as a `Solver`."""

    has_entries = False
    """If so, the params have a leading batch dimension, into which vmap can merge its own."""

    ranks: Ranks = ALONE

    @abstractmethod
    def pullback(
        self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor
    ) -> Sequence[Tensor | None]:
        """The gradient of Re⟨y, A(params) x⟩ for each wanted param."""

    @abstractmethod
    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
        """Ȧ x, or Ȧᴴ x."""

    @abstractmethod
    def bind(self, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool) -> "Operator":
        """A or Aᴴ, for vectors of like's dtype and device."""

    @property
    def memory(self) -> dict[Any, Any]:
        """Where a Reader remembers its decisions."""
        return {}

    @property
    def members(self) -> int:
        """The systems that each copy of the params stands for."""
        return 1

    @property
    def device(self) -> torch.device | None:
        """Where its entries are, if it has any."""
        return None

    def to_tasks(self, b: Tensor, role: str) -> Tensor:
        """From the primitive's (copies, n, columns) to a view with a solver's shape, (systems, columns, n)."""
        return b.mT

    def from_tasks(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.mT.contiguous()

    @abstractmethod
    def is_empty(self, tasks: Tensor) -> bool:
        """Whether there is nothing to solve."""

    def shown(self, x: Tensor, role: str) -> Tensor:
        """The part of a solver's vectors that the user asked for."""
        return x

    def fingerprint(self, params: Sequence[Tensor], like: Tensor) -> Any:
        """An object whose `verify` raises if A has changed behind autograd's back, or None if it cannot."""
        return None


class Operator(ABC):
    """A or Aᴴ with its numbers, acting on (systems, columns, n) vectors.

    It lives for one solve, or as long as a `Solver`'s values stay the same. The attributes from `scale` on are valid
    after `prepare`.
    """

    n: int
    """The unknowns of one system, over all ranks."""

    is_adjoint: bool
    reader: Reader

    ranks: Ranks = ALONE
    """The processes among which the rows are shared out. Every sum over rows is completed through them."""

    states: dict[Any, Any]
    shared_states: dict[Any, Any]
    """What solvers have set up for this operator alone, and for A and Aᴴ together. A state never refers back to it."""

    scale: Tensor | None = None
    """For each system, the power of two by which the products exceed the user's."""

    has_sound_rows = True
    """Whether every row is finite and, as far as is known, not all zeros."""

    @property
    def entries(self) -> "StoredOperator | None":
        """The operator as a stored matrix, if it is one."""
        return None

    def prepare(self, *, test_symmetry: bool = False) -> None:  # noqa: B027 (not every operator has any work to do)
        """Get ready for products. A second call does nothing."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The scaled product."""

    def as_map(self) -> LinearMap:
        """The same, without a wrapper if it is a function of the user's."""
        return self

    @property
    def is_finite(self) -> Mask:
        """For each system."""
        return np.array([self.has_sound_rows])


class SquareOperator(Operator):
    """An operator whose solutions are judged by their residuals."""

    is_uneven = False
    """Whether its rows are known to differ so much in size that the plain residual can hide some of them."""

    scaling: Scaling | None = None
    """If this is R A C for the user's A, or for Aᴴ, that R and C."""

    nullspace: Any = None
    """Its NullSpace, once a solve has checked the one that the user gave."""

    def equilibrated(self, *, sparingly: bool = False) -> "SquareOperator":
        """The operator on which solvers should work. It is R A C if A or Aᴴ, whichever came first, needs that."""
        return self

    @abstractmethod
    def adjoint(self) -> "SquareOperator":
        """The other one of A and Aᴴ, ready for products."""

    def precise_residual(self, b: Tensor, x: Tensor) -> Tensor:
        """b − A x for vectors in double precision, without `scale`, and with as little rounding error as can be had."""
        product = widen(self(x.to(self.like.dtype)))
        return b - (product if self.scale is None else product / self.scale[:, None, None])

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor with the dtype, the device and the last size of its vectors."""

    @abstractmethod
    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        """As `Kernels.residual`."""

    @abstractmethod
    def magnitudes(self, x: Tensor) -> Tensor:
        """|A||x|, in the scale of the product."""

    @abstractmethod
    def symmetry(self) -> Symmetry:
        """What all finite systems have in common."""

    @property
    @abstractmethod
    def is_hermitian(self) -> Mask:
        """For each system, by a test of the numbers."""

    @abstractmethod
    def as_given(self, system: int) -> Any:
        """One system as the public object that a function of the user's gets."""

    @abstractmethod
    def non_finite(self, system: int) -> str:
        """Where it is not finite, in the user's words."""
