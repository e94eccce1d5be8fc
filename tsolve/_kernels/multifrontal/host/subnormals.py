"""Flush subnormal numbers to zero on one thread.

The entries of factors decay with the distance in the mesh, so in single precision many of them are subnormal. Those
mean nothing beside entries near 1, but x86 processors may take a hundred times as long over each (Zounon, Higham, Lucas
and Tisseur, 2022).
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# The bits of the MXCSR register for results and for operands.
_FLUSH = 0x8040


def _access(builder: Any, name: str, value: Any) -> Any:
    slot, kind = cgutils.alloca_once_value(builder, value), ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
    builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.load(slot)


def _applies_to(array: Any) -> bool:
    return _IS_X86 and array.dtype in (types.float32, types.complex64)


@intrinsic
def flush_subnormals(typing_context: Any, array: Any) -> Any:
    """If the array is in single precision. Returns the mode to restore."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mode = cgutils.int32_t(0)
        if _applies_to(array):
            mode = _access(builder, "stmxcsr", mode)
            _access(builder, "ldmxcsr", builder.or_(mode, mode.type(_FLUSH)))
        return mode

    return types.int32(array), generate


@intrinsic
def restore_mode(typing_context: Any, array: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _applies_to(array):
            _access(builder, "ldmxcsr", values[1])

    return types.void(array, mode), generate
