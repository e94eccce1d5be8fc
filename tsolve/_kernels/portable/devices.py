"""The errors for what the portable kernels cannot do on a device."""

import torch

from ..._torch.capture import refuse_capture

_WITHOUT_DOUBLE_PRECISION = ("mps",)


def require_double_precision(device: torch.device) -> None:
    """torch's own error would advise float32, which does not help: residuals and factors are always doubles."""
    if device.type in _WITHOUT_DOUBLE_PRECISION:
        raise TypeError(
            f"tsolve's solvers need double precision, even for a system in float32, and the {device.type!r} device has "
            "none. Move the matrix and the vectors to the CPU with .to('cpu'), and the result back. Gradients flow "
            "through both moves."
        )


def refuse_captured_solve(device: torch.device) -> None:
    refuse_capture(device, "on this GPU it solves in torch operations, which the host drives")
