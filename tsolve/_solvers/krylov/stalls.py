"""Notice that a long run has stopped making progress."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..._kernels.interface import Mask, Reals

FIRST_CHECK = 512


class StallWatch:
    """Watches one run, and looks at it each time its step count has doubled.

    A plateau proves nothing, since CG can sit on one for n/2 steps and then finish. It only earns the
    question whether the task is hopeless, so a run that converges steadily never pays for asking.
    """

    def __init__(self, is_hopeless: Callable[[Tensor], Mask] | None, first_check: int = FIRST_CHECK) -> None:
        self.next_check, self._is_hopeless = first_check, is_hopeless
        self._last_estimate: Reals | float = 1.0

    def abandoned(self, running: Mask, estimate: Reals, correction: Tensor) -> Mask:
        """`estimate` is the residual's norm, relative to the first."""
        stalled = running & (estimate > 0.5 * self._last_estimate)
        self.next_check, self._last_estimate = 2 * self.next_check, estimate
        if self._is_hopeless is None or not stalled.any():
            return np.zeros_like(stalled)
        return stalled & self._is_hopeless(correction)
