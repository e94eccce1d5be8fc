"""The host's side of scales.cu."""

from torch import Tensor

from ...profile import Profile
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, in_use, kernel, lane_bits

# A lane takes about this many entries of a usual row, and if it can be helped no more than that many of any.
_USUAL_SHARE, _LARGEST_SHARE = 4, 256


def scale_rows(profile: Profile, values: Tensor, order: Tensor | None, side: int | None, scales: Tensor) -> None:
    (starts, cols), n = profile.csr, profile.height
    bits = lane_bits(max(profile.mean_row / _USUAL_SHARE, profile.longest_row / _LARGEST_SHARE))
    function = kernel(Program("scales", values.dtype, cols.dtype), "scale_rows", values.device)
    launch = FlatLaunch(function, len(values), n << bits, (starts, cols, order, n, values.shape[1], bits))
    launch(values.data_ptr(), scales.data_ptr(), -1 if side is None else side)
    in_use(starts, cols, starts if order is None else order)
