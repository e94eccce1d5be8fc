"""What the recurrences in torch operations share: inner products, and a stop mask for each task."""

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Status
from ..._kernels.portable import widen
from ..protocol import Problem, Result
from .stalls import StallWatch

# Steps between two looks at the stop masks, on a device where a look waits for the queue to drain.
POLL_INTERVAL = 8

# From this length on, a call of BLAS for each task costs less than the temporary that holds the terms of all.
_LONG = 2**14


def dot(a: Tensor, b: Tensor) -> Tensor:
    """aᴴ b for each task, summed in double precision, as (systems, columns, 1)."""
    double = torch.promote_types(a.dtype, torch.float64)
    if a.is_cpu and a.dtype == double and a.shape[-1] >= _LONG and a.shape == b.shape:
        sums = [torch.vdot(*pair) for pair in zip(a.flatten(0, 1), b.flatten(0, 1), strict=True)]
        return (sums[0] if len(sums) == 1 else torch.stack(sums)).view(*a.shape[:2], 1)
    return (a.conj() * b).sum(-1, keepdim=True, dtype=double)


def norm(a: Tensor) -> Tensor:
    return dot(a, a).real.sqrt()


class Monitor:
    """The inner products and stopping tests of one run of a recurrence.

    A task that has stopped stays in the batch, with all its coefficients zero. Residuals are normalised, so that their
    squares stay in range in single precision.
    """

    def __init__(self, problem: Problem, shadow: Tensor) -> None:
        def per_task(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array[..., None].copy()).to(problem.b.device)

        budgets, self.shadow = problem.budgets, shadow
        wanted = budgets > 0
        self.active, self._dtype, self.ranks = per_task(wanted), problem.b.dtype, problem.A.ranks
        size = self.norm(widen(problem.b))
        self._size = torch.where(self.active, size, 1).to(self._dtype)
        self.first_residual = (problem.b / self._size).masked_fill_(~self.active, 0)
        self._tolerance = per_task(np.broadcast_to(problem.tolerance, wanted.shape))
        self._budget, self.max_steps = per_task(budgets), int(budgets.max())
        self._least_budget = int(budgets.min(where=wanted, initial=self.max_steps))
        self._iterations, self._zero = torch.zeros_like(self._budget), size.new_zeros(())
        self._stop = per_task(np.where(wanted, Status.RUNNING, Status.ITERATION_LIMIT))
        self._estimate = torch.ones_like(self._tolerance)
        self._steps, self._watch, self._listener = 0, StallWatch(problem.is_hopeless), problem.listener
        self._poll_interval = 1 if problem.b.device.type == "cpu" else POLL_INTERVAL

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        """Over the rows of all ranks."""
        return self.ranks.total(dot(a, b))

    def dots(self, *pairs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Several for the latency of one. Without a preconditioner two of them may be the same."""
        distinct = {(id(a), id(b)): (a, b) for a, b in pairs}
        own = {key: dot(*pair) for key, pair in distinct.items()}
        return self.ranks.total(torch.stack([own[id(a), id(b)] for a, b in pairs])).unbind()

    def norm(self, a: Tensor) -> Tensor:
        return self.dot(a, a).real.sqrt()

    def coefficient(self, scalar: Tensor) -> Tensor:
        """The scalar in the vectors' dtype, or zero for a task that has stopped."""
        return torch.where(self.active, scalar, self._zero).to(self._dtype)

    def halt(self, condition: Tensor, reason: Status) -> None:
        halted = self.active & condition
        self._stop.masked_fill_(halted, int(reason))
        self.active = self.active ^ halted

    def count_step(self, estimate: Tensor) -> None:
        self._steps, self._iterations, self._estimate = self._steps + 1, self._iterations + self.active, estimate
        if self._listener is not None and (self._listener.every_step or self._steps % self._poll_interval == 0):
            self._listener.note(_to_host(self._iterations), _to_host(estimate))
        self.halt(estimate <= self._tolerance, Status.CONVERGED)
        self.halt(~(estimate < 1 / torch.finfo(self._dtype).eps), Status.BREAKDOWN)  # Beyond recovery, or NaN.
        if self._steps >= self._least_budget:
            self.halt(self._iterations >= self._budget, Status.ITERATION_LIMIT)

    def running(self, x: Tensor) -> bool:
        """Whether to take another step. Most calls answer without reading the device."""
        if self._steps >= self._watch.next_check:
            abandoned = self._watch.abandoned(_to_host(self.active), _to_host(self._estimate), x * self._size)
            self.halt(torch.from_numpy(abandoned[..., None]).to(x.device), Status.STAGNATED)
        if self._steps % self._poll_interval and self._steps < self.max_steps:
            return True
        return bool(self.active.any())

    def result(self, x: Tensor) -> Result:
        return Result(x.mul_(self._size), torch.cat((self._stop, self._iterations), -1).double())


def _to_host(per_task: Tensor) -> np.ndarray:
    return per_task.squeeze(-1).cpu().numpy()
