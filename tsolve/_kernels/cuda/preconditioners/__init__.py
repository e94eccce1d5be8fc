"""The host's side of preconditioners.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import portable
from ...indexing import Csr
from ...interface import Sweeps
from ...sweeps import DenseProduct, Gather, Scatter, Substitution, Sweep, Update, tabulate
from ..runtime.compiler import MAX_THREADS, Program
from ..runtime.graphs import is_capturing
from ..runtime.launcher import WARP, Word, in_use, kernel
from ..runtime.teams import launch_teams
from ..triangular.schedule import Schedule

# A warp's share of the sweeps' entries, below which another block would cost more than it saves.
_WORK_FOR_A_WARP = 1024

# As in sweep.cuh.
_CODES = {Substitution: 0, DenseProduct: -1, Gather: -2, Scatter: -3}

# A block inverts a larger matrix more slowly than the libraries, which use the whole device. Even for a single
# small matrix, though, they take the host longer than the block takes.
_LARGEST_FOR_ONE_BLOCK, _LARGEST_IF_SINGLE = 256, 160


def _program(like: Tensor) -> Program:
    return Program("preconditioners", like.dtype, torch.int32)


def _sparse(csr: Csr, values: Tensor) -> tuple[Word, ...]:
    return len(csr.starts) - 1, len(csr.cols), *csr, values


def _code(sweep: Sweep) -> int:
    return sweep.tile if isinstance(sweep, Update) else _CODES[type(sweep)]


def arrange_sweeps(sweeps: Sequence[Sweep], scratch: int, dtype: torch.dtype, outer: torch.dtype) -> Sweeps:
    """All the substitutions reuse the scratch space after the vectors for their helper rows (see triangular.cuh)."""
    helpers = max((sweep.schedule.helpers for sweep in sweeps if isinstance(sweep, Substitution)), default=0)
    return tabulate(sweeps, scratch + helpers, dtype, _code, lambda schedule: (*schedule.for_one_column(), scratch))


def sweeps_argument(sweeps: Sweeps | None, scratch: Tensor | None) -> tuple[Word, ...]:
    return (None, 0, 0, None) if sweeps is None else (sweeps.table, len(sweeps.steps), sweeps.scratch, scratch)


def run_sweeps(sweeps: Sweeps, r: Tensor, z: Tensor, scratch: Tensor) -> None:
    program, warps = _program(r)._replace(scratch=sweeps.dtype), sweeps.work // _WORK_FOR_A_WARP
    launch_teams(program, "run_sweeps", r, *r.shape[:2], warps, r.shape[2], sweeps_argument(sweeps, scratch), r, z)


def factor_incompletely(csr: Csr, diagonal: Tensor, lower: Schedule, values: Tensor) -> Tensor:
    factors, order = values.clone(), lower.rows_by_level
    arguments = _sparse(csr, factors), diagonal, order, diagonal.new_zeros(len(values), len(diagonal))
    launch_teams(_program(values), "factor_incompletely", values, len(values), 1, lower.rows_under_way, *arguments)
    in_use(*csr, diagonal, order)
    return factors


def invert(matrices: Tensor) -> Tensor:
    """For some sizes of a batch torch calls MAGMA, which waits for the device. For one matrix it never does."""
    n, device = matrices.shape[-1], matrices.device
    count = matrices.shape[:-2].numel()
    if (count == 1 and n > _LARGEST_IF_SINGLE) or (n > _LARGEST_FOR_ONE_BLOCK and not is_capturing(device)):
        return portable.invert(matrices)
    inverses = matrices.clone(memory_format=torch.contiguous_format)
    swaps, threads = inverses.new_empty(count, n, dtype=torch.int32), min(MAX_THREADS, WARP * -(-n * n // 128))
    kernel(_program(inverses), "invert", device).launch(count, threads, n, inverses, swaps)
    return inverses
