"""The bridge to torch.compile, for every operation.

An autograd Function with a forward-mode rule does not compile, and a custom operator has no forward mode. So Dynamo
does not look inside an operation. AOTAutograd runs the ordinary Functions and their rules on *stand-ins* for the
patterns and requests, and each method of a stand-in records one call of the operator `tsolve::evaluate`. When the graph
runs, that operator finds the real object by its handle and calls the real method.

A call is described by an *expression*: nested tuples of names, constants and tensors, which Dynamo can pass where it
cannot pass an object. `now` makes one that is evaluated while the graph is traced, and `later` one for each run of it.
"""

import functools
import importlib
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .handles import handle_for, resolve
from .internals import as_if_eager, bare, outside_transforms

Expression = tuple[Any, ...]

_NOW, _LATER = "<now>", "<later>"


def now(function: Callable[..., Any], *arguments: Any) -> Expression:
    """The function must be defined at the top of its module, so that any process can find it by name."""
    return _NOW, function.__module__, function.__name__, *arguments


def later(function: Callable[..., Any], *arguments: Any) -> Expression:
    return _LATER, function.__module__, function.__name__, *arguments


def behind(handle: Tensor) -> Expression:
    return later(resolve, now(bare, handle))


def attribute(owner: Any, name: str) -> Any:
    return operator.attrgetter(name)(owner)


def function(named: Callable[..., Any]) -> Expression:
    """The function itself, as an argument of a `later` call."""
    return later(_named, named.__module__, named.__name__)


def _call_method(owner: Any, name: str, *arguments: Any) -> Any:
    return getattr(owner, name)(*arguments)


def _named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def evaluate_now(expression: Any) -> Any:
    if not (type(expression) is tuple or isinstance(expression, list)):
        return expression
    parts = tuple(map(evaluate_now, expression))
    return _named(*parts[1:3])(*parts[3:]) if _is(_NOW, parts) else parts


def _is(tag: str, parts: Sequence[Any]) -> bool:
    return bool(parts) and isinstance(parts[0], str) and parts[0] == tag


def traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """function(*arguments), hidden from Dynamo."""
    from . import dynamo

    return dynamo.evaluate(now(function, *arguments))


def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """function(*arguments), outside the graph, which breaks there."""
    from . import dynamo

    return dynamo.outside_graph(function, *arguments, **options)


class Output(NamedTuple):
    """A contiguous tensor that a recorded call will return."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def like(tensor: Tensor, *shape: int) -> Output:
    return Output(shape, tensor.dtype, tensor.device)


def record(expression: Expression, *outputs: Sequence[Any], identity: Sequence[Tensor] = ()) -> list[Tensor]:
    """Put a `later` expression into the graph. Its value is a tensor for each output, among which None is left out."""
    from . import dynamo

    integers: list[Any] = []
    tensors = list(identity)

    def encoded(part: Any) -> Any:
        if isinstance(part, StandIn):
            return encoded(evaluate_now(part.expression))
        if isinstance(part, (tuple, list)):
            return [encoded(each) for each in part]
        if isinstance(part, Tensor):
            tensors.append(part)
            return {"tensor": len(tensors) - 1}
        if isinstance(part, torch.SymInt):
            integers.append(part)
            return {"integer": len(integers) - 1}
        if isinstance(part, (torch.dtype, torch.device)):
            return {type(part).__name__: str(part).removeprefix("torch.")}
        return float(part) if isinstance(part, torch.SymFloat) else part

    return dynamo.recorded_call(json.dumps(encoded((outputs, evaluate_now(expression)))), integers, tensors)


def _record_one(expression: Expression, *output: Any) -> Tensor:
    with outside_transforms():
        return record(expression, output)[0]


def computed(expression: Expression, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor that is the value of a `later` expression. It has no derivative."""
    return traced(_record_one, expression, shape, dtype, device)


def constant(tensor: Tensor) -> Tensor:
    with outside_transforms():
        return bare(tensor).detach()


def _record_handle(expression: Expression, identity: Sequence[Tensor]) -> Tensor:
    output, identity = Output((1,), torch.int64, torch.device("cpu")), list(map(constant, identity))
    with outside_transforms():
        return record(later(handle_for, expression), output, identity=identity)[0]


def make(expression: Expression, *identity: Tensor) -> Tensor:
    """The handle of an object that each run of the graph makes anew. The backward graph gets the same one.

    `identity` is not read. It keeps the compiler from merging the objects that belong to different operands.
    """
    return traced(_record_handle, expression, identity)


class StandIn:
    """Takes the place of an object while a graph is traced. A subclass says what shapes its methods return."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def _record(self, method: str, arguments: Sequence[Any], *outputs: Output) -> list[Tensor]:
        return record(later(_call_method, self, method, *arguments), *outputs)


def _decoded(part: Any, integers: Sequence[int], tensors: Sequence[Tensor]) -> Any:
    if type(part) is dict:
        ((kind, value),) = part.items()
        if kind in ("tensor", "integer"):
            return (tensors if kind == "tensor" else integers)[value]
        return getattr(torch, value) if kind == "dtype" else torch.device(value)
    if type(part) is not list:
        return part
    parts = tuple([_decoded(each, integers, tensors) for each in part])
    return _named(*parts[1:3])(*parts[3:]) if _is(_LATER, parts) else parts


_parsed = functools.lru_cache(maxsize=1024)(json.loads)


def run_recorded(program: str, integers: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    with as_if_eager():
        value = _decoded(_parsed(program)[1], integers, tensors)
    return [value] if isinstance(value, Tensor) else [tensor for tensor in value if tensor is not None]


def empty_outputs(program: str, integers: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs = _decoded(_parsed(program)[0], integers, tensors)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in outputs]
