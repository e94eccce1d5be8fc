"""Notice that multigrid's aggregates, which were chosen for earlier values, have begun to hurt."""

import functools

import numpy as np

from .._kernels.interface import Stop
from .._preconditioners.multigrid.hierarchy import Hierarchy
from .._preconditioners.swept import SetUp
from .interface import Method, Outcome, Problem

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
    if np.any((outcome.stop != Stop.MET) & (outcome.iterations < problem.budget)):
        rebuild()
    return outcome
