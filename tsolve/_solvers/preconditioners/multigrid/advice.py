"""The problems for which multigrid offers itself to "auto"."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...._operators.protocol import Symmetry
from ...._operators.stored import StoredOperator
from ... import memory
from ...krylov.monitor import dot
from ...protocol import Workload
from .fields import Numbering, likely_numbering

LEAST_ROWS = 10_000
"""It repays its set-up from this many unknowns."""

# On a GPU the set-up is mostly the host's time, so there the work counts too.
_LEAST_WORK_ON_A_GPU = 500_000

# With a larger skew part, convection outweighs diffusion on the coarse levels.
_MOST_SKEW = 0.1

# A product is nearly zero in a row if it is under this share of the diagonal. It must be so in this share of the rows.
_NEARLY_ZERO, _MOST_ROWS = 0.05, 0.6

# In doubles, at the peak of the first set-up.
_NUMBERS_FOR_AN_ENTRY, _NUMBERS_FOR_A_ROW, _VECTORS = 7, 30, 10


def _has_room(A: StoredOperator, workload: Workload) -> bool:
    for_a_row = _NUMBERS_FOR_A_ROW + _VECTORS * workload.columns
    numbers = _NUMBERS_FOR_AN_ENTRY * workload.entries + for_a_row * workload.rows
    return memory.fits(8 * (1 + workload.is_complex) * workload.systems * numbers / memory.SHARE, A.values.device)


def _skew_share(A: StoredOperator) -> Tensor:
    """‖A − Aᴴ‖ / ‖A‖, as one vector sees them."""
    x = probe(A.like, 0).expand_as(A.like)[:, None]
    plain, adjoint = widen(A(x)), widen(A.adjoint_product(x))
    skew = plain - (adjoint if A.scale is None else adjoint * A.scale[:, None, None])
    skew_squares, squares = A.ranks.total(torch.stack([dot(skew, skew), dot(plain, plain)])).real
    return (skew_squares / squares).sqrt().nan_to_num(0).max()


def _holds(name: str, A: StoredOperator, condition: Callable[[StoredOperator], Tensor]) -> bool:
    """The reader may keep the condition for later, and A refers to the reader."""
    return A.reader.will_hold(name, partial(condition, cast(StoredOperator, weakref.proxy(A))))


def _are_under(A: StoredOperator, sizes: Tensor, bound: float, share: float) -> Tensor:
    """Whether the sizes are under `bound` times the diagonal in that share of the rows."""
    rows = (sizes.squeeze(1) / A.packed.diagonal).abs() < bound
    return A.ranks.total(rows.count_nonzero()) >= share * len(A.like) * A.n


def _sums_to_zero(A: StoredOperator, numbering: Numbering | None = None) -> Tensor:
    """Given a numbering, every other field changes its sign."""
    signs = torch.ones_like(A.like[:, None])
    if numbering is not None:
        signs.masked_fill_(numbering.fields(A) % 2 == 1, -1)
    return _are_under(A, A(signs), _NEARLY_ZERO, _MOST_ROWS)


def diffuses(A: StoredOperator, workload: Workload, method: Any) -> bool:
    """In a large matrix most of whose rows sum to zero, something diffuses."""
    ranks, structure = A.ranks, A.structure
    is_large = A.n >= LEAST_ROWS and (workload.on_cpu or ranks.count(workload.work) >= _LEAST_WORK_ON_A_GPU)
    is_unsuited = structure.n < structure.shape[0] or structure.rows.dtype != torch.int32
    if not is_large or ranks.anywhere(is_unsuited):
        return False
    if not _holds("sums to zero", A, _sums_to_zero) or ranks.anywhere(not _has_room(A, workload)):
        return False
    return method.requires != Symmetry.GENERAL or not _holds("is convective", A, lambda A: _skew_share(A) > _MOST_SKEW)


def several_fields(A: StoredOperator) -> Numbering | None:
    """If the pattern suggests fields, and a shift of each by itself costs no energy."""
    numbering = likely_numbering(A)
    return numbering if numbering and _holds("has fields", A, partial(_sums_to_zero, numbering=numbering)) else None


def is_like_an_m_matrix(A: StoredOperator) -> bool:
    """Whether the other entries of a row have about the diagonal's weight, as in diffusion on well-shaped elements."""

    def condition(A: StoredOperator) -> Tensor:
        return _are_under(A, A.magnitudes(torch.ones_like(A.like[:, None])), 3, 0.9)

    return _holds("is like an M-matrix", A, condition)
