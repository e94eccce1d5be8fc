"""The host's side of lsmr.cu."""

import torch
from torch import Tensor

from ...indexing import offset_dtype
from ...interface import DampedMatrix, LsmrLoop, Reals
from ...profile import Profile
from ..formats.balanced_csr import BalancedCsr
from ..formats.sliced_ell import SlicedEll, suits_slices
from ..runtime.compiler import MAX_SUM_BYTES
from ..runtime.launcher import cache_bytes, in_use
from ..runtime.teams import Storage, launch_teams
from ..runtime.transfers import upload
from . import steps_for_work

# The doubles in the kernel's `Scalars`.
_CARRIED = 15


def arrange_for_lsmr(*profiles: Profile) -> list[Storage]:
    """One kernel reads both matrices, so they get the same storage and the same type of offset."""
    storage = SlicedEll if all(map(suits_slices, profiles)) else BalancedCsr
    offsets = torch.promote_types(*(offset_dtype(profile.csr) for profile in profiles))
    return [storage(profile._replace(block=1), offsets) for profile in profiles]


def _packed(layout: Storage, values: Tensor) -> Tensor:
    if not isinstance(layout, SlicedEll):
        return values
    packed = values.new_empty(len(values), layout.slots)
    layout.launch("lsmr", "put_in_slices", values.dtype, len(values), 1, layout.csr.starts, values, packed)
    return packed


def lsmr(M: DampedMatrix, b: Tensor, table: Tensor) -> LsmrLoop:
    (systems, columns, height), (forward, backward) = b.shape, (M.forward[0], M.backward[0])
    padded_length, tasks = max(height, M.length), systems * columns
    u, v = b.new_zeros(2, systems, columns, padded_length)
    u[..., :height] = b
    x, (w, y) = b.new_zeros(systems, columns, M.length), b.new_zeros(2, systems, columns, M.length)
    arrays, carried = (padded_length, M.damp, w, y, x), table.new_zeros(tasks, _CARRIED)

    def side(layout: Storage, values: Tensor, vector: Tensor, length: int) -> tuple[Tensor | int, ...]:
        scratch = b.new_empty(tasks // layout.members * layout.pieces * MAX_SUM_BYTES, dtype=torch.uint8)
        return *layout.struct, scratch, _packed(layout, values), vector, length

    sides = side(*M.forward, u, height), side(*M.backward, v, M.length)
    numbers = len(M.forward[1]) * (forward.slots + backward.slots) + tasks * (height + 4 * M.length)
    streaming = numbers * b.element_size() > cache_bytes(b.device)
    program = forward.program._replace(source="lsmr", stored=b.dtype, streaming=streaming)
    warps, most = max(forward.units, backward.units), steps_for_work(tasks * (forward.work + backward.work))

    def advance(steps: int, rule: Reals) -> None:
        tables = *arrays, upload(rule, b.device), table, carried
        launch_teams(program, "lsmr", x, systems, columns, warps, *sides, tables, min(steps, most))
        in_use(*forward.arrays, *backward.arrays)

    return LsmrLoop(x, advance)
