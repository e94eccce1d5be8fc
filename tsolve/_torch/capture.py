"""The errors for work that a CUDA graph cannot hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

NOT_WARMED_UP = (
    "it needs an analysis of the pattern that no earlier call has made. Run the same step once before capture"
)


def refuse_capture(device: torch.device, reason: str) -> None:
    """Call this before work that needs the host. Torch's own error would not say why, and would spoil the stream."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"tsolve cannot record this in a CUDA graph: {reason}.")


_owners: ContextVar[list[object] | None] = ContextVar("owners", default=None)

owners_for_steps = _owners.get
"""Inside `recording_steps`, its list. Otherwise None."""


@contextmanager
def recording_steps() -> Iterator[list[object]]:
    """In this block, a capture is tsolve's own, of the steps of a solve that calls a function of the user's. The list
    collects the owners of the memory that the graph uses."""
    token = _owners.set(owners := list[object]())
    try:
        yield owners
    finally:
        _owners.reset(token)


def refuse_inner_solve() -> None:
    """A captured solve factors anew each time, and cannot raise or fall back. Only the user may choose that."""
    if owners_for_steps() is not None:
        raise RuntimeError("a solve inside the steps of another is not recorded")
