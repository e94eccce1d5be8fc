"""Notice that multigrid's aggregates, which were chosen for earlier values, have begun to hurt."""

import functools

import numpy as np
import torch
from torch import Tensor

from ...._kernels.interface import Mask, Stop
from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...krylov.monitor import dot
from ...protocol import Method, Outcome, Problem
from ..swept import SetUp
from .hierarchy import Hierarchy

# A run on old aggregates may take this many times the steps that it took when they were new, and a few more.
_SLOWDOWN, _SPARE_STEPS = 1.5, 4

# Steps for a tenfold reduction, if the method never converged on them when they were new.
_USUAL_PACE = 3.0


def renewing(method: Method, set_up: SetUp | None) -> Method:
    """A run that overstays is cut short, and the hierarchy is rebuilt. The driver then carries on from its result.

    Each rank has a hierarchy of its own, unless it has no rows, and all decide together.
    """
    return method._replace(run=functools.partial(_run, method, [set_up] if isinstance(set_up, Hierarchy) else []))


def _run(method: Method, own: list[Hierarchy], problem: Problem) -> Outcome:
    def rebuild() -> None:
        with problem.ranks.together():
            for hierarchy in own:
                hierarchy.rebuild()

    old_paces = [hierarchy.paces.get(method.name, _USUAL_PACE) for hierarchy in own if hierarchy.is_inherited]
    heirs, total_pace = problem.ranks.count([len(old_paces), sum(old_paces, 0.0)])
    if problem.is_hopeless is None:  # On a fixed budget, poor aggregates would cost accuracy, and nothing would tell.
        if heirs:
            rebuild()
        return method.run(problem)
    decades = np.maximum(-np.log10(problem.tolerance), 1)
    if not heirs:
        outcome = method.run(problem)
        # A run that failed would excuse any aggregates, and one that had nothing to do would excuse none.
        paces = (outcome.iterations / decades)[(outcome.stop == Stop.MET) & (outcome.iterations > 0)]
        for hierarchy in own if paces.size else ():
            hierarchy.paces.setdefault(method.name, float(paces.max()))
        return outcome
    allowed = (_SLOWDOWN * total_pace / heirs * decades).astype(np.int64) + _SPARE_STEPS
    outcome = method.run(problem._replace(budget=np.minimum(problem.budget, allowed)))
    if np.any(is_cut_short := (outcome.stop != Stop.MET) & (outcome.iterations < problem.budget)):
        rebuild()
        return _without(outcome, is_cut_short & _is_swollen(problem, outcome.correction))
    return outcome


def _is_swollen(problem: Problem, correction: Tensor) -> Mask:
    """Whether rounding it would alone leave more than the tolerance. Aggregates from a nonsingular matrix can drive
    the iterate of a singular one far into its null space, from where no later step would bring it back."""
    noise = widen(problem.operator(correction * probe(correction, 0))) * torch.finfo(correction.dtype).eps
    r = widen(problem.r)
    squares = problem.ranks.total(torch.stack([dot(noise, noise), dot(r, r)])).real.squeeze(-1).cpu().numpy()
    return ~(squares[0] <= problem.tolerance**2 * squares[1])


def _without(outcome: Outcome, tasks: Mask) -> Outcome:
    if not tasks.any():
        return outcome
    correction = outcome.correction.masked_fill(torch.from_numpy(tasks[..., None]).to(outcome.correction.device), 0)
    return Outcome(correction, outcome.iterations, np.where(tasks, Stop.SPENT, outcome.stop))
