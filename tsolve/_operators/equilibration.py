"""Scale the rows and columns of a matrix, so that each has a 1-norm near 1.

That scaling is unique for a matrix that is not reducible, whatever units it came in (Sinkhorn and Knopp, 1967). The
maximum norm would converge sooner, but has many fixed points, some as ill-conditioned as the start. Rows and columns
move at the same time, which keeps a Hermitian matrix Hermitian (Knight, Ruiz and Uçar, 2014).

Everything here is a base-2 logarithm, in a (2, systems, n) tensor for the rows and the columns.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._kernels import moduli_of
from .._kernels.interface import (
    BALANCE_TOLERANCE,
    LARGEST_NORM,
    LARGEST_SKEW,
    MAX_EXPONENT,
    MOST_SWEEPS,
    PROGRESS_OF_A_SWEEP,
    Scaling,
)
from .._kernels.portable import widen
from .._kernels.readback import Reader
from .ranks import ALONE

if TYPE_CHECKING:
    from .stored import StoredOperator

# A replay cannot add sweeps, so it has this many more than the warm-up needed.
_SPARE_SWEEPS = 8

_ITERATES, _SWEEPS = "whether equilibration iterates", "the sweeps of equilibration"


def can_equilibrate(reader: Reader) -> bool:
    """A captured graph can only if its warm-up did."""
    return not reader.is_capturing or bool(reader.recall(_ITERATES))


def equilibration(A: "StoredOperator") -> tuple[Tensor, Scaling]:
    """The values of R A C and their scaling, for A as it was given."""
    moduli = moduli_of(widen(A.given_values)).nan_to_num_(0, 0)
    scaling = _in_one_launch(A, moduli) or _scaling_of(A, moduli)
    sides = (side.view(len(moduli), side.numel() // len(moduli), 1) for side in scaling[:2])
    at_entries = A.whole.sampled_product(*sides)
    scaled = at_entries * A.given_values if A.given_values.is_complex() else at_entries.mul_(A.given_values)
    return scaled.to(A.given_values.dtype), scaling


def _in_one_launch(A: "StoredOperator", moduli: Tensor) -> Scaling | None:
    """If the device has a kernel for it that suits the pattern."""
    if A.ranks is not ALONE or A.kernels.EQUILIBRATE is None:
        return None
    *_, zeros_on_diagonal, _ = A.statistics_table
    scaling = A.kernels.EQUILIBRATE(*_by_rows_and_columns(A, moduli), A.unscaled.diagonal, zeros_on_diagonal)
    if scaling is not None:
        A.reader.remember(_ITERATES, True)
    return scaling


def _by_rows_and_columns(A: "StoredOperator", moduli: Tensor) -> tuple[list[Any], list[Tensor]]:
    orientations = A.given.by_rows, A.given.by_cols
    return [each.layout for each in orientations], [each.gather(moduli) for each in orientations]


def _scaling_of(A: "StoredOperator", moduli: Tensor) -> Scaling:
    ranks = A.ranks

    def product(side: int, x: Tensor) -> Tensor:
        return A.product_with(moduli, x, adjoint=bool(side))

    def log_norms(logs: Tensor) -> Tensor:
        """Zero for an empty row or column. If the moduli are symmetric, the rows may stand for the columns."""
        factors = logs.exp2()[:, :, None]
        for side, sums in enumerate([product(side, factors[-1 - side]) for side in range(len(logs))]):
            factors[side].mul_(sums)
        return factors.squeeze(2).log2_().nan_to_num_(0, 0, 0)

    logs = (-0.5 * widen(A.unscaled.diagonal).abs().log2()).nan_to_num_(0, 0, 0).expand(2, -1, -1)
    norms = log_norms(logs)
    excess = torch.maximum(norms.amax(0).clip(min=0) / LARGEST_NORM, (norms[0] - norms[1]).abs() / LARGEST_SKEW)
    *_, zeros_on_diagonal, _ = A.statistics_table
    is_active = (ranks.largest(excess) > 1) | (zeros_on_diagonal > 0)
    if A.reader.holds(_ITERATES, is_active.any()):
        logs = _balanced(A, moduli, log_norms, logs, is_active).expand_as(logs)

    # Rounded apart, so that rounding errors in the entries cannot make R differ from C.
    common, opposite = ((logs[0] + logs[1]) / 2).round_(), ((logs[0] - logs[1]) / 2).round_()
    factors = torch.stack((common + opposite, common - opposite)).clip_(-MAX_EXPONENT / 2, MAX_EXPONENT / 2)
    rows, columns = factors = torch.ldexp(torch.ones_like(factors), factors)
    spread = (ranks.largest(factors).sqrt() * ranks.largest(1 / factors).sqrt()).prod(0)
    return Scaling(rows, columns, spread)


def _balanced(
    A: "StoredOperator", moduli: Tensor, log_norms: Callable[[Tensor], Tensor], logs: Tensor, is_active: Tensor
) -> Tensor:
    """If the moduli are symmetric, the columns' sweeps would repeat the rows' bit for bit, so they are left out."""
    if A.ranks is ALONE and A.kernels.BALANCE is not None:
        layouts, in_order = _by_rows_and_columns(A, moduli)
        logs = logs[:1] if A.given.is_symmetric and torch.equal(*in_order) else logs
        return A.kernels.BALANCE(layouts, in_order, logs, is_active)
    return _swept(A, log_norms, logs, is_active)


def _swept(A: "StoredOperator", log_norms: Callable[[Tensor], Tensor], logs: Tensor, is_active: Tensor) -> Tensor:
    """Each sweep divides every row and column by the root of its norm. That is a descent on a convex function, and
    takes hundreds of sweeps to carry a block across many orders of magnitude. Nesterov's momentum, restarted when it
    points uphill (O'Donoghue and Candès, 2015), cuts them to dozens.

    A structurally singular matrix has no such scaling, and its factors drift for ever. So the result is the last sweep
    that clearly reduced the imbalance.
    """
    ranks, reader = A.ranks, A.reader
    best, velocity, count = logs, torch.zeros_like(logs), logs.new_zeros(logs.shape[1], 1)
    least = torch.full_like(count, torch.inf)
    most = _SPARE_SWEEPS + max(reader.recall(_SWEEPS), default=0) if reader.is_capturing else MOST_SWEEPS
    is_active = is_active[:, None]
    for sweep in itertools.count():
        step = log_norms(logs).mul_(-0.5)
        imbalance = 2 * ranks.largest(step).amax(0)[:, None]
        is_best = is_active & ((imbalance < PROGRESS_OF_A_SWEEP * least) | (imbalance < BALANCE_TOLERANCE))
        best, least = logs.where(is_best, best), imbalance.where(is_best, least)
        is_active = is_active & (imbalance >= BALANCE_TOLERANCE)
        if sweep == most or not (reader.is_capturing or reader.read(is_active.double())[0].any()):
            break
        count = (count + 1) * (ranks.total((step * velocity).sum((0, 2)))[:, None] >= 0)
        momentum = count / (count + 3)
        velocity.mul_(momentum).add_(step)
        logs = logs.addcmul(momentum, velocity).add_(step).clip_(-MAX_EXPONENT / 2, MAX_EXPONENT / 2)
    if not reader.is_capturing:
        reader.remember(_SWEEPS, sweep)
    return best
