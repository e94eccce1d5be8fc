"""Ask for memory before it is needed."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_CACHE_LINE = 64

# LLVM's arguments for data that will be read, and is to wait in the second level of the cache.
_READ, _LOCALITY, _DATA = 0, 2, 1


@intrinsic
def prefetch(typing_context: Any, array: Any, first: Any, count: Any) -> Any:
    """That many elements from the first. They may lie outside the array, since a prefetch cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data, index = context.make_array(array)(context, builder, values[0]).data, values[1].type
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        step = index(8 * _CACHE_LINE // array.dtype.bitwidth)
        with cgutils.for_range_slice(builder, values[1], builder.add(values[1], values[2]), step) as (place, _):
            address = builder.bitcast(builder.gep(data, [place]), cgutils.voidptr_t)
            builder.call(function, [address, *map(cgutils.int32_t, (_READ, _LOCALITY, _DATA))])

    return types.void(array, types.int64, types.int64), generate
