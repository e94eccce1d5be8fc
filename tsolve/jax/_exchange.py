"""A function of torch tensors as a JAX primitive.

In a compiled program it is a callback, which works on XLA's own buffers and, on a GPU, on XLA's stream. Outside one it
is called directly, so nothing is compiled, an error keeps its type, and Ctrl-C is heard.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from torch import Tensor

from tsolve_jax import arrays

Evaluation = Callable[..., Sequence[Tensor]]
"""It must keep no reference to its operands, since XLA reuses their memory as soon as it returns."""

Types = Callable[..., Sequence[Any]]
"""The abstract values of the results, from those of the operands."""

_DLPACK_CUDA = 2


def primitive(name: str, evaluate: Evaluation, types: Types) -> Primitive:
    """Both functions take the operands, and the primitive's parameters by keyword."""

    def applied(run: Callable[..., Any], *operands: Any, **parameters: Any) -> Any:
        results = types(*map(jax.typeof, operands), **parameters)
        return run(functools.partial(evaluate, **parameters), results, operands)

    new = Primitive(name)
    new.multiple_results = True
    new.def_abstract_eval(types)
    new.def_impl(functools.partial(applied, _directly))
    mlir.register_lowering(new, mlir.lower_fun(functools.partial(applied, _by_callback), multiple_results=True))
    return new


def _directly(evaluate: Evaluation, types: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """It runs where JAX would: with an operand that is committed to a device, or else on the default one."""
    given = [jax.numpy.asarray(operand) for operand in operands]
    device = min(max(given, key=lambda array: array.committed).devices(), key=lambda device: device.id)
    results = evaluate(*(arrays.to_torch(jax.device_put(array, device)) for array in given))
    # Copies in JAX's own memory. That of torch would be reused, once dropped, without regard to JAX's stream.
    views = [arrays.from_torch(result.contiguous()) for result in results]
    return jax.block_until_ready([jax.device_put(view, device, may_alias=False) for view in views])


def _by_callback(evaluate: Evaluation, types: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        kind, index = inputs[0].__dlpack_device__()
        with torch.cuda.stream(_xla_stream(context.stream, index)) if kind == _DLPACK_CUDA else _with_subnormals():
            for output, result in zip(outputs, evaluate(*map(_view, inputs)), strict=True):
                _view(output).copy_(result)

    return buffer_callback(callback, list(types))(*operands)


def _view(buffer: Any) -> Tensor:
    """The bare capsule, since the buffer is on the current stream already and there is nothing to negotiate."""
    return torch.from_dlpack(buffer.__dlpack__())


@functools.cache
def _xla_stream(address: int, device: int) -> torch.cuda.Stream:
    """torch's allocator records an event on this stream when it frees a pattern, which may be after JAX has shut down
    at exit. So the client that owns the stream gets a reference that is never given up."""
    torch.cuda.init()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jax.devices("cuda")[0].client))
    return torch.cuda.ExternalStream(address, device=device)


@contextmanager
def _with_subnormals() -> Iterator[None]:
    """XLA has the processor flush subnormal numbers to zero. Residuals of a small b lie among them, and any OpenMP
    thread that started here would inherit that mode for good."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
