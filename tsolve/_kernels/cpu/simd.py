"""A Numba type for a SIMD pack: one number from each of several columns, or of several systems on one pattern.

A pack mixes with scalars and takes their operators, so a kernel is written once for either. Arithmetic and selection on
real packs are SIMD instructions, which the compiler does not find by itself for so few columns. Anything else is the
scalar operation on each column in turn.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, overload, register_model


class SimdPack(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"SimdPack({dtype}, {width})")

    @property
    def is_simd(self) -> bool:
        return not isinstance(self.dtype, types.Complex)

    def unify(self, context: Any, other: Any) -> Any:
        dtype = context.unify_pairs(self.dtype, element(other))
        return dtype and SimdPack(dtype, self.width)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if context.can_convert(element(other), self.dtype) else None


@register_model(SimdPack)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, pack: SimdPack) -> None:
        shape = ir.VectorType if pack.is_simd else ir.ArrayType
        super().__init__(manager, pack, shape(manager.lookup(pack.dtype).get_value_type(), pack.width))


def element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, SimdPack) else types.unliteral(kind)


def shaped_like(dtype: Any, *kinds: Any) -> Any:
    """That type of scalar, or a SIMD pack of them if any of the kinds is one."""
    return next((SimdPack(dtype, kind.width) for kind in kinds if isinstance(kind, SimdPack)), dtype)


def _columns(builder: Any, kind: SimdPack, value: Any) -> list[Any]:
    if kind.is_simd:
        return [builder.extract_element(value, cgutils.int32_t(j)) for j in range(kind.width)]
    return [builder.extract_value(value, j) for j in range(kind.width)]


def _pack_of(context: Any, builder: Any, kind: SimdPack, columns: Sequence[Any]) -> Any:
    value = ir.Constant(context.get_value_type(kind), ir.Undefined)
    for j, column in enumerate(columns):
        if kind.is_simd:
            value = builder.insert_element(value, column, cgutils.int32_t(j))
        else:
            value = builder.insert_value(value, column, j)
    return value


@lower_cast(types.Number, SimdPack)
@lower_cast(types.Boolean, SimdPack)
def _broadcast(context: Any, builder: Any, old: Any, new: SimdPack, value: Any) -> Any:
    return _pack_of(context, builder, new, [context.cast(builder, value, old, new.dtype)] * new.width)


@lower_cast(SimdPack, SimdPack)
def _convert(context: Any, builder: Any, old: SimdPack, new: SimdPack, value: Any) -> Any:
    if isinstance(old.dtype, types.Float) and isinstance(new.dtype, types.Float):
        change = builder.fpext if new.dtype.bitwidth > old.dtype.bitwidth else builder.fptrunc
        return change(value, context.get_value_type(new))
    columns = [context.cast(builder, column, old.dtype, new.dtype) for column in _columns(builder, old, value)]
    return _pack_of(context, builder, new, columns)


def by_column(function: Callable[..., Any], simd: str | None = None, scalar: Callable[..., Any] | None = None) -> None:
    """Let a function of scalars take SIMD packs. `simd` names the instruction that does it for real ones."""
    scalar = scalar or function

    def of_scalars(context: Any, kinds: Sequence[Any]) -> Any:
        callee = context.resolve_value_type(scalar)
        return callee, context.resolve_function_type(callee, tuple(map(element, kinds)), {})

    @infer_global(function, typing_key=function)
    class _Typing(AbstractTemplate):
        def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
            if not any(isinstance(kind, SimdPack) for kind in kinds):
                return None
            inner = of_scalars(self.context, kinds)[1]
            return shaped_like(inner.return_type, *kinds)(*(shaped_like(dtype, *kinds) for dtype in inner.args))

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if simd and isinstance((result := signature.return_type).dtype, types.Float):
            pairs = zip(values, signature.args, strict=True)
            operands = [
                v if kind.dtype == types.boolean else context.cast(builder, v, kind, result) for v, kind in pairs
            ]
            return getattr(builder, simd)(*operands)
        call = context.get_function(*of_scalars(context.typing_context, signature.args))
        columns = zip(*map(functools.partial(_columns, builder), signature.args, values), strict=True)
        return _pack_of(context, builder, signature.return_type, [call(builder, column) for column in columns])

    for count in (1, 2, 3):
        lower_builtin(function, *[SimdPack] * count)(lower)


def where(condition: Any, a: Any, b: Any) -> Any:
    raise NotImplementedError("only for compiled code")


@overload(where, strict=False)
def _where(condition: Any, a: Any, b: Any) -> Any:
    if any(isinstance(kind, SimdPack) for kind in (condition, a, b)):
        return None
    return lambda condition, a, b: a if condition else b


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    by_column(getattr(operator, _name), _instruction)
    by_column(getattr(operator, f"i{_name}"), _instruction, getattr(operator, _name))
for _name in ("neg", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "mod"):
    by_column(getattr(operator, _name))
for _function in (abs, math.sqrt, math.hypot, math.isfinite):
    by_column(_function)
by_column(where, "select")


@intrinsic
def anywhere(typing_context: Any, condition: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_pack = isinstance(condition, SimdPack)
        return functools.reduce(builder.or_, _columns(builder, condition, values[0])) if is_pack else values[0]

    return types.boolean(condition), generate


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Any) -> Any:
    is_pointer = isinstance(signature.args[0], types.CPointer)
    data = values[0] if is_pointer else context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), context.get_value_type(kind).as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, index: Any, like: Any) -> Any:
    """A value of the same type as `like`, from the memory that starts at a flat index of a contiguous array or a
    pointer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, like), align=1)

    return like(array, types.int64, like), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, value), align=1)

    return types.void(array, types.int64, value), generate


@intrinsic
def zero_pack(typing_context: Any, array: Any, lanes: Any) -> Any:
    """Of the array's dtype, and as wide as the tuple `lanes` is long. For one lane it is a scalar."""
    result = SimdPack(array.dtype, len(lanes)) if len(lanes) > 1 else array.dtype
    return result(array, lanes), lambda context, builder, signature, values: context.get_constant_null(result)


@intrinsic
def lane_of(typing_context: Any, pack: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once_value(builder, values[0])
        lanes = builder.bitcast(memory, context.get_value_type(element(pack)).as_pointer())
        return builder.load(builder.gep(lanes, [values[1]]))

    return element(pack)(pack, types.int64), generate


def record_of(dtype: np.dtype[Any], width: int) -> np.dtype[Any]:
    """The NumPy dtype in which an array of SIMD packs goes to a kernel."""
    return np.dtype([("columns", dtype, (width,))])


@intrinsic
def as_packs(typing_context: Any, array: Any) -> Any:
    """An array of `record_of` as one of SIMD packs. Any other array as it is."""
    result = array
    if isinstance(array.dtype, types.Record):
        columns = array.dtype.typeof("columns")
        result = types.Array(SimdPack(columns.dtype, columns.shape[0]), array.ndim, array.layout, aligned=False)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once_value(builder, values[0])
        return builder.load(builder.bitcast(memory, context.get_value_type(result).as_pointer()))

    return result(array), generate


@intrinsic
def chunks(typing_context: Any, array: Any) -> Any:
    """The widths of the chunks in which to process an array's columns, as (a zero pack of each width, the widths). The
    widest chunk fills enough registers to hide the latency of their additions."""
    size = array.dtype.bitwidth // 8
    widths = (4, 4, 2, 2, 1) if isinstance(array.dtype, types.Complex) else (256 // size, 32 // size, 16 // size, 2, 1)
    zeros = types.Tuple([SimdPack(array.dtype, width) if width > 1 else array.dtype for width in widths])
    result = types.Tuple([zeros, types.UniTuple(types.int64, len(widths))])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counts = context.get_constant_generic(builder, result[1], widths)
        return context.make_tuple(builder, result, [context.get_constant_null(zeros), counts])

    return result(array), generate
