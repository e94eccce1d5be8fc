"""What a method is given and what it returns."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from .._kernels.interface import Counts, Mask, Packed, Reals, Residual
from .._operators.ranks import Ranks

LinearMap = Callable[[Tensor], Tensor]
"""Acts on each vector of a (systems, columns, n) tensor."""

VectorMap = Callable[[Tensor], Tensor]
"""Acts on one vector."""


class Listener(Protocol):
    """Hears how a run is getting on."""

    every_step: bool
    """If not, it hears whatever a method knows without waiting for it."""

    def note(self, iterations: Counts, estimate: Reals) -> None:
        """Each task's steps so far, and its residual's norm relative to the first."""


class Problem(NamedTuple):
    """Solve A d = r from d = 0, for each task. The driver has scaled both A and r to moderate sizes."""

    operator: LinearMap
    packed: Packed | None
    """The operator's entries, if it has any."""
    ranks: Ranks
    """Among which the rows of the operator and of every vector are shared out."""
    preconditioner: LinearMap | None
    r: Tensor
    r_scale: Reals | None
    """The factor by which each task's r exceeds the user's residual, or None for 1."""
    operator_scale: Tensor | None
    """The factor by which each system's operator exceeds the user's, or None for 1."""
    tolerance: Reals | float
    """Relative to ‖r‖."""
    budget: Counts
    """The most steps to take. Zero for a task that needs none."""
    restarts: int
    """How many times the method has already run on these tasks."""
    is_hopeless: Callable[[Tensor], Mask] | None
    """Given d, the tasks on which further steps are known to be wasted. Costs several products."""
    check: Callable[[Tensor], Residual] | None = None
    """What the driver will do with d. A method may queue it early, so that the host does not wait for the device."""
    listener: Listener | None = None


class Outcome(NamedTuple):
    correction: Tensor
    iterations: Counts
    stop: Counts | Reals
    """A `Stop` for each task."""
    checked: Residual | None = None
    """The problem's check of this correction, if it was made."""


class Method(NamedTuple):
    name: str
    run: Callable[[Problem], Outcome]
    iterative: bool = True
    needs_hermitian: bool = False
    compiled: bool = False
    """Whether it has a compiled loop for stored matrices, plain or with a built-in preconditioner."""
