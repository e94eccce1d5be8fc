"""Which eigensolver suits a pencil."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._kernels.interface import Status
from ..._sparse.matrix import SparseMatrix
from ..direct import cost
from ..info import Record
from ..protocol import Workload
from . import shifts
from .complement import BlockMap
from .goal import Goal, Pairs
from .inverse import Inverse, cholesky_factors
from .lobpcg import lobpcg
from .pencil import NOT_DEFINITE, Matrix, Pencil, unit_columns
from .shift_invert import ShiftInvert

IterativeInverse = Callable[[Matrix, float, bool], BlockMap]
"""(K, rtol, whether a failure raises) -> K⁻¹ by "auto"."""

# With fewer entries, factors are cheap whatever their fill.
_WORTH_COMPARING = 200_000

# What LOBPCG with multigrid spends on each vector, in products with A. After that many steps it is given up.
_PRODUCTS_A_VECTOR, _MOST_STEPS = 1500, 150

# Its preconditioner solves with A + δM to one digit. δ is relative to the pencil's scale.
_INNER_RTOL, _DEPTH = 0.1, 1e-8


def eigenpairs(pencil: Pencil, goal: Goal, guess: Tensor | None, inverse_of: IterativeInverse, record: Record) -> Pairs:
    if isinstance(pencil.M, SparseMatrix) and not (pencil.M.diagonal().real > 0).all():
        raise ValueError(NOT_DEFINITE)
    record.method, guess = "lobpcg", None if guess is None else unit_columns(guess)
    if not pencil.has_entries and goal.target is None:
        return lobpcg(pencil, goal, lambda R: R, guess)
    if pencil.has_entries and goal.target is None and _are_factors_too_dear(pencil, goal):
        precondition = inverse_of(pencil.shifted(-_DEPTH * pencil.scale), _INNER_RTOL, False)
        limited = goal._replace(max_iterations=_MOST_STEPS) if goal.max_iterations is None else goal
        pairs = lobpcg(pencil, limited, precondition, guess)
        if pairs.status <= Status.ROUNDING_FLOOR or goal.max_iterations is not None:
            return pairs
        record.fallbacks, guess = (f"lobpcg: no convergence in {pairs.steps} steps",), pairs.vectors

    record.method = "lanczos"
    if goal.target is not None and not pencil.has_entries:
        inner_rtol = max(goal.rtol / 100, 10 * pencil.eps)
        inverse = Inverse(goal.target, inverse_of(pencil.shifted(goal.target), inner_rtol, True))
    else:
        _check_definite(pencil.M)
        inverse = shifts.below_the_spectrum(pencil) if goal.target is None else shifts.near(pencil, goal.target)
    return ShiftInvert(pencil, goal, inverse).run(guess)


def _check_definite(M: Matrix | None) -> None:
    """Its diagonal is positive, so that one which dominates its rows spares the factors."""
    if isinstance(M, SparseMatrix):
        row_sums = M.with_values(M.values.abs()) @ torch.ones_like(diagonal := M.diagonal().real)
        if not (2 * diagonal > row_sums).all() and cholesky_factors(M) is None:
            raise ValueError(NOT_DEFINITE)


def _are_factors_too_dear(pencil: Pencil, goal: Goal) -> bool:
    """Shift-invert factors twice, and solves for about 100 + 4k columns. Multigrid needs a positive diagonal."""
    K = pencil.shifted(-_DEPTH * pencil.scale)
    assert isinstance(K, SparseMatrix)
    if K.pattern.nnz < _WORTH_COMPARING or not (K.diagonal().real > 0).all():
        return False
    workload = Workload(pencil.n, K.pattern.nnz, 1, 100 + 4 * goal.k, K.dtype.is_complex, K.values.is_cpu)
    by_factors = cost.cholesky_time(K.pattern._structure, K.values, workload, repeats=2)
    return by_factors > _PRODUCTS_A_VECTOR * workload._replace(columns=goal.k + 4).product_time()
