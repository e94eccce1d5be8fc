"""Which eigensolver suits a pencil."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._kernels.interface import Status
from ..._sparse.errors import SolveError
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
from .shift_invert import WIDEST_RANGE, ShiftInvert, nearest
from .slicing import sliced

IterativeInverse = Callable[[Matrix, float, bool], BlockMap]
"""(K, rtol, whether a failure raises) -> K⁻¹ by "auto"."""

# With fewer entries, factors are cheap whatever their fill.
_WORTH_COMPARING = 200_000

# What LOBPCG with multigrid spends on each vector, in products with A. After that many steps it is given up.
_PRODUCTS_A_VECTOR, _MOST_STEPS = 1500, 150

# Its preconditioner solves with A + δM to one digit. δ is relative to the pencil's scale.
_INNER_RTOL, _DEPTH = 0.1, 1e-8

# An eigenvalue within so many roundings of the pencil's scale has few digits, unless its rows are far below that scale.
_UNRESOLVED, _FAR_BELOW = 1e6, 1e-3


def eigenpairs(
    pencil: Pencil, goal: Goal, guess: Tensor | None, inverse_of: IterativeInverse, record: Record
) -> tuple[Pencil, Pairs]:
    """With the pencil at the scale that suits them. That is not a typical row's if most rows hold a penalty."""
    if isinstance(pencil.M, SparseMatrix) and not (pencil.M.diagonal().real > 0).all():
        raise ValueError(NOT_DEFINITE)
    guess = None if guess is None else unit_columns(guess)
    search = functools.partial(_by_enough_shifts, goal=goal, guess=guess, inverse_of=inverse_of, record=record)
    pairs, sizes = search(pencil)
    while scale := _smaller_scale(pencil, pairs, sizes):
        try:
            finer, finer_sizes = search(rescaled := pencil.at_scale(scale))
        except SolveError:
            break
        if finer.status > max(pairs.status, Status.ROUNDING_FLOOR):
            break
        pencil, pairs, sizes = rescaled, finer, finer_sizes
    if scale:
        record.fallbacks += (f"{record.method}: the pairs were not resolved at the scale of the smallest rows",)
        pairs.limit_accuracy(pencil.eps * float((sizes.max() + pencil.scale) / (sizes.min() + scale)), goal.rtol)
    return pencil, pairs


def _smaller_scale(pencil: Pencil, pairs: Pairs, sizes: Tensor) -> float | None:
    """That of the rows on which an unresolved pair lies, if it is far below the pencil's."""
    is_unresolved = sizes < max(_UNRESOLVED * pencil.eps * pencil.scale, float(sizes.max()) / WIDEST_RANGE)
    if not is_unresolved.any() or pencil.least_scale >= _FAR_BELOW * pencil.scale:
        return None
    rows = pencil.rounding_of(pairs.values, pairs.vectors).cpu()
    # No scale resolves an eigenvalue that is zero by cancellation, and a smaller one could not even count it.
    is_cancelled = sizes < _UNRESOLVED * pencil.eps * rows
    scale = max(float(rows[is_unresolved].min()), float((rows * is_cancelled).max()), pencil.least_scale)
    return scale if scale < _FAR_BELOW * pencil.scale else None


def _by_enough_shifts(
    pencil: Pencil, goal: Goal, guess: Tensor | None, inverse_of: IterativeInverse, record: Record
) -> tuple[Pairs, Tensor]:
    """With the moduli of their eigenvalues, on the host."""
    pairs = _by_one_method(pencil, goal, guess, inverse_of, record)
    sizes, has_failed = pairs.values.abs().cpu(), pairs.status > Status.ROUNDING_FLOOR
    spread = max(float(sizes.max()), abs(goal.target or 0)) / (float(sizes.min()) + pencil.scale)
    is_spent = goal.max_iterations is not None and pairs.steps >= goal.max_iterations
    is_served = is_spent if has_failed else spread <= WIDEST_RANGE
    if is_served or not pencil.has_entries or _smaller_scale(pencil, pairs, sizes):
        return pairs, sizes
    record.fallbacks += (f"{record.method}: one shift did not serve all the pairs",)
    record.method = "lanczos"
    try:
        pairs = sliced(pencil, goal)
    except SolveError:
        if has_failed:
            raise
        pairs.limit_accuracy(pencil.eps * spread, goal.rtol)
    return pairs, pairs.values.abs().cpu()


def _by_one_method(
    pencil: Pencil, goal: Goal, guess: Tensor | None, inverse_of: IterativeInverse, record: Record
) -> Pairs:
    record.method = "lobpcg"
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
        # Without inertia, only the block's random columns can find a pair that the guess lacks.
        return ShiftInvert(pencil, goal, inverse).run(None if guess is None else guess[:, : goal.k])
    _check_definite(pencil.M)
    if goal.target is None:
        return ShiftInvert(pencil, goal, shifts.below_the_spectrum(pencil)).run(guess)
    return nearest(pencil, goal, goal.target, guess)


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
