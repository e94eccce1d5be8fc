"""The host's side of sliced_ell.cuh."""

import torch
from torch import Tensor

from ...indexing import offset_dtype
from ...profile import SLICE, Profile, slice_widths
from ..runtime.compiler import MAX_THREADS, Program
from ..runtime.launcher import cache_bytes, multiprocessors
from ..runtime.teams import CG_WITH_ONE_SUM, Storage, Teams
from .resident import ResidentPlanner

# A lane walks a row by itself, waiting for memory as it goes. That beats load-balanced CSR while the longest row is
# short, or within this factor of what each lane of the whole device has to do anyway.
_SHORT_ROW, _LONG_ROW_FACTOR = 32, 8

# The most work that padding may add, beyond what is too little to matter.
_PADDING_FACTOR, _FREE_PADDING = 1.5, 4096

# CG with one sum saves three passes over a vector, but gathers from two. That pays if the vectors exceed the
# cache, up to this mean row.
_LONGEST_FOR_ONE_SUM = 12

# That leaves a thread 72 registers, and so room for more loads in flight.
_THREADS_FOR_ONE_SUM = 896


def suits_slices(profile: Profile) -> bool:
    vectors = 4 * profile.height
    allowed = _PADDING_FACTOR * (profile.entries + vectors) + _FREE_PADDING
    lanes = multiprocessors(profile.csr.cols.device) * MAX_THREADS
    longest = max(_SHORT_ROW, _LONG_ROW_FACTOR * profile.entries / lanes)
    return profile.members == 1 and profile.longest_row <= longest and profile.sliced_entries + vectors <= allowed


def _repeats_so_far(is_repeat: Tensor) -> Tensor:
    """Each slice's distance from the first of its run."""
    run = (is_first := ~is_repeat).cumsum(0) - 1
    return torch.arange(len(run), device=run.device) - is_first.nonzero().squeeze(1)[run]


class SlicedEll(Storage):
    def __init__(self, profile: Profile, offset: torch.dtype | None = None) -> None:
        csr, block, slots = profile.csr, profile.block, profile.sliced_entries
        widths = slice_widths(csr.starts.diff()).long() // block
        slices = torch.stack(((widths.cumsum(0) - widths) * SLICE, widths), 1)
        offsets = csr.cols.new_empty(slots // block, dtype=offset or offset_dtype(csr))
        program = Program("packing", torch.float32, csr.cols.dtype, offsets.dtype, block=block)
        super().__init__(profile, (slices, offsets), program, len(slices), slots)
        self.struct = self.n, slots, slices.data_ptr(), offsets.data_ptr()
        self._planner = ResidentPlanner(csr, self.struct)
        self.launch("packing", "fill_offsets", torch.float32, 1, 1, *csr, offsets)
        is_repeat = torch.empty_like(widths, dtype=torch.bool)
        self.launch("packing", "find_repeats", torch.float32, 1, 1, is_repeat)
        slices[:, 1] += _repeats_so_far(is_repeat) << 32

    def _teams_for_loop(self, program: Program, systems: int, columns: int) -> Teams:
        alone = self._tuned_for_iterating(program, 1, 1)
        return self._planner.teams(alone, systems, columns) or super()._teams_for_loop(program, systems, columns)

    def _form_teams(self, program: Program, name: str, tasks: int) -> Teams:
        exceed_cache = 4 * tasks * self.n * program.stored.itemsize > cache_bytes(self._device)
        is_plain_cg = name == "cg" and program.streaming and not program.sweeps
        if is_plain_cg and exceed_cache and self.slots <= _LONGEST_FOR_ONE_SUM * self.n:
            program = program._replace(source=CG_WITH_ONE_SUM, threads=_THREADS_FOR_ONE_SUM)
            return super()._form_teams(program, name, tasks)._replace(further_vectors=2)
        return super()._form_teams(program, name, tasks)
