"""The CUDA kernels: C++ compiled at run time, working on torch's memory and torch's current stream."""

import torch
from torch import Tensor

from .. import portable
from ..interface import (
    ALL_NORMS,
    ASYMMETRY_IN_EPSILONS,
    Equilibrate,
    Loops,
    Lsmr,
    Packed,
    PreparePasses,
    Recorder,
    Residual,
    ScaleRows,
    Scaling,
    Statistics,
    Step,
)
from ..profile import Profile
from .direct.scales import scale_rows
from .formats.balanced_csr import BalancedCsr
from .formats.equilibrate import equilibrate
from .formats.sliced_ell import SlicedEll, suits_slices
from .krylov import prepare, steps_per_launch
from .krylov.fused import FusedPasses
from .krylov.lsmr import arrange_for_lsmr, lsmr
from .krylov.small import plan
from .preconditioners import arrange_sweeps, factor_incompletely, invert, run_sweeps
from .preconditioners.blocks import blocks_times, multiply_blocks, relaxation, tile_blocks
from .products.entries import sampled_product, sampled_sparse_product, sum_runs
from .products.multiplier import Multiplier, suits_blocks
from .runtime.graphs import is_capturing, keep_for_replay
from .runtime.launcher import in_use
from .runtime.recording import record
from .runtime.teams import Storage
from .runtime.transfers import read, upload
from .triangular.schedule import Schedule

__all__ = [
    "arrange_sweeps",
    "blocks_times",
    "factor_incompletely",
    "in_use",
    "invert",
    "is_capturing",
    "keep_for_replay",
    "multiply_blocks",
    "read",
    "relaxation",
    "run_sweeps",
    "sampled_product",
    "sampled_sparse_product",
    "sum_runs",
    "tile_blocks",
    "upload",
]

arrange_for_products, product, sampled_rows = Multiplier, Multiplier.product, Multiplier.sample
biased_product, both_gradients = Multiplier.biased_product, Multiplier.both_gradients
schedule, substitute = Schedule, Schedule.substitute
new_result, take = portable.new_result, portable.take


def storage_name(profile: Profile) -> str:
    if suits_blocks(profile):
        return f"BSR {profile.block}×{profile.block}"
    return "sliced ELL" if suits_slices(profile) else "load-balanced CSR"


def arrange(profile: Profile) -> Storage:
    return SlicedEll(profile) if suits_slices(profile) else BalancedCsr(profile)


def pack(layout: Storage, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
    systems, allowed = values.shape[0] * layout.members, ASYMMETRY_IN_EPSILONS if test_symmetry else -1
    packed = values.new_empty(systems, layout.slots) if isinstance(layout, SlicedEll) else None
    diagonal = values.new_empty(systems, layout.n)
    found = values.new_empty(len(Statistics._fields), systems, dtype=torch.float64)
    layout.launch("packing", "pack", values.dtype, systems, 1, *layout.csr, values, packed, diagonal, allowed, 0, found)
    return Packed(layout, values if packed is None else packed, diagonal), found


def apply(matrix: Packed, x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    matrix.layout.launch("matrix", "apply", x.dtype, *x.shape[:2], matrix.values, x, y)
    return y


def magnitudes(matrix: Packed, x: Tensor) -> Tensor:
    return portable.magnitudes(matrix, x, apply)


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    (systems, columns, _), r = b.shape, torch.empty_like(b)
    moved = x if x is not None and correction is None else torch.empty_like(b)
    norms = b.new_empty(4, systems, columns, dtype=torch.float64)
    arrays = matrix.values, matrix.scale, b, x, correction, moved, r
    matrix.layout.launch("matrix", "residual", b.dtype, systems, columns, *arrays, norms)
    return Residual(moved, r, norms)


def equilibrated_residual(matrix: Packed, scaling: Scaling, b: Tensor, step: Step) -> Residual:
    (systems, columns, _), x, r = b.shape, torch.empty_like(b), torch.empty_like(b)
    norms = b.new_empty(ALL_NORMS, systems, columns, dtype=torch.float64)
    arrays = matrix.values, (matrix.diagonal, 0), tuple(scaling), tuple(step), b, x, r, norms
    matrix.layout.launch("equilibrated", "equilibrated_residual", b.dtype, systems, columns, *arrays)
    return Residual(x, r, norms)


LOOPS: Loops | None = Loops(prepare, steps_per_launch, plan)
FUSED_PASSES: PreparePasses | None = FusedPasses
RECORD: Recorder | None = record
LSMR: Lsmr | None = Lsmr(arrange_for_lsmr, lsmr)
BALANCE = PRODUCT_PATTERN = None
EQUILIBRATE: Equilibrate | None = equilibrate
SCALE_ROWS: ScaleRows | None = scale_rows
FINDS_OVERFLOW = True
IS_ASYNCHRONOUS = True
