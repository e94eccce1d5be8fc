"""Private functions of torch that only save time or memory. Where torch lacks one, a public equivalent stands in."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _private(name: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


any_requires_grad: Callable[..., bool] = _private(
    "torch._C:_any_requires_grad", lambda *arguments: any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
)
current_device: Callable[[], int] = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "torch._C:_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_deterministic: Callable[[], bool] = _private(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
may_autocast: Callable[[], bool] = _private("torch._C:_is_any_autocast_enabled", lambda: True)

retains_graph: Callable[[], bool] = _private("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
"""Whether the running backward pass may be followed by another."""

saved_tensors_hooks: Any = _private("torch._C:_autograd._top_saved_tensors_default_hooks", None)
"""Returns the innermost pair that packs and unpacks saved tensors, or None. Without it, the call stack is searched."""

is_zero_tensor: Callable[[Tensor], bool] = _private("torch:Tensor._is_zerotensor", lambda t: t.data_ptr() == 0)
"""Whether it is one of the zeros without memory that forward mode uses."""

unwrap_dead_wrappers: Callable[[Any], Any] | None = _private("torch._functorch.utils:unwrap_dead_wrappers", None)
"""Strips the wrappers of torch.func transforms that have ended. Without it, calls go through `Function.apply`."""

TensorGuards: Any = _private("torch._C:_dynamo.guards.TensorGuards", None)
"""Compares the metadata of several tensors in one call. Without it, every product checks its operands in Python."""
