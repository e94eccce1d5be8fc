"""How a compiled graph calls a function of the user's: by a key. Imported only while tracing."""

import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

# Weak, like Dynamo's guards: when a function dies, so do the graphs that call it.
_functions: dict[int, Callable[[], Any]] = {}
_keys = itertools.count(1)
_tracing = threading.local()


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    return not InstructionTranslator.current_tx().one_graph


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def function_for(key: int) -> Any:
    return _functions[key]() if key else None


def key_for(function: Any) -> int:
    """0 for anything that is not callable."""
    if not callable(function):
        return 0
    is_method = isinstance(function, types.MethodType)
    owner = function.__self__ if is_method else function  # noqa: F841 (_capture_owner reads it)
    comptime(_capture_owner)
    return _register(function.__func__ if is_method else None)


def _capture_owner(context: Any) -> None:
    variable = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.source is None:
        context.graph_break(
            "With fullgraph=True, tsolve needs a matvec, preconditioner or method that was defined outside the "
            "compiled function. Pass the tensors of a matvec in the LinearOperator's params."
        )
    # Dynamo guards on a function's code only, so two closures of one function would share a graph.
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    _tracing.owner = variable.value if hasattr(variable, "value") else variable.guard_as_python_constant()


@torch.compiler.assume_constant_result
def _register(method: Callable[..., Any] | None) -> int:
    key, owner = next(_keys), vars(_tracing).pop("owner")

    def forget(_: object) -> None:
        _functions.pop(key, None)

    bound = None if method is None else types.MethodType(method, owner)
    _functions[key] = weakref.ref(owner, forget) if bound is None else weakref.WeakMethod(bound, forget)
    return key
