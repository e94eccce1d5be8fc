"""What the rules share in order to work under vmap and nested forward mode."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .handles import handle_for, resolve
from .internals import is_transforming, is_wrapped, unwrapped
from .shortcuts import any_requires_grad, saved_tensors_hooks, unwrap_dead_wrappers

_CHECKPOINTS = "torch.utils.checkpoint"


def is_recorded(*arguments: Any) -> bool:
    """Whether autograd, backward or forward, would follow an operation on these."""
    return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and any_requires_grad(*arguments))


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_differentiated(tensor: Tensor) -> bool:
    """In either mode, at any level of torch.func."""
    if _has_tangent_at_any_level(tensor):
        return True
    while not tensor.requires_grad and is_wrapped(tensor):
        tensor = unwrapped(tensor)
    return tensor.requires_grad


class Primitive(torch.autograd.Function):
    """A Function whose arguments are all positional."""

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if is_transforming() or unwrap_dead_wrappers is None:
            return super().apply(*arguments)
        if not is_recorded(*arguments):
            if torch.jit.is_tracing():  # The trace would hold the allocation of the result, but not the kernel.
                raise RuntimeError("torch.jit.trace cannot record tsolve's kernels: use torch.compile")
            return cls.forward(*unwrap_dead_wrappers(arguments))
        # Function.apply would first inspect forward's signature for defaults, which takes as long as a small product.
        return super(torch.autograd.Function, cls).apply(*unwrap_dead_wrappers(arguments))  # type: ignore[misc]


class _TangentWitness(torch.autograd.Function):
    """torch calls its rule at each level where the tensor has a tangent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, notify: Callable[[], None]) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.notify = inputs[1]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        ctx.notify()
        return tangent.clone()


def _has_tangent_at_any_level(tensor: Tensor) -> bool:
    """`unpack_dual` sees only the innermost level, and fails under vmap."""
    if forward_ad._current_level < 0 or not is_transforming():
        return has_tangent(tensor)
    calls: list[None] = []
    _TangentWitness.apply(tensor, lambda: calls.append(None))
    return bool(calls)


def save_solution(ctx: Any, x: Tensor, report: Tensor | None, params: Sequence[Tensor]) -> None:
    """Keep all that an implicit derivative needs in either mode, which is x and the params. A report has none."""
    ctx.set_materialize_grads(False)
    if report is not None:
        ctx.mark_non_differentiable(report)
    ctx.save_for_backward(x, *params)
    ctx.save_for_forward(x, *params)


def is_checkpointed() -> bool:
    """Whether what is saved now goes to a checkpoint, in its first pass or in its recomputation."""
    if saved_tensors_hooks is None:
        return _is_called_by_checkpoint()
    hooks = saved_tensors_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINTS


def _is_called_by_checkpoint() -> bool:
    """Before 2.8, torch does not show its hooks. CheckpointFunction is the reentrant kind, which sets none."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = (frame.f_code.co_qualname for frame in frames if frame.f_globals.get("__name__") == _CHECKPOINTS)
    innermost = next((name for name in callers if not name.startswith("checkpoint_sequential")), None)
    return innermost is not None and not innermost.startswith("CheckpointFunction")


Mapped = tuple[Tensor | None, int | None]
"""A tensor and the dimension that vmap maps over."""


def _as_one_batch(function: Callable[..., Any], operands: Sequence[Mapped], size: int, axis: int) -> tuple[Any, Any]:
    """Merge the mapped dimension into `axis` (0 or 2) of every operand, call once, and split it off again."""

    def stacked(tensor: Tensor, dim: int | None) -> Tensor:
        return (tensor.expand(size, *tensor.shape) if dim is None else tensor).movedim(dim or 0, axis)

    stacks = [None if tensor is None else stacked(tensor, dim) for tensor, dim in operands]
    assert stacks[0] is not None
    sizes = stacks[0].shape[axis : axis + 2]
    result = function(*(None if stack is None else stack.flatten(axis, axis + 1) for stack in stacks))
    if isinstance(result, Tensor):
        return result.unflatten(axis, sizes), axis
    outputs = tuple(None if output is None else output.unflatten(axis, sizes) for output in result)
    return outputs, tuple(None if output is None else axis for output in outputs)


as_more_systems = functools.partial(_as_one_batch, axis=0)
as_more_columns = functools.partial(_as_one_batch, axis=2)


@contextmanager
def primals(saved: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The saved tensors, for a forward-mode rule that can itself be differentiated in forward mode.

    torch calls such a rule with forward mode off, so that jvp of jvp silently loses the outer tangent. Turn
    it back on, and strip only the tangents of the level that is being computed.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor, level=0).primal for tensor in saved]


def is_batched_gradient(*tensors: Tensor) -> bool:
    """Whether this is the older vmap behind `is_grads_batched` and `jacobian(vectorize=True)`."""
    return any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))


def is_final_backward(*tensors: Tensor) -> bool:
    """Whether nothing differentiates or maps over this backward pass, so that a rule may call a kernel on these."""
    may_record = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return not (may_record or is_transforming() or is_batched_gradient(*tensors) or any(map(is_wrapped, tensors)))


_library = torch.library.Library("tsolve", "FRAGMENT")
_library.define("call(Tensor function, Tensor a, Tensor b) -> Tensor")
_library.impl("call", lambda function, a, b: resolve(function)(a, b), "CompositeImplicitAutograd")


def on_each_slice(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """That vmap knows nothing of autograd Functions, but it does loop over an operator."""
    return torch.ops.tsolve.call(handle_for(function), a, b)
