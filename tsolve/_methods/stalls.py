"""Notice that a long run has stopped making progress."""

import numpy as np
from torch import Tensor

from .._kernels.interface import Mask, Reals
from .interface import Problem

_FIRST_CHECK = 512


class StallWatch:
    """Looks each time the step count has doubled.

    A plateau proves nothing, since CG can sit on one for n/2 steps and then finish. It only earns the
    question whether the task is hopeless, so a run that converges steadily never pays for asking.
    """

    def __init__(self, problem: Problem) -> None:
        self.next_check = _FIRST_CHECK
        self._is_hopeless, self._last_estimate = problem.is_hopeless, problem.r_norm

    def abandoned(self, running: Mask, estimate: Reals, correction: Tensor) -> Mask:
        stalled = running & (estimate > 0.5 * self._last_estimate)
        self.next_check, self._last_estimate = 2 * self.next_check, estimate.copy()
        if self._is_hopeless is None or not stalled.any():
            return np.zeros_like(stalled)
        return stalled & self._is_hopeless(correction)
