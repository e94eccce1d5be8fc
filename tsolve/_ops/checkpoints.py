"""What the primitives do under `torch.utils.checkpoint`, so that it frees their memory.

A checkpoint keeps the autograd nodes of its first pass and drops their saved tensors. In the backward pass it runs the
function again, and gives those nodes the tensors that the recomputation saves.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .._operators.ranks import ALONE
from .._solvers.request import Context
from .._torch.autograd import Primitive
from .._torch.handles import handle_for, resolve
from .._torch.internals import outside_dispatch_modes

# The latest calls keep their set-ups, so that the next ones can share their states.
_MOST_KEPT = 4
_latest: list[weakref.ref[Context]] = []

_nodes: ContextVar[list[Any]] = ContextVar("nodes")
"""Those of the innermost call of an OutputSaving primitive."""


def save(ctx: Any, *tensors: Tensor) -> None:
    """Save a handle of the set-up with these. A set-up that only its handle keeps is freed after the first pass, and
    the backward pass finds the recomputed one."""
    global _latest
    context = ctx.request.context
    ctx.saves_setup = not context.reusable and context.form.has_entries and context.form.ranks is ALONE
    if not ctx.saves_setup:
        return
    ctx.save_for_backward(*tensors, handle_for(context.lend()))
    contexts = [context, *(other for reference in _latest if (other := reference()) not in (None, context))]
    _latest = [weakref.ref(other) for other in contexts[:_MOST_KEPT]]
    for other in contexts[_MOST_KEPT:]:
        other.release()


def saved(ctx: Any) -> Sequence[Tensor]:
    """The tensors that were given to `save`. The set-up goes to the node's context."""
    *tensors, handle = ctx.saved_tensors
    ctx.request.context.adopt(resolve(handle))
    return tensors


def unseen(function: Callable[..., Any], *arguments: Any) -> Any:
    """A selective checkpoint demands the same operations in both passes, but one of them may find a set-up ready."""
    with outside_dispatch_modes():
        return function(*arguments)


def watch(ctx: Any) -> None:
    """For the `setup_context` of an OutputSaving primitive."""
    _nodes.get().append(ctx)


class OutputSaving(Primitive):
    """A primitive that saves its own output.

    Until torch has packed the saved tensors, the node refers to its output and the output to its node. A checkpoint
    ends a recomputation by raising from that packing, which would leave the whole recomputed graph in a cycle.
    """

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        token = _nodes.set(nodes := list[Any]())
        try:
            return super().apply(*arguments)
        except BaseException:
            for ctx in nodes:
                ctx.save_for_backward()
                ctx.save_for_forward()
            raise
        finally:
            _nodes.reset(token)
