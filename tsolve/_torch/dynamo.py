"""The part of the bridge in `compile.py` that loads Dynamo, so it is imported only while a graph is traced."""

import itertools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

from .compile import Expression, empty_outputs, evaluate_now, later, run_recorded
from .handles import resolve
from .internals import bare, outside_transforms

# Earlier releases cannot trace all that the operations do, and their errors do not say so. Dynamo runs this import for
# real, so the error reaches the user and is not taken for a graph break.
if torch.__version__ < "2.11.dev0":
    raise RuntimeError(
        f"torch.compile needs torch 2.11 or later to trace tsolve, and this is torch {torch.__version__}. Upgrade "
        "torch, or leave tsolve out of the graph: decorate the function that calls it with torch.compiler.disable."
    )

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


@torch.compiler.allow_in_graph
def evaluate(expression: Expression) -> Any:
    return evaluate_now(expression)


# Under mode="reduce-overhead", Inductor replays the rest of a graph and calls this operator in between. A replay of the
# operator itself would skip the Python that finds the pattern behind a handle, which may differ from call to call.
recorded_call = torch.library.custom_op(
    "tsolve::evaluate", run_recorded, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
recorded_call.register_fake(empty_outputs)


@torch.library.custom_op("tsolve::entries", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _entries(handle: Tensor) -> Tensor:
    return torch.empty(resolve(handle).entries, 0, device="cpu")


_entries.register_fake(lambda _: torch.empty(torch.library.get_ctx().new_dynamic_size(), 0, device="cpu"))


@torch.compiler.allow_in_graph
def with_a_row_for_each_entry(handle: Tensor) -> Tensor:
    """An empty tensor, from which the graph learns the size of a pattern as it runs, so that it serves any pattern."""
    with outside_transforms():  # torch 2.11 cannot find such a size inside a wrapper of `torch.func.grad`.
        return _entries(bare(handle))


def _registered(key: int) -> Any:
    return _functions[key]()


def by_identity(function: Any) -> Expression | None:
    """How a graph refers to a function or a Solver of the user's, which must not be traced."""
    if function is None:
        return None
    is_method = isinstance(function, types.MethodType)
    owner = function.__self__ if is_method else function  # noqa: F841 (_capture_owner reads it)
    comptime(_capture_owner)
    return later(_registered, _register(function.__func__ if is_method else None))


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
