"""The error for work that a CUDA graph cannot hold."""

import torch

NOT_WARMED_UP = (
    "it needs an analysis of the pattern that no earlier call has made. Run the same step once before capture"
)


def refuse_capture(device: torch.device, reason: str) -> None:
    """Call this before work that needs the host. Torch's own error would not say why, and would spoil the stream."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"tsolve cannot record this in a CUDA graph: {reason}.")
