"""Run a Numba function on the threads of torch's own OpenMP runtime.

Numba's `prange` brings a second pool, which is either not fork-safe or not thread-safe, opens a region
for every loop, and takes seconds to compile. Here a kernel enters one region through the GOMP ABI and
meets its barriers inside it, as a CUDA kernel does. Each calling thread gets its own team, and torch's
workers, which spin for milliseconds after a torch operation, do the work instead of competing with it.
"""

import ctypes
import os
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._torch.internals import openmp_library

_ENTRY_POINTS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


def _link() -> bool:
    """Make the entry points known to Numba's linker, and say whether torch's runtime has them all."""
    library = ctypes.CDLL(openmp_library())  # A lookup searches the libraries that this one loaded.
    found = [getattr(library, name, None) for name in _ENTRY_POINTS]
    for name, function in zip(_ENTRY_POINTS, found, strict=True):
        # A kernel must link even where it will never start a team, so any address does for a missing one.
        address = ctypes.cast(function or ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value
        binding.add_symbol(f"tsolve_{name}", address)
    return all(function is not None for function in found)


_usable = _link()


def _forget_threads() -> None:
    """A forked child inherits the runtime's record of its workers, but not the workers."""
    global _usable
    _usable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def available_threads() -> int:
    return torch.get_num_threads() if _usable else 1


barrier = types.ExternalFunction("tsolve_GOMP_barrier", types.void())
thread_number = types.ExternalFunction("tsolve_omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("tsolve_omp_get_num_threads", types.int32())

MEMBERS: dict[str, Any] = {}
"""The jitted functions that `fork` can run, by name."""


@intrinsic
def fork(typing_context: Any, name: Any, threads: Any, arguments: Any) -> Any:
    """Call MEMBERS[name](*arguments) on each of `threads` threads, and wait for them all."""
    if not isinstance(name, types.StringLiteral):
        return None  # Numba then asks again, with the literal.
    member = types.Dispatcher(MEMBERS[name.literal_value])
    member_signature = member.get_call_type(typing_context, tuple(arguments), {})
    compiled = member.dispatcher.overloads[member_signature.args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, values[2])

        # void body(void *shared) { member(*shared); }
        body_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        body = ir.Function(builder.module, body_type, builder.module.get_unique_name("team_body"))
        body.linkage = "internal"
        inner = ir.IRBuilder(body.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.bitcast(body.args[0], shared.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, member_signature, unpacked)
        inner.ret_void()

        data, count = builder.bitcast(shared, cgutils.voidptr_t), builder.trunc(values[1], cgutils.int32_t)
        with builder.if_else(builder.icmp_signed(">", count, count.type(1))) as (several, alone):
            with several:
                region = [body, data, count, count.type(0)]
                region_type = ir.FunctionType(ir.VoidType(), [value.type for value in region])
                start = cgutils.get_or_insert_function(builder.module, region_type, "tsolve_GOMP_parallel")
                builder.call(start, region)
            with alone:
                builder.call(body, [data])

    return types.void(name, types.int64, arguments), generate
