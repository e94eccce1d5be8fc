"""The CUDA kernels: C++ compiled at run time, working on torch's memory and torch's current stream."""

import numpy as np
import torch
from torch import Tensor

from .. import portable
from ..interface import (
    ASYMMETRY_IN_EPSILONS,
    ITERATIONS,
    STOP,
    Loop,
    Loops,
    Meanwhile,
    Packed,
    Reals,
    Recurrence,
    Residual,
    Stop,
    Survey,
    Sweeps,
)
from ..profile import Profile
from .formats.balanced_csr import BalancedCsr
from .formats.sliced_ell import SlicedEll, suits_slices
from .preconditioners import apply_sweeps, arrange_sweeps, factor_incompletely, multiply_sparse, sweeps_argument
from .products.entries import sampled_product, sampled_sparse_product, sum_runs
from .products.multiplier import Multiplier, suits_blocks
from .runtime.launcher import in_use
from .runtime.teams import Storage
from .triangular.schedule import Schedule

__all__ = [
    "apply_sweeps",
    "arrange_sweeps",
    "factor_incompletely",
    "in_use",
    "multiply_sparse",
    "sampled_product",
    "sampled_sparse_product",
    "sum_runs",
]

# Entries read in one launch of a loop, and the most steps: Python sees Ctrl-C between launches, and a GPU that
# drives a display ends a kernel after a few seconds.
_WORK_PER_LAUNCH, _MAX_STEPS_PER_LAUNCH = 4_000_000_000, 4096

arrange_for_products, product, sampled_rows = Multiplier, Multiplier.product, Multiplier.sample
biased_product, both_gradients = Multiplier.biased_product, Multiplier.both_gradients
schedule, substitute = Schedule, Schedule.substitute


def storage_name(profile: Profile) -> str:
    if suits_blocks(profile):
        return f"BSR {profile.block}×{profile.block}"
    return "sliced ELL" if suits_slices(profile) else "load-balanced CSR"


def arrange(profile: Profile) -> Storage:
    return SlicedEll(profile) if suits_slices(profile) else BalancedCsr(profile)


def pack(layout: Storage, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Survey]:
    systems, allowed = values.shape[0] * layout.members, ASYMMETRY_IN_EPSILONS if test_symmetry else -1
    packed = values.new_empty(systems, layout.slots) if isinstance(layout, SlicedEll) else None
    diagonal, found = values.new_empty(systems, layout.n), np.empty((len(Survey._fields), systems))
    layout.launch(
        "packing", "pack", values.dtype, systems, 1, *layout.csr, values, packed, diagonal, allowed, table=found
    )
    return Packed(layout, values if packed is None else packed, diagonal), Survey(*found)


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    matrix.layout.launch("matrix", "apply", x.dtype, *x.shape[:2], matrix.values, x, y)
    return y


def magnitudes(matrix: Packed, x: Tensor) -> Tensor:
    return portable.magnitudes(matrix, x, apply)


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    (systems, columns, _), r = b.shape, torch.empty_like(b)
    moved = x if x is not None and correction is None else torch.empty_like(b)
    norms, arrays = np.empty((4, systems, columns)), (matrix.values, matrix.scale, b, x, correction, moved, r)
    matrix.layout.launch("matrix", "residual", b.dtype, systems, columns, *arrays, table=norms)
    return Residual(moved, r, *norms)


def _prepare(
    method: Recurrence, matrix: Packed, inverse_diagonal: Tensor | None, sweeps: Sweeps | None, r: Tensor
) -> Loop:
    (systems, columns, n), name = r.shape, method.name
    kind = {"jacobi": inverse_diagonal is not None, "sweeps": sweeps is not None}
    teams = matrix.layout.teams(name, name, r.dtype, systems, columns, **kind)
    padded_columns = columns + -columns % teams.column_block
    vectors = method.work_vectors(sweeps) + teams.further_vectors
    x, work = torch.empty_like(r), r.new_empty(systems * padded_columns * vectors * n)
    shadow = r if method.shadow is None else method.shadow
    projections = method.projections(r) if method.restart else None
    M = sweeps_argument(sweeps, r)

    def advance(state: Reals, steps: int, meanwhile: Meanwhile) -> None:
        arrays = matrix.values, inverse_diagonal, r, shadow, x, work, projections, columns, vectors, steps
        # Even a task that stops before its first step needs a launch, which clears its x.
        may_skip = teams.at_once not in (None, systems * columns) and state[..., ITERATIONS].any()
        finished = state[..., STOP].ravel() != Stop.RUNNING if may_skip else None
        job = name, name, r.dtype, systems, columns
        matrix.layout.launch(*job, arrays, M, table=state, meanwhile=meanwhile, finished=finished, **kind)

    return Loop(x, advance, projections, teams.at_once)


def _steps_per_launch(matrix: Packed, tasks: int) -> int:
    return max(1, min(_MAX_STEPS_PER_LAUNCH, _WORK_PER_LAUNCH // (tasks * matrix.layout.work)))


LOOPS: Loops | None = Loops(_prepare, _steps_per_launch)
