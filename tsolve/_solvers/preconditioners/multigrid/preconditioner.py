"""Multigrid as a solver: its options, and the problems for which it offers itself to "auto"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...._operators.protocol import Symmetry
from ...._operators.stored import StoredOperator
from ...._sparse.indices.structure import Structure
from ... import memory
from ...krylov.monitor import dot
from ...protocol import Advice, Preconditioner, Problem, Result, Workload
from ..completion import whole_diagonal
from ..sweeps import SweepPreconditioner
from .hierarchy import Hierarchy, Symbolic, run_watching_the_rate
from .options import AMG, check_fit, near_nullspace_of

# It repays its set-up from this many unknowns. On a GPU that is mostly the host's time, so there the work counts too.
_LEAST_ROWS, _LEAST_WORK_ON_A_GPU = 10_000, 500_000

# With a larger skew part, convection outweighs diffusion on the coarse levels.
_MOST_SKEW = 0.1

# In its steps with CG: a set-up on a known pattern, and a usual solve.
_SET_UP, _SOLVE = 8, 13

# The steps after which it has failed, on a definite matrix and on any other.
_TRIAL_IF_DEFINITE, _TRIAL = 100, 30

_NUMBERS_FOR_AN_ENTRY, _VECTORS = 24, 10


def _has_room(A: StoredOperator, workload: Workload) -> bool:
    numbers = _NUMBERS_FOR_AN_ENTRY * workload.entries + _VECTORS * workload.columns * workload.rows
    return memory.fits(8 * (1 + workload.is_complex) * workload.systems * numbers / memory.SHARE, A.values.device)


def _skew_share(A: StoredOperator) -> Tensor:
    """‖A − Aᴴ‖ / ‖A‖, as one vector sees them."""
    x = probe(A.like, 0).expand_as(A.like)[:, None]
    plain, adjoint = widen(A(x)), widen(A.adjoint_product(x))
    skew = plain - (adjoint if A.scale is None else adjoint * A.scale[:, None, None])
    skew_squares, squares = A.ranks.total(torch.stack([dot(skew, skew), dot(plain, plain)])).real
    return (skew_squares / squares).sqrt().nan_to_num(0).max()


def _fields_that_diffuse(A: StoredOperator, workload: Workload, method: Any) -> int:
    """In a large matrix most of whose rows sum to zero, something diffuses. If their other entries have the diagonal's
    weight and no more, it is one such field. If they form blocks, it is several. Otherwise this is 0."""
    ranks, structure, reader = A.ranks, A.structure, A.reader

    def holds_in_most(name: str, rows: Tensor, share: float) -> bool:
        return reader.holds(name, ranks.total(rows.count_nonzero()) >= share * workload.systems * A.n)

    is_large = workload.rows >= _LEAST_ROWS and (workload.on_cpu or workload.work >= _LEAST_WORK_ON_A_GPU)
    is_unsuited = structure.n < structure.shape[0] or structure.rows.dtype != torch.int32
    if not ranks.anywhere(is_large) or ranks.anywhere(is_unsuited):
        return 0
    ones, sizes = torch.ones_like(A.like[:, None]), A.packed.diagonal[:, None].abs()
    diffuses = holds_in_most("sums to zero", A(ones).abs() < 0.05 * sizes, 0.6)
    if not diffuses or ranks.anywhere(not _has_room(A, workload)):
        return 0
    if method.requires == Symmetry.GENERAL and reader.holds("is convective", _skew_share(A) > _MOST_SKEW):
        return 0
    if ranks.anywhere((block := structure.by_rows.profile.block) > 1):
        return max(2, block)
    return int(holds_in_most("is like an M-matrix", A.magnitudes(ones) < 3 * sizes, 0.9))


class Multigrid(SweepPreconditioner):
    name, option_type, options, usage = "amg", AMG, AMG(), "AMG(...)"
    slowdown, advises_from = 16, _LEAST_ROWS

    def check_fit(self, options: AMG, A: Any, rows: int) -> None:
        check_fit(options, A, rows)

    def analyse(self, structure: Structure) -> Symbolic:
        return Symbolic(whole_diagonal(structure), {})

    def setup(self, symbolic: Symbolic, A: StoredOperator) -> Hierarchy:
        if (nullspace := near_nullspace_of(self.options)) is not None:
            nullspace = nullspace.to(A.values).resolve_conj().reshape(len(nullspace), -1)
            nullspace = nullspace.repeat(A.structure.shape[0] // len(nullspace), 1)
        return Hierarchy(symbolic, A, int(self.options.block_size), nullspace)

    def supervise(
        self, state: Hierarchy | None, method: str, problem: Problem, run: Callable[[Problem], Result]
    ) -> Result:
        if problem.A.reader.is_capturing:  # A graph keeps the aggregates of its warm-up.
            return run(problem)
        return run_watching_the_rate([] if state is None else [state], method, problem, run)

    def first_advice(self, A: StoredOperator, workload: Workload, method: Any) -> Advice | None:
        if _fields_that_diffuse(A, workload, method) != 1:
            return None
        time = (_SET_UP / workload.columns + 2 * _SOLVE) * self.slowdown * workload.product_time()
        return Advice(self, _TRIAL_IF_DEFINITE if method.requires == Symmetry.DEFINITE else _TRIAL, time)

    def second_advice(self, A: StoredOperator, workload: Workload, method: Any) -> Preconditioner | None:
        if method.requires != Symmetry.DEFINITE:
            return None
        if isinstance(method.preconditioner, Multigrid):
            return method.preconditioner
        fields = _fields_that_diffuse(A, workload, method)
        return self.configured(options=AMG(block_size=fields)) if fields > 1 else None
