"""Step outside torch's transforms, to make tensors that outlive the call that needed them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .capture import NOT_WARMED_UP, refuse_capture
from .internals import bare, is_mapped, outside_transforms


@contextmanager
def untracked(device: torch.device) -> Iterator[None]:
    """Tensors made here are ordinary ones, even under `torch.func` or inference mode, and are ready for
    use on any stream once the block ends."""
    refuse_capture(device, NOT_WARMED_UP)
    with outside_transforms(), torch.inference_mode(False):
        yield
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def unwrap(indices: Tensor) -> Tensor:
    """The ordinary tensor inside one that `torch.func` has wrapped."""
    if is_mapped(indices):
        raise ValueError("vmap cannot map over a pattern's indices; map over the values on one pattern")
    return bare(indices)
