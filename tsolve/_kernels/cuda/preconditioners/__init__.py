"""The host's side of preconditioners.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import portable
from ...indexing import Csr
from ...interface import Sweeps
from ...sweeps import Substitution, Sweep, tabulate
from ..runtime.compiler import MAX_THREADS, Program
from ..runtime.graphs import is_capturing
from ..runtime.launcher import WARP, FlatLaunch, Word, in_use, kernel, lane_bits
from ..runtime.teams import launch_teams
from ..triangular.schedule import Schedule

# A warp's share of the sweeps' entries, below which another block would cost more than it saves.
_WORK_FOR_A_WARP = 1024

# The entries of a row of A that one lane looks up, for one entry of A B.
_LOOKUPS_PER_LANE = 16

# A block inverts a larger matrix more slowly than the libraries, which use the whole device.
_LARGEST_FOR_ONE_BLOCK = 256


def _program(like: Tensor) -> Program:
    return Program("preconditioners", like.dtype, torch.int32)


def _sparse(csr: Csr, values: Tensor) -> tuple[Word, ...]:
    return len(csr.starts) - 1, len(csr.cols), *csr, values


def arrange_sweeps(sweeps: Sequence[Sweep], scratch: int) -> Sweeps:
    """All the substitutions reuse the scratch space after the vectors for their helper rows (see triangular.cuh)."""
    helpers = max((sweep.schedule.helpers for sweep in sweeps if isinstance(sweep, Substitution)), default=0)
    return tabulate(sweeps, scratch + helpers, lambda schedule: (*schedule.for_one_column(), scratch))


def sweeps_argument(sweeps: Sweeps | None, like: Tensor) -> tuple[Word, ...]:
    """With scratch space for each task of `like`."""
    if sweeps is None:
        return None, 0, 0, None
    return sweeps.table, len(sweeps.table), sweeps.scratch, like.new_empty(*like.shape[:2], sweeps.scratch)


def apply_sweeps(sweeps: Sweeps, r: Tensor) -> Tensor:
    z, arguments = torch.empty_like(r), sweeps_argument(sweeps, r)
    warps = sweeps.work // _WORK_FOR_A_WARP
    launch_teams(_program(r), "apply_sweeps", r, *r.shape[:2], warps, r.shape[2], arguments, r, z)
    return z


def multiply_sparse(rows: Tensor, c: Csr, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
    result, entries = a_values.new_empty(len(a_values), len(rows)), len(rows)
    bits = lane_bits(len(a.cols) / len(a.starts) / _LOOKUPS_PER_LANE)
    function = kernel(_program(result), "multiply_sparse", result.device)
    operands = _sparse(a, a_values), _sparse(b, b_values), entries, rows, c.cols, bits
    FlatLaunch(function, len(result), entries << bits, *operands)(result.data_ptr())
    in_use(*a, *b, rows, c.cols)
    return result


def factor_incompletely(csr: Csr, diagonal: Tensor, lower: Schedule, values: Tensor) -> Tensor:
    factors, order = values.clone(), lower.rows_by_level
    arguments = _sparse(csr, factors), diagonal, order, diagonal.new_zeros(len(values), len(diagonal))
    launch_teams(_program(values), "factor_incompletely", values, len(values), 1, lower.rows_under_way, *arguments)
    in_use(*csr, diagonal, order)
    return factors


def invert(matrices: Tensor) -> Tensor:
    """For some sizes of a batch torch calls MAGMA, which waits for the device. For one matrix it never does."""
    n, device = matrices.shape[-1], matrices.device
    if (count := matrices.shape[:-2].numel()) == 1 or (n > _LARGEST_FOR_ONE_BLOCK and not is_capturing(device)):
        return portable.invert(matrices)
    inverses = matrices.clone(memory_format=torch.contiguous_format)
    swaps, threads = inverses.new_empty(count, n, dtype=torch.int32), min(MAX_THREADS, WARP * -(-n * n // 128))
    kernel(_program(inverses), "invert", device).launch(count, threads, n, inverses, swaps)
    return inverses
