"""A stored state may have another number of entries than the module that loads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def resized(values: nn.Parameter, shape: Sequence[int], metadata: dict[str, Any]) -> nn.Parameter:
    """Room for the stored values. It is the same object, for an optimiser that holds it, unless the `metadata` of
    `load_state_dict` says that it is about to be replaced."""
    with torch.inference_mode(values.is_inference()):
        room = values.new_empty(shape)
        if metadata.get("assign_to_params_buffers", False):
            return nn.Parameter(room, values.requires_grad)
        # While an earlier loss is alive, autograd expects the old shape. A change of dtype makes it forget.
        values.grad = None
        values.data = room.new_empty(0, dtype=torch.float32 if room.dtype == torch.float64 else torch.float64)
        values.data = room
        return values
