"""A multigrid hierarchy, and the policy for setting it up again.

The aggregates are chosen from one set of values and kept with the pattern, since later values in a training loop are
usually similar. A run that takes too many steps on them is cut short, and they are chosen anew.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._kernels.interface import ITERATIONS, STATUS, Mask, Reals, Status
from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...._kernels.sweeps import Sweep
from ...._operators.stored import StoredOperator
from ...._torch.untracked import untracked
from ...krylov.monitor import dot
from ...protocol import Problem, Result
from ..completion import Completion
from ..sweeps import SweepState
from . import levels
from .coarsening import Coarsening
from .cycle import v_cycle

# Of the smoother. The bound on the spectrum is loose for a system of equations, which a longer polynomial makes up for.
_DEGREE, _DEGREE_FOR_BLOCKS = 2, 3

# Stretched elements have error that oscillates every way and yet has little energy, since a mass matrix weighs it.
_DEGREE_IF_STRETCHED = 4

# A run on old aggregates may take this many times the steps that it took when they were new, and a few more.
_SLOWDOWN, _SPARE_STEPS = 1.5, 4

# Steps for a tenfold reduction, if the method never converged on the aggregates when they were new.
_USUAL_RATE = 3.0


class Aggregates(NamedTuple):
    """The coarsenings of all levels, and what they were chosen for."""

    block: int
    nullspace: Tensor | None
    ways: list[Coarsening]
    rates: dict[str, float]
    """For each method, its steps for a tenfold reduction on the values that these were chosen for."""


class Symbolic(NamedTuple):
    fine: Completion
    latest: dict[torch.dtype, Aggregates]


class Hierarchy(SweepState):
    """The levels for one set of values."""

    def __init__(self, symbolic: Symbolic, A: StoredOperator, block: int, nullspace: Tensor | None) -> None:
        """`nullspace` is (n, m), or None for a constant in each of a node's `block` unknowns."""
        super().__init__(A)
        (self._fine, self._latest), self._block, self._nullspace, self._reader = symbolic, block, nullspace, A.reader
        self._values = self._fine.values_from(A.sign_normalised())
        self._units = None
        if A.scaling is not None:  # Centred on 1, so that the coarse levels stay within the range of the dtype.
            logs = A.scaling.columns.log2()
            self._units = (logs.mean(1, keepdim=True).round() - logs).exp2().view(len(self._values), -1)
            self._units = self._units.to(self._values.dtype)
        if (kept := self._latest.get(self._values.dtype)) is None or not self._may_reuse(kept):
            self.rebuild()
            return
        self.kernels.keep_for_replay(kept)
        self._levels = levels.refresh(self._fine, self._values, self._units, kept.ways, self._reader)
        self.rates, self.is_reused, self._ways = kept.rates, True, kept.ways

    def _may_reuse(self, kept: Aggregates) -> bool:
        given, old = self._nullspace, kept.nullspace
        if kept.block != self._block or (given is None) != (old is None):
            return False
        if self._reader.is_capturing:
            return True
        # Kept aggregates make the last bits of a result depend on earlier calls.
        is_same = given is None or old is None or torch.equal(given, old)
        return is_same and not torch.are_deterministic_algorithms_enabled()

    def rebuild(self) -> list[levels.Level]:
        """Choose the aggregates for these values. The old levels go first, to make room."""
        self._reader.confirm("multigrid chooses its aggregates on the host. Run the same step once before capture")
        values, given = self._values, self._nullspace
        if given is not None and not given.isfinite().all():
            raise ValueError("near_nullspace has a non-finite value (NaN or Inf), or the coordinates have one")
        self._latest.pop(values.dtype, None)
        self._arranged, self._levels = {}, []
        with untracked(values.device):
            constants = torch.eye(self._block, dtype=values.dtype, device=values.device)
            nodes = self._fine.structure.shape[0] // self._block
            nullspace = constants.repeat(nodes, 1) if given is None else given.clone()
            built, ways = levels.build(self._fine, values, self._units, nullspace, self._block, self._reader)
        self._ways, self._levels, self.rates, self.is_reused = ways, built, {}, False
        self._latest[values.dtype] = Aggregates(self._block, None if given is None else nullspace, ways, self.rates)
        return built

    def sweeps(self, *, adjoint: bool) -> tuple[list[Sweep], int]:
        built = self._levels or self.rebuild()  # A rebuild was interrupted, or is under way in another thread.
        degree = _DEGREE if self._block == 1 else _DEGREE_FOR_BLOCKS
        is_stretched = any(way.is_stretched for way in self._ways)
        return v_cycle(built, _DEGREE_IF_STRETCHED if is_stretched else degree, adjoint=adjoint)


def run_watching_the_rate(
    own: list[Hierarchy], method: str, problem: Problem, run: Callable[[Problem], Result]
) -> Result:
    """Each rank has a hierarchy of its own, unless it has no rows, and all decide together. After a rebuild, refinement
    carries on from the result of the run that was cut short."""
    ranks = problem.A.ranks

    def rebuild() -> None:
        with ranks.together():
            for hierarchy in own:
                hierarchy.rebuild()

    old_rates = [hierarchy.rates.get(method, _USUAL_RATE) for hierarchy in own if hierarchy.is_reused]
    reused, total_rate = ranks.count([len(old_rates), sum(old_rates, 0.0)])
    if problem.is_fixed_budget:  # Poor aggregates would cost accuracy, and nothing would show it.
        if reused:
            rebuild()
        return run(problem)
    decades = np.maximum(-np.log10(problem.tolerance), 1)

    def note_the_rate(x: Tensor, table: Reals) -> None:
        # Only a run that took some steps and converged shows how fast new aggregates are.
        steps = table[..., ITERATIONS]
        rates = (steps / decades)[(table[..., STATUS] == Status.CONVERGED) & (steps > 0)]
        for hierarchy in own if rates.size else ():
            hierarchy.rates.setdefault(method, float(rates.max()))

    def rebuild_if_cut_short(x: Tensor, table: Reals) -> Result | None:
        is_cut_short = (table[..., STATUS] != Status.CONVERGED) & (table[..., ITERATIONS] < problem.budget)
        if not is_cut_short.any():
            return None
        rebuild()
        if not (is_dropped := is_cut_short & _is_too_large(problem, x)).any():
            return None
        table = table.copy()
        table[is_dropped, STATUS] = Status.ITERATION_LIMIT
        return Result(x.masked_fill(torch.from_numpy(is_dropped[..., None]).to(x.device), 0), torch.from_numpy(table))

    if not reused:
        return run(problem).then(note_the_rate)
    allowed = (_SLOWDOWN * total_rate / reused * decades).astype(np.int64) + _SPARE_STEPS
    return run(problem._replace(budget=np.minimum(problem.budgets, allowed))).then(rebuild_if_cut_short)


def _is_too_large(problem: Problem, x: Tensor) -> Mask:
    """Whether rounding x would alone leave more than the tolerance. Aggregates from a nonsingular matrix can drive
    the iterate of a singular one far into its null space, from where no later step would bring it back."""
    noise, r = widen(problem.A(x * probe(x, 0))) * torch.finfo(x.dtype).eps, widen(problem.b)
    squares = problem.A.ranks.total(torch.stack([dot(noise, noise), dot(r, r)])).real.squeeze(-1).cpu().numpy()
    return ~(squares[0] <= problem.tolerance**2 * squares[1])
