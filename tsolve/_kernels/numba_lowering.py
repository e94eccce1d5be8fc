"""Translate indexing, arithmetic and `range`, of which kernels mostly consist, straight to LLVM's instructions.

Numba copies an array's descriptor or a loop's state to the stack for each use, and searches all of an operator's
overloads once more. Writing those copies, and LLVM's removing them, is a large part of a compilation. Everything keeps
its meaning, and whatever is not handled here is left to Numba.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.np.arrayobj import fix_integer_index, load_item, store_item


class _Lower(Lower):
    def lower_expr(self, result: Any, expression: Any) -> Any:
        if expression.op in ("pair_first", "pair_second"):
            return self.builder.extract_value(self.loadvar(expression.value.name), int(expression.op == "pair_second"))
        if expression.op == "getiter" and isinstance(self.typeof(expression.value.name), types.RangeType):
            return self._start_range(self.loadvar(expression.value.name))
        if expression.op == "iternext" and isinstance(self.typeof(expression.value.name), types.RangeIteratorType):
            return self._advance_range(self.loadvar(expression.value.name))
        return super().lower_expr(result, expression)

    def lower_binop(self, result: Any, expression: Any, function: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        # A power has special cases for constant exponents.
        if function is operator.pow or not all(isinstance(kind, types.Number) for kind in signature.args):
            return super().lower_binop(result, expression, function)
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        value = self.context.get_function(function, signature)(self.builder, operands)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_getitem(self, result: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        kind, index_kind = self.typeof(array.name), signature.args[1]
        if self._is_element(kind, index_kind):
            value = load_item(self.context, self.builder, kind, self._address(array, index, index_kind))
        elif self._is_contiguous(kind) and kind.ndim == 1 and index_kind == types.slice2_type:
            value = self._slice(array, self.loadvar(index.name))
        else:
            return super().lower_getitem(result, expression, array, index, signature)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> None:
        kind, (_, index_kind, value_kind) = self.typeof(array.name), signature.args
        if self._is_element(kind, index_kind):
            item = self.context.cast(self.builder, self._cast_var(value, value_kind), value_kind, kind.dtype)
            store_item(self.context, self.builder, kind, item, self._address(array, index, index_kind))
        else:
            super().lower_setitem(array, index, value, signature)

    def alloca(self, name: str, kind: Any) -> Any:
        """Numba would also have LLVM parse a module, only to tell a debugger the variable's size."""
        return cgutils.alloca_once(self.builder, self.context.get_value_type(kind), name=name)

    def _is_contiguous(self, kind: Any) -> bool:
        """No array counts as such under NUMBA_BOUNDSCHECK, whose tests are Numba's to write."""
        return isinstance(kind, types.Array) and kind.layout == "C" and not self.context.enable_boundscheck

    def _is_element(self, kind: Any, index_kind: Any) -> bool:
        parts = index_kind if isinstance(index_kind, types.BaseTuple) else (index_kind,)
        are_integers = all(isinstance(part, types.Integer) for part in parts)
        return self._is_contiguous(kind) and len(parts) == kind.ndim > 0 and are_integers

    def _fields(self, array: Any, *names: str) -> tuple[Any, list[int]]:
        """The array's descriptor, and where those fields are in it."""
        model = self.context.data_model_manager[self.typeof(array.name)]
        return self.loadvar(array.name), [model.get_field_position(name) for name in names]

    def _address(self, array: Any, index: Any, index_kind: Any) -> Any:
        builder, (descriptor, (data, shape)) = self.builder, self._fields(array, "data", "shape")
        kinds, parts, offset = [index_kind], [self._cast_var(index, index_kind)], None
        if isinstance(index_kind, types.BaseTuple):
            kinds, parts = index_kind, cgutils.unpack_tuple(builder, parts[0])
        for axis, (kind, part) in enumerate(zip(kinds, parts, strict=True)):
            size = builder.extract_value(descriptor, (shape, axis))
            position = fix_integer_index(self.context, builder, kind, part, size)
            offset = builder.add(builder.mul(offset, size), position) if axis else position
        return builder.gep(builder.extract_value(descriptor, data), [offset])

    def _slice(self, vector: Any, bounds: Any) -> Any:
        """Without a step. As in Python, a bound may count from the end or lie outside."""
        builder, (view, (data, shape, items)) = self.builder, self._fields(vector, "data", "shape", "nitems")
        size = builder.extract_value(view, (shape, 0))

        def clamped(bound: Any, least: Any) -> Any:
            bound = fix_integer_index(self.context, builder, types.intp, bound, size)
            bound = builder.select(builder.icmp_signed("<", bound, least), least, bound)
            return builder.select(builder.icmp_signed(">", bound, size), size, bound)

        start = clamped(builder.extract_value(bounds, 0), size.type(0))
        length = builder.sub(clamped(builder.extract_value(bounds, 1), start), start)
        view = builder.insert_value(view, builder.gep(builder.extract_value(view, data), [start]), data)
        return builder.insert_value(builder.insert_value(view, length, (shape, 0)), length, items)

    def _start_range(self, bounds: Any) -> Any:
        """Numba's iterator, which keeps its next value and the number of values that remain on the stack."""
        builder = self.builder
        start, stop, step = cgutils.unpack_tuple(builder, bounds)
        cgutils.guard_null(self.context, builder, step, (ValueError, "range() arg 3 must not be zero"))
        span, zero = builder.sub(stop, start), step.type(0)
        is_rising = builder.icmp_signed(">", step, zero)
        is_empty = builder.xor(builder.icmp_signed(">", span, zero), is_rising)
        rounding = builder.sub(step, builder.select(is_rising, step.type(1), step.type(-1)))
        count = builder.select(is_empty, zero, builder.sdiv(builder.add(span, rounding), step))
        fields = cgutils.alloca_once_value(builder, start), stop, step, cgutils.alloca_once_value(builder, count)
        return cgutils.make_anonymous_struct(builder, fields)

    def _advance_range(self, iterator: Any) -> Any:
        """The next value, and whether there was one."""
        builder = self.builder
        cursor, _, step, remaining = cgutils.unpack_tuple(builder, iterator)
        value, count = builder.load(cursor), builder.load(remaining)
        is_valid = builder.icmp_signed(">", count, count.type(0))
        with builder.if_then(is_valid):
            builder.store(builder.sub(count, count.type(1), flags=["nsw"]), remaining)
            builder.store(builder.add(value, step), cursor)
        return cgutils.make_anonymous_struct(builder, (value, is_valid))


@register_pass(mutates_CFG=True, analysis_only=False)
class DirectLowering(NativeLowering):
    """For functions without reference counts."""

    _name = "tsolve_lowering"
    lowering_class = _Lower
